"""Loads the build of the CPU kernels that suits this processor."""

import contextlib
import ctypes
import functools
import importlib
import os
from collections.abc import Iterator
from typing import Any

from ...torch_private import extension_path


def supported() -> list[str]:
    """The instruction sets that this processor runs, slowest first."""
    return _load("portable", "metric").instruction_sets().split()


def chosen() -> str:
    return _forced[-1] if _forced else _default()


def kernels(module: str) -> Any:
    """The compiled module of that name, for the chosen instruction set."""
    return _load(chosen(), module)


@contextlib.contextmanager
def forced(name: str) -> Iterator[None]:
    """Makes the whole process use one instruction set, as FASTMINE_CPU=name does from the start."""
    _forced.append(_checked(name))
    try:
        yield
    finally:
        _forced.pop()


_forced: list[str] = []


@functools.cache
def _default() -> str:
    return _checked(os.environ.get("FASTMINE_CPU") or supported()[-1])


def _checked(name: str) -> str:
    if name not in supported():
        raise ValueError(f"FASTMINE_CPU is {name!r}; this processor runs {', '.join(supported())}")
    return name


@functools.cache
def _load(instruction_set: str, name: str) -> Any:
    module = importlib.import_module(f"fastmine._native.{instruction_set}.{name}")
    return with_torchs_threads(module)


def with_torchs_threads(module: Any) -> Any:
    # The kernels do not link to torch, so one build serves every release of it.
    parallel_for = ctypes.CDLL(extension_path()).torch_parallel_for
    module.use_threads(ctypes.cast(parallel_for, ctypes.c_void_p).value)
    return module
