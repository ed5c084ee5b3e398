"""Keeps a second derivative from passing as zero.

The kernels' gradients are plain numbers with no graph behind them. Under `create_graph` they are
tied to the inputs by a node that raises if anything is differentiated through it.
"""

from collections.abc import Callable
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


def without_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a kernel in a backward pass, where only `create_graph` leaves recording on."""
    return (torch.no_grad()(function) if torch.is_grad_enabled() else function)(*arguments)


def first_order_only(gradients: list[Any], *sources: Tensor | None) -> list[Tensor | None]:
    """`gradients`, which depend on `sources`, as a backward pass may return them."""
    if not torch.is_grad_enabled():
        return gradients
    return [None if g is None else _FirstOrderOnly.apply(g, *sources) for g in gradients]


def scaled(grad: Tensor, scale: Tensor, dtype: torch.dtype, in_place: bool) -> Tensor:
    """In one pass, which rounds to half precision only after any loss scale has been applied."""
    if grad.dtype is dtype:
        return grad.mul_(scale) if in_place else grad * scale
    return torch.mul(grad, scale, out=torch.empty_like(grad, dtype=dtype))
