"""No command gives a figure or a verdict that its data cannot support."""

import json
import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from fastmine.app.cli import main
from fastmine.app.evaluation.threshold import choose_threshold
from fastmine.app.runs import storage


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Forty people of ten images. Ten are held out, which makes 4,500 impostor pairs."""
    folder, random = tmp_path_factory.mktemp("trained"), np.random.default_rng(0)
    images = random.normal(random.uniform(0, 255, (40, 1, 8, 8)), 60, (40, 10, 8, 8))
    images = images.clip(0, 255).astype(np.uint8).reshape(400, 8, 8)
    np.savez(folder / "d.npz", x=images, y=np.arange(400) // 10)
    with pytest.raises(SystemExit):
        main(["train", f"{folder}/d.npz", f"--out={folder}/run", "--steps=2", "--holdout=10"])
    return folder


def impostor_distances(embeddings, labels, **_):
    i, j = torch.triu_indices(len(labels), len(labels), 1)
    return (embeddings[i] - embeddings[j]).square().sum(1)[labels[i] != labels[j]]


@pytest.mark.parametrize(("far", "accepted"), [(None, 4), (0.01, 45)])
def test_verify_is_strict_unless_told_otherwise(cli, trained, faces, far, accepted):
    options = ["--far", far] if far else []
    printed = cli("verify", trained / "run", *sorted(faces.glob("p0/*"))[:2], *options)
    threshold = float(re.search(r"threshold (\S+)\)", printed)[1])
    distances = impostor_distances(
        **safetensors.torch.load_file(trained / "run" / storage.HELD_OUT)
    )
    assert (distances <= threshold).sum() == accepted
    assert f"accepts {accepted} of 4,500 impostor pairs" in printed and "genuine pairs" in printed


def test_verify_refuses_a_rate_that_validation_cannot_show(trained, tmp_path):
    with pytest.raises(ValueError, match=r"4,500 impostor pairs cannot show .* --far 0.00023 or"):
        choose_threshold(trained / "run", 0.00022, None)
    assert "accepts 1 of" in choose_threshold(trained / "run", 0.00023, None).rates
    run = shutil.copytree(trained / "run", tmp_path / "run")
    figures = json.loads((run / "metrics.json").read_text())
    (run / "metrics.json").write_text(json.dumps(figures | {"held_out": "nothing"}))
    with pytest.raises(ValueError, match="held no images out"):
        choose_threshold(run, None, None)
    assert choose_threshold(run, None, 0.5).distance == 0.5


def test_the_histogram_marks_the_threshold_of_verify(cli, trained, tmp_path, monkeypatch):
    run, marks = shutil.copytree(trained / "run", tmp_path / "run"), []
    monkeypatch.setattr("matplotlib.axes.Axes.axvline", lambda _, x, **style: marks.append(x))
    cli("train", trained / "d.npz", "--out", run, "--resume")
    assert marks == [choose_threshold(run, None, None).distance]


def test_the_printed_threshold_gives_the_stated_rate(cli, trained, tmp_path):
    printed = cli("evaluate", trained / "run", trained / "d.npz", "--far", 0.002)
    threshold = float(re.search(r"FAR 0.002, pass --threshold (\S+)", printed)[1])
    cli("embed", trained / "run", trained / "d.npz", "--out", tmp_path / "e.npz")
    saved = np.load(tmp_path / "e.npz")
    distances = impostor_distances(torch.tensor(saved["embeddings"]), torch.tensor(saved["labels"]))
    assert (distances <= threshold).sum() == 0.002 * len(distances) == 156


def test_evaluate_counts_the_identities_that_training_saw(cli, trained, tmp_path):
    images, labels = np.load(trained / "d.npz").values()
    for x, y, expected in [
        (images, labels, (30, 300)),
        (images, labels + 100, (30, 300)),
        (~images, labels, (30, 0)),
        (~images, labels + 100, (0, 0)),
    ]:
        np.savez(tmp_path / "d.npz", x=x, y=y)
        remark, _, text = cli("evaluate", trained / "run", tmp_path / "d.npz", "--json").partition(
            "{"
        )
        figures = json.loads("{" + text)
        assert (figures["seen_identities"], figures["seen_images"]) == expected
        assert ("30 of 40 identities were seen" in remark) == bool(expected[0])


def test_too_few_pairs_give_no_figure(cli, trained, tmp_path):
    images, labels = np.load(trained / "d.npz").values()
    np.savez(tmp_path / "d.npz", x=images[:20], y=labels[:20])
    printed = cli("evaluate", trained / "run", tmp_path / "d.npz")
    assert re.search("VAL at FAR 0.001 +too few pairs", printed)
    assert "For FAR 0.001" not in printed


def test_an_untrained_run_is_refused_and_an_unfinished_one_says_so(cli, trained, tmp_path):
    metadata = storage.load_metadata(trained / "run")
    weights = {"model": storage.load_tensors(trained / "run", "model")}
    for step, words, status in [(0, "before its first step", 1), (1, "step 1 of 2", 0)]:
        storage.save_checkpoint(tmp_path, metadata | {"step": step}, weights)
        assert words in cli("evaluate", tmp_path, trained / "d.npz", status=status)
        out = tmp_path / "e.npz"
        assert words in cli("embed", tmp_path, trained / "d.npz", "--out", out, status=status)
