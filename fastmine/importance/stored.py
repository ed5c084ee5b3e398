"""Keeps a loss from using what a model or its hooks have stored, which is only one chunk's."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..ops.graph import graph_of
from ..torch_private import next_node_number, number_of_node
from .model_inputs import check_loss
from .outputs import identical

_STORED = (
    "loss_fn uses a tensor that the model or a hook stored as it ran, such as an activation or an "
    "auxiliary loss, and so is one chunk's. Return it from the model, with one row per sample"
)


class StoredTensors(TorchFunctionMode):
    """One with a gradient shows in the loss's graph. One without is new, or has new values."""

    def __init__(self) -> None:
        super().__init__()
        self._nodes = range(next_node_number(), 0)
        self._alive: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def noted(self, model: nn.Module) -> Iterator[None]:
        """Notes the tensors that this block leaves anywhere, and those of the model it changes."""
        copies = [(tensor, tensor.detach().clone()) for tensor in _held_by(model)]
        # While the collector rests, every new object stays in its youngest generation.
        collecting = gc.isenabled()
        gc.disable()
        try:
            gc.collect(0)  # which empties it
            yield
            self._alive.update(_youngest_tensors())
        finally:
            if collecting:
                gc.enable()
        self._alive.update({id(now): now for now, old in copies if not identical(now, old)})

    def close(self) -> None:
        """Marks the end of the last chunk."""
        self._nodes = range(self._nodes.start, next_node_number())

    def checked_loss(self, loss_fn: Callable[[Any], Tensor], output: Any) -> Tensor:
        with self if self._alive else contextlib.nullcontext():
            loss = check_loss(loss_fn(output))
        if any(number_of_node(node) in self._nodes for node in graph_of([loss])):
            raise ValueError(_STORED)
        return loss

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            for value in (*args, *(kwargs or {}).values()):
                items = value if type(value) in (list, tuple) else [value]
                if any(id(item) in self._alive for item in items):
                    raise ValueError(_STORED)
        return func(*args, **kwargs or {})


def _held_by(model: nn.Module) -> Iterator[Tensor]:
    """Buffers and attributes, but not the state of torch's layers, which a loss may run too."""
    for module in model.modules():
        if not (type(module).__module__.startswith("torch.") or hasattr(module, "running_mean")):
            for held in (*module.buffers(recurse=False), *vars(module).values()):
                if type(held) is Tensor and held.layout == torch.strided and not held.is_nested:
                    yield held


def _youngest_tensors() -> dict[int, Tensor]:
    # `isinstance` would wake any lazy proxy.
    return {id(item): item for item in gc.get_objects(0) if issubclass(type(item), Tensor)}
