"""What a miner keeps of the distance matrix, one strip of anchors at a time.

Positive pairs are few, so they are listed. Negative pairs are many, so they are marked in a matrix.
It holds floats, as torch's CPU arithmetic on those is many times quicker than its masking.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...backends.protocol import Batch, working_type

# From the distances of each anchor's nearest negative and farthest positive: the distance that a
# mined positive is beyond, and the one that a mined negative is within.
Bounds = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_STRIP_ENTRIES, _STRIP_ROWS = 2**20, 256  # a strip has the larger of the two sizes
_FEW_POSITIVES = 64  # of an anchor, up to which a pass for each is quicker than a binary search


class Mined(NamedTuple):
    """The pairs that a miner would list for a strip. Anchors are counted from the strip's start."""

    anchors: Tensor  # of the positive pairs, in rising order
    positives: Tensor
    negatives: Tensor  # how often each entry of the strip is listed as a negative pair
    # The other two are for a miner of triplets, which lists a pair once for each of its triplets.
    repeats: Tensor | None = None  # of the positive pairs
    in_band: Callable[[slice], Tensor] | None = None

    def triplets_of(self, pairs: slice) -> Tensor:
        """A row for each of these positive pairs, with 1 where a negative makes it a triplet."""
        if self.in_band is None:
            return self.negatives.index_select(0, self.anchors[pairs])
        return self.in_band(pairs)

    def positive_counts(self) -> Tensor:
        return self.negatives.new_ones(self.anchors.shape) if self.repeats is None else self.repeats


def strip_height(batch: Batch) -> int:
    """How many anchors' distances are held at once."""
    return max(_STRIP_ROWS, _STRIP_ENTRIES // max(batch.references.shape[0], 1))


def strips(batch: Batch) -> Iterator[slice]:
    count, height = batch.rows.shape[0], strip_height(batch)
    return (slice(start, min(start + height, count)) for start in range(0, count, height))


def anchors_of(batch: Batch, strip: slice) -> Batch:
    """The strip's rows against all of the references. The labels stay whole."""
    if strip.stop - strip.start == batch.rows.shape[0]:
        return batch
    return batch._replace(rows=batch.rows[strip], refs=batch.references)


def count_marks(marks: Tensor) -> int:
    """Their sum, which may be too large for float32 to hold."""
    return int((marks.sum(1) if marks.dim() == 2 else marks).long().sum())


def far_unless(marks: Tensor, d: Tensor) -> Tensor:
    """The distances, with the type's largest number where there is no mark."""
    return torch.eq(marks, 0, out=torch.empty_like(d)).mul_(torch.finfo(d.dtype).max).add_(d)


def _pairs_of_one_label(batch: Batch, strip: slice) -> tuple[Tensor, Tensor]:
    """The anchors and references with equal labels, found without a pass over the strip."""
    assert batch.labels is not None
    labels = batch.labels[strip].long().contiguous()
    theirs = batch.labels if batch.ref_labels is None else batch.ref_labels
    ordered, order = theirs.long().sort(stable=True)
    ends = torch.searchsorted(ordered, labels, right=True)
    anchors, places = runs(ends - torch.searchsorted(ordered, labels), ends)
    return anchors, order.index_select(0, places)


def runs(sizes: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """For each i, the sizes[i] numbers below ends[i]: the i of each number, and the numbers."""
    owners = torch.repeat_interleave(sizes)
    numbers = (ends - sizes.cumsum(0)).index_select(0, owners)
    return owners, numbers.add_(torch.arange(len(numbers), device=numbers.device))


def marked(marks: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and the columns of the marks. In a trained batch most rows have none."""
    (rows,) = torch.where(marks.amax(1))
    if len(rows) == len(marks):
        return torch.where(marks.bool())  # type: ignore[return-value]
    places, columns = torch.where(marks.index_select(0, rows).bool())
    return rows.index_select(0, places), columns


def is_other_row(batch: Batch, a: Tensor, p: Tensor) -> Tensor:
    """Whether reference p is neither anchor a nor its copy."""
    if batch.self_indices is not None:
        return p != batch.self_indices[a]
    return p != (a if batch.refs is None else -1)


def mine_every_pair(batch: Batch, strip: slice) -> Mined:
    a, p = _pairs_of_one_label(batch, strip)
    shape = strip.stop - strip.start, batch.references.shape[0]
    negatives = a.new_ones(shape, dtype=working_type(batch.rows))
    negatives[a, p] = 0
    (kept,) = torch.where(is_other_row(batch, a + strip.start, p))
    return Mined(a[kept], p[kept], negatives)


def mine_within(batch: Batch, strip: slice, d: Tensor, bounds: Bounds) -> Mined:
    a, p = _pairs_of_one_label(batch, strip)
    to_positives, to_negatives = d[a, p], d.index_put((a, p), d.new_full((), math.inf))
    if batch.refs is None:  # the anchor is no positive, but as in the library its copy is one
        to_positives.masked_fill_(p == a + strip.start, -math.inf)
    nearest = to_negatives.amin(1)
    farthest = torch.full_like(nearest, -math.inf).scatter_reduce_(0, a, to_positives, "amax")
    beyond, within = bounds(nearest, farthest)
    (kept,) = torch.where((to_positives > beyond[a]) & is_other_row(batch, a + strip.start, p))
    return Mined(a[kept], p[kept], to_negatives.lt_(within[:, None]))


def mine_band(batch: Batch, strip: slice, d: Tensor, low: float, high: float) -> Mined:
    """The triplets with low < g ≤ high."""
    a, p = _pairs_of_one_label(batch, strip)
    to_negatives = d.index_put((a, p), d.new_full((), math.inf))
    (kept,) = torch.where(is_other_row(batch, a + strip.start, p) & (low < high))
    a, p = a[kept], p[kept]
    to_positives = d[a, p]
    repeats, negatives = count_triplets(a, to_positives + high, to_negatives)
    if low > -math.inf:
        too_near = count_triplets(a, to_positives + low, to_negatives)
        repeats, negatives = repeats - too_near.by_positive, negatives.sub_(too_near.by_negative)
    (kept,) = torch.where(repeats > 0)
    a, p, to_positives = a[kept], p[kept], to_positives[kept, None]

    def in_band(pairs: slice) -> Tensor:
        rows = to_negatives.index_select(0, a[pairs])
        within = torch.le(rows, _finite(to_positives[pairs] + high), out=torch.empty_like(rows))
        return within.mul_(rows.gt_(to_positives[pairs] + low))

    return Mined(a, p, negatives, repeats[kept], in_band)


class TripletCounts(NamedTuple):
    by_positive: Tensor  # for each positive pair
    by_negative: Tensor  # for each entry of the strip


def count_triplets(anchors: Tensor, limits: Tensor, to_negatives: Tensor) -> TripletCounts:
    """A positive pair makes a triplet with each negative of its anchor that is within its limit.

    An entry that is no negative holds infinity, or the type's largest number.
    """
    places = torch.arange(len(anchors), device=anchors.device)
    places -= torch.searchsorted(anchors, anchors)
    width = int(places.max()) + 1 if len(places) else 0
    table = limits.new_full((len(to_negatives), width), -math.inf)
    table[anchors, places] = _finite(limits)
    by_positive = torch.empty_like(table)
    if width <= _FEW_POSITIVES:
        by_negative, within = torch.zeros_like(to_negatives), torch.empty_like(to_negatives)
        for place in range(width):
            by_negative += torch.le(to_negatives, table[:, place, None], out=within)
            by_positive[:, place] = within.sum(1)
    else:
        table, order = table.sort(1)
        ranks = torch.searchsorted(table, to_negatives)  # how many limits each negative is beyond
        at_rank = table.new_zeros(len(table), width + 1)
        at_rank.scatter_add_(1, ranks, table.new_ones(()).expand_as(ranks))
        by_positive.scatter_(1, order, at_rank[:, :width].cumsum(1))
        by_negative = ranks.neg_().add_(width).to(table.dtype)
    return TripletCounts(by_positive[anchors, places], by_negative)


def _finite(limits: Tensor) -> Tensor:
    return limits.clamp(max=torch.finfo(limits.dtype).max / 2)
