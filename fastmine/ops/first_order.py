"""Keeps a second derivative from passing as zero.

The kernels' gradients are plain numbers with no graph behind them. Under `create_graph` they are
tied to the inputs by a node that raises if anything is differentiated through it.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor


class _FirstOrderOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> NoReturn:
        raise RuntimeError("fastmine gives first derivatives only; a second one was asked for")


def first_order_only(gradient: Tensor | None, *sources: Tensor | None) -> Tensor | None:
    """`gradient`, which depends on `sources`, as a backward pass may return it."""
    if gradient is None or not torch.is_grad_enabled():
        return gradient
    return _FirstOrderOnly.apply(gradient, *sources)
