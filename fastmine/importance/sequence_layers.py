"""Finds recurrent and attention layers that take a batch's samples for the steps of a sequence."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.nn.utils.rnn import PackedSequence


class Sizes(NamedTuple):
    sequences: int = 0
    steps: int = 0  # of the longest


def sequence_layers(model: nn.Module) -> dict[nn.Module, str]:
    kinds = nn.RNNBase, nn.MultiheadAttention
    return {layer: name for name, layer in model.named_modules() if isinstance(layer, kinds)}


@contextlib.contextmanager
def sizes_given_to(layers: dict[nn.Module, str]) -> Iterator[dict[nn.Module, Sizes]]:
    found: dict[nn.Module, Sizes] = {}

    def note(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Attention mixes its keys, but keeps its queries apart.
        place, name = (0, "input") if isinstance(layer, nn.RNNBase) else (1, "key")
        new = _sizes(args[place] if place < len(args) else kwargs[name], layer.batch_first)
        old = found.get(layer, Sizes())
        found[layer] = Sizes(old.sequences + new.sequences, max(old.steps, new.steps))

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        yield found


def check_sequences(
    layers: dict[nn.Module, str], fewer: dict[nn.Module, Sizes], more: dict[nn.Module, Sizes]
) -> None:
    """A further sample must give a layer more sequences, not longer ones."""
    for layer, before in fewer.items():
        after = more.get(layer, before)
        if after.sequences == before.sequences and after.steps > before.steps:
            place = f"layer {layers[layer]!r}" if layers[layer] else "the model"
            raise ValueError(
                f"inputs is cut along its first axis, but {place} ({type(layer).__name__}, "
                f"batch_first={layer.batch_first}) takes that axis for time. Put the samples on "
                "the first axis, and pass batch_first=True or transpose them inside the model"
            )


def _sizes(given: Any, batch_first: bool) -> Sizes:
    if isinstance(given, PackedSequence):
        return Sizes(int(given.batch_sizes[0]), len(given.batch_sizes))
    if given.is_nested:
        return Sizes(given.size(0))
    if given.dim() == 2:
        return Sizes(1, len(given))
    first, second = given.shape[:2]
    return Sizes(first, second) if batch_first else Sizes(second, first)
