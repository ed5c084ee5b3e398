"""Checks the metrics' arguments, which may be tensors on any device or NumPy arrays."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..arguments.arrays import Rows, as_rows
from ..arguments.batches import labelled_batch
from ..arguments.options import parse_distance
from ..arguments.values import as_tensor, check_count, check_rows, check_tensor
from ..backends.protocol import Batch, Job
from ..ops.dispatch import choose
from ..ops.search import prepare_labels, refuse_non_finite

CPU = torch.device("cpu")


def checked_batch(
    name: str,
    rows: Rows,
    labels: Any,
    gallery: Rows | None = None,
    gallery_labels: Any = None,
    *,
    normalize: bool = False,
    cosine: bool = False,
) -> Batch:
    """Finite rows with their labels. The search checks a gallery's values as it reads them."""
    distance = parse_distance(True, normalize, cosine)
    refuse_non_finite(name, anchors := some_rows(name, rows))
    refs = None if gallery is None else some_rows("gallery", gallery)
    # Labels often stay on the CPU while the embeddings are made on a GPU.
    labels, gallery_labels = (
        part.to(anchors.device) if isinstance(part, Tensor) else part
        for part in (labels, gallery_labels)
    )
    names = name, "gallery", "gallery_labels"
    return labelled_batch(anchors, labels, refs, gallery_labels, None, *distance, names)


def for_many_calls(batch: Batch, backend: str | None) -> Batch:
    """Moves the rows and converts the labels once, so that each call of a kernel need not."""
    return prepare_labels(batch, choose(backend, Job("distances", batch.rows.device, batch)).device)


def integers(name: str, values: Any) -> Tensor:
    """A tensor, list or array of integers, as int64 on the CPU."""
    values = values.cpu() if isinstance(values, Tensor) else as_tensor(name, values, CPU)
    check_tensor(name, values)
    if values.dim() != 1 or values.is_floating_point() or values.is_complex():
        raise TypeError(
            f"{name} must be a 1-d list of integers, not {values.dtype} of shape "
            f"{tuple(values.shape)}"
        )
    return values.long()


def some_rows(name: str, rows: Any) -> Tensor:
    check_rows(name, rows := as_rows(name, rows))
    if len(rows) == 0:
        raise ValueError(f"{name} has no rows")
    return rows.detach()


def checked_depths(k: Any) -> list[int]:
    """One k or several, with no repeat."""
    depths = (check_count("k", depth) for depth in (k if isinstance(k, Iterable) else [k]))
    return list(dict.fromkeys(depths))
