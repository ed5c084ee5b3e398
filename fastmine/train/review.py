"""Finds the training images that disagree most with their labels."""

from typing import NamedTuple

import torch
from torch import Tensor

import fastmine
from fastmine.train.metrics import paired_distances


class Triplet(NamedTuple):
    rows: list[int]  # anchor, positive, negative
    distances: list[float]  # from the anchor to the positive, and to the negative


def hardest_triplets(embeddings: Tensor, labels: Tensor, count: int) -> list[Triplet]:
    """The worst batch-hard triplets, none sharing an image, so that one bad label fills one."""
    a, p, n = fastmine.mine_triplets(embeddings, labels, mining="hard")
    positive, negative = paired_distances(embeddings, a, p), paired_distances(embeddings, a, n)
    order = (negative - positive).argsort(stable=True)
    rows, distances = torch.stack([a, p, n], 1)[order], torch.stack([positive, negative], 1)[order]
    chosen: list[Triplet] = []
    for triplet in map(Triplet, rows.tolist(), distances.tolist()):
        if len(chosen) == count:
            break
        if not any(set(triplet.rows) & set(other.rows) for other in chosen):
            chosen.append(triplet)
    return chosen


def highest_scores(
    embeddings: Tensor, labels: Tensor, margin: float, count: int
) -> dict[int, float]:
    """The rows that all triplets together pull on most, each with its score over the mean."""
    # A model that has fitted its data leaves no gradient at its own margin, so widen that.
    for wider in (margin, margin + 0.2, margin + 0.5, margin + 1):
        scores = fastmine.importance_scores(embeddings, labels, mining="all", margin=wider)
        if scores.count_nonzero() >= 4 * count:
            break
    top = scores.topk(min(count, int(scores.count_nonzero())))
    return dict(zip(top.indices.tolist(), (top.values / scores.mean()).tolist(), strict=True))
