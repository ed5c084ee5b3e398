"""Reads pytorch-metric-learning's distance objects and call arguments as a `Batch`."""

from typing import Any

import torch
from pytorch_metric_learning.distances import CosineSimilarity, DotProductSimilarity, LpDistance
from torch import Tensor

from ...backends.protocol import Batch, Metric, working_type
from ...inputs import labelled_batch
from ..paths import Unfusable, has_hooks, label_bits

Geometry = tuple[Metric, bool]  # the metric, and whether rows are normalised

# By exact class, since a subclass may compute anything, and by power.
_METRICS: dict[tuple[type, Any], Metric] = {
    (LpDistance, 1): "euclidean",
    (LpDistance, 2): "squared",
    (CosineSimilarity, 1): "dot",
    (DotProductSimilarity, 1): "dot",
}
_DIRECT_ROWS = 25  # up to here torch.cdist subtracts rows, rather than expand the square


def geometry_of(distance: Any) -> Geometry:
    kind = type(distance)
    metric = _METRICS.get((kind, getattr(distance, "power", None)))
    if metric is not None and distance.p == 2:
        if has_hooks(distance):
            raise Unfusable("the distance has a forward hook")
        return metric, bool(distance.normalize_embeddings)
    options = f"(p={distance.p}, power={distance.power})" if (kind, 1) in _METRICS else ""
    raise Unfusable(f"the distance {kind.__name__}{options} has no kernel")


def direction(batch: Batch) -> int:
    """The factor between the library's numbers and the kernels', where smaller is always nearer."""
    return -1 if batch.metric == "dot" else 1


def original_matrix(batch: Batch) -> Tensor | None:
    """The library's own distances, where it loses no precision; otherwise None.

    Evenly spaced points tie but for rounding, and only the same rounding gives the same indices.
    """
    rows, refs = batch.rows, batch.references
    if max(len(rows), len(refs)) > _DIRECT_ROWS or {rows.dtype, refs.dtype} != {working_type(rows)}:
        return None
    kind, power = next(key for key, metric in reversed(_METRICS.items()) if metric == batch.metric)
    distance = kind(normalize_embeddings=batch.normalize, power=power, collect_stats=False)
    with torch.autocast(rows.device.type, enabled=False):
        return direction(batch) * distance(rows, refs)


def batch_from_labels(
    rows: Tensor,
    labels: Tensor,
    refs: Tensor,
    ref_labels: Tensor | None,
    geometry: Geometry,
    own_rows: Tensor | None = None,
) -> Batch:
    """The library leaves out the pairs (i, i) when both sides share one labels object."""
    if ref_labels is None or ref_labels is labels:
        if labels.is_floating_point():
            labels = label_bits(labels)
        if refs is rows:
            return labelled_batch(rows, labels, None, None, None, *geometry)
        if len(refs) != len(rows):
            raise Unfusable("ref_emb has no labels of its own, and not one row per label")
        ref_labels, own_rows = labels, torch.arange(len(rows), device=rows.device)
    elif labels.is_floating_point() or ref_labels.is_floating_point():
        labels, ref_labels = label_bits(labels), label_bits(ref_labels)
    return labelled_batch(rows, labels, refs, ref_labels, own_rows, *geometry)


def index_columns(indices: Any, rows: Tensor, refs: Tensor) -> list[Tensor]:
    """A caller's (a, p, n) or (a1, p, a2, n), on the rows' device and counted from the start."""
    sides = (rows, refs, refs) if len(indices) == 3 else (rows, refs, rows, refs)
    if len(indices) != len(sides) or not all(map(_is_index_column, indices)):
        raise Unfusable("indices_tuple is not three or four 1-d tensors of integers")
    lengths = [column.shape[0] for column in indices]
    if lengths[0] != lengths[1] or lengths[-2] != lengths[-1]:
        raise Unfusable("the tensors of indices_tuple differ in length")
    columns = [column.to(rows.device, torch.int64) for column in indices]
    return [
        column if not length or int(column.min()) >= 0 else column + (column < 0) * len(side)
        for column, length, side in zip(columns, lengths, sides, strict=True)
    ]


def with_listed(batch: Batch, *columns: Tensor) -> Batch:
    """The same rows, with three checked columns in place of labels."""
    return Batch(batch.rows, batch.refs, None, None, None, torch.stack(columns), *batch[6:])


def _is_index_column(column: Any) -> bool:
    kinds = (torch.int64, torch.int32)
    return isinstance(column, Tensor) and column.dim() == 1 and column.dtype in kinds
