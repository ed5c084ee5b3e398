"""Decides between the kernels and the other library's own code, and remembers which ran."""

import numbers
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..arguments.values import FLOAT_TYPES
from ..ops.dispatch import float64_device
from ..torch_private import func_transform_is_running


class Path(NamedTuple):
    """How a call was served."""

    fused: bool  # by fastmine's kernels, rather than by the original class
    reason: str


FUSED = Path(True, "every option has a kernel")


class Unfusable(Exception):
    """Sends a call to the original class. The message says why."""


class ReportsPath:
    """Gives a drop-in `last_path`, and keeps it from ignoring what a subclass redefines."""

    last_path: Path | None = None  # None before the first call
    _bypassed: ClassVar[tuple[str, ...]] = ()  # the original's methods that the kernels replace
    _redefined: ClassVar[str | None] = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        ours = ("fastmine.", "pytorch_metric_learning.", "sentence_transformers.")
        for owner in cls.__mro__:
            names = [name for name in cls._bypassed if name in vars(owner)]
            if names and not owner.__module__.startswith(ours):
                cls._redefined = f"{owner.__name__} redefines {names[0]}"

    def _took(self, path: Path) -> None:
        # nn.Module's own __setattr__ would take a tenth of a small batch's time.
        self.__dict__["last_path"] = path

    def _require_fusable(self, *matrices: Any) -> None:
        if self._redefined:
            raise Unfusable(self._redefined)
        if func_transform_is_running():
            raise Unfusable("a torch.func transform is running")
        for rows in matrices:
            if not isinstance(rows, Tensor) or rows.dim() != 2 or rows.dtype not in FLOAT_TYPES:
                raise Unfusable("the embeddings are not a matrix of floats")
            if rows.layout is not torch.strided:
                raise Unfusable("the embeddings are sparse")
            if rows.is_meta:
                raise Unfusable("the embeddings are on the meta device, which holds no values")


def plain_number(name: str, value: Any) -> float:
    """A finite option as a float. A tensor may want a gradient, which only the original gives."""
    if type(value) is float or isinstance(value, numbers.Real):
        if value - value == 0:
            return float(value)
        raise Unfusable(f"{name} is {value}")
    raise Unfusable(f"{name} is a {type(value).__name__}, not a plain number")


def parsed(parse: Callable[..., Any], *options: Any, **named: Any) -> Any:
    """Checks options as fastmine's own losses do. What those refuse is left to the original."""
    try:
        return parse(*options, **named)
    except (TypeError, ValueError) as error:
        raise Unfusable(f"for the kernel, {error}") from None


def keep_nan(loss: Tensor, *sides: Tensor | None) -> Tensor:
    """NaN if any row is not finite. The reducers drop NaN terms, but not their NaN gradients."""
    for rows in sides:
        if rows is not None:
            loss = loss + (rows.detach() * 0).sum().to(loss.dtype)
    return loss


def label_bits(labels: Tensor) -> Tensor:
    """Integers that are equal where these labels are; the other libraries take float labels."""
    if labels.isnan().any():
        raise Unfusable("a label is NaN, which differs even from itself")
    wide = labels.detach().to(float64_device(labels.device)).double()
    return (wide + 0.0).view(torch.int64).to(labels.device)  # adding 0 turns −0 into 0
