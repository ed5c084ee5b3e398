"""Finds wrong labels by a vote of each image's neighbours."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import fastmine

VOTERS = 10
MOST_DOUBTED = 0.1  # of the images that have voters; above it, the model is in doubt instead


class Suspect(NamedTuple):
    """`votes` are for the suggested label, and `own_votes` for the image's."""

    image: str
    label: str
    suggested_label: str
    votes: int
    own_votes: int
    score: float


def suspect_labels(
    embeddings: Tensor, identities: np.ndarray, names: np.ndarray
) -> dict[int, Suspect]:
    """The rows whose neighbours prefer another label to theirs, the clearest cases first.

    A row has as many voters as there are others with its label, up to ten, so that a small identity
    is not outvoted for being small. A row that is alone under its label is therefore never listed.
    """
    called, numbers = np.unique(identities, return_inverse=True)
    labels, most = torch.from_numpy(numbers), min(VOTERS, len(numbers) - 1)
    _, neighbours = fastmine.nearest_neighbors(embeddings, k=most)
    ballots = labels[neighbours]
    counted = torch.arange(most) < labels.bincount()[labels, None] - 1
    own = ballots == labels[:, None]
    own_votes = (counted & own).sum(1)
    alike = ballots[:, :, None] == ballots[:, None]
    votes, place = (alike & (counted & ~own)[:, None]).sum(2).max(1)
    rivals = ballots.gather(1, place[:, None])[:, 0]

    rows = (votes > own_votes).nonzero()[:, 0]
    scores = (votes - own_votes)[rows] / VOTERS + _leaning(embeddings, labels, rows, rivals[rows])
    scores, order = scores.sort(descending=True, stable=True)
    return {
        row: Suspect(
            image=str(names[row]),
            label=str(identities[row]),
            suggested_label=str(called[int(rivals[row])]),
            votes=int(votes[row]),
            own_votes=int(own_votes[row]),
            score=round(score, 3),
        )
        for row, score in zip(rows[order].tolist(), scores.tolist(), strict=True)
    }


def _leaning(embeddings: Tensor, labels: Tensor, rows: Tensor, rivals: Tensor) -> Tensor:
    """For unit vectors, a row's mean squared distance to its own label less that to its rival."""
    sizes, found, own = labels.bincount(), embeddings[rows], labels[rows]
    sums = embeddings.new_zeros(len(sizes), embeddings.shape[1]).index_add_(0, labels, embeddings)
    towards = sums[rivals] / sizes[rivals, None] - (sums[own] - found) / (sizes[own, None] - 1)
    return 2 * (found * towards).sum(1)


def cannot_judge(suspects: int, labels: np.ndarray) -> str | None:
    """Words for a list so long that it says more of the model than of the labels."""
    judged = int((np.bincount(labels)[labels] > 1).sum())
    if suspects <= MOST_DOUBTED * judged:
        return None
    return (
        f"The model cannot judge these labels: it doubts {suspects:,} of {judged:,}. "
        "Unless so many are wrong, it is too weak."
    )
