"""Checks the metrics' arguments, which may be tensors on any device or NumPy arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arguments.batches import labelled_batch
from ..arguments.options import parse_distance
from ..arguments.values import as_tensor, check_rows, check_tensor
from ..backends.protocol import Batch, Job
from ..ops.dispatch import choose
from ..ops.guards import first_non_finite_row
from ..ops.prepare import prepare

Rows = Tensor | np.ndarray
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
    """Finite rows with their labels."""
    distance = parse_distance(True, normalize, cosine)
    anchors = _finite_rows(name, rows)
    refs = None if gallery is None else _finite_rows("gallery", gallery)
    # Labels often stay on the CPU while the embeddings are made on a GPU.
    labels, gallery_labels = (
        part.to(anchors.device) if isinstance(part, Tensor) else part
        for part in (labels, gallery_labels)
    )
    names = name, "gallery", "gallery_labels"
    return labelled_batch(anchors, labels, refs, gallery_labels, None, *distance, names)


def for_many_calls(batch: Batch, backend: str | None) -> Batch:
    """Converts and moves the tensors once, so that each call of a kernel need not."""
    return prepare(batch, choose(backend, Job("distances", batch.rows.device, batch)).device)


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


def _finite_rows(name: str, rows: Any) -> Tensor:
    if isinstance(rows, np.ndarray):
        if rows.dtype.char not in "efd":
            raise TypeError(f"{name} has dtype {rows.dtype}; use float64, float32 or float16")
        # Torch shares only memory that is writable, in native byte order and not reversed.
        rows = torch.from_numpy(np.require(rows, rows.dtype.char, ["C", "W", "A"]))
    elif not isinstance(rows, Tensor):
        raise TypeError(f"{name} must be a tensor or a NumPy array, not {type(rows).__name__}")
    check_rows(name, rows)
    if len(rows) == 0:
        raise ValueError(f"{name} has no rows")
    if (row := first_non_finite_row(rows.detach())) is not None:
        raise ValueError(f"row {row} of {name} holds NaN or infinity")
    return rows.detach()
