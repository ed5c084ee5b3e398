"""NumPy arrays as tensors, for the functions that only read their rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Rows = Tensor | np.ndarray


class _Writable:
    """An array's memory, declared writable: torch has no read-only tensors, and would warn."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array  # keeps the memory alive
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def as_rows(name: str, rows: Any) -> Tensor:
    """A tensor as it is, or one on an array's own memory, which must never be written to."""
    if isinstance(rows, Tensor):
        return rows
    if not isinstance(rows, np.ndarray):
        raise TypeError(f"{name} must be a tensor or a NumPy array, not {type(rows).__name__}")
    if np.ma.is_masked(rows):
        raise ValueError(f"{name} has masked entries; fill them, or leave out their rows")
    if rows.dtype.char not in "efd":
        raise TypeError(f"{name} has dtype {rows.dtype}; use float64, float32 or float16")
    forwards = all(step >= 0 and step % rows.itemsize == 0 for step in rows.strides)
    if not (forwards and rows.dtype.isnative and rows.flags.aligned):  # torch shares no other
        rows = np.array(rows, rows.dtype.char, order="C")
    return torch.from_numpy(np.asarray(_Writable(rows)))


def is_in_memory(rows: Any) -> bool:
    """Whether torch or NumPy allocated the rows. Borrowed memory may be a file's."""
    if isinstance(rows, Tensor):
        return rows.untyped_storage().resizable()
    return rows.flags.owndata or (isinstance(rows.base, np.ndarray) and is_in_memory(rows.base))


def is_mapped(rows: Any) -> bool:
    """Whether an array may lie in a file. A plain view of a read-only map is still read-only."""
    return isinstance(rows, np.memmap) or (
        isinstance(rows, np.ndarray) and not rows.flags.writeable
    )
