"""Checks a call's tensors against each other, and gathers them into a `Batch`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends.protocol import Batch, Metric
from .values import as_tensor, check_indices, check_length, check_rows, check_tensor

Labels = Tensor | np.ndarray | Sequence[Any]
Listed = Sequence[Tensor]
_NO_ID = -(2**63)  # for the rows of a queue, if `key_ids` covers only the keys


def labelled_batch(
    embeddings: Tensor,
    labels: Labels | None,
    ref_embeddings: Tensor | None,
    ref_labels: Labels | None,
    self_indices: Tensor | None,
    metric: Metric,
    normalize: bool,
    names: tuple[str, str, str] = ("embeddings", "ref_embeddings", "ref_labels"),
) -> Batch:
    """A batch whose labels say which rows are positives; `names` are the caller's words."""
    name, ref_name, ref_labels_name = names
    _check_sides(name, embeddings, ref_name, ref_embeddings, self_indices)
    if labels is None:
        raise ValueError(f"labels is missing: give one per row of {name}")
    labels = _checked_labels("labels", labels, name, embeddings)
    if (ref_embeddings is None) != (ref_labels is None):
        raise ValueError(f"{ref_name} and {ref_labels_name} must be given together")
    checked_refs = None
    if ref_embeddings is not None:
        ref_labels = checked_refs = _checked_labels(
            ref_labels_name, ref_labels, ref_name, ref_embeddings
        )
        if ref_labels.shape[1:] != labels.shape[1:]:
            raise ValueError(
                f"{ref_labels_name} has shape {tuple(ref_labels.shape)} but labels has "
                f"{tuple(labels.shape)}; both must be 1-d, or multi-hot over the same classes"
            )
    return Batch(
        embeddings, ref_embeddings, labels, checked_refs, self_indices, None, metric, normalize
    )


def unlabelled_batch(
    names: tuple[str, str],
    rows: Tensor,
    refs: Tensor | None,
    self_indices: Tensor | None,
    metric: Metric,
    normalize: bool,
) -> Batch:
    """A batch of rows alone; `names` are the caller's words for `rows` and `refs`."""
    _check_sides(names[0], rows, names[1], refs, self_indices)
    return Batch(rows, refs, self_indices=self_indices, metric=metric, normalize=normalize)


def keyed_batch(
    queries: Tensor,
    keys: Tensor,
    metric: Metric,
    normalize: bool,
    targets: Labels | None = None,
    key_ids: Labels | None = None,
    queue: Tensor | None = None,
) -> Batch:
    """A batch in which each query's positive is its target: by default, the key of its number."""
    check_tensor("keys", keys)
    _check_sides("queries", queries, "keys", keys, None)
    if targets is not None:
        labels = _checked_indices("targets", targets, "queries", queries)
    elif keys.shape[0] < queries.shape[0]:
        raise ValueError(
            f"keys has {keys.shape[0]} rows but queries has {queries.shape[0]}; "
            "each query needs its own key, or an entry in targets"
        )
    else:
        labels = torch.arange(queries.shape[0], device=queries.device)
    refs, ids = keys, None
    if queue is not None:
        _check_sides("queries", queries, "ref_embeddings", queue, None)
        refs = torch.cat([keys, queue])
    if key_ids is not None:
        ids = as_tensor("key_ids", key_ids, keys.device)
        check_indices("key_ids", ids, keys.device)
        if ids.shape[0] != refs.shape[0]:
            check_length("key_ids", ids, "keys", keys)
            rest = labels.new_full((refs.shape[0] - ids.shape[0],), _NO_ID, dtype=torch.int64)
            ids = torch.cat([ids.long(), rest])
    return Batch(queries, refs, labels=labels, metric=metric, normalize=normalize, ref_ids=ids)


def class_batch(
    embeddings: Tensor, labels: Labels, weight: Tensor, metric: Metric, normalize: bool
) -> Batch:
    """A batch whose labels are numbers of rows of `weight`."""
    check_tensor("weight", weight)
    _check_sides("embeddings", embeddings, "weight", weight, None)
    classes = _checked_indices("labels", labels, "embeddings", embeddings)
    return Batch(embeddings, weight, labels=classes, metric=metric, normalize=normalize)


def _checked_indices(name: str, values: Labels, rows_name: str, rows: Tensor) -> Tensor:
    indices = as_tensor(name, values, rows.device)
    check_indices(name, indices, rows.device)
    check_length(name, indices, rows_name, rows)
    return indices


def listed_batch(
    name: str,
    listed: Listed,
    embeddings: Tensor,
    labels: Labels | None,
    ref_embeddings: Tensor | None,
    ref_labels: Labels | None,
    self_indices: Tensor | None,
    metric: Metric,
    normalize: bool,
) -> Batch:
    """A batch with its own "triplets" or "pairs". Labels are read only to sort unflagged pairs."""
    if self_indices is not None:
        raise ValueError(f"self_indices guides mining, so it cannot be given with {name}")
    _check_sides("embeddings", embeddings, "ref_embeddings", ref_embeddings, None)
    columns = _index_columns(name, listed, embeddings.device)
    if len(columns) == 2:
        if labels is None:
            raise ValueError("pairs needs labels, or a third tensor that marks the similar pairs")
        known = labelled_batch(
            embeddings, labels, ref_embeddings, ref_labels, None, metric, normalize
        )
        first = _labels_at(known.labels, columns[0])
        second = _labels_at(known.labels if ref_labels is None else known.ref_labels, columns[1])
        columns.append(first == second if first.dim() == 1 else (first * second != 0).any(1))
    indices = torch.stack([column.long() for column in columns])
    return Batch(embeddings, ref_embeddings, listed=indices, metric=metric, normalize=normalize)


def _labels_at(labels: Any, indices: Tensor) -> Tensor:
    # A wrong index is reported later, with the others; until then it reads a padding row.
    padded = torch.cat([labels, labels.new_zeros((1, *labels.shape[1:]))])
    picked = padded[indices.long().clamp(0, labels.shape[0])]
    return picked.long() if labels.dim() == 1 else picked


def _index_columns(name: str, listed: Any, device: torch.device) -> list[Tensor]:
    pairs = name == "pairs"
    # A bare 3×3 tensor could be read by rows or by columns, so no bare tensor is taken.
    if not isinstance(listed, (tuple, list)) or len(listed) not in ((2, 3) if pairs else (3,)):
        form = (
            "(first, second) or (first, second, similar)"
            if pairs
            else "(anchors, positives, negatives)"
        )
        raise TypeError(f"{name} must be a tuple of 1-d tensors: {form}")
    columns = list(listed)
    if pairs and len(columns) == 3:
        check_tensor("pairs[2]", columns[2], device)
        if columns[2].is_floating_point():
            # Anything but 0 or 1 becomes −1, which is refused with the other bad indices.
            columns[2] = torch.where(columns[2] == 0, 0, torch.where(columns[2] == 1, 1, -1))
        columns[2] = columns[2].long()
    for i, column in enumerate(columns):
        check_indices(f"{name}[{i}]", column, device)
        check_length(f"{name}[{i}]", column, f"{name}[0]", columns[0])
    return columns


def _check_sides(
    name: str, rows: Tensor, ref_name: str, refs: Tensor | None, self_indices: Tensor | None
) -> None:
    check_rows(name, rows)
    if refs is not None:
        check_rows(ref_name, refs, rows.device)
        if refs.shape[1] != rows.shape[1]:
            raise ValueError(
                f"{ref_name} has {refs.shape[1]} columns but {name} has {rows.shape[1]}"
            )
    if self_indices is not None:
        if refs is None:
            raise ValueError(f"self_indices points into {ref_name}, which was not given")
        check_indices("self_indices", self_indices, rows.device)
        check_length("self_indices", self_indices, name, rows)


def _checked_labels(name: str, labels: Any, rows_name: str, rows: Tensor) -> Tensor:
    device = rows.device
    labels = as_tensor(name, labels, device)
    check_tensor(name, labels, device)
    axes, dtype = labels.ndim, labels.dtype
    if axes != 1 and (axes != 2 or labels.shape[1] < 2):
        raise ValueError(
            f"{name} has shape {tuple(labels.shape)}; give one integer per row (1-d), "
            "or a multi-hot matrix with a column for each of two or more classes"
        )
    if dtype.is_complex or (axes == 1 and dtype.is_floating_point):
        raise TypeError(f"{name} has dtype {dtype}; class labels must be integers")
    check_length(name, labels, rows_name, rows)
    return labels
