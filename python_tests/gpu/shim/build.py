"""Compiles the CUDA sources for the CPU. Each result is kept under a digest of what went in."""

import hashlib
import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import pybind11
import pytest

from python_tests.systems import COMPILER, HAS_COMPILER

SHIM = Path(__file__).parent.resolve()
ROOT = SHIM.parents[2]
KERNELS = ROOT / "csrc" / "cuda"
SANITIZERS = {
    "thread": ["-fsanitize=thread"],
    "address": ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
}
_FLAGS = ["-std=c++20", "-fPIC", "-Wall", "-Wno-unknown-pragmas", "-Werror"]
_INCLUDES = [f"-I{SHIM}", f"-I{ROOT / 'csrc'}"]  # the shim's cuda/hardware.h comes first


def _make(inputs, flags, depends=()):
    if not HAS_COMPILER:
        pytest.skip("the CUDA shim needs Linux with g++")
    digest = hashlib.sha256(repr((COMPILER, inputs, flags)).encode())
    for path in sorted({*inputs, *depends}):
        digest.update(path.read_bytes())
    target = ROOT / "build" / "shim" / (digest.hexdigest()[:20] + (".o" if "-c" in flags else ""))
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            subprocess.run([COMPILER, *flags, *inputs, "-o", f"{folder}/new"], check=True)
            os.replace(f"{folder}/new", target)
    return target


def _compile(source, *flags):
    headers = [*SHIM.rglob("*.h"), *KERNELS.glob("*.h"), *(ROOT / "csrc" / "common").glob("*.h")]
    if source.suffix == ".cu":
        headers += KERNELS.glob("*.cuh")
    return _make([source], [*_FLAGS, *_INCLUDES, *flags, "-c", "-x", "c++"], headers)


def _objects(*flags):
    kernels = [_compile(source, *flags) for source in sorted(KERNELS.glob("*.cu"))]
    # Control-flow protection would object to the jumps between stacks.
    return [*kernels, _compile(SHIM / "fibers.cpp", "-O2", "-fcf-protection=none")]


def module():
    """The real bindings over the shimmed kernels."""
    includes = [
        f"-isystem{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))
    ]
    # As csrc/cuda/CMakeLists.txt builds them, since the host's time is measured on these.
    flags = "-O1", "-DNDEBUG", "-fvisibility=hidden"
    bindings = _compile(KERNELS / "bindings.cpp", *flags, *includes)
    return _make([bindings, *_objects("-O1")], ["-shared"])


def driver(sanitizer):
    flags = ["-O1", "-g1", *SANITIZERS[sanitizer]]
    return _make([_compile(SHIM / "driver.cpp"), *_objects(*flags)], flags)
