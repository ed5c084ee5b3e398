"""Finds the images that disagree most with their labels."""

from typing import NamedTuple

from torch import Tensor

import fastmine
from fastmine.metrics.pairs import paired_distances


class Triplet(NamedTuple):
    """Three rows, and the squared distances from the anchor."""

    anchor: int
    positive: int
    negative: int
    to_positive: float
    to_negative: float


def hardest_triplets(embeddings: Tensor, labels: Tensor, count: int) -> list[Triplet]:
    """The worst batch-hard triplets. None share an image, or one bad label would fill them all."""
    anchors, positives, negatives = fastmine.mine_triplets(embeddings, labels, mining="hard")
    to_positive = paired_distances(embeddings, anchors, positives)
    to_negative = paired_distances(embeddings, anchors, negatives)
    chosen: list[Triplet] = []
    used: set[int] = set()
    for i in (to_negative - to_positive).argsort(stable=True).tolist():
        rows = int(anchors[i]), int(positives[i]), int(negatives[i])
        if used.isdisjoint(rows):
            used.update(rows)
            chosen.append(Triplet(*rows, float(to_positive[i]), float(to_negative[i])))
        if len(chosen) == count:
            break
    return chosen
