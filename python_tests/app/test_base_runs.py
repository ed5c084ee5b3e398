"""`--model RUN`, `--steps 0` and `--dim`."""

import json
import shutil

import numpy as np
import pytest
import torch

from fastmine.app.runs import storage
from fastmine.train import load_run


def write_people(path, people, seed=0, each=4):
    """A person's pattern depends on their number alone, and their images on the seed too."""
    faces = [np.random.default_rng(person).uniform(0, 255, (8, 8)) for person in people]
    images = np.random.default_rng(seed).normal(np.repeat(faces, each, 0), 20)
    np.savez(path, x=images.clip(0, 255).astype(np.uint8), y=np.repeat(people, each))
    return path


def overlap(cli, run, data):
    printed = cli("evaluate", run, data, "--json")
    figures = json.loads(printed[printed.index("{") :])
    return figures["seen_identities"], figures["seen_images"]


@pytest.fixture
def base(cli, tmp_path, monkeypatch, without_report):
    """It has seen all of people 0 to 19."""
    monkeypatch.chdir(tmp_path)
    options = ["--steps", 2, "--dim", 24, "--holdout", 0, "--loss", "arcface"]
    cli("train", write_people("old.npz", range(20)), "--out", "base", *options)
    return tmp_path / "base"


def test_training_goes_on_from_the_weights_and_knows_whom_they_saw(cli, base):
    data = write_people("new.npz", range(100, 130))
    gentle = ["--steps", 1, "--learning-rate", 1e-6, "--holdout", 5]
    assert "small-cnn from base" in cli("train", data, "--model", "base", "--out", "run", *gentle)
    for before, after in zip(*(load_run(x).parameters() for x in ("base", "run")), strict=True):
        assert 0 < (after - before).abs().max() < 1e-5
    assert load_run("run").embed(np.load(data)["x"]).shape == (120, 24)
    cli("train", write_people("third.npz", range(200, 204)), "--model", "run", "--out", "third")
    assert overlap(cli, "third", "old.npz") == (20, 80)
    assert overlap(cli, "third", data) == (25, 100)


def test_only_people_who_are_new_to_the_weights_are_held_out(cli, base):
    data = write_people("both.npz", range(28), seed=1)
    train = ["train", data, "--model", "base", "--steps", 1, "--out"]
    assert "7 identities that training never sees" in cli(*train, "run")
    assert overlap(cli, "run", data)[0] == 21
    assert "only 8 identities" in cli(*train, "no", "--holdout", 9, status=1)
    train[1] = write_people("known.npz", range(20), seed=1)
    assert "held-out images of the training identities" in cli(*train, "known")
    train[1] = "old.npz"
    assert "nothing is held out" in cli(*train, "same")


def test_it_resumes_exactly_without_the_run_that_it_began_from(cli, base):
    train = ["train", write_people("both.npz", range(28)), "--model", "base", "--out"]
    cli(*train, "run", "--steps", 2)
    shutil.copytree("run", "copy")
    cli(*train, "copy", "--steps", 4, "--resume")
    shutil.rmtree(base)
    cli(*train, "run", "--steps", 4, "--resume")
    torch.testing.assert_close(*(load_run(x).state_dict() for x in ("run", "copy")), rtol=0, atol=0)
    assert overlap(cli, "run", "both.npz")[0] == 21


@pytest.mark.parametrize("option", [("--dim", 32), ("--image-size", 16), ("--no-batch-norm",)])
def test_the_network_cannot_be_changed(cli, base, option):
    printed = cli("train", "old.npz", "--model", "base", "--out", "run", *option, status=1)
    assert "keeps its network" in printed and not (base.parent / "run").exists()


def test_no_steps_validate_a_run_again_on_all_who_are_new(cli, base):
    train = ["train", write_people("both.npz", range(28), seed=1), "--out", "run"]
    assert "32 images of 8 identities" in cli(*train, "--model", "base", "--steps", 0)
    assert storage.model_hash(base.parent / "run") == storage.model_hash(base)
    assert overlap(cli, "run", "both.npz") == (20, 0)
    assert "pass this run as --model" in cli(*train, "--resume", "--steps", 5, status=1)


def test_a_gallery_is_refused_where_the_same_weights_embed_otherwise(cli, base):
    cli("embed", base, "old.npz", "--out", "gallery.npz")
    cli("train", "old.npz", "--model", base, "--steps", 0, "--mirror", "--out", "run")
    search = ["search", "run", "gallery.npz", "old.npz", "--threshold", 1]
    assert "another model" in cli(*search, status=1)
