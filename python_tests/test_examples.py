"""Every example runs, and those that train get better."""

import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from python_tests.systems import skip_without_torchrun

ROOT = Path(__file__).parents[1]
# These take a path, and get made-up data below, or in python_tests/distributed.
ON_REAL_DATA = {"banking77_data", "false_negatives", "banking77", "omniglot", "torchrun_omniglot"}
EXAMPLES = sorted(p for p in (ROOT / "examples").glob("*.py") if p.stem not in ON_REAL_DATA)
IN_A_NEW_PROCESS = {"plain_loop", "torchrun_loop"}
TRAINING = {
    "memory_bank",
    "plain_loop",
    "pytorch_metric_learning_loop",
    "sentence_transformers_trainer",
}


def launcher(example):
    if not example.stem.startswith("torchrun"):
        return []
    skip_without_torchrun()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return ["-m", "torch.distributed.run", *options]


def arguments(example, folder):
    if example.stem != "hard_negatives":
        return []
    wordings = {"lost": "I lost my {} number {}", "fee": "Why does {} {} cost extra?"}
    lines = [
        f"{wording.format(thing, number)},{intent} {thing}"
        for intent, wording in wordings.items()
        for thing in ("card", "phone", "account")
        for number in range(8)
    ]
    (folder / "intents.csv").write_text("\n".join(["text,category", *lines]))
    return ["intents.csv"]


def run_alone(example):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *launcher(example), example]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def run_here(monkeypatch, capsys):
    """Runs an example in this process, which has already paid for the imports."""

    def run(name, *arguments):
        path = str(ROOT / "examples" / f"{name}.py")
        monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
        monkeypatch.syspath_prepend(ROOT / "examples")
        runpy.run_path(path, run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_runs(example, tmp_path, monkeypatch, run_here):
    monkeypatch.chdir(tmp_path)
    if example.stem in IN_A_NEW_PROCESS:
        out = run_alone(example)
    else:
        out = run_here(example.stem, *arguments(example, tmp_path))
    assert out.strip() and "fused=False" not in out
    if example.stem in TRAINING:
        before, after = re.findall(r"([\d.]+) before, ([\d.]+) after", out)[0]
        assert float(after) >= max(float(before) + 0.05, 0.85)
    if example.stem == "torchrun_loop":
        first, *_, last = map(float, re.findall(r"loss ([\d.]+)", out))
        assert last < first / 10


def test_banking77_trains_alike_with_both_classes(run_here, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import Tokenizer, models, pre_tokenizers

    # One word of five tells the intent.
    random = np.random.default_rng(0)
    for split in ("train", "test"):
        rows = [
            f"w{intent} {' '.join(f'w{n}' for n in random.integers(8, 40, 4))},intent{intent}"
            for intent in list(range(8)) * 40
        ]
        (tmp_path / f"{split}.csv").write_text("\n".join(["text,category", *rows]))
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(40)}, "w39"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    weights = 1e-4 * torch.randn(40, 16, generator=torch.Generator().manual_seed(0))
    SentenceTransformer(modules=[StaticEmbedding(tokenizer, weights)]).save(
        str(tmp_path / "model"), create_model_card=False
    )

    out = run_here("banking77", tmp_path, "--model", tmp_path / "model", "--steps", 10)
    before, theirs, ours = map(float, re.findall(r"accuracy ([\d.]+)%", out))
    assert ours == theirs > before + 10 and "fused=True" in out
    assert float(re.findall(r"differ by at most (\S+)", out)[0]) < 1e-4

    out = run_here("false_negatives", tmp_path, "--model", tmp_path / "model", "--steps", 10)
    plain, masked = map(float, re.findall(r"mean loss ([\d.]+)", out))
    assert masked < plain and float(re.findall(r"([\d.]+)% on the test", out)[1]) > before + 10


@pytest.mark.parametrize("form", ["folders", "npz"])
def test_omniglot_learns_with_each_loss(run_here, tmp_path, form):
    # A character is a patch of coarse blocks at the top. Below it, each drawing has its own.
    random, arrays = np.random.default_rng(0), {}
    for split, folder in (("train", "images_background"), ("test", "images_evaluation")):
        blocks = random.integers(2, size=(20, 4, 7, 7), dtype=np.uint8)
        blocks[:, :, :3] = blocks[:, :1, :3]
        images = 255 * blocks.reshape(80, 7, 7).repeat(4, 1).repeat(4, 2)
        arrays |= {f"{split}_images": images, f"{split}_labels": np.arange(80) // 4}
        for i, image in enumerate(images):
            path = tmp_path / folder / "alphabet" / f"character{i // 4:02}" / f"{i}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(255 - image).resize((105, 105)).convert("1").save(path)
    np.savez(tmp_path / "omniglot.npz", **arrays)

    data = tmp_path / "omniglot.npz" if form == "npz" else tmp_path
    steps = 15 if form == "npz" else 1
    found = re.findall(r"(\w+): ([\d.]+)%", run_here("omniglot", data, "--steps", steps))
    accuracy = {name: float(value) for name, value in found}
    untrained = accuracy.pop("untrained")
    assert list(accuracy) == ["triplet", "SupCon", "ArcFace"] and untrained > 15  # chance is 5
    assert steps == 1 or min(accuracy.values()) > untrained + 5
