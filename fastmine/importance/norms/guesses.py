"""Checks the tracker's guesses: when the samples change places, their rows must go with them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..inputs import check_model, run_model, take_rows
from ..replay import devices_of, random_state_kept
from .draws import SameDraws
from .layout import ChannelsLast
from .taps import Taps
from .tracker import Guess, Tracker, Trust
from .trials import agree
from .watcher import Watcher

# These never move a row, but in training they make it depend on chance or on the others.
_UNSTEADY = (nn.modules.batchnorm._BatchNorm, nn.MultiheadAttention, nn.RNNBase)
_TOLERANCE = 1e-3


def guesses_hold(model: nn.Module, inputs: Any, samples: int, trust: Trust) -> bool:
    """Runs the model on the batch, and on a shuffled one that has a row more.

    That row changes any statistic of the batch, and some models take only one size. What is then
    still in doubt is tried on two other orders of the batch itself.
    """
    in_order, draws = torch.arange(samples, device="cpu"), SameDraws()

    def guesses(rows: Tensor) -> list[Guess]:
        tracker = Tracker(batch := take_rows(inputs, rows), len(rows), trust)
        taps = Taps(model, check_model(model), len(rows))
        draws.rows = None if rows is in_order else rows
        try:
            with Watcher(tracker, taps, False, ChannelsLast(allowed=False)), draws:
                run_model(model, batch)
        except Exception:
            return []
        return tracker.guesses

    with random_state_kept(devices_of(model)), _steady(model):
        expected = guesses(in_order)
        if not expected or any(need is Trust.MIXED and _alike(rows) for rows, need in expected):
            return False
        order = torch.randperm(samples, generator=torch.Generator().manual_seed(0), device="cpu")
        cycle = order.roll(1)[order.argsort()]  # no row stays in its place
        longer = torch.cat([cycle, cycle[-1:]])
        doubted = _not_found(expected, longer, guesses(longer))
        # Equal rows fit any order, and two rows that were exchanged fit both of theirs.
        if not doubted or samples == 2 or any(_alike(guess.rows) for guess in doubted):
            return not doubted
        # These two generate every order, so no other arrangement of the rows fits both.
        exchanged = torch.cat([in_order[:2].flip(0), in_order[2:]])
        orders = (in_order.roll(1), exchanged)
        return not any(_not_found(doubted, rows, guesses(rows)) for rows in orders)


def _not_found(expected: list[Guess], rows: Tensor, found: list[Guess]) -> list[Guess]:
    """A side of another batch's size can cause more guesses, so the search skips mismatches."""
    start, missing = 0, []
    for guess in expected:
        wanted, places = guess.rows[rows], range(start, len(found))
        place = next((at for at in places if agree(wanted, found[at].rows, _TOLERANCE)), None)
        if place is None:
            missing.append(guess)
        else:
            start = place + 1
    return missing


def _alike(rows: Tensor) -> bool:
    return agree(rows, rows[:1].expand_as(rows), _TOLERANCE)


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
