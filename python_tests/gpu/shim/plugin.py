"""Makes backend="cuda" run on CPU tensors, through the real Python and bindings, on the shim.

`pytest -p python_tests.gpu.shim.plugin -k cuda` runs the whole suite that way.
"""

import contextlib
import functools
import importlib.util
from importlib.machinery import ExtensionFileLoader

import pytest
import torch

from fastmine.backends import cuda
from fastmine.importance import classifier
from fastmine.ops import dispatch
from python_tests.gpu.shim import build


@functools.cache
def _kernels():
    loader = ExtensionFileLoader("shimmed.cuda", str(build.module()))
    module = importlib.util.module_from_spec(importlib.util.spec_from_loader(loader.name, loader))
    loader.exec_module(module)
    return module


@contextlib.contextmanager
def shimmed():
    resolve, absence, workspace = dispatch.resolve, dispatch._absence, cuda._workspace
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "_kernels", _kernels)
        patch.setattr(cuda, "_device_lack", lambda device: None)
        patch.setattr(cuda, "_workspace", lambda *sizes: workspace(*sizes).fill_(0xFF))
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
        patch.setattr(dispatch, "_absence", lambda name: None if name == "cuda" else absence(name))
        for module in (dispatch, classifier):
            patch.setattr(module, "resolve", lambda n, on: n if n == "cuda" else resolve(n, on))
        yield


def pytest_load_initial_conftests(early_config):
    # Before conftest.py asks which back ends there are.
    stack = contextlib.ExitStack()
    stack.enter_context(shimmed())
    early_config.add_cleanup(stack.close)
