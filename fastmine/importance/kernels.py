"""Finds the importance kernels of a back end."""

import functools
import importlib
from typing import Any

from torch import Tensor

from ..backends.importance import ImportanceBackend
from ..ops.prepare import plain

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


def readable(tensor: Tensor) -> Tensor:
    """`plain`, for kernels that take any strides."""
    return tensor if has_memory(tensor) else plain(tensor.clone())


def has_memory(tensor: Tensor) -> bool:
    # A slice of a tensor with no memory has its offset for an address.
    start = tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()
    return start > 0 and not tensor.is_neg()
