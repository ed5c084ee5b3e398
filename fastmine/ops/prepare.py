"""Turns a checked batch into the form that back ends take."""

import torch
from torch import Tensor

from ..backends.protocol import Batch
from .cosine import with_axis_for_zero_rows
from .joining import joined
from .memory import plain

_LABELS_AT_ONCE = 2**20


def prepare(batch: Batch, device: torch.device) -> Batch:
    """Contiguous tensors on `device`: rows of one float type, and int64 labels and indices."""
    if batch.rows.device != device:
        batch = Batch(*(part.to(device) if isinstance(part, Tensor) else part for part in batch))  # type: ignore[arg-type]
    rows, refs = batch.rows, batch.refs
    if refs is not None:
        common = torch.promote_types(rows.dtype, refs.dtype)
        rows, refs = rows.to(common), refs.to(common)
    if batch.metric == "cosine":
        rows, refs = with_axis_for_zero_rows(rows, refs)
    return batch._replace(
        rows=plain(rows),
        refs=None if refs is None else plain(refs),
        labels=_label_words(batch.labels, "labels"),
        ref_labels=_label_words(batch.ref_labels, "ref_labels"),
        self_indices=None if batch.self_indices is None else plain(batch.self_indices.long()),
        listed=None if batch.listed is None else plain(batch.listed),
        beyond=None if batch.beyond is None else plain(batch.beyond),
        ref_ids=_label_words(batch.ref_ids, "key_ids"),
    )


def _label_words(labels: Tensor | None, name: str) -> Tensor | None:
    if labels is None:
        return None
    if labels.ndim == 1:
        return plain(labels if labels.dtype is torch.int64 else labels.long())
    # Some rows at a time, so that no temporary is as large as a large matrix of labels.
    step = _LABELS_AT_ONCE // labels.shape[1] + 1
    if labels.shape[0] <= step:
        return _bit_sets(labels, name)
    return joined((_bit_sets(part, name) for part in labels.split(step)), labels.shape[0])


def _bit_sets(labels: Tensor, name: str) -> Tensor:
    rows, classes = labels.shape
    words = -(-classes // 64)
    members = labels.new_zeros(rows, 64 * words, dtype=torch.bool)
    flags = members[:, :classes].copy_(labels)
    if (
        labels.is_cpu
        and labels.dtype is not torch.bool
        and not flags.to(labels.dtype).equal(labels)
    ):
        raise ValueError(f"{name} is 2-d, so it must be multi-hot, but it holds more than 0 and 1")
    # Eight flags are an int64 with one bit in each byte. Shifted apart, eight of those fill a word.
    eights = members.view(torch.int64).view(rows, words, 8)
    return plain((eights << torch.arange(8, device=labels.device)).sum(2))
