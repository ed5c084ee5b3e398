"""The Triton back end: every primitive of `protocol.Backend`, on a GPU or in the interpreter."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..protocol import Batch, LossResult, Pick, Progress, Reduction, Rule, TripletRule
from . import listed, rules
from .keys import distances_of, indices_of
from .launch import on_device
from .ledger import MINED, Ledger
from .matrix import add_pulls, fill_distances
from .scan import HARDEST
from .search import extreme_keys, neighbour_keys
from .space import Space


def loss(
    batch: Batch,
    rule: Rule,
    reduction: Reduction,
    grad: bool,
    ref_grad: bool,
    anchor_weights: Tensor | None,
) -> LossResult:
    with on_device(batch.rows):
        space = Space(batch)
        hard = batch.listed is None and isinstance(rule, TripletRule) and rule.mining == "hard"
        # Mined first, so that the ledger can reuse the sieve's memory.
        items = extreme_keys(space, HARDEST) if hard else batch.listed
        ledger = Ledger(space, grad, ref_grad, anchor_weights)
        if items is None:
            rules.charge(ledger, rule)
        else:
            listed.charge(ledger, rule, items, picked=hard)
        return ledger.result(reduction)


def extremes(batch: Batch, positive: Pick, negative: Pick, progress: Progress | None) -> Tensor:
    with on_device(batch.rows):
        space = Space(batch)
        keys = extreme_keys(space, (positive, negative), progress, wait=True)
        finite = space.anchors.norms.isfinite().all() & space.refs.norms.isfinite().all()
        return torch.where(finite, indices_of(keys, space.index_mask), -1)


def list_triplets(
    batch: Batch, rule: TripletRule, allocate: Callable[[int], Tensor], progress: Progress | None
) -> Tensor:
    with on_device(batch.rows):
        space = Space(batch)
        ledger = Ledger(space, grad=False, ref_grad=False)
        rules.charge(ledger, rule._replace(soft=False, swap=False), wait=True)
        counts = ledger.sums[:, MINED.value].long()
        triplets = allocate(int(counts.sum()))
        rules.fill_listing(space, rule, counts.cumsum(0) - counts, triplets, progress)
        return triplets


def nearest(batch: Batch, k: int, progress: Progress | None) -> tuple[Tensor, Tensor]:
    with on_device(batch.rows):
        root = batch.metric == "euclidean"
        space = Space(batch._replace(metric="squared") if root else batch)
        keys = neighbour_keys(space, k, progress)
        found = distances_of(keys, space.index_mask)
        return (found.sqrt_() if root else found).to(space.dtype), keys & space.index_mask


def distances(batch: Batch) -> Tensor:
    with on_device(batch.rows):
        space = Space(batch)
        matrix = batch.rows.new_empty((space.count, space.ref_count), dtype=space.dtype)
        fill_distances(space, space.anchors, matrix, None)
        return matrix


def distances_gradient(
    batch: Batch, distances: Tensor, upstream: Tensor, ref_grad: bool = False
) -> tuple[Tensor, Tensor | None]:
    with on_device(batch.rows):
        space = Space(batch)
        ledger = Ledger(space, grad=True, ref_grad=ref_grad)
        add_pulls(space, space.anchors, distances, upstream, ledger.pulls, ledger.ref_pulls)
        for_rows, for_refs, _ = ledger.gradients()
        assert for_rows is not None
        return for_rows, for_refs
