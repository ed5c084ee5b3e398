"""The importance kernels of csrc/cpu/importance."""

import functools
from typing import Any

import torch
from torch import Tensor

from . import instruction_sets
from .codes import STORAGES
from .importance import CANCELLED, Factor, offset_table
from .protocol import working_like


class OuterProducts:
    """The layout of two factors, which serves any others that have their shapes and strides."""

    def __init__(self, inputs: Factor, grads: Factor, gram: bool) -> None:
        # The features' order changes no norm, so they are read as they lie in memory. The tables
        # are kept, as the fields point into them.
        sides = inputs.offsets(), grads.offsets()
        self._tables = [(positions, features.sort().values) for positions, features in sides]
        self._inputs = _fields(inputs.view.stride()[:2], *self._tables[0])
        self._grads = _fields(grads.view.stride()[:2], *self._tables[1])
        self._sizes = (*inputs.view.shape[:2], inputs.length, gram)

    def add_norms(self, squares: Tensor, inputs: Tensor, grads: Tensor, biased: bool) -> None:
        """The tensors start where the factors do. A bias is one more feature, of ones."""
        _kernel("add_outer_product_norms", squares)(
            torch.get_num_threads(),
            (inputs.data_ptr(), *self._inputs),
            (grads.data_ptr(), *self._grads),
            *self._sizes,
            biased,
            CANCELLED,
            squares.data_ptr(),
        )


def outer_product_norms(inputs: Factor, grads: Factor, gram: bool) -> Tensor:
    squares = inputs.view.new_zeros(len(inputs.view))
    OuterProducts(inputs, grads, gram).add_norms(squares, inputs.view, grads.view, biased=False)
    return squares


def add_scale_norms(
    squares: Tensor,
    inputs: Tensor,
    grads: Tensor,
    channels: int,
    groups: int,
    centred: bool,
    biased: bool,
    eps: float,
) -> None:
    """For a normalisation layer whose tensors are contiguous, with the channels last."""
    samples = squares.shape[0]
    _kernel("add_scale_norms", squares)(
        torch.get_num_threads(),
        inputs.data_ptr(),
        grads.data_ptr(),
        *(samples, inputs.numel() // (samples * channels), channels),
        *(groups, centred, biased, eps),
        squares.data_ptr(),
    )


def classifier_scores(logits: Tensor, targets: Tensor) -> Tensor:
    return scores_and_validity(logits, targets)[0]


def scores_and_validity(logits: Tensor, targets: Tensor) -> tuple[Tensor, bool]:
    """`classifier_scores`, and whether every target was a class or ignored."""
    rows, classes = logits.shape
    scores = working_like(logits).new_empty(rows)
    return scores, instruction_sets.kernels("importance").classifier_scores(
        torch.get_num_threads(),
        STORAGES[logits.dtype],
        logits.data_ptr(),
        targets.data_ptr(),
        rows,
        classes,
        scores.data_ptr(),
    )


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> Tensor:
    """`F.linear` of non-empty tensors, or `rows @ weight`; only the bias must be contiguous."""
    shape, step = rows.shape, -1 if transposed else 1
    left, count, _left_tables = _matrix(shape, rows.stride())
    right, outputs, _right_tables = _matrix(weight.shape[::step], weight.stride()[::step])
    out = rows.new_empty((*shape[:-1], outputs))
    _kernel("linear", out)(
        torch.get_num_threads(),
        (rows.data_ptr(), *left),
        count,
        (weight.data_ptr(), *right),
        outputs,
        0 if bias is None else bias.data_ptr(),
        out.data_ptr(),
    )
    return out


@functools.lru_cache(maxsize=256)
def _matrix(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Any, int, list[Tensor]]:
    """The fields of a matrix whose features are the last axis, its height, and their tables."""
    cpu = torch.device("cpu")
    tables = [
        offset_table(shape[part], strides[part], cpu) for part in (slice(-1), slice(-1, None))
    ]
    return _fields((0, 0), *tables), len(tables[0]), tables


def _kernel(name: str, result: Tensor) -> Any:
    suffix = "_double" if result.dtype is torch.float64 else "_float"
    return getattr(instruction_sets.kernels("importance"), name + suffix)


def _fields(strides: tuple[int, ...], positions: Tensor, features: Tensor) -> tuple[int, ...]:
    return *strides, positions.data_ptr(), features.data_ptr(), features.shape[0]
