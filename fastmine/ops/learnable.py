"""Options that may be numbers or tensors, such as a margin or a temperature."""

from typing import Any

import torch
from torch import Tensor

from ..arguments.values import check_number, check_tensor
from .recording import is_traced


def learnable(name: str, value: Any, kind: str = "not negative") -> Any:
    """A checked number, or a checked scalar tensor of at least single precision."""
    if not isinstance(value, Tensor):
        return check_number(name, value, kind)
    if value.is_meta:  # a module that is being built, and has no values yet
        return value
    check_tensor(name, value)
    if value.numel() != 1 or not value.is_floating_point():
        raise TypeError(
            f"{name} must be a number or a tensor of one float, "
            f"not {value.dtype} of shape {tuple(value.shape)}"
        )
    scalar = value.reshape(()).to(torch.promote_types(value.dtype, torch.float32))
    if is_traced():
        return _checked(scalar, name, kind)
    check_number(name, scalar.item(), kind)
    return scalar


@torch.library.custom_op("fastmine::checked", mutates_args=())
def _checked(value: Tensor, name: str, kind: str) -> Tensor:
    """A compiled graph can look at a value only inside an operator."""
    check_number(name, value.item(), kind)
    return value.clone()


_checked.register_fake(lambda value, name, kind: torch.empty_like(value))
_checked.register_autograd(lambda ctx, upstream: (upstream, None, None))
