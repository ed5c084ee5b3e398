import json
import shutil

import numpy as np
import pytest
import torch

from fastmine.app.cli import main
from fastmine.app.reproduce.digits import draw_pairs
from fastmine.app.reproduce.report import table
from fastmine.app.reproduce.siamese import Schedule
from fastmine.app.reproduce.stage import Stage
from fastmine.app.runs import storage


@pytest.fixture
def mnist(tmp_path):
    """Each digit is a bright bar at its own height."""
    random = np.random.default_rng(0)
    for split in ("train", "t10k"):
        labels = np.arange(128) % 10
        images = random.integers(60, size=(128, 28, 28))
        images[np.arange(128), 2 * labels + 3] = 255
        for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{split}-{kind}-ubyte").write_bytes(header + array.astype("u1").tobytes())
    return tmp_path


def study(mnist, out, *options):
    with pytest.raises(SystemExit) as ended:
        main(["reproduce", "siamese", str(mnist), "--short", "--out", str(out), *options])
    return ended.value.code


def test_short_study_reports_and_resumes_to_the_same_result(mnist, capsys, monkeypatch):
    out = mnist / "study"
    assert study(mnist, out) == 0
    assert (out / "table.md").read_text("utf-8") in capsys.readouterr().out
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert np.load(out / "seed-0/indices-importance.npy").shape == (8, 64)
    results = json.loads((out / "results.json").read_text())
    curve = results["seeds"][0]["balanced"]
    assert curve[-1]["test loss"] < curve[0]["test loss"]

    def save_then_stop(stage, curve, save=Stage._save):
        save(stage, curve)
        if len(curve) == 2:
            raise OSError("stopped")

    for stage in ("cnn-importance", "balanced"):
        shutil.rmtree(out / "seed-0" / stage)
    monkeypatch.setattr(Stage, "_save", save_then_stop)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(storage, "FORMAT_VERSION", 1)
        assert [study(mnist, out) for _ in range(2)] == [1, 1]
    assert study(mnist, out) == 0
    assert json.loads((out / "results.json").read_text()) == results

    assert study(mnist, out, "--epochs", "9") == 1
    assert "choose another --out" in capsys.readouterr().err


def test_bad_folders_and_devices_are_refused(mnist, capsys):
    assert study(mnist, mnist) == 1
    assert "already holds other files" in capsys.readouterr().err
    assert study(mnist / "nowhere", mnist / "study") == 1
    assert "has no idx file" in capsys.readouterr().err
    assert study(mnist, mnist / "study", "--device", "abacus") == 1
    assert "--device abacus cannot be used" in capsys.readouterr().err
    assert not (mnist / "study").exists()


def test_pairs_come_from_the_pool_and_have_the_stated_share_of_similar_ones():
    labels, pool = torch.arange(1000) % 10, torch.arange(500, 1000)
    for pairing, share, slack in (("regular", 0.1, 0.02), ("balanced", 0.5, 0)):
        pairs = draw_pairs(pool, labels, 6400, pairing)
        assert pairs.min() >= 500
        similar = labels[pairs[:, 0]] == labels[pairs[:, 1]]
        assert similar.float().mean().item() == pytest.approx(share, abs=slack)


def test_table_gives_the_mean_the_spread_and_the_paired_difference():
    def seed(importance, other):
        stages = {"cnn-importance": importance, "cnn-uniform": other}
        for pairing in ("regular", "balanced"):
            stages |= {pairing: other, f"{pairing}-importance": importance}
            stages[f"{pairing}-uniform"] = other
        measures = "training accuracy", "test accuracy", "test loss", "share drawn by importance"
        return {name: [dict.fromkeys(measures, value)] for name, value in stages.items()}

    text = table(Schedule(1, 1, 1, None), [seed(0.1, 0.2), seed(0.2, 0.3), seed(0.3, 0.4)])
    assert "0.9969 | 0.2000 ± 0.1000" in text
    assert "-0.10000 ± 0.00000" in text
