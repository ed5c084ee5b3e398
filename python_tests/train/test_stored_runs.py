"""What a user stored with an earlier release still opens whole. Never write the archive again.

stored/format-1.tar.xz was made at commit 7130a6c. `digits/` holds 40 of scikit-learn's digits (the
UCI set of Alpaydin and Kaynak), the last of each class as 12 bits in a 16-bit file.

    fastmine train digits --out run --steps 4 --image-size 2 --learning-rate 0.002
    fastmine embed run digits --out embeddings.npz
    fastmine embed run digits --out bytes.npz --bytes

embeddings-after-7-steps.npz is from a copy of the run, continued with `--resume --steps 7`.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from fastmine.train import from_bytes, storage


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parent / "stored" / "format-1.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_embeds_as(cli, stored, *options, tolerance=1e-5):
    cli("embed", "run", "digits", "--out", "now.npz", *options)
    now, then = np.load("now.npz"), np.load(stored)
    assert now.files == then.files and now["embeddings"].dtype == then["embeddings"].dtype
    assert now["names"].tolist() == then["names"].tolist()
    assert now["labels"].tolist() == then["labels"].tolist()
    np.testing.assert_allclose(now["embeddings"], then["embeddings"], rtol=0, atol=tolerance)


def test_it_embeds_to_the_same_values(cli):
    assert_embeds_as(cli, "embeddings.npz")


def test_its_bytes_are_the_same_vectors(cli):
    assert_embeds_as(cli, "bytes.npz", "--bytes", tolerance=1)
    vectors = from_bytes(np.load("bytes.npz")["embeddings"])
    np.testing.assert_allclose(vectors, np.load("embeddings.npz")["embeddings"], atol=0.003)


def test_it_verifies_at_its_own_threshold(cli):
    threshold = json.loads(Path("run/metrics.json").read_text())["threshold"]
    assert f"threshold {threshold:.4g}" in cli("verify", "run", "digits/0/0.png", "digits/0/1.png")


def test_training_goes_on_as_it_did(cli):
    losses = storage.load_tensors(Path("run"), "history")["train/loss"]
    assert "after step 4" in cli("train", "digits", "--out", "run", "--resume", "--steps", 7)
    assert storage.load_tensors(Path("run"), "history")["train/loss"][:4].equal(losses)
    assert_embeds_as(cli, "embeddings-after-7-steps.npz", tolerance=1e-3)


def test_it_resumes_on_labels_that_a_new_run_would_refuse(cli):
    # In the order of the folders' names, so they number the identities alike.
    labels = ["#N/A", "1 001", "1.2E+11", "1001", "N/A", "NULL", "NaN", "n/a", "nan", "null"]
    files = sorted(Path("digits").glob("*/*"))
    rows = (f"{file.parent.name}/{file.name},{labels[int(file.parent.name)]}\n" for file in files)
    Path("digits/list.csv").write_text("".join(rows))
    assert "lost label" in cli("train", "digits/list.csv", "--out", "new", status=1)
    cli("train", "digits/list.csv", "--out", "run", "--resume", "--steps", 7)
    assert_embeds_as(cli, "embeddings-after-7-steps.npz", tolerance=1e-3)
