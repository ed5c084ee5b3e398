"""Index and mask work, written once for numpy and torch.

On the CPU numpy does it in a fraction of torch's time, on the same memory.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = Any  # a numpy array for a CPU tensor, and otherwise the tensor


def as_array(tensor: Tensor) -> Array:
    return tensor.numpy() if tensor.is_cpu else tensor


def as_tensors(*arrays: Array) -> tuple[Tensor, ...]:
    return arrays if isinstance(arrays[0], Tensor) else tuple(map(torch.from_numpy, arrays))


def library_of(array: Array) -> Any:
    return torch if isinstance(array, Tensor) else np


class Column:
    """An array that grows by doubling: `ops.joining.joined` for a length that is not known."""

    def __init__(self) -> None:
        self._room: Array = None
        self._size = 0

    def extend(self, part: Array) -> None:
        size = self._size + len(part)
        if self._room is None:
            self._room = part
        elif size > len(self._room):
            self._room = library_of(part).concatenate([self.values, part] * 2)
        else:
            self._room[self._size : size] = part
        self._size = size

    @property
    def values(self) -> Array:
        return self._room[: self._size]


def repeated(array: Array, times: Array) -> Array:
    return array.repeat_interleave(times) if isinstance(array, Tensor) else array.repeat(times)


def add_at(array: Array, places: Array, values: Array) -> None:
    """`array[places] += values`, where a place may come more than once."""
    if isinstance(array, Tensor):
        array.index_add_(0, places, values)
    else:
        np.add.at(array, places, values)


def true_entries(mask: Array) -> tuple[Array, Array]:
    """Their rows and columns, in row order. numpy searches one axis far faster than two."""
    (columns,) = library_of(mask).where(mask.reshape(-1))
    rows = columns // max(mask.shape[1], 1)
    columns -= rows * mask.shape[1]
    return rows, columns
