"""The importance kernels of csrc/cpu/importance."""

from typing import Any

import torch
from torch import Tensor

from . import instruction_sets
from .importance import CANCELLED, Factor
from .protocol import working_type


def outer_product_norms(inputs: Factor, grads: Factor, gram: bool) -> Tensor:
    samples, groups = inputs.view.shape[:2]
    squares = inputs.view.new_empty(samples)
    tables = inputs.offsets(), grads.offsets()  # named, so that they outlive the call
    _kernel("outer_product_norms", squares)(
        torch.get_num_threads(),
        _fields(inputs.view, *tables[0]),
        _fields(grads.view, *tables[1]),
        samples,
        groups,
        inputs.length,
        gram,
        CANCELLED,
        squares.data_ptr(),
    )
    return squares


def classifier_scores(logits: Tensor, targets: Tensor) -> Tensor:
    logits = logits.to(working_type(logits))
    scores = logits.new_empty(logits.shape[0])
    _kernel("classifier_scores", scores)(
        torch.get_num_threads(),
        logits.data_ptr(),
        targets.data_ptr(),
        *logits.shape,
        scores.data_ptr(),
    )
    return scores


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` in float32, for non-empty tensors; only the bias must be contiguous."""
    out = rows.new_empty((*rows.shape[:-1], weight.shape[0]))
    left, right = Factor(rows[None, None], rows.dim() - 1), Factor(weight[None, None], 1)
    tables = left.offsets(), right.offsets()
    _kernel("linear", out)(
        torch.get_num_threads(),
        _fields(left.view, *tables[0]),
        left.length,
        _fields(right.view, *tables[1]),
        right.length,
        0 if bias is None else bias.data_ptr(),
        out.data_ptr(),
    )
    return out


def _kernel(name: str, result: Tensor) -> Any:
    suffix = "_double" if result.dtype is torch.float64 else "_float"
    return getattr(instruction_sets.kernels("importance"), name + suffix)


def _fields(view: Tensor, positions: Tensor, features: Tensor) -> tuple[int, ...]:
    tables = positions.data_ptr(), features.data_ptr()
    return view.data_ptr(), *view.stride()[:2], *tables, features.shape[0]
