"""`fastmine search` names few strangers, whatever its gallery."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
from scipy.stats import norm

from fastmine.app.cli import main
from fastmine.app.data.holdout import hold_out
from fastmine.app.inference.strangers import Strangers
from fastmine.app.runs import storage


def photos(seed, people, each, contrast=1.0):
    """Other values of `each` give other photos of the same people."""
    faces = np.random.default_rng(seed).uniform(-100, 100, (people, 1, 4, 4))
    noise = np.random.default_rng([seed, each]).normal(0, 8, (people, each, 4, 4))
    images = (128 + contrast * (faces + noise)).clip(0, 255).reshape(-1, 4, 4)
    labels = 10_000 * seed + np.arange(people).repeat(each)
    return {"x": images.repeat(2, 1).repeat(2, 2).astype(np.uint8), "y": labels}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    np.savez(folder / "d.npz", **photos(1, 400, 2))
    options = "--steps=10", "--holdout=300", "--no-augment", "--seed=0"
    with pytest.raises(SystemExit):
        main(["train", f"{folder}/d.npz", f"--out={folder}/run", *options])
    return folder / "run"


@pytest.fixture
def search(cli, tmp_path):
    def answers(run, gallery, probes, *options):
        np.savez(tmp_path / "probes.npz", **probes)
        if isinstance(gallery, dict):
            np.savez(tmp_path / "gallery.npz", **gallery)
            gallery = tmp_path / "gallery.npz"
        printed = cli("search", run, gallery, tmp_path / "probes.npz", "--json", *options)
        return json.loads(printed[printed.index("[\n") :])

    return answers


def share_named(answers):
    return np.mean([answer["identity"] is not None for answer in answers])


def share_right(answers, probes):
    return np.mean([a["identity"] == str(y) for a, y in zip(answers, probes["y"], strict=True)])


def test_few_strangers_are_named_in_a_large_gallery(search, run):
    gallery, strangers, known = photos(2, 1000, 2), photos(3, 600, 1), photos(2, 200, 1)
    answers = search(run, gallery, strangers)
    assert share_named(answers) <= 0.01 and answers[0]["fpir"] == 0.01
    assert share_right(search(run, gallery, known), known) > 0.8
    assert 0.04 < share_named(search(run, gallery, strangers, "--fpir", 0.1)) <= 0.1
    for_pairs = search(run, gallery, strangers, "--far", 0.001)
    assert share_named(for_pairs) > 0.3
    assert for_pairs[0]["fpir"] == pytest.approx(share_named(for_pairs), abs=0.1)


def test_the_words_give_the_rate_too(cli, run):
    data = run.parent / "d.npz"
    assert "At most 2% of strangers" in cli("search", run, data, data, "--fpir", 0.02)
    assert "cannot go with" in cli("search", run, data, data, "--fpir", 0.1, "--far", 0.1, status=1)
    assert "below 1" in cli("search", run, data, data, "--fpir", 5, status=1)


def test_a_gallery_unlike_the_runs_data_sets_its_own_threshold(search, run):
    """Faint pictures lie near each other, and far from the held-out people."""
    strangers = photos(3, 600, 1, contrast=0.2)
    assert share_named(search(run, photos(2, 300, 2, contrast=0.2), strangers)) <= 0.01
    assert share_named(search(run, photos(2, 30, 2, contrast=0.2), strangers)) == 0


def test_held_out_people_in_the_gallery_are_no_false_matches(cli, search, run, tmp_path):
    trained, known = photos(1, 400, 2), photos(1, 400, 1)
    expected = search(run, trained, known)
    assert share_right(expected, known) > 0.8
    assert share_right(search(run, photos(1, 400, 3), known), known) > 0.8  # only names tell
    renamed = search(run, trained | {"y": trained["y"] + 5000}, known)  # only pictures tell
    assert renamed[0]["threshold"] == expected[0]["threshold"]

    old = shutil.copytree(run, tmp_path / "old")  # 0.3.0 stored no names
    tensors = safetensors.torch.load((old / storage.HELD_OUT).read_bytes())
    del tensors["identities"]
    safetensors.torch.save_file(tensors, old / storage.HELD_OUT)
    cli("embed", old, run.parent / "d.npz", "--bytes", "--out", tmp_path / "bytes.npz")
    assert share_right(search(old, tmp_path / "bytes.npz", known), known) > 0.8


def test_where_nothing_shows_the_rate_no_one_is_named(search, run, tmp_path):
    trained, probes = photos(1, 400, 2), photos(1, 20, 1)
    assert share_named(search(run, trained, probes, "--fpir", 1e-4)) == 0

    unfinished = shutil.copytree(run, tmp_path / "run")
    (unfinished / storage.METRICS).unlink()
    held, _ = hold_out(np.arange(400).repeat(2), 300, 0)
    learnt = {key: rows[~held] for key, rows in trained.items()}
    answers = search(unfinished, learnt, probes, "--fpir", 0.05)
    assert share_named(answers) == 0 and answers[0]["fpir"] is None
    assert len(answers[0]["nearest"]) == 3
    assert share_named(search(unfinished, trained, probes, "--fpir", 0.05)) > 0.8


def test_the_rate_holds_where_one_persons_photos_are_alike():
    random, rates = np.random.default_rng(0), []
    for _ in range(100):
        distances = 10 + random.normal(0, 0.8, (500, 1)) + random.normal(0, 0.6, (500, 10))
        strangers = Strangers(distances.ravel(), np.arange(500).repeat(10), 1.0, "people")
        rates.append(norm.cdf(strangers.threshold(0.01), 10))
    assert np.mean(np.array(rates) > 0.01) <= 0.1 and np.mean(rates) > 0.004


def test_many_photos_of_few_people_show_no_rate():
    distances = np.random.default_rng(0).random(20).repeat(50)
    assert not Strangers(distances, np.arange(20).repeat(50), 1.0, "people").can_show(0.01)
