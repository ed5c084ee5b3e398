"""Which compiler the build takes, and which kernels the result chooses."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import setuptools
import torch

from fastmine.backends.cpu import instruction_sets
from python_tests.systems import HAS_COMPILER, windows_lacks

SETUP = Path(__file__).parents[1] / "setup.py"


@pytest.fixture
def set_up(monkeypatch):
    """Runs setup.py with these variables, and returns its names and its arguments to setup()."""

    def run(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        arguments = {}
        monkeypatch.setattr(setuptools, "setup", arguments.update)
        return runpy.run_path(str(SETUP)) | arguments

    return run


@pytest.mark.skipif(not HAS_COMPILER, reason="needs a C++ compiler")
def test_a_good_compiler_is_used_and_zig_is_not_fetched(set_up):
    found = set_up()
    assert found["setup_requires"] == [] and "FASTMINE_ZIG" not in found["compiler_settings"]()


@windows_lacks("shell scripts")
def test_a_compiler_that_fails_is_passed_over(set_up, tmp_path):
    (tmp_path / "c++").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "c++").chmod(0o755)
    found = set_up(PATH=tmp_path, CXX="")
    assert found["setup_requires"] == [found["ZIG"]]


def test_without_any_compiler_the_message_names_the_cure(set_up, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    found = set_up(PATH=tmp_path, CXX="")
    assert found["setup_requires"] == [found["ZIG"]]
    with pytest.raises(SystemExit, match='pip install "ziglang'):
        found["compiler_settings"]()

    found = set_up(FASTMINE_PLATFORM="linux-s390x")
    assert found["setup_requires"] == []
    with pytest.raises(SystemExit, match=r"(?s)linux-s390x.*install GCC"):
        found["compiler_settings"]()


def test_when_zig_fails_the_message_names_another_way(set_up, tmp_path, monkeypatch):
    (tmp_path / "ziglang.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    found = set_up(CXX="zig")
    monkeypatch.setattr(subprocess, "run", lambda command: subprocess.CompletedProcess(command, 1))
    build = found["CMakeBuild"](setuptools.Distribution())
    build.ensure_finalized()
    with pytest.raises(SystemExit, match=r"did not build.*\n.*GCC"):
        build.run()


def test_the_kernels_use_as_much_of_the_processor_as_torch_does():
    torchs = torch.backends.cpu.get_cpu_capability().lower()
    ours = [name for name in instruction_sets.supported() if name in ("avx2", "avx512")]
    assert ours == {"avx2": ["avx2"], "avx512": ["avx2", "avx512"]}.get(torchs, [])
