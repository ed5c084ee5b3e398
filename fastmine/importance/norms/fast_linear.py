"""A linear layer that runs on the CPU kernel's tiles, and makes no gradient for its parameters.

With AVX-512 those tiles can be twice as fast as torch's matrix product. With narrower vectors
torch's is already near the processor's peak, and is kept.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backends import importance_native
from ...ops.memory import has_memory, readable
from .calls import in_checkpoint

_LEAST_WORK = 2**16  # below so many multiply-adds, torch's smaller overhead counts for more
_WIDE_VECTORS = torch.backends.cpu.get_cpu_capability() == "AVX512"


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, inside `per_sample_grad_norms`."""
    if _WIDE_VECTORS and _is_plain(input, weight, bias) and not in_checkpoint():
        return _Linear.apply(input, weight, bias)
    return F.linear(input, weight, bias)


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
        if torch.is_grad_enabled():  # the model itself is differentiating this layer
            return grad @ weight, None, None
        return importance_native.linear(readable(grad), weight, None, transposed=True), None, None
