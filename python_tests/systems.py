"""Marks for the tests that some systems cannot run. Each names what is lacking."""

import os
import shutil
import sys

import pytest

WINDOWS = sys.platform == "win32"
COMPILER = os.environ.get("CXX", "g++")
HAS_COMPILER = not WINDOWS and shutil.which(COMPILER) is not None


def windows_lacks(what):
    return pytest.mark.skipif(WINDOWS, reason=f"Windows has no {what}")


def skip_without_torchrun():
    if WINDOWS:
        pytest.skip("torch for Windows has no libuv, which torchrun needs")
