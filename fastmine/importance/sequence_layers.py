"""Finds recurrent and attention layers that take a batch's samples for the steps of a sequence."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

_WITH_A_LAYOUT = ("RNN", "GRU", "LSTM", "MultiheadAttention")


class Sizes(NamedTuple):
    sequences: int = 0
    steps: int = 0  # of the longest


def sequence_layers(model: nn.Module) -> dict[nn.Module, str]:
    for name, layer in model.named_modules():
        if not isinstance(layer, torch.jit.ScriptModule):
            continue
        # Tracing drops a layer's attributes, and keeps only the name of its class.
        if not getattr(layer, "batch_first", layer.original_name not in _WITH_A_LAYOUT):
            raise ValueError(
                f"TorchScript hides whether {_place(name)} takes the samples for time. Script it "
                "with batch_first=True, or neither script nor trace it"
            )
    kinds = nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention
    return {layer: name for name, layer in model.named_modules() if isinstance(layer, kinds)}


@contextlib.contextmanager
def sizes_given_to(layers: dict[nn.Module, str]) -> Iterator[dict[nn.Module, Sizes]]:
    found: dict[nn.Module, Sizes] = {}

    def note(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Attention mixes its keys, but keeps its queries apart.
        place, name = (1, "key") if isinstance(layer, nn.MultiheadAttention) else (0, "input")
        given, old = args[place] if place < len(args) else kwargs[name], found.get(layer, Sizes())
        if not isinstance(layer, nn.RNNCellBase):
            new = _sizes(given, layer.batch_first)
            found[layer] = Sizes(old.sequences + new.sequences, max(old.steps, new.steps))
        elif (rows := given.shape[:-1].numel()) > 1:  # a loop over the samples gives a cell one
            found[layer] = Sizes(max(old.sequences, rows), old.steps + 1)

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
            raise ValueError(
                f"inputs is cut along its first axis, but {_place(layers[layer])} "
                f"({type(layer).__name__}) takes that axis for time. Put the samples on the first "
                "axis, and pass batch_first=True or transpose them inside the model"
            )


def _place(name: str) -> str:
    return f"layer {name!r}" if name else "the model"


def _sizes(given: Any, batch_first: bool) -> Sizes:
    if isinstance(given, PackedSequence):
        return Sizes(int(given.batch_sizes[0]), len(given.batch_sizes))
    if given.is_nested:
        return Sizes(given.size(0))
    if given.dim() == 2:
        return Sizes(1, len(given))
    first, second = given.shape[:2]
    return Sizes(first, second) if batch_first else Sizes(second, first)
