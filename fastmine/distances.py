"""Distances between rows: the whole matrix, or each row's nearest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .arguments.batches import Labels, labelled_batch, unlabelled_batch
from .arguments.options import check_backend, parse_distance
from .arguments.values import check_count, check_tensor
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
    queries: Tensor,
    references: Tensor | None = None,
    *,
    k: int = 1,
    squared: bool = True,
    normalize: bool = False,
    cosine: bool = False,
    labels: Labels | None = None,
    ref_labels: Labels | None = None,
    beyond: float | Tensor | np.ndarray | Sequence[float] | None = None,
    self_indices: Tensor | None = None,
    progress: bool | Progress = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Each query's exact k nearest references, nearest first: B×k distances and indices.

    Without `references` the queries are searched among themselves, and no row is its own
    neighbour; with them, `self_indices` may name a row to leave out for each query. `labels` and
    `ref_labels` leave only the rows with other labels. `beyond`, a number or one for each query,
    leaves only greater distances. A query with fewer than k rows left gets infinity and −1 in its
    last places. `progress` is True for a bar, or a function that is told the share done. The
    distances have no gradient, and a `k` above the number of references is an error.

    A row within 1e-5 of `beyond`, relative to it, may fall on either side. So leave out a known
    positive by its label, or add a margin to its distance. A bound in the thick of the distances
    is slower, since many rows near it are measured exactly.
    """
    check_backend(backend)
    names, distance = ("queries", "references"), parse_distance(squared, normalize, cosine)
    if labels is None and ref_labels is None:
        batch = unlabelled_batch(names, queries, references, self_indices, *distance)
    else:
        tensors = queries, labels, references, ref_labels, self_indices
        batch = labelled_batch(*tensors, *distance, (*names, "ref_labels"))
    if beyond is not None:
        batch = batch._replace(beyond=_checked_beyond(beyond, batch))
    with reporting(progress, "neighbours") as report:
        return search.nearest(batch, check_count("k", k), backend, report)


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
