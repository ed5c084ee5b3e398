"""Turns a checked batch into the form that back ends take.

The checks here read values, which a compiled graph can only do inside an operator.
"""

import torch
from torch import Tensor

from ..backends.protocol import Batch
from .memory import plain


def prepare(batch: Batch) -> Batch:
    """Contiguous tensors of one float type, with int64 labels and indices."""
    rows, refs, labels, ref_labels, self_indices, listed, metric, normalize = batch
    if refs is not None:
        common = torch.promote_types(rows.dtype, refs.dtype)
        rows, refs = rows.to(common), plain(refs.to(common))
    return Batch(
        plain(rows),
        refs,
        None if labels is None else _label_words(labels, "labels"),
        None if ref_labels is None else _label_words(ref_labels, "ref_labels"),
        None if self_indices is None else plain(self_indices.long()),
        None if listed is None else plain(listed),
        metric,
        normalize,
    )


def _label_words(labels: Tensor, name: str) -> Tensor:
    if labels.dim() == 1:
        return plain(labels if labels.dtype is torch.int64 else labels.long())
    # An eighth of the columns at a time, so that no temporary is as large as the labels.
    rows, classes = labels.shape
    packed = labels.new_zeros((rows, 8 * -(-classes // 64)), dtype=torch.uint8)
    for bit in range(min(8, classes)):
        columns = labels[:, bit::8]
        members = columns != 0
        if labels.is_cpu and labels.dtype is not torch.bool and (members & (columns != 1)).any():
            raise ValueError(
                f"{name} is 2-d, so it must be multi-hot, but it holds more than 0 and 1"
            )
        packed[:, : columns.shape[1]] |= members.view(torch.uint8) << bit
    return plain(packed.view(torch.int64))


def guard_indices(batch: Batch, pairs: bool = False) -> tuple[Batch, Tensor | None]:
    """Refuses indices that are out of range.

    On an accelerator that would stall the host, so there they are clamped, and the second result
    is a flag on the device that says whether any were.
    """
    if batch.listed is None and batch.self_indices is None:
        return batch, None
    anchors, refs = len(batch.rows), len(batch.references)
    if batch.listed is not None:
        name, indices, lowest = "pairs" if pairs else "triplets", batch.listed, 0
        limits = [anchors, refs, 2 if pairs else refs]
    else:
        assert batch.self_indices is not None
        name, indices, lowest, limits = "self_indices", batch.self_indices[None], -1, [refs]
    if indices.numel() == 0:
        return batch, None

    if indices.is_cpu or 0 in limits:
        smallest, largest = (bound.tolist() for bound in indices.aminmax(dim=1))
        if pairs and batch.listed is not None and not 0 <= smallest[2] <= largest[2] <= 1:
            raise ValueError("pairs[2] marks the similar pairs, so each value must be 0 or 1")
        for low, high, limit in zip(smallest, largest, limits, strict=True):
            if low < lowest or high >= limit:
                culprit = low if low < lowest else high
                raise IndexError(f"{name} holds {culprit}, outside {lowest} to {limit - 1}")
        return batch, None
    safe = torch.stack([row.clamp(lowest, n - 1) for row, n in zip(indices, limits, strict=True)])
    clamped = (safe != indices).any()
    if batch.listed is not None:
        return batch._replace(listed=safe), clamped
    return batch._replace(self_indices=safe[0]), clamped
