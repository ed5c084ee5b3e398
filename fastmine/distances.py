"""Distances between rows: the whole matrix, or each row's nearest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .arguments.arrays import Rows, as_rows, is_in_memory
from .arguments.batches import Labels, labelled_batch, unlabelled_batch
from .arguments.options import Distance, check_backend, parse_distance
from .arguments.values import as_tensor, check_count, check_flag, check_tensor
from .backends.protocol import Batch, Progress, working_type
from .ops import search
from .ops.distances import distance_matrix
from .progress import reporting


def pairwise_distances(
    x: Tensor,
    y: Tensor | None = None,
    *,
    squared: bool = True,
    cosine: bool = False,
    backend: str | None = None,
) -> Tensor:
    """The differentiable matrix of Euclidean distances between the rows of `x` and of `y`.

    Each entry is accurate relative to itself, however close the two rows are. Without `y` the
    matrix is symmetric, with a zero diagonal. With `cosine` the distance is 1 − cos.
    """
    check_backend(backend)
    batch = unlabelled_batch(("x", "y"), x, y, None, *parse_distance(squared, False, cosine))
    return distance_matrix(batch, backend)


def nearest_neighbors(
    queries: Rows,
    references: Rows | None = None,
    *,
    k: int = 1,
    squared: bool = True,
    normalize: bool = False,
    cosine: bool = False,
    dot: bool = False,
    labels: Labels | None = None,
    ref_labels: Labels | None = None,
    beyond: float | Tensor | np.ndarray | Sequence[float] | None = None,
    self_indices: Labels | None = None,
    progress: bool | Progress = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Each query's exact k nearest references, nearest first: B×k distances and indices.

    With `dot` the distance is −x·y, so the largest products come first. Either side may be a NumPy
    array, or a read-only memory map that is larger than memory; the results are tensors.

    Without `references` the queries are searched among themselves, and no row is its own
    neighbour; with them, `self_indices` may name a row to leave out for each query. `labels` and
    `ref_labels` leave only the rows with other labels. `beyond`, a number or one for each query,
    leaves only rows whose returned distance is greater. A query with fewer than k rows left gets
    infinity and −1 in its last places. `progress` is True for a bar, or a function that is told the
    share done. The distances have no gradient, and a `k` above the number of references is an
    error.
    """
    check_backend(backend)
    names, measure = ("queries", "references"), parse_measure(squared, normalize, cosine, dot)
    rows = as_rows("queries", queries)
    refs = None if references is None else as_rows("references", references)
    own = as_tensor("self_indices", self_indices, rows.device)
    if labels is None and ref_labels is None:
        batch = unlabelled_batch(names, rows, refs, own, *measure)
    else:
        batch = labelled_batch(
            rows, labels, refs, ref_labels, own, *measure, (*names, "ref_labels")
        )
    if beyond is not None:
        batch = batch._replace(beyond=_checked_beyond(beyond, batch))
    # Among themselves, a copy lets rows halve their products.
    may_scan = dot or refs is not None or not is_in_memory(queries)
    with reporting(progress, "neighbours") as report:
        return search.nearest(batch, check_count("k", k), backend, report, may_scan=may_scan)


def parse_measure(
    squared: Any = True, normalize: Any = False, cosine: Any = False, dot: Any = False
) -> Distance:
    distance = parse_distance(squared, normalize, cosine)
    check_flag("dot", dot)
    if dot and cosine:
        raise ValueError("dot and cosine are two measures, so only one can be True")
    return Distance("dot", normalize) if dot else distance


def _checked_beyond(beyond: Any, batch: Batch) -> Tensor:
    """One bound for each query, of the distances' type."""
    if not isinstance(beyond, Tensor):
        if (values := np.asarray(beyond)).dtype.kind not in "iuf":
            raise TypeError(f"beyond must hold numbers, not {values.dtype}")
        beyond = torch.from_numpy(values.astype(np.float64))
    check_tensor("beyond", beyond)
    if beyond.dtype is torch.bool or beyond.is_complex():
        raise TypeError(f"beyond must hold numbers, not {beyond.dtype}")
    count = batch.rows.shape[0]
    if beyond.shape not in ((), (count,)):
        raise ValueError(
            f"beyond has shape {tuple(beyond.shape)}; give a number, or one for each of the "
            f"{count} queries (1-d)"
        )
    if beyond.isnan().any():
        raise ValueError("beyond holds NaN; for no bound, give -inf")
    dtype = torch.promote_types(working_type(batch.rows), working_type(batch.references))
    return beyond.detach().to(dtype).to(batch.rows.device).expand(count)
