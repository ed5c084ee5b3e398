"""Tells whether a layer's first axis follows the samples, or only happens to be as long."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .inputs import parts_of, run_model, take_rows
from .layers import RULES
from .replay import random_state_kept

_FEATURES_LAST = (F.linear, F.layer_norm, F.rms_norm)
_REORDERING = {Tensor.__getitem__} | {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("flip", "roll", "index_select", "gather", "take_along_dim")
}


def is_in_doubt(func: Any, layer_input: Tensor, model_inputs: Any) -> bool:
    """Whether a second axis is as long as the first, or the input may not come from the samples."""
    samples, *others = layer_input.shape
    if func is not F.embedding:
        del others[-1 if func in _FEATURES_LAST else 0]
    given = (_base(part) for part in parts_of(model_inputs) if isinstance(part, Tensor))
    # A table of positions, for one, is neither given nor made by an earlier layer.
    traced = layer_input.requires_grad or any(_base(layer_input) is part for part in given)
    return samples > 1 and (samples in others or not traced)


def reorders(func: Any, args: tuple[Any, ...], kwargs: Any, output: Any, samples: int) -> bool:
    """Whether this call permuted the samples, as sorting by length does."""
    if func in (torch.cat, torch.concat, torch.concatenate) and args:
        return _joins_out_of_order(args[0], output, samples)
    if func not in _REORDERING or not args or "out" in kwargs or output._base is not None:
        return False
    source = args[0]
    if not source.shape[:1] == output.shape[:1] == (samples,) or output.numel() == 0:
        return False
    rows = torch.arange(samples, device=source.device)
    numbered = rows.view(-1, *[1] * (source.dim() - 1)).expand(source.shape)
    order = func(numbered, *args[1:], **kwargs).reshape(samples, -1)[:, 0]
    return not torch.equal(order, rows) and torch.equal(order.sort().values, rows)


def _joins_out_of_order(parts: Any, output: Tensor, samples: int) -> bool:
    """Whether the batch was put together from slices of one tensor, other than in their order."""
    if output.shape[:1] != (samples,) or any(len(part) == samples for part in parts):
        return False
    offsets = [part.storage_offset() for part in parts]
    return all(_base(part) is _base(parts[0]) for part in parts) and offsets != sorted(offsets)


def following_the_samples(model: nn.Module, inputs: Any, samples: int) -> set[int]:
    """The ids of the parameters whose layers' first axis follows a batch of another size."""
    rows = torch.arange(3 if samples == 2 else 2) % samples
    with torch.no_grad(), random_state_kept(model):
        batch = take_rows(inputs, rows)
        with _FirstAxes() as seen:
            run_model(model, batch)
    return {weight for weight, lengths in seen.lengths.items() if lengths == {len(rows)}}


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


class _FirstAxes(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.lengths: dict[int, set[int]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in RULES:
            shape = (args[0] if args else kwargs["input"]).shape
            for value in (*args, *kwargs.values()):
                if isinstance(value, nn.Parameter):
                    self.lengths.setdefault(id(value), set()).update(shape[:1])
        return func(*args, **kwargs)
