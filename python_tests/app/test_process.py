"""The command as a process: what it imports, how it ends, and what it does without memory."""

import subprocess
import sys

import numpy as np
import pytest

from fastmine.app.runs import storage
from python_tests.systems import WINDOWS

TRAINING_ONLY = {"matplotlib", "sklearn", "tensorboard", "torch._dynamo"}


def run(*arguments, **options):
    command = [sys.executable, "-X", "importtime", "-m", "fastmine", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    return done, {line.rpartition("| ")[2].strip() for line in done.stderr.splitlines()}


def test_help_does_not_load_torch():
    done, imported = run("train", "--help", check=True)
    assert "cropped" in done.stdout and "typer.main" in imported and "torch" not in imported


@pytest.mark.usefixtures("without_report")
def test_evaluate_imports_only_what_it_uses(cli, faces, tmp_path):
    cli("train", faces, "--out", tmp_path / "run", "--steps", 1)
    done, imported = run("evaluate", tmp_path / "run", faces, check=True)
    assert "MAP@R" in done.stdout and "torch" in imported and not imported & TRAINING_ONLY


def test_the_exit_status_survives():
    assert run("train", "--no-such-option")[0].returncode == 2


PRESSES_CTRL_C = """
import os, signal, sys, time
from fastmine.app import cli
from fastmine.app.training.trainer import Trainer

def step(trainer, batch, number, progress, step=Trainer.step):
    if number == 3:  # as from the keyboard, it reaches the loader processes too
        os.kill(0, signal.CTRL_C_EVENT if sys.platform == "win32" else signal.SIGINT)
        time.sleep(60)
    return step(trainer, batch, number, progress)

Trainer.step = step
signal.signal(signal.SIGINT, signal.default_int_handler)
cli.main()
"""


@pytest.mark.usefixtures("without_report")
def test_ctrl_c_ends_training_quietly_and_the_run_resumes(cli, faces, tmp_path):
    out = tmp_path / "run"
    train = ["train", faces, "--out", out, "--steps", "9", "--checkpoint-seconds", "0"]
    command = [sys.executable, "-c", PRESSES_CTRL_C, *train, "--workers", "1"]
    own_console = {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {}
    done = subprocess.run(
        command, capture_output=True, encoding="utf-8", start_new_session=True, **own_console
    )
    assert done.returncode == 130 and "Traceback" not in done.stderr, done.stderr
    assert "after step 3" in cli(*train, "--resume")
    assert storage.load_metadata(out)["step"] == 9


def test_a_program_that_runs_the_command_keeps_its_own_ending(tmp_path):
    program = """
import atexit, contextlib, runpy, sys
atexit.register(print, "handler")
file = open("notes.txt", "w")
file.write("unflushed")
with contextlib.suppress(SystemExit):
    runpy.run_module("fastmine", run_name="__main__")
sys.exit(7)
"""
    command = [sys.executable, "-c", program, "--help"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", cwd=tmp_path)
    assert done.returncode == 7 and done.stdout.endswith("handler\n")
    assert (tmp_path / "notes.txt").read_text() == "unflushed"


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_a_model_too_large_for_memory_is_refused_in_words(tmp_path):
    import resource

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))

    np.savez(tmp_path / "d.npz", x=np.zeros((4, 8, 8), np.uint8), y=[0, 0, 1, 1])
    options = ["--out", tmp_path / "run", "--model", "nn1", "--image-size", 1024]
    done, _ = run("train", tmp_path / "d.npz", *options, preexec_fn=cap)
    assert done.returncode == 1 and "out of memory" in done.stderr
    assert "Traceback" not in done.stderr and not (tmp_path / "run").exists()
