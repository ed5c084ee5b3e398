"""The plain-torch back end: one anchor at a time, direct differences, float64.

Slow and easy to check. It is the oracle for the others, and serves devices that they do not.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .protocol import (
    Batch,
    LossResult,
    PairRule,
    Pick,
    Progress,
    Reduction,
    Rule,
    TripletRule,
    working_type,
)


class _Points:
    """One side of a batch in float64, and the gradient gathered for it."""

    def __init__(self, rows: Tensor, normalize: bool) -> None:
        self.dtype, self.normalize = working_type(rows), normalize
        self.values = rows.double()
        if normalize:
            # Dividing by the largest entry first keeps the squares in range.
            largest = self.values.abs().amax(1, keepdim=True)
            length = largest * (self.values * _reciprocal(largest)).norm(dim=1, keepdim=True)
            self.scale = _reciprocal(length)
            self.values = self.values * self.scale
        self.grad = torch.zeros_like(self.values)

    def input_gradient(self, factor: float = 1.0) -> Tensor:
        grad = self.grad
        if self.normalize:
            grad = (grad - self.values * (grad * self.values).sum(1, keepdim=True)) * self.scale
        return (grad * factor).to(self.dtype)


class _Space:
    """Distances from one point to all the references, and their gradients."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.anchors = _Points(batch.rows, batch.normalize)
        self.refs = self.anchors if batch.refs is None else _Points(batch.refs, batch.normalize)
        self.finite = bool(batch.rows.isfinite().all() and batch.references.isfinite().all())

    def distances(self, side: _Points, index: int) -> Tensor:
        if self.batch.metric == "dot":
            return -(self.refs.values * side.values[index]).sum(1)
        squared = (self.refs.values - side.values[index]).square().sum(1)
        return squared if self.batch.metric == "squared" else squared.sqrt()

    def add_gradient(self, side: _Points, index: int, weights: Tensor) -> None:
        """Adds the gradient of Σⱼ weights[j]·d(index, j)."""
        point, refs = side.values[index], self.refs.values
        if self.batch.metric == "dot":
            side.grad[index] -= weights @ refs
            self.refs.grad -= weights[:, None] * point
            return
        slope = 2.0 if self.batch.metric == "squared" else _reciprocal(self.distances(side, index))
        pulls = (weights * slope)[:, None] * (point - refs)
        side.grad[index] += pulls.sum(0)
        self.refs.grad -= pulls

    def each_anchor(self, progress: Progress | None = None) -> Iterator[tuple[int, Tensor]]:
        count = len(self.batch.rows)
        for anchor in range(count):
            yield anchor, self.distances(self.anchors, anchor)
            if progress:
                progress((anchor + 1) / count)

    def relatives(self, anchor: int) -> tuple[Tensor, Tensor]:
        """The indices of an anchor's positives and negatives; without labels, all are negative."""
        batch = self.batch
        other = torch.ones_like(self.refs.values[:, 0], dtype=torch.bool)
        if batch.refs is None:
            other[anchor] = False
        elif batch.self_indices is not None and batch.self_indices[anchor] >= 0:
            other[batch.self_indices[anchor]] = False
        ref_labels = batch.labels if batch.refs is None else batch.ref_labels
        if batch.labels is None or ref_labels is None:
            same = torch.zeros_like(other)
        elif batch.labels.dim() == 1:
            same = ref_labels == batch.labels[anchor]
        else:
            same = ((ref_labels & batch.labels[anchor]) != 0).any(1)
        return (same & other).nonzero()[:, 0], (~same & other).nonzero()[:, 0]


def _reciprocal(values: Tensor) -> Tensor:
    return torch.where(values == 0, 0, 1 / values)


def _mine(
    d: Tensor, positives: Tensor, negatives: Tensor, rule: TripletRule
) -> Iterator[tuple[int, Tensor]]:
    """One anchor's triplets, as each positive with its negatives."""
    if not len(positives) or not len(negatives):
        return
    to_negatives = d[negatives]
    if rule.mining == "hard":
        yield int(positives[d[positives].argmax()]), negatives[to_negatives.argmin(0, True)]
        return
    for positive in positives.tolist():
        g = to_negatives - d[positive]
        if rule.mining == "band":
            yield positive, negatives[(rule.low < g) & (g <= rule.high)]
        elif (g > 0).any():
            yield positive, negatives[to_negatives.where(g > 0, math.inf).argmin(0, True)]
        else:
            yield positive, negatives[to_negatives.argmax(0, True)]


class _Sums:
    """What the loss and the totals are made from."""

    def __init__(self, like: Tensor) -> None:
        self.costs = like.new_zeros(len(like))
        self.mined = self.active = self.left_out = 0
        self.distances, self.counts = [0.0, 0.0], [0, 0]  # of positives, of negatives

    def add_distances(self, side: int, values: Tensor) -> None:
        self.distances[side] += float(values.sum())
        self.counts[side] += len(values)


def _add_triplets(
    space: _Space, anchor: int, d: Tensor, rule: TripletRule, weight: float, sums: _Sums
) -> None:
    listed = space.batch.listed
    if listed is None:
        relatives = space.relatives(anchor)
        sums.left_out += min(map(len, relatives)) == 0
        triplets = _mine(d, *relatives, rule)
    else:
        own = listed[:, listed[0] == anchor]
        triplets = ((p, own[2, own[1] == p]) for p in own[1].unique().tolist())

    weights = torch.zeros_like(d)
    for positive, negatives in triplets:
        rival = (space.distances(space.refs, positive) if rule.swap else d)[negatives]
        swapped = rival < d[negatives]
        excess = rule.margin - (torch.minimum(rival, d[negatives]) - d[positive])
        costs = excess.logaddexp(excess.new_zeros(())) if rule.soft else excess.clamp(min=0)
        slopes = weight * (excess.sigmoid() if rule.soft else (excess > 0).double())
        weights[positive] += slopes.sum()
        weights.index_add_(0, negatives, -slopes * ~swapped)
        if rule.swap:
            rival_weights = torch.zeros_like(d).index_add_(0, negatives, -slopes * swapped)
            space.add_gradient(space.refs, positive, rival_weights)
        sums.costs[anchor] += costs.sum()
        sums.mined += len(negatives)
        sums.active += len(negatives) if rule.soft else int((excess > 0).sum())
        sums.add_distances(0, d[positive].expand(len(negatives)))
        sums.add_distances(1, d[negatives])
    space.add_gradient(space.anchors, anchor, weights)


def _add_pairs(
    space: _Space, anchor: int, d: Tensor, rule: PairRule, weight: float, sums: _Sums
) -> None:
    listed = space.batch.listed
    if listed is None:
        positives, negatives = space.relatives(anchor)
    else:
        _, others, same = listed[:, listed[0] == anchor]
        positives, negatives = others[same == 1], others[same == 0]

    weights = torch.zeros_like(d)
    sides = (
        (positives[d[positives] > rule.positives_beyond], 1, rule.positive_margin),
        (negatives[d[negatives] < rule.negatives_within], -1, rule.negative_margin),
    )
    for side, (mined, sign, margin) in enumerate(sides):
        excess = (sign * (d[mined] - margin)).clamp(min=0)
        slopes = 2 * excess if rule.power == 2 else (excess > 0).double()
        weights.index_add_(0, mined, weight * rule.weight * sign * slopes)
        sums.costs[anchor] += rule.weight * (excess**rule.power).sum()
        sums.mined += len(mined)
        sums.active += int((excess > 0).sum())
        sums.add_distances(side, d[mined])
    space.add_gradient(space.anchors, anchor, weights)


def loss(
    batch: Batch,
    rule: Rule,
    reduction: Reduction,
    grad: bool,
    ref_grad: bool,
    anchor_weights: Tensor | None,
) -> LossResult:
    space = _Space(batch)
    points = space.anchors.values
    sums = _Sums(points)
    for anchor, d in space.each_anchor() if space.finite else ():
        weight = 1.0 if anchor_weights is None else float(anchor_weights[anchor])
        if isinstance(rule, TripletRule):
            _add_triplets(space, anchor, d, rule, weight, sums)
        else:
            _add_pairs(space, anchor, d, rule, weight, sums)

    divisor = {"mean": sums.mined, "mean_active": sums.active}.get(reduction, 1)
    factor = 1 / max(divisor, 1) if space.finite else math.nan
    value = (sums.costs if reduction == "none" else sums.costs.sum()) * factor
    means = [t / max(count, 1) for t, count in zip(sums.distances, sums.counts, strict=True)]
    spread = float(points.var(0, correction=0).sum().sqrt()) if space.finite else math.nan
    gradient = space.anchors.input_gradient(factor) if grad else None
    return LossResult(
        value.to(space.anchors.dtype),
        points.new_tensor([sums.mined, sums.active, sums.left_out, *means, spread]),
        gradient,
        space.refs.input_gradient(factor) if ref_grad else None,
        None if gradient is None else gradient.double().norm(dim=1).to(gradient.dtype),
    )


def _pick(d: Tensor, candidates: Tensor, pick: Pick) -> int:
    candidates = candidates[(pick.low <= d[candidates]) & (d[candidates] <= pick.high)]
    if not len(candidates):
        return -1
    return int(candidates[d[candidates].argmax() if pick.farthest else d[candidates].argmin()])


def extremes(batch: Batch, positive: Pick, negative: Pick, progress: Progress | None) -> Tensor:
    space = _Space(batch)
    picks = torch.full((2, len(batch.rows)), -1, device=batch.rows.device)
    for anchor, d in space.each_anchor(progress) if space.finite else ():
        positives, negatives = space.relatives(anchor)
        p, n = _pick(d, positives, positive), _pick(d, negatives, negative)
        if positive.semihard:
            p = _pick(d, positives[d[positives] < d[n]], positive) if n >= 0 else -1
        if negative.semihard:
            n = _pick(d, negatives[d[negatives] > d[p]], negative) if p >= 0 else -1
        picks[0, anchor], picks[1, anchor] = p, n
    return picks


def list_triplets(
    batch: Batch, rule: TripletRule, allocate: Callable[[int], Tensor], progress: Progress | None
) -> Tensor:
    space = _Space(batch)

    def groups(progress: Progress | None) -> Iterator[tuple[int, int, Tensor]]:
        for anchor, d in space.each_anchor(progress):
            for positive, negatives in _mine(d, *space.relatives(anchor), rule):
                yield anchor, positive, negatives

    triplets, start = allocate(sum(len(negatives) for *_, negatives in groups(None))), 0
    for anchor, positive, negatives in groups(progress):
        group = triplets[:, start : start + len(negatives)]
        group[0], group[1], group[2] = anchor, positive, negatives
        start += len(negatives)
    return triplets


def nearest(batch: Batch, k: int, progress: Progress | None) -> tuple[Tensor, Tensor]:
    space = _Space(batch)
    found = batch.rows.new_empty((len(batch.rows), k), dtype=space.anchors.dtype)
    indices = torch.empty_like(found, dtype=torch.int64)
    for anchor, d in space.each_anchor(progress):
        _, others = space.relatives(anchor)
        indices[anchor] = others[d[others].argsort(stable=True)[:k]]
        found[anchor] = d[indices[anchor]]
    return found, indices


def distances(batch: Batch) -> Tensor:
    space = _Space(batch)
    return torch.stack([d.to(space.anchors.dtype) for _, d in space.each_anchor()])


def distances_gradient(
    batch: Batch, distances: Tensor, upstream: Tensor, ref_grad: bool = False
) -> tuple[Tensor, Tensor | None]:
    space = _Space(batch)
    for anchor, weights in enumerate(upstream):
        space.add_gradient(space.anchors, anchor, weights.double())
    return space.anchors.input_gradient(), space.refs.input_gradient() if ref_grad else None
