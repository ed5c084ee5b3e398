"""Finds wrong labels by a vote of each image's neighbours."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import fastmine

VOTERS = 10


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
    sizes, ballots = labels.bincount(), labels[fastmine.nearest_neighbors(embeddings, k=most)[1]]
    counted, own = torch.arange(most) < sizes[labels, None] - 1, ballots == labels[:, None]
    support = ((ballots[:, :, None] == ballots[:, None]) & (counted & ~own)[:, None]).sum(2)
    (votes, place), own_votes = support.max(1), (counted & own).sum(1)
    rows = (votes > own_votes).nonzero()[:, 0]
    found, label, rival = embeddings[rows], labels[rows], ballots[rows, place[rows]]
    # For unit vectors, this is the mean squared distance to its own label less that to the rival.
    sums = embeddings.new_zeros(len(sizes), embeddings.shape[1]).index_add_(0, labels, embeddings)
    towards = sums[rival] / sizes[rival, None] - (sums[label] - found) / (sizes[label, None] - 1)
    scores = (votes - own_votes)[rows] / VOTERS + 2 * (found * towards).sum(1)
    order = scores.argsort(descending=True, stable=True)
    table = rows, label, rival, votes[rows], own_votes[rows], scores
    columns = (column[order].tolist() for column in table)
    return {
        row: Suspect(str(names[row]), str(called[a]), str(called[b]), more, fewer, round(score, 3))
        for row, a, b, more, fewer, score in zip(*columns, strict=True)
    }
