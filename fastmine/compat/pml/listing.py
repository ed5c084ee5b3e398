"""Makes the indices of a miner's result, where no kernel lists them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ...backends.protocol import Batch, TripletRule, working_type
from ...ops.distances import distance_matrix
from .arrays import Array, Column, as_array, as_tensors, library_of, true_entries
from .batches import direction

Columns = tuple[Tensor, ...]
# From some anchors' distances, positives and negatives: the distance that a mined positive is
# beyond, and the one that a mined negative is within.
Bounds = Callable[[Array, Array, Array], tuple[Array, Array]]

_STRIP_ENTRIES, _STRIP_ROWS = 2**22, 256  # a strip has the larger of the two sizes
_DIRECT_ROWS = 25  # up to here torch.cdist subtracts rows, rather than expand the square


def _relations(batch: Batch, strip: slice) -> tuple[Array, Array]:
    """Masks of the strip's positives and negatives. A copy of the anchor is still a positive."""
    assert batch.labels is not None
    labels = as_array(batch.labels)
    same = labels[strip, None] == (
        labels if batch.ref_labels is None else as_array(batch.ref_labels)
    )
    others = ~same
    if batch.refs is None:
        same.reshape(-1)[strip.start :: len(labels) + 1] = False
    return same, others


def _without_own_copies(batch: Batch, strip: slice, positives: Array) -> tuple[Array, Array]:
    a, p = true_entries(positives)
    if batch.self_indices is None:
        return a, p
    kept = p != as_array(batch.self_indices)[strip][a]
    return a[kept], p[kept]


def every_pair(batch: Batch, positive: bool) -> Columns:
    """(a, p) or (a, n)."""
    whole = slice(0, None)
    same, others = _relations(batch, whole)
    found = _without_own_copies(batch, whole, same) if positive else true_entries(others)
    return as_tensors(*found)


def bounded_pairs(batch: Batch, bounds: Bounds, sort_positives: bool = False) -> Columns:
    """(a1, p, a2, n), from a strip of distances at a time, so that only the result grows.

    `sort_positives` puts each anchor's positives in the rising order of the library's numbers.
    """
    if batch.is_empty:
        return *every_pair(batch, True), *every_pair(batch, False)
    count = batch.rows.shape[0]
    height = max(_STRIP_ROWS, _STRIP_ENTRIES // batch.references.shape[0])
    columns = [Column() for _ in range(4)]
    for start in range(0, count, height):
        strip = slice(start, start + height)
        sides = (batch.rows[strip], batch.references) if height < count else batch[:2]
        d = as_array(distance_matrix(Batch(*sides, None, None, None, None, *batch[6:]), None))
        same, others = _relations(batch, strip)
        beyond, within = bounds(d, same, others)
        same &= d > beyond
        others &= d < within
        a1, p = _without_own_copies(batch, strip, same)
        a2, n = true_entries(others)
        if sort_positives and len(p):
            p = _sorted_within_anchors(a1, p, direction(batch) * d[a1, p])
        if height >= count:
            return as_tensors(a1, p, a2, n)
        for column, part in zip(columns, (a1 + start, p, a2 + start, n), strict=True):
            column.extend(part)
    return as_tensors(*(column.values for column in columns))


def _sorted_within_anchors(anchors: Array, others: Array, values: Array) -> Array:
    """One sort does for both keys, once the values are squeezed between −½ and ½."""
    library, scale = library_of(values), 3 * float(abs(values).max())
    if not 0 < scale < math.inf:
        return others
    return others[(anchors + library.asarray(values, dtype=library.float64) / scale).argsort()]


def near_the_hardest(slack: float, d: Array, same: Array, others: Array) -> tuple[Array, Array]:
    """The `Bounds` at each anchor's nearest negative and farthest positive, loosened by `slack`."""
    library = library_of(d)
    nearest = library.amin(library.where(others, d, math.inf), 1)
    farthest = library.amax(library.where(same, d, -math.inf), 1)
    return nearest[:, None] - slack, farthest[:, None] + slack


def few_triplets(batch: Batch, band: TripletRule) -> Columns | None:
    """A small batch's (a, p, n), from distances rounded as the library's are; otherwise None.

    Evenly spaced points tie but for rounding, and only the same rounding gives the same indices.
    """
    rows, refs = batch.rows, batch.references
    if max(rows.shape[0], refs.shape[0]) > _DIRECT_ROWS:
        return None
    if not rows.dtype == refs.dtype == working_type(rows):
        return None
    if batch.normalize:
        rows = normalize(rows)
        refs = rows if batch.refs is None else normalize(refs)
    if batch.metric == "dot":
        with torch.autocast(rows.device.type, enabled=False):
            d = -as_array(rows @ refs.T)
    else:
        d = as_array(torch.cdist(rows, refs))
        d = d * d if batch.metric == "squared" else d
    if not library_of(d).isfinite(d).all():
        return None
    whole = slice(0, None)
    same, others = _relations(batch, whole)
    a, p = _without_own_copies(batch, whole, same)
    g = d[a] - d[a, p][:, None]
    pair, n = true_entries(others[a] & (band.low < g) & (g <= band.high))
    return as_tensors(a[pair], p[pair], n)
