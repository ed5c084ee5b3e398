"""The primitives as short formulas in float64, which autograd differentiates.

It takes one anchor at a time, and lists that anchor's triplets. That is slow, and easy to check.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .importance import IGNORED_TARGET, Factor
from .protocol import (
    SLOPES,
    Batch,
    Count,
    HingeRule,
    Job,
    LossSums,
    PairRule,
    Pick,
    Progress,
    Request,
    SoftmaxRule,
    Sum,
    TripletRule,
    row_numbers,
    unknown_rule,
    working_type,
)
from .softmax_formulas import (
    angular_margin,
    cross_entropy,
    labelled_terms,
    logits,
    masked_softmax,
    softplus,
)

CHECKS_VALUES = False


def refusal(job: Job | None) -> None:
    return None


def _points(rows: Tensor, normalize: bool) -> Tensor:
    """The rows in float64, and of length 1 if `normalize`."""
    rows = rows.double()
    if not normalize:
        return rows
    # Dividing by the largest entry first keeps the squares in range.
    largest = rows.detach().abs().amax(1, keepdim=True)
    scaled = rows / largest.where(largest != 0, math.inf)
    return scaled / scaled.norm(dim=1, keepdim=True).where(largest != 0, 1)


def _distance(batch: Batch, u: Tensor, v: Tensor) -> Tensor:
    match batch.metric:
        case "squared":
            return (u - v).square().sum(-1)
        case "euclidean":
            return (u - v).norm(dim=-1)
        case "cosine":
            d = (u - v).square().sum(-1) / 2
            # Rows at right angles must tie, so what is within a few roundings of 1 is 1.
            gap = 1 - d.detach()
            return d + gap.where(gap.abs() <= 2**-49, 0)
        case "dot":
            return -(u * v).sum(-1)
    raise ValueError(f"unknown metric {batch.metric!r}")


class _Anchor(NamedTuple):
    row: int
    d: Tensor  # to every reference
    positives: Tensor  # indices
    negatives: Tensor  # without labels, every reference but the anchor's own


def _anchors(
    batch: Batch, points: Tensor, refs: Tensor, progress: Progress | None = None
) -> Iterator[_Anchor]:
    every = torch.arange(len(refs), device=refs.device)
    own = every if batch.refs is None else batch.self_indices
    ref_labels = batch.labels if batch.refs is None else batch.ref_labels
    for i in range(len(points)):
        other = every != (-1 if own is None else own[i])
        if batch.labels is None:
            same = torch.zeros_like(other)
        elif ref_labels is None:
            same = every == batch.labels[i]
        elif batch.labels.dim() == 1:
            same = ref_labels == batch.labels[i]
        else:
            same = (ref_labels & batch.labels[i]).any(1)
        yield _Anchor(
            i, _distance(batch, points[i], refs), every[same & other], every[~same & other]
        )
        if progress:
            progress((i + 1) / len(points))


def _sides(batch: Batch) -> tuple[Tensor, Tensor]:
    return _points(batch.rows, batch.normalize), _points(batch.references, batch.normalize)


def _is_finite(batch: Batch) -> bool:
    return bool(batch.rows.isfinite().all() and batch.references.isfinite().all())


def _pick(d: Tensor, among: Tensor, pick: Pick) -> Tensor:
    """One index, or none."""
    among = among[(pick.low <= d[among]) & (d[among] <= pick.high)]
    return among[d[among].argsort(descending=pick.farthest, stable=True)[:1]]


def _picks(anchor: _Anchor, positive: Pick, negative: Pick) -> tuple[Tensor, Tensor]:
    _, d, positives, negatives = anchor
    p, n = _pick(d, positives, positive), _pick(d, negatives, negative)
    if positive.semihard:
        p = _pick(d, positives[(d[positives, None] < d[n]).any(1)], positive)
    if negative.semihard:
        n = _pick(d, negatives[(d[negatives, None] > d[p]).any(1)], negative)
    return p, n


def _mine(anchor: _Anchor, rule: TripletRule) -> tuple[Tensor, Tensor]:
    """The positives and the negatives of an anchor's triplets."""
    _, d, p, n = anchor
    if rule.mining == "extremes":
        p, n = _picks(anchor, rule.positive, rule.negative)
    if not len(p) or not len(n):
        return p[:0], n[:0]
    g = d[n] - d[p, None]
    match rule.mining:
        case "extremes":
            return p, n
        case "semihard":
            nearest_beyond = d[n].where(g > 0, math.inf).argmin(1)
            return p, n[nearest_beyond.where((g > 0).any(1), d[n].argmax())]
        case "band":
            i, j = ((rule.low < g) & (g <= rule.high)).nonzero().unbind(1)
            return p[i], n[j]
    raise unknown_rule(rule)


class _Terms(NamedTuple):
    """What a rule makes of one anchor."""

    costs: Tensor
    active: Tensor  # a flag for each term
    to_positives: Tensor
    to_negatives: Tensor
    left_out: bool = False
    is_hit: bool = False


def _triplet_terms(
    batch: Batch, anchor: _Anchor, refs: Tensor, rule: TripletRule, margin: Tensor
) -> _Terms:
    d, left_out = anchor.d, False
    if batch.listed is not None:
        _, p, n = batch.listed[:, batch.listed[0] == anchor.row]
    else:
        p, n = _mine(anchor, rule)
        lacks_a_side = not (len(anchor.positives) and len(anchor.negatives))
        left_out = lacks_a_side if rule.mining == "band" else not len(p)
    nearer = d[n]
    if rule.swap:
        distinct, place = p.unique(return_inverse=True)
        from_positive = _distance(batch, refs[distinct, None], refs)[place, n]
        nearer = torch.where(from_positive < nearer, from_positive, nearer)
    excess = margin - (nearer - d[p])
    costs = excess.logaddexp(excess.new_zeros(())) if rule.soft else excess.relu()
    return _Terms(costs, (excess > 0) | rule.soft, d[p], d[n], left_out)


def _pair_terms(batch: Batch, anchor: _Anchor, rule: PairRule, margin: Tensor) -> _Terms:
    _, d, p, n = anchor
    if batch.listed is not None:
        _, others, same = batch.listed[:, batch.listed[0] == anchor.row]
        p, n = others[same == 1], others[same == 0]
    near, far = d[p][d[p] > rule.positives_beyond], d[n][d[n] < rule.negatives_within]
    excess = torch.cat([near - rule.positive_margin, margin - far])
    return _Terms(rule.weight * excess.relu() ** rule.power, excess > 0, near, far)


def _hinge_terms(
    batch: Batch, anchor: _Anchor, refs: Tensor, rule: HingeRule, margin: Tensor
) -> _Terms:
    match rule:
        case TripletRule(mining="extremes" | "semihard" | "band"):
            return _triplet_terms(batch, anchor, refs, rule, margin)
        case PairRule():
            return _pair_terms(batch, anchor, rule, margin)
    raise unknown_rule(rule)


@contextlib.contextmanager
def _own_autograd() -> Iterator[None]:
    """Records a graph whatever the caller's mode, and hides it from the caller's checkpoint."""
    with torch.inference_mode(False), saved_tensors_hooks(Tensor.detach, Tensor.detach):
        yield


def _gradients(batch: Batch, parts: Callable[[Tensor, Tensor], Iterator[Tensor]]) -> list[Tensor]:
    """The gradients of Σ parts(points, references), for the rows and for the references."""
    sides = [
        x.detach().to(torch.float64, copy=True).requires_grad_()
        for x in (batch.rows, batch.references)
    ]
    points = [_points(side, batch.normalize) for side in sides]
    # The graph is cut at the points, so that each part's can be freed before the next is made.
    leaves = [side.detach().requires_grad_() for side in points]
    for part in parts(leaves[0], leaves[batch.refs is not None]):
        part.backward()
    upstream = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
    return list(torch.autograd.grad(points, sides, upstream))


def _add_up(
    batch: Batch,
    request: Request,
    terms_of: Callable[[_Anchor, Tensor, Tensor], _Terms],
    numbers: Tensor,
) -> LossSums:
    """Sums terms_of(anchor, points, references). `slopes` is the gradient of `numbers`."""
    counts, sums = numbers.new_zeros(len(Count), dtype=torch.int64), numbers.new_zeros(len(Sum))
    hits = counts.new_zeros(2)
    costs, finite = numbers.new_zeros(len(batch.rows)), _is_finite(batch)

    def weighted_costs(points: Tensor, refs: Tensor) -> Iterator[Tensor]:
        sums[Sum.SPREAD] = points.detach().var(0, correction=0).sum().sqrt()
        for anchor in _anchors(batch, points, refs) if finite else ():
            terms, weights = terms_of(anchor, points, refs), request.anchor_weights
            counts[Count.MINED] += len(terms.active)
            counts[Count.ACTIVE] += terms.active.sum()
            hits.add_(hits.new_tensor([1, terms.is_hit]) * (len(terms.to_positives) == 1))
            counts[Count.LEFT_OUT] += terms.left_out
            counts[Count.POSITIVES] += len(terms.to_positives)
            counts[Count.NEGATIVES] += len(terms.to_negatives)
            sums[Sum.TO_POSITIVES] += terms.to_positives.detach().sum()
            sums[Sum.TO_NEGATIVES] += terms.to_negatives.detach().sum()
            costs[anchor.row] = terms.costs.detach().sum()
            yield terms.costs.sum() * (1 if weights is None else weights[anchor.row].item())

    grad, ref_grad = _gradients(batch, weighted_costs)
    slopes = torch.zeros_like(numbers) if numbers.grad is None else numbers.grad
    for part in () if finite else (costs, grad, ref_grad, slopes, sums[Sum.SPREAD]):
        part.fill_(math.nan)
    sums[Sum.COST] = costs.sum()
    return LossSums(
        counts=counts,
        sums=sums,
        costs=costs if request.per_anchor else None,
        grad=grad if request.grad else None,
        ref_grad=ref_grad if request.ref_grad else None,
        grad_norms=grad.norm(dim=1) if request.grad else None,
        slopes=slopes,
        hits=hits if request.hits else None,
    )


@_own_autograd()
def hinge_sums(batch: Batch, rule: HingeRule, request: Request) -> LossSums:
    margin = batch.rows.new_tensor(rule.margin, dtype=torch.float64, requires_grad=True)
    result = _add_up(
        batch,
        request,
        lambda anchor, _, refs: _hinge_terms(batch, anchor, refs, rule, margin),
        margin,
    )
    result.sums[Sum.MARGIN_SLOPE] = result.slopes  # type: ignore[assignment]
    return result._replace(slopes=None)


def _labelled_terms(anchor: _Anchor, rule: SoftmaxRule) -> _Terms:
    _, d, p, n = anchor
    every = torch.arange(len(d), device=d.device)[None]
    negatives = masked_softmax(logits(rule, -d[None], False).values, torch.isin(every, n))
    terms = labelled_terms(
        rule, logits(rule, -d[None], True).values, torch.isin(every, p), negatives
    )
    count = int(terms.number)
    p, n = (side if count else side[:0] for side in (p, n))
    is_hit = len(p) == 1 and bool((d[p] < d[n]).all())
    return _Terms(terms.costs, d.new_ones(count) > 0, 1 + d[p], 1 + d[n], not count, is_hit)


def _target_terms(
    u: Tensor, refs: Tensor, target: int, ids: Tensor | None, rule: SoftmaxRule
) -> _Terms:
    """For the point u, whose one positive is the class `target`."""
    s, centre = (u * refs).sum(1).view(rule.sub_centers, -1).max(0)
    ids = torch.arange(len(s), device=s.device) if ids is None else ids
    near = s[target, None]
    far = s[(ids != ids[target]) & (s <= near + rule.ignore_above)]
    change: Any = 0
    if rule.angular:
        v = refs[centre[target] * len(s) + target]
        distance = ((u - v).square().sum() / 2).where(u.any() & v.any(), 1)
        change = angular_margin(distance, rule.angle).change
    z_p, z_n = logits(rule, near + change, True).values, logits(rule, far, False).values
    if rule.form == "sigmoid":
        costs = softplus(-z_p) + softplus(z_n).sum()
    else:
        count = torch.full_like(z_p, len(far))
        costs = cross_entropy(rule, z_p, z_n.logsumexp(0), z_n.sum(), count).costs
    if len(s) == 1 and rule.form == "pairs" and not rule.both_ways:
        return _Terms(costs, far > 0, far, far, left_out=True)
    return _Terms(costs, s.new_ones(1) > 0, 1 - near, 1 - far, is_hit=bool((near > far).all()))


@_own_autograd()
def softmax_sums(batch: Batch, rule: SoftmaxRule, request: Request) -> LossSums:
    numbers = batch.rows.new_empty(len(SLOPES), len(batch.rows), dtype=torch.float64)
    for row, name in zip(numbers, SLOPES, strict=True):
        row.copy_(torch.as_tensor(getattr(rule, name), dtype=torch.float64).detach())
    numbers.requires_grad_()

    def terms_of(anchor: _Anchor, points: Tensor, refs: Tensor) -> _Terms:
        i, ids = anchor.row, batch.ref_ids
        fields: Any = dict(zip(SLOPES, numbers[:, i], strict=True))
        own = rule._replace(**fields)
        if batch.refs is None or batch.ref_labels is not None:
            return _labelled_terms(anchor, own)
        terms = _target_terms(points[i], refs, int(anchor.positives), ids, own)
        if not rule.both_ways:
            return terms
        down = _target_terms(refs[i], points, i, None if ids is None else ids[: len(points)], own)
        return terms._replace(costs=terms.costs + down.costs, active=terms.active.repeat(2))

    result = _add_up(batch, request, terms_of, numbers)
    assert result.slopes is not None
    slopes = result.slopes if row_numbers(rule) else result.slopes.sum(1)
    return result._replace(slopes=slopes if request.slopes else None)


def extremes(batch: Batch, positive: Pick, negative: Pick, progress: Progress | None) -> Tensor:
    picks = torch.full((2, len(batch.rows)), -1, device=batch.rows.device)
    for anchor in _anchors(batch, *_sides(batch), progress) if _is_finite(batch) else ():
        for side, picked in enumerate(_picks(anchor, positive, negative)):
            picks[side, anchor.row] = picked[0] if len(picked) else -1
    return picks


def list_triplets(
    batch: Batch, rule: TripletRule, allocate: Callable[[int], Tensor], progress: Progress | None
) -> Tensor:
    sides = _sides(batch)
    counts = [len(_mine(anchor, rule)[0]) for anchor in _anchors(batch, *sides)]
    triplets = allocate(sum(counts))
    for anchor, own in zip(
        _anchors(batch, *sides, progress), triplets.split(counts, 1), strict=True
    ):
        own[0], (own[1], own[2]) = anchor.row, _mine(anchor, rule)
    return triplets


def nearest(batch: Batch, k: int, progress: Progress | None) -> tuple[Tensor, Tensor]:
    found = batch.rows.new_full((len(batch.rows), k), math.inf, dtype=working_type(batch.rows))
    indices = torch.full_like(found, -1, dtype=torch.int64)
    for i, d, _, others in _anchors(batch, *_sides(batch), progress):
        if batch.beyond is not None:
            others = others[d[others].to(found.dtype) > batch.beyond[i]]
        best = others[d[others].argsort(stable=True)[:k]]
        found[i, : len(best)], indices[i, : len(best)] = d[best], best
    return found, indices


def match_ranks(
    batch: Batch, groups: Tensor | None, ref_groups: Tensor | None, whole: bool = True
) -> Tensor:
    sums = batch.rows.new_zeros((len(batch.rows), 5), dtype=torch.float64)
    for i, d, matches, negatives in _anchors(batch, *_sides(batch)):
        if groups is not None and ref_groups is not None:
            matches = matches[ref_groups[matches] != groups[i]]
        ranked = torch.cat([matches, negatives]).sort().values
        hits = torch.isin(ranked[d[ranked].argsort(stable=True)], matches)
        ranks, count = hits.nonzero()[:, 0] + 1, hits.sum()
        precisions = hits.cumsum(0, dtype=torch.float64)[hits] / ranks
        parts = count, ranks[:1].sum(), precisions[ranks <= count].sum(), precisions.sum()
        sums[i] = torch.stack([*parts, ranks[-1:].sum()])
    return sums


def distances(batch: Batch) -> Tensor:
    points, refs = _sides(batch)
    return torch.stack([_distance(batch, u, refs).to(working_type(batch.rows)) for u in points])


@_own_autograd()
def distances_gradient(
    batch: Batch, distances: Tensor, weights: Tensor, ref_grad: bool
) -> tuple[Tensor, Tensor | None]:
    def weighted_rows(points: Tensor, refs: Tensor) -> Iterator[Tensor]:
        for i, row in enumerate(weights):
            yield _distance(batch, points[i], refs) @ row.detach().to(torch.float64, copy=True)

    for_rows, for_refs = (g.to(weights.dtype) for g in _gradients(batch, weighted_rows))
    return for_rows, for_refs if ref_grad else None


def outer_product_norms(inputs: Factor, grads: Factor, gram: bool) -> Tensor:
    def one_sample(factor: Factor, sample: int) -> Tensor:
        return factor._replace(view=factor.view[sample, None]).matrices()

    samples = range(len(inputs.view))
    return torch.stack(
        [(one_sample(grads, i).mT @ one_sample(inputs, i)).square().sum() for i in samples]
    )


def classifier_scores(logits: Tensor, targets: Tensor) -> Tensor:
    own = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    others = logits.softmax(1, dtype=working_type(logits)) * ~own
    # The others add up to 1 − p, without the cancellation.
    scores = torch.hypot(others.sum(1), others.norm(dim=1))
    return scores.masked_fill(~own.any(1), torch.nan).masked_fill(targets == IGNORED_TARGET, 0)
