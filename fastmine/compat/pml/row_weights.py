"""A loss that has a weight for each class takes a miner's result only to weight its rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends.protocol import Batch, working_type
from .indices_tuple import index_columns
from .lazy_tuple import MinedTuple
from .selections import Selection
from .strips import strips


def row_weights(indices: Any, rows: Tensor) -> Tensor:
    """How often each row is listed, over the largest such count; all 1 for an empty list."""
    batch = Batch(rows)
    if isinstance(indices, MinedTuple) and indices.selection.fits(batch):
        columns: Sequence[Tensor] | None = indices.selection.short_list()
    else:
        columns = index_columns(indices, batch)
    if columns is None:
        counts = _counts_in_strips(indices.selection)
    else:
        counts = torch.stack([column.bincount(minlength=len(rows)) for column in columns]).sum(0)
    counts = counts.to(working_type(rows))
    return counts / counts.max() if counts.any() else counts + 1


def _counts_in_strips(selection: Selection) -> Tensor:
    rows = selection.batch.rows
    counts = rows.new_zeros(len(rows), dtype=torch.int64)
    for strip in strips(selection.batch):
        mined = selection.mine(strip)
        repeats = mined.positive_counts().long()
        counts.index_add_(0, mined.anchors + strip.start, repeats)
        counts.index_add_(0, mined.positives, repeats)
        counts += mined.negatives.sum(0).long()
        if selection.width == 4:  # a triplet names its anchor only once
            counts[strip] += mined.negatives.sum(1).long()
    return counts
