"""Finds the importance kernels of a back end."""

import functools
import importlib
from typing import Any

from ..backends.importance import ImportanceBackend

_MODULES = {
    "cpu": "importance_native",
    "cuda": "cuda",
    "triton": "triton.importance",
    "reference": "importance_reference",
}


@functools.cache
def kernels(backend: str) -> ImportanceBackend:
    module: Any = importlib.import_module(f"fastmine.backends.{_MODULES[backend]}")
    return module
