"""Pairs of rows: which are genuine (their labels match), and how far apart they are."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..backends.protocol import Batch

VALUES_AT_ONCE = 2**18


def labels_of(batch: Batch) -> np.ndarray:
    """Class numbers, or a bit set for each row."""
    assert batch.labels is not None
    return batch.labels.cpu().numpy()


def are_genuine(labels: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For the rows at two arrays of indices, which broadcast against each other."""
    if labels.ndim == 1:
        return labels[first] == labels[second]
    shared = np.zeros(np.broadcast_shapes(first.shape, second.shape), bool)
    for word in labels.T:
        shared |= word[first] & word[second] != 0
    return shared


def genuine_pairs(labels: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A flag for each pair of a row with one of these labels and a row with one of the others."""
    first = np.arange(len(labels))[:, None]
    return are_genuine(
        np.concatenate([labels, others]), first, len(labels) + np.arange(len(others))
    )


def totals(labels: np.ndarray) -> tuple[int, int]:
    """How many pairs are genuine, and how many are impostors."""
    genuine = int(_partners(labels)[0].sum()) // 2
    return genuine, len(labels) * (len(labels) - 1) // 2 - genuine


def _partners(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With how many other rows each row makes a genuine pair, and an impostor pair."""
    axis = None if labels.ndim == 1 else 0
    kinds, kind, sizes = np.unique(labels, return_inverse=True, return_counts=True, axis=axis)
    if labels.ndim == 2:
        matching = _matching(kinds, np.arange(len(kinds)))
        sizes = np.fromiter((row @ sizes for row in matching), np.int64)
    # A row with any label matches itself.
    genuine = np.maximum(sizes[kind.ravel()] - 1, 0)
    return genuine, len(labels) - 1 - genuine


def _matching(labels: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """For each of some rows, a flag for every row that shares one of its labels."""
    words = np.ascontiguousarray(labels.T)
    for own in labels[rows]:
        yield (words[own != 0] & own[own != 0, None]).any(0)


def draw_pairs(labels: np.ndarray, each: int = 3000) -> np.ndarray:
    """P×2 rows: up to `each` distinct genuine pairs, and as many impostors. Always the same."""
    random = np.random.default_rng(0)
    draw = _draw_by_class if labels.ndim == 1 else _draw_by_overlap
    kinds = []
    for first, second in draw(labels, 5 * each, random):
        rows = np.sort(np.stack([first, second], 1)[first != second], axis=1)
        kinds.append(random.permutation(np.unique(rows, axis=0))[:each])
    return np.concatenate([rows[: min(map(len, kinds))] for rows in kinds])


def _draw_by_class(
    labels: np.ndarray, count: int, random: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    order = np.argsort(labels, kind="stable")
    starts = np.searchsorted(labels[order], labels)
    sizes = np.searchsorted(labels[order], labels, side="right") - starts
    anchors = random.choice(np.flatnonzero(sizes > 1), count)
    yield anchors, order[starts[anchors] + random.integers(sizes[anchors])]
    anchors = random.integers(len(labels), size=count)
    beyond = (starts + sizes)[anchors] + random.integers(len(labels) - sizes[anchors])
    yield anchors, order[beyond % len(labels)]


def _draw_by_overlap(
    labels: np.ndarray, count: int, random: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for genuine, partners in zip((True, False), _partners(labels), strict=True):
        drawn = random.choice(np.flatnonzero(partners), count)
        anchors, times = np.unique(drawn, return_counts=True)
        rows = zip(_matching(labels, anchors), times, strict=True)
        seconds = [random.choice(np.flatnonzero(row == genuine), size) for row, size in rows]
        yield anchors.repeat(times), np.concatenate(seconds)


def paired_distances(rows: Tensor, first: Tensor, second: Tensor, unit: bool = False) -> Tensor:
    """Squared distances, in float64 on the CPU. With `unit`, rows are scaled to length 1 first."""

    def points(indices: Tensor) -> Tensor:
        some = rows[indices.to(rows.device)].cpu().double()
        return torch.nn.functional.normalize(some, eps=1e-300) if unit else some

    result, step = torch.empty(len(first), dtype=torch.float64), VALUES_AT_ONCE // rows.shape[1] + 1
    for part, i, j in zip(*(x.split(step) for x in (result, first, second)), strict=True):
        torch.sum((points(i) - points(j)).square(), 1, out=part)
    return result
