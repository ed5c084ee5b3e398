"""Makes the indices of a miner's result, where no kernel lists them."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ...backends.protocol import Batch, TripletRule, working_type
from ...ops.distances import distance_matrix
from .batches import is_similarity
from .strips import is_other_row

Columns = tuple[Tensor, ...]

_DIRECT_ROWS = 25  # up to here torch.cdist subtracts rows, rather than expand the square
_TIE = 2e-5  # of a distance: the numerical promise, for each of a triplet's two


class PairList:
    """Pairs that come a strip at a time.

    They are copied into one block that doubles. Many small ones would stay behind in the room that
    each strip frees, so that the next would not fit there, and the process would keep growing.
    """

    def __init__(self, device: torch.device) -> None:
        self.block, self.length = torch.empty((2, 0), dtype=torch.int64, device=device), 0

    def extend(self, anchors: Tensor, others: Tensor, first: int) -> None:
        """The anchors are counted from `first`."""
        start, self.length = self.length, self.length + len(anchors)
        if self.length > self.block.shape[1]:
            old, self.block = self.block, self.block.new_empty(2, 2 * self.length)
            self.block[:, :start] = old[:, :start]
        torch.add(anchors, first, out=self.block[0, start : self.length])
        self.block[1, start : self.length] = others

    def columns(self) -> Columns:
        return tuple(column[: self.length].clone() for column in self.block)


def _same_label(batch: Batch) -> Tensor:
    assert batch.labels is not None
    return batch.labels[:, None] == (batch.labels if batch.ref_labels is None else batch.ref_labels)


def every_pair(batch: Batch, positive: bool) -> Columns:
    """(a, p) or (a, n)."""
    same = _same_label(batch)
    if not positive:
        return torch.where(~same)
    a, p = torch.where(same)
    (kept,) = torch.where(is_other_row(batch, a, p))
    return a[kept], p[kept]


def few_triplets(batch: Batch, band: TripletRule) -> Columns | None:
    """A small batch's (a, p, n), with ties broken as the library's are; otherwise None.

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
    if is_similarity(batch):
        with torch.autocast(rows.device.type, enabled=False):
            d = -(rows @ refs.T)
    else:
        d = torch.cdist(rows, refs)
        d = d * d if batch.metric == "squared" else d
    if not d.isfinite().all():
        return None
    (a, p), others = every_pair(batch, True), ~_same_label(batch)
    g = d[a] - d[a, p][:, None]
    if batch.metric == "cosine":  # the library's dot products cannot tell close rows apart
        exact = distance_matrix(batch, None)
        to_positives = exact[a, p][:, None]
        exact_g = exact[a] - to_positives
        to_edge = torch.minimum((exact_g - band.low).abs(), (exact_g - band.high).abs())
        g = g.where(to_edge <= _TIE * to_positives, exact_g)
    pair, n = torch.where(others[a] & (band.low < g) & (g <= band.high))
    return a[pair], p[pair], n
