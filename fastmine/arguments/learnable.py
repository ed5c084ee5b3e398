"""Options that may be numbers or tensors, such as a margin or a temperature."""

from typing import Any

import torch
from torch import Tensor

from ..ops.recording import is_traced
from .values import RANGES, check_number, check_tensor

_LARGEST = torch.finfo(torch.float32).max


def learnable(
    name: str, value: Any, kind: str = "not negative", row_kind: str | None = None
) -> Any:
    """A checked number, or a checked tensor of at least single precision.

    The tensor is a scalar or, with a `row_kind`, may have a value for each row. On a GPU a value
    out of range becomes NaN, since looking at it would stall the host.
    """
    if not isinstance(value, Tensor):
        return check_number(name, value, kind)
    check_tensor(name, value)
    is_vector = row_kind is not None and value.dim() == 1
    kind = row_kind if row_kind and is_vector else kind
    if not (is_vector or value.numel() == 1) or not value.is_floating_point():
        choice = ", or of one for each row" if row_kind else ""
        raise TypeError(
            f"{name} must be a number or a tensor of one float{choice}, "
            f"not {value.dtype} of shape {tuple(value.shape)}"
        )
    value = (value if is_vector else value.reshape(())).to(
        torch.promote_types(value.dtype, torch.float32)
    )
    if not value.is_cpu:
        low, high, _ = RANGES[kind]
        is_valid = (
            value.isfinite() & (value >= max(low, -_LARGEST)) & (value <= min(high, _LARGEST))
        )
        return value * torch.where(is_valid, 1.0, torch.nan)
    if is_traced():
        return _checked(value, name, kind)
    _check_values(value, name, kind)
    return value


def _check_values(value: Tensor, name: str, kind: str) -> None:
    for extreme in value.detach().aminmax() if value.numel() else ():
        check_number(name, extreme.item(), kind)


@torch.library.custom_op("fastmine::checked", mutates_args=())
def _checked(value: Tensor, name: str, kind: str) -> Tensor:
    """A compiled graph can look at a value only inside an operator."""
    _check_values(value, name, kind)
    return value.clone()


_checked.register_fake(lambda value, name, kind: torch.empty_like(value))
_checked.register_autograd(lambda ctx, upstream: (upstream, None, None))
