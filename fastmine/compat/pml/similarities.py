"""The similarities of a miner's pairs, from one strip of the matrix at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends.protocol import Batch, SoftmaxRule
from ...ops.cosine import has_zero_row
from ..paths import Unfusable
from .batches import converted
from .softmax_terms import Similarities
from .strip_sums import Strip
from .strips import Mined, count_marks, far_unless, marked, strip_height

_MASK_BYTES = 64  # for each listed pair, up to which a mask finds repeats sooner than a sort
_SPARSE = 32  # entries of a strip for each mined negative, from which those are read one by one
_LEAST_EXPONENT = -50  # less is lost beside e⁰ even in float64, and underflow is slow


class StripPairs(NamedTuple):
    """Anchors are counted from the strip's start."""

    positives: Similarities
    negatives: Similarities
    rule: SoftmaxRule  # under which these give the loss
    repeats: Tensor | None = None  # how often each positive counts, if not once


class _Keyed(NamedTuple):
    anchors: Tensor
    keys: Tensor  # each pair's place in the flattened matrix


Reader = Callable[[Strip, SoftmaxRule], StripPairs]


def mined_similarities(strip: Strip, mined: Mined, rule: SoftmaxRule, repeats: bool) -> StripPairs:
    """Without `repeats`, a pair that is in several triplets counts once."""
    batch, d, marks, counts = strip.batch, _distances(strip), mined.negatives, mined.repeats
    if counts is not None and not repeats:
        marks, counts = marks.clamp_(max=1), None
    positives = _keyed(batch, mined.anchors, mined.positives)
    if counts is None and count_marks(marks) * _SPARSE <= marks.numel():
        return StripPairs(*_at(batch, d, positives, _keyed(batch, *marked(marks))), rule)

    # With w = softmax(scale·s), the negatives' log-sum-exp is scale·Σ w·s plus the entropy of w.
    # Its gradients are the same if w is held constant. So one negative can stand for them all.
    with torch.no_grad():
        pool = _pooled(batch, d, marks, rule)
    change, to_positives = _Reading.apply(d, pool.slopes, positives.keys)
    far = converted(batch, pool.mean + change[pool.anchors] / pool.totals)
    negatives = Similarities(pool.anchors, far + pool.entropy / rule.scale)
    near = converted(batch, to_positives)
    if rule.self_paced:  # the negatives have their weights in them already
        offset, rule = rule.positive_offset, rule._replace(self_paced=False)
        near = offset + (near - offset) * (2 - offset - near.detach()).relu_()
    return StripPairs(Similarities(positives.anchors, near), negatives, rule, counts)


def _distances(strip: Strip) -> Tensor:
    """Two zero rows are equal to the kernels, but their similarity is 0 here as without a miner."""
    rows = strip.batch.rows.detach()
    if strip.batch.metric == "cosine" and has_zero_row(rows):
        return strip.d.masked_fill(~rows.any(1, keepdim=True), 1)
    return strip.d


class _Pool(NamedTuple):
    """The mined negatives of each anchor that has some, under the weights w = softmax(scale·s)."""

    anchors: Tensor
    mean: Tensor  # Σ w·d
    entropy: Tensor
    slopes: Tensor  # of the means by the strip's distances, once each row is divided by its total
    totals: Tensor


def _pooled(batch: Batch, d: Tensor, marks: Tensor, rule: SoftmaxRule) -> _Pool:
    (anchors,) = torch.where(marks.amax(1))
    if rule.self_paced:
        offset = rule.negative_offset
        paces = (converted(batch, -offset) - d).relu_()
        d = (d - converted(batch, offset)).mul_(paces).add_(converted(batch, offset))
    weights = far_unless(marks, d)
    nearest = weights.amin(1, keepdim=True)
    weights.sub_(nearest).mul_(-rule.scale).clamp_(_LEAST_EXPONENT, 0).exp_().mul_(marks)
    totals, nearest = weights.sum(1)[anchors], nearest[anchors, 0]
    mean = torch.mul(weights, d, out=marks).sum(1)[anchors] / totals
    entropy = totals.log() - rule.scale * (nearest - mean)
    return _Pool(
        anchors, mean, entropy, weights.mul_(paces) if rule.self_paced else weights, totals
    )


class _Reading(torch.autograd.Function):
    """Zeros with the gradients of each row's Σ slopes·d, and the distances at some keys.

    It uses up `slopes`. Autograd's own steps would fill three more strips.
    """

    @staticmethod
    def forward(ctx: Any, d: Tensor, slopes: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        ctx.slopes, ctx.keys = slopes, keys
        return d.new_zeros(len(d)), d.view(-1).index_select(0, keys)

    @staticmethod
    def backward(ctx: Any, by_row: Tensor, by_key: Tensor) -> tuple[Tensor, None, None]:
        slopes = ctx.slopes.mul_(by_row[:, None])
        slopes.view(-1).index_add_(0, ctx.keys, by_key)
        return slopes, None, None


def listed_similarities(batch: Batch, pairs: Sequence[Tensor], repeats: bool) -> Reader:
    """For (a1, p, a2, n). Without `repeats`, a pair that is listed twice comes once."""
    count, width = batch.rows.shape[0], batch.references.shape[0]
    whole = count <= strip_height(batch)
    sides = [_keyed(batch, *side) for side in (pairs[:2], pairs[2:])]
    if not (repeats and whole):
        sides = [_in_order(*side, count, width, repeats) for side in sides]
    if not repeats and _overlap(*(side.keys for side in sides)):
        raise Unfusable("a pair is listed as a positive and as a negative")

    def read(strip: Strip, rule: SoftmaxRule) -> StripPairs:
        d, start, found = _distances(strip), strip.anchors.start, []
        for anchors, keys in sides:
            if not whole:
                ends = (start, strip.anchors.stop)
                own = slice(*(int(torch.searchsorted(anchors, end)) for end in ends))
                anchors, keys = anchors[own] - start, keys[own] - start * width
            found.append(_Keyed(anchors, keys))
        return StripPairs(*_at(batch, d, *found), rule)

    return read


def _keyed(batch: Batch, anchors: Tensor, others: Tensor) -> _Keyed:
    return _Keyed(anchors, torch.add(others, anchors, alpha=batch.references.shape[0]))


def _at(batch: Batch, d: Tensor, *sides: _Keyed) -> tuple[Similarities, Similarities]:
    """One reading by key has a backward pass several times quicker than d[anchors, others] has."""
    positives, negatives = sides
    values = d.view(-1).index_select(0, torch.cat([positives.keys, negatives.keys]))
    near, far = converted(batch, values).split([len(positives.keys), len(negatives.keys)])
    return Similarities(positives.anchors, near), Similarities(negatives.anchors, far)


def _in_order(anchors: Tensor, keys: Tensor, count: int, width: int, repeats: bool) -> _Keyed:
    if (keys[1:] > keys[:-1]).all():  # as most miners give them
        return _Keyed(anchors.contiguous(), keys)
    if repeats:
        keys = keys.sort().values
    elif count * width > _MASK_BYTES * keys.shape[0]:
        keys = keys.unique()
    else:
        mask = keys.new_zeros(count * width, dtype=torch.bool)
        keys = mask.index_fill_(0, keys, True).nonzero()[:, 0]
    return _Keyed(keys // width, keys)


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two sorted lists share a key."""
    return not torch.searchsorted(second, first).equal(
        torch.searchsorted(second, first, right=True)
    )
