"""Turns an `indices_tuple` into the lists that the kernels score."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backends.protocol import Batch
from ...ops.recording import is_traced
from ..paths import Unfusable
from .strips import runs


def index_columns(indices: Any, batch: Batch) -> list[Tensor]:
    """A caller's (a, p, n) or (a1, p, a2, n), on the rows' device and counted from the start."""
    rows, refs = batch.rows, batch.references
    sides = (rows, refs, refs) if len(indices) == 3 else (rows, refs, rows, refs)
    if len(indices) != len(sides) or not all(map(_is_index_column, indices)):
        raise Unfusable("indices_tuple is not three or four 1-d tensors of integers")
    lengths = [column.shape[0] for column in indices]
    if lengths[0] != lengths[1] or lengths[-2] != lengths[-1]:
        raise Unfusable("the tensors of indices_tuple differ in length")
    columns = []
    for column, length, side in zip(indices, lengths, sides, strict=True):
        column, size = column.to(rows.device, torch.int64), side.shape[0]
        if length:
            low, high = map(int, column.aminmax())
            if low < -size or high >= size:
                culprit = high if high >= size else low
                raise IndexError(f"indices_tuple holds {culprit}, but there are {size} rows")
            if low < 0:
                column = column % size
        columns.append(column)
    return columns


def _is_index_column(column: Any) -> bool:
    kinds = (torch.int64, torch.int32)
    return isinstance(column, Tensor) and column.dim() == 1 and column.dtype in kinds


def with_listed(batch: Batch, *columns: Tensor) -> Batch:
    """The same rows, with three checked columns in place of labels."""
    # Most of a long copy's time goes to fresh pages. NumPy asks Linux for huge ones; torch doesn't.
    on_host = columns[0].is_cpu and not is_traced()
    room = torch.from_numpy(np.empty((3, columns[0].shape[0]), np.int64)) if on_host else None
    listed = torch.stack(columns, out=room)
    return batch._replace(labels=None, ref_labels=None, self_indices=None, listed=listed)


def with_pairs(batch: Batch, anchors: Tensor, others: Tensor, positive: bool) -> Batch:
    return with_listed(batch, anchors, others, anchors.new_full((), positive).expand_as(anchors))


def joined_length(pairs: Sequence[Tensor], anchors: int) -> int:
    a1, _, a2, _ = pairs
    return int(a2.bincount(minlength=anchors)[a1].sum())


def join_on_anchors(pairs: Sequence[Tensor], anchors: int) -> tuple[Tensor, ...]:
    """Every positive pair with every negative pair of its anchor, without comparing them all."""
    a1, p, a2, n = pairs
    if not (len(a1) and len(a2)):
        return (a1[:0],) * 3
    if a1 is a2 and (a1[1:] > a1[:-1]).all():  # one pair of each kind per anchor
        return a1, p, n
    if (a2[1:] < a2[:-1]).any():
        n = n[a2.argsort(stable=True)]
    negatives = a2.bincount(minlength=anchors)
    pair, places = runs(negatives[a1], negatives.cumsum(0)[a1])
    return a1.index_select(0, pair), p.index_select(0, pair), n.index_select(0, places)
