"""Saves what a forward pass reads and changes, so that the pass can be run again unnoticed."""

import contextlib
import copy
import pickle
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..ops import random_state

# A buffer goes by its module and name, and torch's generator by its device.
State = dict[Any, Tensor]
_PYTHON_AND_NUMPY = "generators"
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
# Every module has these tables. FSDP exchanges the parameters in one, and that must not be undone.
_TORCHS_OWN = frozenset(vars(nn.Module()))


class History:
    """The default generators, and a model's buffers, numbers and generators, at some moments."""

    def __init__(self, model: nn.Module, moments: int) -> None:
        self._modules, self._moments = list(model.modules()), moments
        devices = {weight.device for weight in model.parameters()}
        self._generators = {_PYTHON_AND_NUMPY, torch.device("cpu"), *devices}
        self._copies: dict[Any, list[Any]] = defaultdict(lambda: [None] * moments)
        self._spare: dict[Any, list[Tensor]] = {}
        self.changed: set[Any] = set()
        self._owned = [
            (vars(module), name)
            for module in self._modules
            for name, value in vars(module).items()
            if isinstance(value, (int, float, *_GENERATORS))
            and value is not torch.default_generator
        ]
        self._attributes: list[list[Any]] = []

    def record(self) -> None:
        moment = len(self._attributes)
        self._attributes.append(_copied([owner.get(name) for owner, name in self._owned]))
        for place, first, now in zip(
            self._owned, self._attributes[0], self._attributes[-1], strict=True
        ):
            if isinstance(first, _GENERATORS) or (isinstance(now, int | float) and now != first):
                self.changed.add(place[1])
        for key, value in _read(self._generators, self._modules).items():
            copies = self._copies[key]
            last = copies[moment - 1]
            if moment == 0 or value.requires_grad or value.layout != torch.strided:
                copies[moment] = value.clone()
            elif last is not None and torch.equal(last, value):
                copies[moment] = last  # constant buffers can be large
            else:
                spare = self._spare.get(key)
                if not spare or (spare[0].shape, spare[0].dtype) != (value.shape, value.dtype):
                    # All the room is set aside at once, for the reason that `joined` gives.
                    spare = [torch.empty_like(value) for _ in range(moment, self._moments)]
                copies[moment], self._spare[key] = spare.pop().copy_(value), spare
            if moment > 0 and copies[moment] is not last:
                self.changed.add(key)

    @contextlib.contextmanager
    def rewound(self, moment: int | None = None) -> Iterator[None]:
        """Goes back to a moment, or to the last. What the model changes meanwhile is undone."""
        moment = len(self._attributes) - 1 if moment is None else moment
        # These hold what a module leaves on itself, such as a statistic or a list of them.
        holders: list[Any] = [vars(module) for module in self._modules]
        holders += [
            held
            for own in holders
            for name, held in own.items()
            if type(held) in (list, dict) and name not in _TORCHS_OWN
        ]
        contents = [holder.copy() for holder in holders]
        has_ended = moment + 1 < len(self._attributes)
        generators = self._generators & self.changed if has_ended else self._generators
        present = _read(generators, self._modules)
        past = {key: self._copies[key][moment] for key in present if key in self._copies}
        _write({key: None if kept is None else kept.clone() for key, kept in past.items()})
        for (owner, name), value in zip(
            self._owned, _copied(self._attributes[moment]), strict=True
        ):
            owner[name] = value
        try:
            yield
        finally:
            _write(present)
            for holder, content in zip(holders, contents, strict=True):
                holder.clear()
                (holder.extend if type(holder) is list else holder.update)(content)


@contextlib.contextmanager
def running_statistics_kept(model: nn.Module) -> Iterator[None]:
    """For a forward pass that only measures, and so should leave no trace."""
    originals = _buffers(module for module in model.modules() if module.training)
    _write({key: buffer.clone() for key, buffer in originals.items()})
    try:
        yield
    finally:
        for (module, name), buffer in originals.items():
            # A cache that grew is no statistic, and its module may have noted the new size.
            if getattr(getattr(module, name), "shape", None) == buffer.shape:
                setattr(module, name, buffer)


def _copied(values: list[Any]) -> list[Any]:
    """Modules that share a generator share its copy too."""
    made: dict[int, Any] = {}
    return [copy.deepcopy(x, made) if isinstance(x, _GENERATORS) else x for x in values]


def _buffers(modules: Iterable[nn.Module]) -> State:
    return {
        (module, name): buffer
        for module in modules
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    }


def _read(generators: Iterable[Any], modules: Iterable[nn.Module]) -> State:
    state = _buffers(modules)
    for key in generators:
        if key == _PYTHON_AND_NUMPY:
            pickled = pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))
            # The padding gives every state the same length, and `pickle` ignores it.
            state[key] = torch.frombuffer(bytearray(pickled.ljust(8192)), dtype=torch.int64)
        else:
            state[key] = random_state.get_state(key)
    return state


def _write(state: dict[Any, Any]) -> None:
    for key, value in state.items():
        if isinstance(key, tuple):
            setattr(key[0], key[1], value)
        elif key == _PYTHON_AND_NUMPY:
            python, numpy = pickle.loads(value.numpy().tobytes())
            random.setstate(python)
            np.random.set_state(numpy)
        else:
            random_state.set_state(key, value)
