import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastmine.app.cli import main
from python_tests.systems import skip_without_torchrun

ROOT = Path(__file__).parents[2]


def write_faces(folder, people=8, each=6):
    """Each person is a coarse random pattern, and each of their images a noisy copy."""
    random = np.random.default_rng(0)
    for person in range(people):
        (folder / f"p{person}").mkdir(parents=True)
        face = random.uniform(0, 255, (4, 4)).repeat(4, 0).repeat(4, 1)
        for number in range(1, each + 1):
            pixels = random.normal(face, 50).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"p{person}" / f"p{person}_{number:04}.png")
    return folder


@pytest.fixture
def faces(tmp_path):
    return write_faces(tmp_path / "faces")


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, checks its exit status and returns all that it printed."""

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert (ended.value.code or 0) == status, printed.err
        return printed.err + printed.out

    return run


@pytest.fixture
def without_report(monkeypatch):
    """Drawing the report takes longer than a short run."""
    from fastmine.app.training import run

    def stop(*arguments):
        raise SystemExit

    monkeypatch.setattr(run, "write_results", stop)


@pytest.fixture
def torchrun():
    skip_without_torchrun()

    def run(*arguments):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", *map(str, arguments)]
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        environment = os.environ | loopback | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run(
            command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
