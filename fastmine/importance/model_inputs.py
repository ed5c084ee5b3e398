"""How a batch of inputs is counted, cut and given to a model.

Inputs may be nested in tuples, mappings and dataclasses. Each leaf is either a setting that all the
samples share, such as a string or a number, or has one row per sample. A list is such a leaf: its
items are the samples.
"""

import contextlib
import enum
import inspect
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .nested import Path, describe, leaves, leaves_with_paths, map_leaves

_SETTINGS = (type(None), str, bytes, numbers.Number, enum.Enum, torch.dtype, torch.device)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def is_setting(leaf: Any) -> bool:
    """Whether this leaf is one value, which cannot hold a row for each sample."""
    return isinstance(leaf, _SETTINGS) or getattr(leaf, "ndim", None) == 0


def parts_of(inputs: Any) -> Iterable[Any]:
    """The leaves that have one row per sample."""
    return [leaf for leaf in leaves(inputs, lists=False) if not is_setting(leaf)]


def count_rows(inputs: Any, name: str = "inputs") -> int:
    places: dict[int, str] = {}
    for path, leaf in leaves_with_paths(inputs, lists=False):
        if is_setting(leaf):
            continue
        if not (hasattr(leaf, "__len__") and hasattr(leaf, "__getitem__")):
            raise TypeError(
                f"{describe(name, path)} must have a row per sample, or be a string, a number or "
                f"None, not {type(leaf).__name__}"
            )
        places.setdefault(len(leaf), describe(name, path))
    if len(places) > 1:
        found = " and ".join(f"{place} has {count}" for count, place in places.items())
        raise ValueError(f"the parts of {name} must have equally many rows, but {found}")
    if not any(places):
        raise ValueError(f"{name} has no rows")
    if all(map(_may_be_collated, parts_of(inputs))):
        raise ValueError(
            f"{next(iter(places.values()))} is a list of tensors with equally many rows, so its "
            "items could be the samples, or the parts of a batch as a DataLoader gives them. Use "
            "torch.stack for samples, and a tuple for parts"
        )
    count = next(iter(places))
    for path, values in _tuples_of_settings(inputs).items():
        if path and values == count:
            raise ValueError(
                f"{describe(name, path)} is a tuple of {count} plain values, which could be one "
                "for each sample, as a DataLoader gives strings, or a setting that they share. Use "
                "a list for samples; give a setting to the model beforehand"
            )
    return count


def _tuples_of_settings(inputs: Any) -> Counter[Path]:
    """How many strings or numbers each tuple holds."""
    paths = [path for path, leaf in leaves_with_paths(inputs, lists=False) if is_setting(leaf)]
    return Counter(path[:-1] for path in paths if path and isinstance(path[-1], int))


def _may_be_collated(part: Any) -> bool:
    """Whether a list would also be a valid batch if it were a tuple."""
    inner = [leaf for leaf in leaves(part) if not is_setting(leaf)] if type(part) is list else []
    return all(isinstance(leaf, Tensor) for leaf in inner) and len(set(map(len, inner))) == 1


def take_rows(inputs: Any, rows: Tensor) -> Any:
    def take(leaf: Any) -> Any:
        if is_setting(leaf):
            return leaf
        if isinstance(leaf, list):
            return [leaf[row] for row in rows.tolist()]
        if isinstance(leaf, np.ndarray):
            return leaf[rows.numpy()]  # NumPy would read a tensor of one element as a number
        if type(leaf) is Tensor and leaf.is_cpu and leaf.is_contiguous():
            return leaf.index_select(0, rows)  # several times as fast as indexing
        return leaf[rows]

    return map_leaves(take, inputs, lists=False)


class _Groups:
    """A part of the inputs in which each sample has `size` neighbouring rows."""

    def __init__(self, part: Any, size: int) -> None:
        self._part, self._size = part, size

    def __len__(self) -> int:
        return len(self._part) // self._size

    def __getitem__(self, samples: Tensor) -> Any:
        rows = samples[:, None] * self._size + torch.arange(self._size)
        return take_rows(self._part, rows.flatten())


def in_groups(inputs: Any, size: int) -> Any:
    """The inputs, with a part that is `size` times as long as the shortest indexed by sample."""
    lengths = {id(part): len(part) for part in parts_of(inputs) if isinstance(part, Sized)}
    fewest, most = min(lengths.values(), default=0), max(lengths.values(), default=0)
    if not 0 < fewest < most or most % fewest:
        return inputs
    if most != size * fewest:
        raise ValueError(
            f"the parts of inputs have {fewest} and {most} rows. If each sample has "
            f"{most // fewest} neighbouring rows in the longer, pass group_size={most // fewest}"
        )
    return map_leaves(
        lambda leaf: _Groups(leaf, size) if lengths.get(id(leaf)) == most else leaf,
        inputs,
        lists=False,
    )


def run_model(model: Callable[..., Any], inputs: Any) -> Any:
    """A tuple is the positional arguments, a mapping the keywords, and anything else the one."""
    if isinstance(inputs, tuple):
        return model(*inputs)
    if isinstance(inputs, Mapping) and not _takes_whole(model, inputs):
        return model(**inputs)
    return model(inputs)


def _takes_whole(model: Callable[..., Any], inputs: Mapping[str, Any]) -> bool:
    """Whether the model needs one argument that no key names, as a `SentenceTransformer` does."""
    if isinstance(model, torch.jit.ScriptModule):  # it has no Python signature
        return False
    arguments = inspect.signature(getattr(model, "forward", model)).parameters.values()
    named = [argument for argument in arguments if argument.kind is argument.POSITIONAL_OR_KEYWORD]
    children = list(model.children()) if isinstance(model, nn.Module) else []
    if not named and len(children) == 1:  # a wrapper, such as DistributedDataParallel
        return _takes_whole(children[0], inputs)
    needed = [argument.name for argument in named if argument.default is argument.empty]
    return len(needed) == 1 and needed[0] not in inputs


def check_model(model: Any) -> list[nn.Parameter]:
    """Returns the trainable parameters."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if not weights:
        raise ValueError("model has no parameter that requires a gradient")
    return weights


def batch_statistics_layers(model: nn.Module) -> list[str]:
    """The names of the layers that normalise by the statistics of their batch."""
    layers = ((name, m) for name, m in model.named_modules() if isinstance(m, _BATCH_NORMS))
    return [name for name, layer in layers if layer.training or layer.running_mean is None]


def check_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"loss_fn must return a tensor with one element, not {found}")
    if not loss.requires_grad:
        raise ValueError("the result of loss_fn has no gradient with respect to the model's output")
    return loss


def unsynchronised(model: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Keeps `DistributedDataParallel` from averaging the gradients of this pass."""
    return getattr(model, "no_sync", contextlib.nullcontext)()
