"""The contrastive and triplet costs of what a miner keeps of a strip.

A hinge's slope by a distance is a count, so the gradients are written out and need no graph.
"""

import math
from collections.abc import Iterator

import torch
from torch.nn.functional import softplus

from ...backends.protocol import PairRule, TripletRule
from ...ops.distances import distance_matrix
from .strip_sums import Costs, Strip
from .strips import Mined, count_marks, count_triplets, far_unless, strip_height


def contrastive_costs(
    strip: Strip, mined: Mined, rule: PairRule, lows: list[float]
) -> Iterator[Costs]:
    """Term 0 has the positive pairs and term 1 the negative. Costs count above their term's low."""
    d, pairs = strip.d.detach(), (mined.anchors, mined.positives)
    costs, counts = d[pairs] - rule.positive_margin, mined.positive_counts()
    active = counts * (costs > lows[0])
    slopes = torch.zeros_like(d).index_put_(pairs, active.to(d.dtype))
    total = (active * costs).sum()
    yield Costs(total, count_marks(counts), count_marks(active), 0, strip.d, slopes)

    costs = rule.margin - d
    active = torch.gt(costs, lows[1], out=slopes).mul_(mined.negatives)
    total, count = costs.mul_(active).sum(), count_marks(active)
    yield Costs(total, count_marks(mined.negatives), count, 1, strip.d, active.neg_())


def triplet_costs(strip: Strip, mined: Mined, rule: TripletRule, low: float) -> Iterator[Costs]:
    """Costs count above `low`."""
    if rule.swap or rule.soft or mined.in_band is not None:
        return _triplet_by_triplet(strip, mined, rule, low)
    return _by_counting(strip, mined, rule.margin, low)


def _by_counting(strip: Strip, mined: Mined, margin: float, low: float) -> Iterator[Costs]:
    """For every positive pair with every negative pair of its anchor."""
    d, pairs = strip.d.detach(), (mined.anchors, mined.positives)
    to_positives, to_negatives = d[pairs], far_unless(mined.negatives, d)
    limits = (to_positives + (margin - low)).nextafter(d.new_full((), -math.inf))
    counts = count_triplets(mined.anchors, limits, to_negatives)
    slopes = counts.by_negative.neg_().index_put_(pairs, counts.by_positive)
    size, active = (
        count_marks(mined.negatives.sum(1)[mined.anchors]),
        count_marks(counts.by_positive),
    )
    total = torch.mul(slopes, d, out=to_negatives).sum() + margin * active
    yield Costs(total, size, active, 0, strip.d, slopes)


def _triplet_by_triplet(
    strip: Strip, mined: Mined, rule: TripletRule, low: float
) -> Iterator[Costs]:
    """Each positive pair takes a row of triplets, and a strip's worth of rows is held at once."""
    d, refs, height = strip.d.detach(), strip.batch.references, strip_height(strip.batch)
    slopes, total, size, active = torch.zeros_like(d), d.new_zeros(()), 0, 0
    for start in range(0, len(mined.anchors), height):
        pairs = slice(start, start + height)
        a, p, marks = mined.anchors[pairs], mined.positives[pairs], mined.triplets_of(pairs)
        nearer, marks = d.index_select(0, a), marks.to(d.dtype)
        size += (count := count_marks(marks))
        if rule.swap:
            from_positives = distance_matrix(strip.batch._replace(rows=refs[p], refs=refs), None)
            swapped = torch.lt(from_positives.detach(), nearer, out=torch.empty_like(nearer))
            torch.minimum(nearer, from_positives.detach(), out=nearer)
        excess = nearer.neg_().add_(d[a, p][:, None] + rule.margin)
        if rule.soft:
            total += softplus(excess).mul_(marks).sum()
            weights = marks.mul_(excess.sigmoid_())
        else:
            weights = marks.mul_(torch.gt(excess, low, out=torch.empty_like(excess)))
            total += excess.mul_(weights).sum()
            count = count_marks(weights)
        active += count
        slopes.index_put_((a, p), weights.sum(1))
        if rule.swap:
            weights -= swapped.mul_(weights)
            yield Costs(torch.zeros_like(total), 0, 0, 0, from_positives, swapped.neg_())
        slopes.index_add_(0, a, weights, alpha=-1)
    yield Costs(total, size, active, 0, strip.d, slopes)
