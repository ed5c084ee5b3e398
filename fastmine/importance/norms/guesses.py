"""Checks the tracker's guesses: a sample's row must be the same in another batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..inputs import check_model, run_model, take_rows
from ..replay import devices_of, random_state_kept
from .layout import ChannelsLast
from .taps import Taps
from .tracker import Tracker, Trust
from .trials import agree
from .watcher import Watcher

# These never move a row, but in training they make it depend on chance or on the others.
_UNSTEADY = (
    nn.modules.dropout._DropoutNd,
    nn.modules.batchnorm._BatchNorm,
    nn.MultiheadAttention,
    nn.RNNBase,
)


def guesses_hold(model: nn.Module, inputs: Any, samples: int, trust: Trust) -> bool:
    """Runs the model on the batch, and on a shuffled one that has a row more."""
    order = torch.randperm(samples, generator=torch.Generator().manual_seed(0), device="cpu")
    rows = torch.cat([order, order[-1:]])
    with random_state_kept(devices_of(model)), _steady(model):
        expected = _guesses(model, inputs, samples, trust)
        try:
            found = iter(_guesses(model, take_rows(inputs, rows), len(rows), trust))
        except Exception:  # the model is tied to its batch's size
            return False
    # A side of that other size can cause more guesses, so the search goes on past a mismatch.
    return all(any(agree(first[rows], second, 1e-3) for second in found) for first in expected)


def _guesses(model: nn.Module, inputs: Any, samples: int, trust: Trust) -> list[Tensor]:
    tracker = Tracker(inputs, samples, trust)
    with Watcher(
        tracker, Taps(model, check_model(model), samples), False, ChannelsLast(allowed=False)
    ):
        run_model(model, inputs)
    return tracker.guesses


@contextlib.contextmanager
def _steady(model: nn.Module) -> Iterator[None]:
    layers = [layer for layer in model.modules() if isinstance(layer, _UNSTEADY) and layer.training]
    for layer in layers:
        layer.training = False
    try:
        yield
    finally:
        for layer in layers:
            layer.training = True
