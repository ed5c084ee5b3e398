"""Embeds a batch in chunks without a graph, in such a way that any chunk can be run again."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.joining import joined
from .inputs import run_model, take_rows

Buffers = dict[nn.Module, dict[str, Tensor]]


class State(NamedTuple):
    """What a forward pass reads and changes, apart from its inputs and the parameters."""

    random: dict[torch.device, Tensor]
    buffers: Buffers


class ChunkedForward:
    def __init__(self, model: nn.Module, inputs: Any, count: int, chunk_size: int) -> None:
        self._model, self._inputs, self._devices = model, inputs, devices_of(model)
        self.chunks = torch.arange(count).split(chunk_size)
        buffered = [module for module in model.modules() if module._buffers]
        self._embed_chunks(buffered, narrow=True)
        start, end = self.states[0], _random_state(self._devices)
        self._drew_random_numbers = any(not torch.equal(start.random[on], end[on]) for on in end)
        if late := [module for module in _changed(start.buffers) if module not in self._stateful]:
            with rewound(start):  # a buffer that looked constant moved in a later chunk
                self._embed_chunks(self._stateful + late, narrow=False)

    @torch.no_grad()
    def _embed_chunks(self, stateful: list[nn.Module], narrow: bool) -> None:
        self._stateful = stateful
        self.states = [self._present()]

        def outputs() -> Iterator[Tensor]:
            yield self.embed(self.chunks[0])
            if narrow:  # constant buffers can be large, so stop copying them
                self._stateful = _changed(self.states[0].buffers)
            # The states' room is set aside at once, for the reason that `joined` gives.
            self.states += [self._present() for _ in self.chunks[1:]]
            for rows, state in zip(self.chunks[1:], self.states[1:], strict=True):
                random, buffers = self._present()
                _overwrite(state.random, random)
                for module, copies in buffers.items():
                    _overwrite(state.buffers[module], copies)
                yield self.embed(rows)

        self.embeddings = joined(outputs(), sum(map(len, self.chunks)))

    def _present(self) -> State:
        return State(_random_state(self._devices), _copies(self._stateful))

    def embed(self, rows: Tensor) -> Tensor:
        output = run_model(self._model, take_rows(self._inputs, rows))
        if not isinstance(output, Tensor) or not output.is_floating_point():
            found = output.dtype if isinstance(output, Tensor) else type(output).__name__
            raise TypeError(f"model must return one tensor of floats, not {found}")
        if output.shape[:1] != rows.shape:
            raise ValueError(f"model returned shape {tuple(output.shape)} for {len(rows)} rows")
        return output

    def rows_are_independent(self) -> bool:
        """Whether a row gives the same embedding in any company, so that rows can be regrouped."""
        batch_statistics = any(
            isinstance(module, nn.modules.batchnorm._BatchNorm)
            and (module.training or module.running_mean is None)
            for module in self._model.modules()
        )
        if batch_statistics or self._stateful or self._drew_random_numbers:
            return False
        # Any other layer that mixes rows shows when a few of them run without the rest.
        rows = torch.tensor([len(self.embeddings) - 1, 0, 0])
        with torch.no_grad():
            return self.reproduces(self.embed(rows), rows)

    def reproduces(self, output: Tensor, rows: Tensor, regrouped: bool = False) -> bool:
        """Whether `output` is what these rows gave at first, up to rounding."""
        first, kind = take_rows(self.embeddings, rows), output.device.type
        if output.shape != first.shape:
            return False
        if torch.equal(output, first):
            return True
        rounding = torch.finfo(output.dtype).eps
        if torch.is_autocast_enabled(kind):
            rounding = max(rounding, torch.finfo(torch.get_autocast_dtype(kind)).eps)
        if kind != "cpu":  # tensor cores round float32 to half precision's ten bits
            rounding = max(rounding, torch.finfo(torch.float16).eps)
        if regrouped:  # other shapes round otherwise, and the model may lower its own precision
            rounding = torch.finfo(torch.bfloat16).eps
        error = (output.detach() - first).float().norm()
        return not bool(error > rounding**0.5 * first.float().norm())


@contextlib.contextmanager
def rewound(state: State) -> Iterator[None]:
    """Puts a model in an earlier state. What it changes meanwhile is thrown away."""
    buffers = {module: _buffers(module) for module in state.buffers}
    present = State(_random_state(state.random), buffers)
    _install(state)
    try:
        yield
    finally:
        _install(present)


@contextlib.contextmanager
def running_statistics_kept(model: nn.Module) -> Iterator[None]:
    """For a forward pass that only measures, and so should leave no trace."""
    layers = [layer for layer in model.modules() if layer.training and layer._buffers]
    originals = {layer: _buffers(layer) for layer in layers}
    _install(State({}, _copies(layers)))
    try:
        yield
    finally:
        for layer, buffers in originals.items():
            for name, buffer in buffers.items():
                # A cache that grew is no statistic, and its layer may have noted the new size.
                if getattr(layer._buffers.get(name), "shape", None) == buffer.shape:
                    layer._buffers[name] = buffer


def random_state_kept(devices: set[torch.device]) -> contextlib.AbstractContextManager[None]:
    return rewound(State(_random_state(devices), {}))


def devices_of(model: nn.Module) -> set[torch.device]:
    return {torch.device("cpu")} | {weight.device for weight in model.parameters()}


def _random_state(devices: Iterable[torch.device]) -> dict[torch.device, Tensor]:
    return {
        device: torch.get_rng_state()
        if device.type == "cpu"
        else torch.get_device_module(device).get_rng_state(device)
        for device in devices
    }


def _copies(modules: Iterable[nn.Module]) -> Buffers:
    return {
        module: {name: buffer.clone() for name, buffer in _buffers(module).items()}
        for module in modules
    }


def _overwrite(kept: dict[Any, Tensor], fresh: dict[Any, Tensor]) -> None:
    """Makes `kept` equal to `fresh`, in its own memory where that fits."""
    rooms = kept.copy()
    kept.clear()
    for key, value in fresh.items():
        room = rooms.get(key, value)
        forms = [(tensor.shape, tensor.dtype, tensor.device) for tensor in (room, value)]
        kept[key] = room.copy_(value) if forms[0] == forms[1] else value


def _buffers(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_buffers(recurse=False))


def _changed(before: Buffers) -> list[nn.Module]:
    return [
        module
        for module, copies in before.items()
        if any(not torch.equal(copy, module.get_buffer(name)) for name, copy in copies.items())
    ]


def _install(state: State) -> None:
    for device, numbers in state.random.items():
        if device.type == "cpu":
            torch.set_rng_state(numbers)
        else:
            torch.get_device_module(device).set_rng_state(numbers, device)
    for module, buffers in state.buffers.items():
        module._buffers.update(buffers)
