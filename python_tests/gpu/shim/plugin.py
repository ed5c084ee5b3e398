"""Makes backend="cuda" run on CPU tensors, through the real Python and bindings, on the shim.

`pytest -p python_tests.gpu.shim.plugin -k cuda` runs the whole suite that way.
"""

import contextlib
import ctypes
import functools
import importlib.util
from importlib.machinery import ExtensionFileLoader

import pytest

from fastmine.backends import cuda
from python_tests.gpu.shim import build


@functools.cache
def _kernels():
    loader = ExtensionFileLoader("shimmed.cuda", str(build.module()))
    module = importlib.util.module_from_spec(importlib.util.spec_from_loader(loader.name, loader))
    loader.exec_module(module)
    module.__file__ = loader.path
    return module


def variable(kind, name):
    """One of the shim's own, from fibers.cpp, as a ctypes value that can be read and set."""
    return kind.in_dll(ctypes.CDLL(_kernels().__file__), f"shim_{name}")


@contextlib.contextmanager
def shimmed():
    workspace, skips = cuda._workspace, variable(ctypes.c_bool, "skips_kernels")

    def poisoned(rows):
        return workspace(rows) if skips.value else workspace(rows).fill_(0xFF)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "_kernels", _kernels)
        patch.setattr(cuda, "_process_refusal", lambda: None)
        patch.setattr(cuda, "_device_refusal", lambda device: None)
        patch.setattr(cuda, "_workspace", poisoned)
        patch.setattr(cuda, "current_stream_handle", lambda index: 0)
        yield


def pytest_load_initial_conftests(early_config):
    # Before conftest.py asks which back ends there are.
    stack = contextlib.ExitStack()
    stack.enter_context(shimmed())
    early_config.add_cleanup(stack.close)
