"""How a batch of inputs is counted, cut and given to a model.

A tuple is the model's positional arguments, and a mapping is its keyword arguments. Anything else
is its one argument.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def parts_of(inputs: Any) -> Iterable[Any]:
    return inputs.values() if isinstance(inputs, Mapping) else _positional(inputs)


def count_rows(inputs: Any, name: str = "inputs") -> int:
    try:
        counts = sorted({len(part) for part in parts_of(inputs)})
    except TypeError as error:
        raise TypeError(
            f"{name} must have a row per sample, or be a tuple or dict of such; {error}"
        ) from error
    if len(counts) > 1:
        raise ValueError(f"the parts of {name} must have equally many rows, not {counts}")
    if not counts or counts[0] == 0:
        raise ValueError(f"{name} has no rows")
    return counts[0]


def take_rows(inputs: Any, rows: Tensor) -> Any:
    if isinstance(inputs, Mapping):
        return {name: take_rows(part, rows) for name, part in inputs.items()}
    if isinstance(inputs, tuple):
        return tuple(take_rows(part, rows) for part in inputs)
    if isinstance(inputs, list):
        return [inputs[row] for row in rows.tolist()]
    if type(inputs) is Tensor and inputs.is_cpu and inputs.is_contiguous():
        return inputs.index_select(0, rows)  # several times as fast as indexing
    return inputs[rows]


def run_model(model: Callable[..., Any], inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, Mapping) else model(*_positional(inputs))


def check_model(model: Any) -> list[nn.Parameter]:
    """Returns the trainable parameters."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise ValueError("model has no parameter that requires a gradient")
    return weights


def check_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"loss_fn must return a tensor with one element, not {found}")
    if not loss.requires_grad:
        raise ValueError("the result of loss_fn has no gradient with respect to the model's output")
    return loss


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """For a backward pass, which follows the types of the forward one."""
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def unsynchronised(model: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Keeps `DistributedDataParallel` from averaging the gradients of this pass."""
    return getattr(model, "no_sync", contextlib.nullcontext)()


def _positional(inputs: Any) -> tuple[Any, ...]:
    return inputs if isinstance(inputs, tuple) else (inputs,)
