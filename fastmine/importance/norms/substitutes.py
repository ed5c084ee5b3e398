"""Faster forms of two of torch's functions, for the CPU passes that the norms ride on."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backends import importance_native
from ...ops.memory import has_memory, readable
from ..inputs import without_autocast
from .calls import in_checkpoint, replaced

_LEAST_WORK = 2**16  # below so many multiply-adds, torch's smaller overhead counts for more
_WIDE_VECTORS = torch.backends.cpu.get_cpu_capability() == "AVX512"


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on the CPU kernel's tiles, with no gradient for the parameters.

    With AVX-512 those tiles can be twice as fast as torch's matrix product. With narrower vectors
    torch's is already near the processor's peak, and is kept.
    """
    if _WIDE_VECTORS and _is_plain(input, weight, bias) and not in_checkpoint():
        return _Linear.apply(input, weight, bias)
    return F.linear(input, weight, bias)


def dot_product_attention(*args: Any, **kwargs: Any) -> Tensor:
    """In float32 for half-precision rows, whose backward pass is many times slower on a CPU."""
    query = args[0] if args else kwargs["query"]
    if query.itemsize > 2 or not query.is_cpu or in_checkpoint():
        return F.scaled_dot_product_attention(*args, **kwargs)
    args, kwargs = replaced((args, kwargs), lambda x: x.float() if x.is_floating_point() else x)
    with without_autocast(query.device):
        return F.scaled_dot_product_attention(*args, **kwargs).to(query.dtype)


def _is_plain(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    # A computed weight would have to pass a gradient on to the layers that made it.
    return (
        type(weight) is nn.Parameter
        and weight.dim() == 2
        and (dtype := weight.dtype) in (torch.float32, torch.float64)
        and type(input) in (Tensor, nn.Parameter)
        and _is_dense(input, dtype)
        and input.numel() * weight.shape[0] >= _LEAST_WORK
        and input.shape[-1:] == weight.shape[1:]
        and _is_dense(weight, dtype)
        and not torch.is_autocast_enabled("cpu")
        and (bias is None or _is_plain_bias(bias, weight))
    )


def _is_plain_bias(bias: Tensor, weight: Tensor) -> bool:
    fits = bias.shape == weight.shape[:1] and bias.is_contiguous()
    return fits and type(bias) is nn.Parameter and _is_dense(bias, weight.dtype)


def _is_dense(tensor: Tensor, dtype: torch.dtype) -> bool:
    dense = tensor.layout is torch.strided and not tensor.is_nested
    return dense and tensor.is_cpu and tensor.dtype is dtype and has_memory(tensor)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return importance_native.linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        (weight,) = ctx.saved_tensors
        return importance_native.linear(readable(grad), weight, None, transposed=True), None, None
