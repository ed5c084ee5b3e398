"""Applies the rules that need whole rows of the distance matrix, a stripe of anchors at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..protocol import PairRule, Progress, Rule, TripletRule
from .launch import in_steps
from .ledger import Ledger
from .matrix import add_pulls, fill_distances
from .ranks import Scratch, pick_semihard, weigh_band
from .space import Side, Space
from .stripe import Stripe, weigh_pairs
from .visits import charge_visited, list_visited

# Entries in a stripe. Each takes 17 bytes, and up to 20 more for ranks and picks.
STRIPE_ENTRIES = 3_300_000
_HEIGHT_STEP = 32


class Measured(NamedTuple):
    rows: slice
    anchors: Side
    stripe: Stripe

    def shape(self) -> tuple[Stripe, int, int]:
        """The first arguments of a kernel over the stripe."""
        return self.stripe, len(self.anchors.norms), self.stripe.distances.shape[1]

    def part(self, values: Tensor | None) -> Tensor | None:
        return None if values is None else values[self.rows]


def stripes(
    space: Space, side: Side, progress: Progress | None = None, wait: bool = True, share: int = 1
) -> Iterator[Measured]:
    """Measures `side` against the references, in one buffer of 1/`share` of the usual size."""
    points, count = side.points, len(side.norms)
    height = STRIPE_ENTRIES // (share * space.ref_count)
    height = count if count <= height else max(height // _HEIGHT_STEP, 1) * _HEIGHT_STEP
    shape = min(height, count), space.ref_count
    kinds = points.new_empty(shape, dtype=torch.int8)
    stripe = Stripe(points.new_empty(shape), kinds, points.new_empty(shape))
    for rows in in_steps(points, height, progress, wait):
        anchors = side.take(rows)
        fill_distances(space, anchors, stripe.distances, kinds)
        yield Measured(rows, anchors, stripe)


def charge(ledger: Ledger, rule: Rule, wait: bool = False) -> None:
    """Adds the costs of a pair rule, or of semi-hard or band mining, to the ledger."""
    space = ledger.space
    share = 2 if isinstance(rule, TripletRule) and rule.swap else 1  # swap takes two stripes
    for measured in stripes(space, space.anchors, wait=wait, share=share):
        count = len(measured.anchors.norms)
        books = *measured.shape(), ledger.sums[measured.rows], measured.part(ledger.anchor_weights)
        if isinstance(rule, PairRule):
            weigh_pairs[(weigh_pairs.blocks(count),)](*books, *rule)
        elif rule.mining == "band" and not (rule.soft or rule.swap):
            limits = rule.margin, math.nextafter(rule.margin, -math.inf), rule.low, rule.high
            weigh_band[(weigh_band.blocks(count),)](*books, _scratch(measured.stripe), *limits)
        else:
            _visit(ledger, rule, measured, books)
        _add_pulls(ledger, measured, ledger.pulls)


def _scratch(stripe: Stripe) -> Scratch:
    like = stripe.distances
    return Scratch(torch.empty_like(like), torch.empty_like(like, dtype=torch.int64))


def _add_pulls(ledger: Ledger, measured: Measured, pulls: Tensor | None) -> None:
    distances, _, weights = measured.stripe
    targets = measured.part(pulls), ledger.ref_pulls
    add_pulls(ledger.space, measured.anchors, distances, weights, *targets)


def _mining(
    space: Space, rule: TripletRule, measured: Measured
) -> tuple[Tensor | None, float, float]:
    """What tells a visiting kernel which triplets are mined."""
    picks = None
    if rule.mining == "semihard":
        picks = torch.empty_like(measured.stripe.kinds, dtype=torch.int32)
        grid = (pick_semihard.blocks(len(measured.anchors.norms)),)
        pick_semihard[grid](*measured.shape(), _scratch(measured.stripe), picks, space.index_mask)
    return picks, rule.low, rule.high


def _visit(
    ledger: Ledger, rule: TripletRule, measured: Measured, books: tuple[object, ...]
) -> None:
    space, mining = ledger.space, _mining(ledger.space, rule, measured)
    grid = (charge_visited.blocks(len(measured.anchors.norms)),)
    cost = _rounder(ledger), rule.margin, int(rule.soft)
    measured.stripe.weights.zero_()
    if not rule.swap:
        charge_visited[grid](*books, *mining, None, 0, space.ref_count, *cost)
        return
    for rivals in stripes(space, space.refs, wait=False, share=2):
        rivals.stripe.weights.zero_()
        positives = rivals.stripe, rivals.rows.start, rivals.rows.stop
        charge_visited[grid](*books, *mining, *positives, *cost)
        _add_pulls(ledger, rivals, ledger.ref_pulls)


def _rounder(ledger: Ledger) -> Tensor | None:
    """For determinism: a number so large that every sum of weights is exact in its last place."""
    if not torch.are_deterministic_algorithms_enabled():
        return None
    weights, terms = ledger.anchor_weights, max(ledger.space.count, ledger.space.ref_count)
    return 4 * terms * (ledger.sums.new_ones(()) if weights is None else weights.abs().amax())


def fill_listing(
    space: Space, rule: TripletRule, offsets: Tensor, triplets: Tensor, progress: Progress | None
) -> None:
    """Writes each anchor's triplets from its offset onward."""
    for measured in stripes(space, space.anchors, progress):
        grid = (list_visited.blocks(len(measured.anchors.norms)),)
        listing = measured.rows.start, offsets, triplets, triplets.shape[1]
        list_visited[grid](*measured.shape(), *_mining(space, rule, measured), *listing)
