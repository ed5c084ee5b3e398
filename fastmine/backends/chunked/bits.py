"""Roundings that are written on a float's bits, since a compiler may drop a cast there and back."""

import torch
from torch import Tensor

_INTEGER = {torch.float32: torch.int32, torch.float64: torch.int64}
DIGITS = {torch.float16: 11, torch.float32: 24, torch.float64: 53}


def leading_bits(x: Tensor, count: int) -> Tensor:
    """The nearest numbers that have `count` significant bits."""
    last = 1 << (DIGITS[x.dtype] - count)
    return ((x.view(_INTEGER[x.dtype]) + last // 2) & -last).view(x.dtype)


def power_of_two(x: Tensor) -> Tensor:
    """The largest up to each x, and at least the smallest normal number."""
    x = x.clamp(min=torch.finfo(x.dtype).tiny)
    return (x.view(_INTEGER[x.dtype]) & -(1 << (DIGITS[x.dtype] - 1))).view(x.dtype)
