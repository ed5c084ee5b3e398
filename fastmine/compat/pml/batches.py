"""Reads pytorch-metric-learning's distance objects and call arguments as a `Batch`."""

from typing import Any, TypeVar

import torch
from pytorch_metric_learning.distances import CosineSimilarity, DotProductSimilarity, LpDistance
from torch import Tensor

from ...arguments.batches import labelled_batch
from ...backends.protocol import Batch, Metric, working_type
from ...torch_private import has_forward_hooks
from ..paths import Unfusable, label_bits

Geometry = tuple[Metric, bool]  # the metric, and whether rows are normalised
Number = TypeVar("Number", float, Tensor)

_ROUNDINGS = 8  # of the working type, by which the distance of orthogonal rows may miss 1

# By exact class, since a subclass may compute anything, and by power.
_METRICS: dict[tuple[type, Any], Metric] = {
    (LpDistance, 1): "euclidean",
    (LpDistance, 2): "squared",
    (CosineSimilarity, 1): "dot",
    (DotProductSimilarity, 1): "dot",
}


def geometry_of(distance: Any) -> Geometry:
    kind = type(distance)
    metric = _METRICS.get((kind, getattr(distance, "power", None)))
    if metric is not None and distance.p == 2:
        if has_forward_hooks(distance):
            raise Unfusable("the distance has a forward hook")
        normalize = bool(distance.normalize_embeddings)
        # Unlike a dot product, 1 − cos tells close rows apart.
        return "cosine" if metric == "dot" and normalize else metric, normalize
    options = f"(p={distance.p}, power={distance.power})" if (kind, 1) in _METRICS else ""
    raise Unfusable(f"the distance {kind.__name__}{options} has no kernel")


def is_similarity(batch: Batch) -> bool:
    return batch.metric in ("dot", "cosine")


def converted(batch: Batch, value: Number) -> Number:
    """The kernels' distance for the library's distance or similarity, or the other way round."""
    return int(batch.metric == "cosine") - value if is_similarity(batch) else value


def limit_of(batch: Batch, value: float, upwards: bool) -> float:
    """The kernels' distance for a limit of the library's, moved off the cosine of 0.

    Many pairs of sparse rows have that cosine exactly, but their 1 − cos is 1 only up to rounding.
    """
    if batch.metric != "cosine" or value != 0:
        return converted(batch, value)
    rounding = _ROUNDINGS * torch.finfo(working_type(batch.rows)).eps
    return 1 + rounding if upwards else 1 - rounding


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
