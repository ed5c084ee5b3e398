"""How good an embedding is: retrieval, VAL at a given FAR, and ten-fold verification accuracy.

Distances are squared, and a pair is accepted when its distance is at most the threshold.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import fastmine
from fastmine.train.pairs import Pairs, draw_pairs

RECALL_AT = (1, 5, 10)
FAR = 1e-3
BLOCK = 1024
HALF_WORD = 2**16


def score(
    embeddings: Tensor, labels: np.ndarray, pairs: Pairs | None = None
) -> tuple[dict[str, Any], "PairCounts"]:
    """Every figure that the trainer reports, and the distances' histogram behind its ROC."""
    if not embeddings.isfinite().all():
        raise ValueError("The model gives embeddings that are not finite, so it cannot be scored")
    identities = torch.from_numpy(labels).to(embeddings.device)
    pairs = pairs or draw_pairs(labels)
    distances = paired_distances(embeddings, *torch.from_numpy(pairs.rows).unbind(1)).cpu().numpy()
    counts = count_pairs(embeddings, identities)
    figures = {"images": len(labels), "identities": len(np.unique(labels))}
    figures |= retrieval(embeddings, identities) | fold_accuracy(distances, pairs)
    return figures | val_at_far(embeddings, identities, counts), counts


def paired_distances(embeddings: Tensor, first: Tensor, second: Tensor) -> Tensor:
    parts = zip(first.split(BLOCK), second.split(BLOCK), strict=True)
    return torch.cat([(embeddings[i] - embeddings[j]).square().sum(1) for i, j in parts])


def retrieval(embeddings: Tensor, labels: Tensor) -> dict[str, Any]:
    """recall@k and MAP@R. Each image that has R > 0 others of its identity searches the rest."""
    _, identity, sizes = labels.unique(return_inverse=True, return_counts=True)
    relevant = sizes[identity] - 1
    queries = relevant.nonzero()[:, 0]
    sums = dict.fromkeys([*(f"recall_at_{k}" for k in RECALL_AT), "map_at_r"], 0.0)
    for rows in queries.split(max(BLOCK**2 // int(sizes.max() + 10), 1)):
        depth = min(max(int(relevant[rows].max()), *RECALL_AT), len(labels) - 1)
        _, found = fastmine.nearest_neighbors(
            embeddings[rows], embeddings, k=depth, self_indices=rows
        )
        hits = labels[found] == labels[rows, None]
        for k in RECALL_AT:
            sums[f"recall_at_{k}"] += int(hits[:, :k].any(1).sum())
        places = torch.arange(1, depth + 1, device=hits.device)
        precision = hits.cumsum(1).double() / places * (hits & (places <= relevant[rows, None]))
        sums["map_at_r"] += float((precision.sum(1) / relevant[rows]).sum())
    return {name: total / len(queries) for name, total in sums.items()}


def best_threshold(distances: np.ndarray, same: np.ndarray) -> float:
    """The threshold that gets most pairs right, midway between the distances around it."""
    values, position = np.unique(distances.astype(np.float64), return_inverse=True)
    gain = np.cumsum([0, *np.bincount(position, np.where(same, 1, -1))])
    cuts = [np.nextafter(values[0], -1), *(values[:-1] + values[1:]) / 2, values[-1]]
    return float(cuts[gain.argmax()])


def fold_accuracy(distances: np.ndarray, pairs: Pairs) -> dict[str, Any]:
    """LFW's protocol: each fold is tested at the threshold that is best for the others."""
    accuracies, distances = [], distances.astype(np.float64)
    for fold in np.unique(pairs.folds):
        tested = pairs.folds == fold
        threshold = best_threshold(distances[~tested], pairs.same[~tested])
        accuracies.append(np.mean((distances[tested] <= threshold) == pairs.same[tested]))
    return {
        "accuracy": float(np.mean(accuracies)),
        "accuracy_standard_error": float(np.std(accuracies, ddof=1) / len(accuracies) ** 0.5),
        "threshold": best_threshold(distances, pairs.same),
        "pairs": len(distances),
    }


class PairCounts(NamedTuple):
    """All pairs, binned by the upper 16 bits of their float32 distance, which sort as it does."""

    same: np.ndarray
    different: np.ndarray

    @property
    def lower_edges(self) -> np.ndarray:
        return (np.arange(HALF_WORD, dtype=np.uint32) << 16).view(np.float32)


def count_pairs(embeddings: Tensor, labels: Tensor, upper: int | None = None) -> PairCounts:
    """With `upper`, counts only that bin's pairs, by the lower 16 bits of their distance."""
    counts = torch.zeros(2 * HALF_WORD, dtype=torch.int64, device=embeddings.device)
    for distances, different in _all_pairs(embeddings, labels):
        bits = distances.view(torch.int32)
        bins = bits >> 16
        if upper is not None:
            inside = (bins == upper).nonzero()[:, 0]
            bins, different = bits[inside] & (HALF_WORD - 1), different[inside]
        counts += torch.bincount(bins.add_(different, alpha=HALF_WORD), minlength=len(counts))
    return PairCounts(*counts.view(2, -1).cpu().numpy())


def _all_pairs(embeddings: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Every unordered pair once, a block at a time: its distance, and if its labels differ."""
    blocks = list(zip(embeddings.float().split(BLOCK), labels.split(BLOCK), strict=True))
    for i, (rows, row_labels) in enumerate(blocks):
        above = torch.triu_indices(len(rows), len(rows), 1, device=rows.device).unbind()
        yield fastmine.pairwise_distances(rows)[above], row_labels[above[0]] != row_labels[above[1]]
        for columns, column_labels in blocks[:i]:
            different = row_labels[:, None] != column_labels
            yield fastmine.pairwise_distances(rows, columns).flatten(), different.flatten()


def val_at_far(
    embeddings: Tensor, labels: Tensor, counts: PairCounts, far: float = FAR
) -> dict[str, Any]:
    """The share of same-identity pairs accepted at the largest threshold with FAR at most `far`.

    It is exact: `counts` finds the bin of the first false accept too many, and a second pass
    over the pairs resolves that bin to single float32 values.
    """
    allowed = int(far * int(counts.different.sum()))
    upper = int(np.searchsorted(counts.different.cumsum(), allowed, side="right"))
    inside = count_pairs(embeddings, labels, upper)
    allowed -= counts.different[:upper].sum()
    lower = int(np.searchsorted(inside.different.cumsum(), allowed, side="right"))
    accepted = counts.same[:upper].sum() + inside.same[:lower].sum()
    first_refused = np.uint32(upper << 16 | lower).view(np.float32)
    return {
        "val_at_far": float(accepted / counts.same.sum()),
        "far": far,
        "far_threshold": float(np.nextafter(first_refused, np.float32(-1))),
    }
