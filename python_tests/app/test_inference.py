"""Search, clusters, suspect labels and export."""

import csv
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image, ImageOps
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score
from torch.nn.functional import normalize

from fastmine.app.cli import main
from fastmine.app.data.sources import read_data
from fastmine.app.inference import clustering
from fastmine.app.inference.cluster_threshold import threshold_for_run
from fastmine.app.inference.suspects import suspect_labels
from fastmine.app.spreadsheet import as_text
from fastmine.train import load_run
from python_tests.app.conftest import write_faces


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """One of p1's pictures is filed under a name that a spreadsheet would run."""
    folder = tmp_path_factory.mktemp("trained")
    faces = write_faces(folder / "faces", people=20, each=12)
    (faces / "p0").rename(faces / "=1+1")
    (faces / "p1/p1_0012.png").rename(faces / "=1+1/wrong.png")
    with pytest.raises(SystemExit):
        main(["train", str(faces), f"--out={folder}/run", "--steps=10", "--no-augment"])
    return folder / "run"


def as_json(printed):
    return json.loads(printed[min(printed.find(x) for x in "[{" if x in printed) :])


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def blobs(sizes, noise):
    torch.manual_seed(0)
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    labels = labels[torch.randperm(len(labels))]
    rows = torch.randn(len(sizes), 16)[labels] + noise * torch.randn(len(labels), 16)
    return normalize(rows), labels.numpy()


def test_search_names_the_nearest_identities_or_nobody(cli, trained, faces, tmp_path):
    stranger, probe = (faces / "p7").rename(tmp_path / "p7"), tmp_path / "probe.png"
    (faces / "p2/p2_0001.png").rename(probe)
    found = as_json(cli("search", trained, faces, probe, stranger, "--far", 0.001, "--json"))
    assert [x["identity"] for x in found] == ["p2"] + [None] * 6
    assert found[1]["probe"] == str(stranger / "p7_0001.png")
    model, gallery = load_run(trained), read_data(faces)
    distances = (model.embed(gallery) - model.embed([probe])).square().sum(1).numpy()
    best = sorted((distances[gallery.identities == x].min(), x) for x in set(gallery.identities))
    nearest = [(pytest.approx(x["distance"], abs=1e-5), x["identity"]) for x in found[0]["nearest"]]
    assert nearest == best[:3]
    assert "probe.png: unknown" in cli("search", trained, faces, probe, "--threshold", 0)
    assert "probe.png: p2_000" in cli(
        "search", trained, faces / "p2", probe, "--top", 99, "--far", 0.001
    )
    for options in ([], ["--bytes"]):
        cli("embed", trained, faces, "--out", tmp_path / "g.npz", "--overwrite", *options)
        assert "probe.png: p2\n" in cli(
            "search", trained, tmp_path / "g.npz", probe, "--far", 0.001
        )


def test_search_refuses_a_gallery_whose_labels_are_not_people(cli, trained, faces, tmp_path):
    probe = faces / "p2/p2_0001.png"
    shutil.copytree(faces, tmp_path / "all/train")
    assert "one subfolder an identity" in cli("search", trained, tmp_path / "all", probe, status=1)
    (tmp_path / "g.csv").write_text(f"path,label\n{probe},#N/A\n")
    assert "#N/A" in cli("search", trained, tmp_path / "g.csv", probe, status=1)


@pytest.mark.usefixtures("without_report")
def test_embeddings_of_another_model_are_refused(cli, trained, faces, tmp_path):
    cli("train", faces, "--out", tmp_path / "other", "--steps", 1)
    cli("embed", tmp_path / "other", faces, "--out", tmp_path / "g.npz")
    assert "another model" in cli("search", trained, tmp_path / "g.npz", faces, status=1)


def test_clusters_are_a_csv_file_that_train_reads(cli, trained, faces, tmp_path):
    photos, out = faces.rename(tmp_path / "-photos"), tmp_path / "people.csv"
    data = read_data(photos)
    distances = torch.cdist(*[load_run(trained).embed(data)] * 2).square().numpy()
    means = distances.reshape(8, 6, 8, 6).mean((1, 3))
    threshold = 0.95 * means[~np.eye(8, dtype=bool)].min()
    printed = cli("cluster", trained, photos, "--out", out, "--threshold", threshold)
    assert "48 images in 8 clusters" in printed
    assert read_rows(out)[0]["path"].startswith("./-photos/")
    found = read_data(out)
    assert all(map(os.path.exists, found.images))
    assert adjusted_rand_score([x.split("/")[1] for x in found.names], found.labels) == 1
    assert "--overwrite" in cli("cluster", trained, photos, "--out", out, status=1)
    default = f"distance of {threshold_for_run(trained, load_run(trained).embed(data)):.6g}."
    assert default in cli("cluster", trained, photos, "--out", out, "--overwrite")


def test_clusters_of_an_embedded_file_lead_to_the_photos(cli, trained, faces, tmp_path):
    odd = ["back\\slash.png", os.fsdecode(b"caf\xe9.png")] if sys.platform == "linux" else []
    for name, path in zip(odd, sorted(faces.glob("p0/*")), strict=False):
        path.rename(faces / "p0" / name)
    embedded, out = tmp_path / "a" / "e.npz", tmp_path / "b" / "c" / "people.csv"
    cli("embed", trained, faces, "--out", embedded)
    cli("cluster", trained, embedded, "--out", out)
    assert {Path(file).resolve() for file in read_data(out).images} == set(faces.glob("*/*"))

    moved = embedded.rename(tmp_path / "b" / "c" / "e.npz")
    assert "move" in cli("cluster", trained, moved, "--out", out, "--overwrite")
    assert all(map(os.path.exists, read_data(out.rename(faces / "people.csv")).images))


def test_a_threshold_of_zero_joins_copies(cli, trained, faces, tmp_path):
    shutil.copytree(faces, tmp_path / "twice/a")
    shutil.copytree(faces, tmp_path / "twice/b")
    options = "--out", tmp_path / "c.csv", "--threshold", 0
    assert "96 images in 48 clusters" in cli("cluster", trained, tmp_path / "twice", *options)


def test_copies_are_joined_across_parts(monkeypatch):
    monkeypatch.setattr(clustering, "LARGEST_PART", 32)
    rows, labels = blobs([100, 7, *[3] * 30], noise=0)
    assert adjusted_rand_score(labels, clustering.cluster(rows, 0)) == 1


def test_a_small_set_gets_exact_average_linkage():
    rows, _ = blobs([30, 20, 5, 1, 1, 8], noise=0.7)
    peer = AgglomerativeClustering(None, metric="sqeuclidean", linkage="average")
    expected = peer.set_params(distance_threshold=0.8).fit_predict(rows)
    found = clustering.cluster(rows, 0.8)
    assert adjusted_rand_score(expected, found) == 1 and (np.diff(np.bincount(found)) <= 0).all()
    assert clustering.cluster(rows[:1], 0.8).tolist() == [0]


@pytest.mark.parametrize("noise", [0.15, 0])
def test_a_cluster_may_exceed_the_largest_matrix(monkeypatch, noise):
    monkeypatch.setattr(clustering, "LARGEST_PART", 32)
    rows, labels = blobs([200, 40, *[5] * 30, *[1] * 20], noise)
    assert adjusted_rand_score(labels, clustering.cluster(rows, 0.2)) == 1


def test_wrong_labels_are_listed_and_small_identities_are_not():
    rows, labels = blobs([40, 40, 12, 3, 2, 1], noise=0.2)
    wrong = np.flatnonzero(labels == 0)[:3]
    labels[wrong] = [1, 1, 2]
    found = suspect_labels(rows, labels, np.arange(len(labels)))
    assert sorted(found) == wrong.tolist()
    assert {x.suggested_label for x in found.values()} == {"0"}


def test_a_run_lists_its_suspect_labels(trained):
    first = read_rows(trained / "suspect_labels.csv")[0]
    assert list(first.values())[:3] == ["'=1+1/wrong.png", "'=1+1", "p1"]
    assert "remark" not in first


def test_a_model_that_doubts_most_labels_says_that_it_cannot_judge(cli, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (60, 8, 8), np.uint8)
    np.savez(tmp_path / "d.npz", x=noise, y=np.arange(60) // 3)
    run = tmp_path / "run"
    assert "cannot judge" in cli("train", tmp_path / "d.npz", "--out", run, "--steps", 1)
    assert "cannot judge" in read_rows(run / "suspect_labels.csv")[0]["remark"]
    assert "cannot judge" in (run / "report.html").read_text("utf-8")


def test_names_stay_text():
    for name in ["=A1", "+1", "-x", "@a", "\t=1", "007", "1e5", "1-2", "MAR1", "TRUE", "1" * 16]:
        assert as_text(name) == f"'{name}"
    for name in ["ada", "May", "0", "42", "s1", "007/1.png", "#3", "山田"]:
        assert as_text(name) == name


def test_evaluate_searches_a_gallery_by_name(cli, trained, faces, tmp_path):
    gallery = shutil.copytree(faces, tmp_path / "gallery")
    shutil.rmtree(gallery / "p0")
    for path in sorted(gallery.glob("p1/*"))[1:]:
        path.unlink()
    figures = as_json(cli("evaluate", trained, faces, "--gallery", gallery, "--json"))
    # Nobody matches p0, and p1's first picture has only itself.
    assert (figures["queries"], figures["gallery_images"]) == (41, 37)
    assert figures["recall_at_1"] == 1 and figures["map"] > 0.99
    assert "mAP" in cli("evaluate", trained, faces, "--gallery", gallery)


def test_export_is_checked_before_it_is_written(cli, trained, faces, tmp_path, monkeypatch):
    out, model, data = tmp_path / "a.onnx", load_run(trained), read_data(faces)
    cli("export", trained, "--out", out)
    pixels = data.pixels(np.arange(len(data)), model.preprocess).numpy()
    (found,) = onnxruntime.InferenceSession(out).run(["embeddings"], {"pixels": pixels})
    np.testing.assert_allclose(found, model.embed(data), atol=1e-5)
    steps = onnxruntime.InferenceSession(out).get_modelmeta().custom_metadata_map["input"]
    assert "grey of level 128, as PIL.ImageOps.pad" in steps and "BILINEAR" in steps
    tall = Image.open(data.images[0]).convert("RGB").resize((110, 140))
    padded = ImageOps.pad(tall.convert("L"), (16, 16), Image.Resampling.BILINEAR, color=128)
    (found,) = onnxruntime.InferenceSession(out).run(None, {"pixels": np.array(padded)[None, None]})
    np.testing.assert_allclose(found, model.embed([tall]), atol=1e-5)
    assert b"site-packages" not in out.read_bytes()
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *x: [run(*x)[0] * 1.001])
    assert "nothing is written" in cli("export", trained, "--out", tmp_path / "b.onnx", status=1)
    assert not (tmp_path / "b.onnx").exists()
