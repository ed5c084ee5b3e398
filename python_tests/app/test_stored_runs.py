"""What a user stored with an earlier release still opens whole. Never write an archive again.

stored/format-1.tar.xz was made at commit 7130a6c. `digits/` holds 40 of scikit-learn's digits (the
UCI set of Alpaydin and Kaynak), the last of each class as 12 bits in a 16-bit file.

    fastmine train digits --out run --steps 4 --image-size 2 --learning-rate 0.002
    fastmine embed run digits --out embeddings.npz
    fastmine embed run digits --out bytes.npz --bytes

embeddings-after-7-steps.npz is from a copy of the run, continued with `--resume --steps 7`.

stored/format-2.tar.xz was made at commit 7ca527f, from the same digits cut to 8×6. `12-bit/0/6.png`
is so dark that it was misread; it is a validation image. Both runs have the options above, and:

    fastmine train 8-bit --out adagrad --offline-every 3 --offline-subset 80
    fastmine train 12-bit --out adam --optimizer adam --batch-norm --augment --flip

RUN.npz embeds the run's data, RUN-after-7-steps.npz is as above, and RUN-NAME.npz embeds
arrays/NAME.npz.

stored/format-3.tar.xz was made at commit 1c515a9, from those digits in colour, and likewise holds
RUN.npz and RUN-after-7-steps.npz. `tiny` was a random ResNet of two stages.

    fastmine train colour --out scratch --steps 4 --image-size 2 --flip --jitter
    fastmine train colour --out pretrained --steps 4 --model tiny --loss arcface

stored/format-4.tar.xz was made in the same way at commit 05514d1. `scratch` also had `--mirror` and
`--local-contrast`, and `pretrained` had `--loss proxy_anchor`.
"""

import tarfile
from pathlib import Path

import numpy as np
import pytest

from fastmine.app.runs import storage
from fastmine.train import from_bytes, load_run
from python_tests.systems import WINDOWS


@pytest.fixture(autouse=True)
def unpacked(request, tmp_path, monkeypatch):
    version = request.cls.version if request.cls else 1
    with tarfile.open(Path(__file__).parent / "stored" / f"format-{version}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_embeds_as(cli, stored, *options, tolerance=1e-5, run="run", data="digits"):
    cli("embed", run, data, "--out", "now.npz", "--overwrite", *options)
    now, then = dict(np.load("now.npz")), dict(np.load(stored))
    assert set(now) >= set(then) and now["embeddings"].dtype == then["embeddings"].dtype
    assert now["names"].tolist() == then["names"].tolist()
    assert now["labels"].tolist() == then["labels"].tolist()
    rows = (now["names"] != "0/6.png") | (data != "12-bit")
    np.testing.assert_allclose(now["embeddings"][rows], then["embeddings"][rows], 0, tolerance)


def test_it_embeds_to_the_same_values(cli):
    assert_embeds_as(cli, "embeddings.npz")


def test_its_bytes_are_the_same_vectors(cli):
    assert_embeds_as(cli, "bytes.npz", "--bytes", tolerance=1)
    vectors = from_bytes(np.load("bytes.npz")["embeddings"])
    np.testing.assert_allclose(vectors, np.load("embeddings.npz")["embeddings"], atol=0.003)


def test_it_verifies_only_at_a_threshold_that_is_given(cli):
    verify = ["verify", "run", "digits/0/0.png", "digits/0/1.png"]
    assert "Pass a --threshold" in cli(*verify, status=1)
    assert cli(*verify, "--threshold", 4).startswith("same")


def test_training_goes_on_as_it_did(cli):
    losses = storage.load_tensors(Path("run"), "history")["train/loss"]
    assert "after step 4" in cli("train", "digits", "--out", "run", "--resume", "--steps", 7)
    assert storage.load_tensors(Path("run"), "history")["train/loss"][:4].equal(losses)
    assert_embeds_as(cli, "embeddings-after-7-steps.npz", tolerance=1e-3)


@pytest.mark.usefixtures("without_report")
def test_it_is_trained_on_from_once_it_records_whom_it_saw(cli):
    onward = ["train", "digits", "--model", "run", "--out", "new", "--steps", 1, "--bit-depth", 16]
    assert "--resume it once" in cli(*onward, status=1)
    cli("train", "digits", "--out", "run", "--resume")
    assert "by --fit crop" in cli(*onward)


def test_it_resumes_on_labels_that_a_new_run_would_refuse(cli):
    # In the order of the folders' names, so they number the identities alike.
    labels = ["#N/A", "1 001", "1.2E+11", "1001", "N/A", "NULL", "NaN", "n/a", "nan", "null"]
    files = sorted(Path("digits").glob("*/*"))
    rows = (f"{file.parent.name}/{file.name},{labels[int(file.parent.name)]}\n" for file in files)
    Path("digits/list.csv").write_text("".join(rows))
    assert "lost label" in cli("train", "digits/list.csv", "--out", "new", status=1)
    cli("train", "digits/list.csv", "--out", "run", "--resume", "--steps", 7)
    assert_embeds_as(cli, "embeddings-after-7-steps.npz", tolerance=1e-3)


@pytest.mark.parametrize(("run", "data"), [("adagrad", "8-bit"), ("adam", "12-bit")])
class TestFormat2:
    version = 2

    def test_it_embeds_to_the_same_values(self, cli, run, data):
        assert_embeds_as(cli, f"{run}.npz", run=run, data=data)
        stored = set(Path().glob(f"{run}-*.npz")) - {Path(f"{run}-after-7-steps.npz")}
        assert len(stored) >= 3
        # The release guessed these ranges. Now they are refused until the user states them.
        needed = {"bytes-in-16": ["--bit-depth", 8], "float-255": ["--float-max", 255]}
        needed |= {"16-bit": ["--bit-depth", 16]} if run == "adam" else {}
        for path in stored:
            name = path.stem.partition("-")[2]
            options, arrays = needed.get(name, []), f"arrays/{name}.npz"
            if options:
                assert options[0] in cli("embed", run, arrays, "--out", "no.npz", status=1)
            assert_embeds_as(cli, path, *options, run=run, data=arrays)
        levels = np.arange(48, dtype=np.uint8).reshape(8, 6) // 4
        deep = (levels / 255 * (4095 if run == "adam" else 65535)).round().astype(np.uint16)
        overshooting = np.where(levels == 11, 1.0000001, levels / 255)
        bright = np.where(levels == 11, 255, levels).astype(np.uint8)
        vectors = load_run(run, bit_depth=None if run == "adam" else 16).embed(
            [levels, bright, deep, overshooting]
        )
        np.testing.assert_allclose(vectors[:2], vectors[2:], atol=1e-6)

    def test_it_clusters_only_at_a_threshold_that_is_given(self, cli, run, data):
        cluster, figures = ["cluster", run, data, "--out", "people.csv"], Path(run, storage.METRICS)
        assert "Pass a --threshold" in cli(*cluster, status=1)
        # A run on more identities held some out, but did not store their embeddings.
        figures.write_text(figures.read_text().replace('t": "images"', 't": "identities"'))
        assert "--resume it to write one" in cli(*cluster, status=1)
        assert "in 1 clusters" in cli(*cluster, "--threshold", 4)

    def test_no_row_of_a_doubtful_array_is_read(self, cli, run, data):
        frames = np.load("arrays/float-255.npz")["x"]
        frames[0] /= 255
        np.savez("dark.npz", x=frames)
        embed = ["embed", run, "dark.npz", "--out", "no.npz", "--skip-broken"]
        assert "--float-max" in cli(*embed, status=1)

    @pytest.mark.usefixtures("without_report")
    def test_a_range_that_is_stated_on_resuming_is_kept(self, cli, run, data):
        cli("train", data, "--out", run, "--resume", "--steps", 5, "--float-max", 255)
        assert load_run(run).preprocess.float_max == 255

    @pytest.mark.usefixtures("without_report")
    def test_training_goes_on_as_it_did(self, cli, run, data):
        other = {"8-bit": "12-bit", "12-bit": "8-bit"}[data]
        changed = ["train", other, "--out", run, "--resume", "--bit-depth", 14]
        assert "not what this run" in cli(*changed, status=1)
        assert "after step 4" in cli("train", data, "--out", run, "--resume", "--steps", 7)
        assert_embeds_as(cli, f"{run}-after-7-steps.npz", tolerance=1e-3, run=run, data=data)
        assert "after step 7" in cli("train", data, "--out", run, "--resume")
        assert "4 of 4 identities were seen" in cli("evaluate", run, data)


@pytest.mark.parametrize("run", ["scratch", "pretrained"])
class TestFormat3:
    version = 3

    def test_it_embeds_to_the_same_values_and_keeps_its_threshold(self, cli, run):
        assert_embeds_as(cli, f"{run}.npz", run=run, data="colour")
        assert np.load("now.npz")["model"] == np.load(f"{run}.npz")["model"]
        pair = "colour/0/0.png", "colour/0/0.png"
        assert "of 24 impostor pairs" in cli("verify", run, *pair, "--far", 0.1)

    @pytest.mark.usefixtures("without_report")
    def test_training_goes_on_as_it_did(self, cli, run):
        stored = storage.load_metadata(Path(run))["recipe"]
        for steps in (4, 7):  # the first only brings it to today's format
            cli("train", "colour", "--out", run, "--resume", "--steps", steps)
        # The stored steps were taken on Linux, and other builds round differently.
        tolerance = 1e-3 if WINDOWS else 1e-4
        stepped = f"{run}-after-7-steps.npz"
        assert_embeds_as(cli, stepped, tolerance=tolerance, run=run, data="colour")
        recipe = storage.load_metadata(Path(run))["recipe"]
        assert {name: recipe[name] for name in stored} == stored | {"steps": 7}


class TestFormat4(TestFormat3):
    version = 4
