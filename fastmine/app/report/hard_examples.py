"""Finds the images that disagree most with their labels."""

import torch
from torch import Tensor

import fastmine
from fastmine.metrics.pairs import paired_distances


def hardest_triplets(embeddings: Tensor, labels: Tensor, count: int) -> list[dict]:
    """The worst batch-hard triplets. None share an image, or one bad label would fill them all."""
    a, p, n = fastmine.mine_triplets(embeddings, labels, mining="hard")
    positive, negative = paired_distances(embeddings, a, p), paired_distances(embeddings, a, n)
    rows, distances = torch.stack([a, p, n], 1).tolist(), torch.stack([positive, negative], 1)
    chosen: list[dict] = []
    for i in (negative - positive).argsort(stable=True).tolist():
        if len(chosen) < count and all(set(rows[i]).isdisjoint(x["rows"]) for x in chosen):
            chosen.append({"rows": rows[i], "distances": distances[i].tolist()})
    return chosen
