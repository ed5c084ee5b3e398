"""Groups unit vectors by average linkage, in memory that grows only with their number.

Two clusters merge while the mean squared distance between their rows is at most the threshold.
For unit vectors that mean is 2 − 2·a·b, where a and b are the clusters' means. SciPy's linkage
needs a whole matrix, so it runs on each connected part of the graph of near neighbours. Later
rounds work on the clusters' means, and join what the graph or a cut had kept apart.
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform
from torch import Tensor

import fastmine

NEIGHBOURS = 10
LARGEST_PART = 4096  # rows, whose linkage takes about 200 MB
ROUNDS = 4


def cluster(embeddings: Tensor, threshold: float) -> np.ndarray:
    """Each row's cluster. They are numbered from 0, the largest first."""
    labels, means = np.arange(len(embeddings)), embeddings
    for _ in range(ROUNDS):
        merged = np.arange(len(means))
        for part in _parts(means, threshold):
            distances = (means[part] @ means[part].T).mul_(-2).add_(2).clamp_(min=0).numpy()
            tree = linkage(squareform(distances, checks=False), "average")
            found = fcluster(tree, threshold, "distance")
            merged[part] = part[np.unique(found, return_index=True)[1]][found - 1]
        _, labels, sizes = np.unique(merged[labels], return_inverse=True, return_counts=True)
        if len(sizes) == len(means):
            break
        sums = embeddings.new_zeros(len(sizes), embeddings.shape[1])
        sums.index_add_(0, torch.from_numpy(labels), embeddings)
        means = sums / torch.from_numpy(sizes)[:, None]
    return np.argsort(-sizes, kind="stable").argsort()[labels]


def _parts(means: Tensor, threshold: float) -> Iterator[np.ndarray]:
    """Sets of two rows or more, within which clusters may merge."""
    if (count := len(means)) <= LARGEST_PART:
        yield from [np.arange(count)] if count > 1 else []
        return
    distances, neighbours = fastmine.nearest_neighbors(means, k=NEIGHBOURS)
    # The mean distance between two clusters is that between their means, plus their variances.
    variances = 1 - means.square().sum(1)
    near = distances + variances[:, None] + variances[neighbours] <= threshold
    ends = near.nonzero()[:, 0].int().numpy(), neighbours[near].int().numpy()
    graph = coo_array((np.ones(len(ends[0]), bool), ends), shape=(count, count))
    components = connected_components(graph, directed=False)[1]
    order = np.argsort(components, kind="stable")
    for part in np.split(order, np.bincount(components).cumsum()[:-1]):
        if len(part) > 1:
            yield from _cut(means, part)


def _cut(means: Tensor, part: np.ndarray) -> Iterator[np.ndarray]:
    """Cuts a part in two along its principal axis, until each piece is small enough."""
    if len(part) <= LARGEST_PART:
        yield part
        return
    rows = means[part]
    axis = torch.linalg.eigh(rows.T.cov()).eigenvectors[:, -1]
    for piece in np.array_split(part[(rows @ axis).argsort(stable=True).numpy()], 2):
        yield from _cut(means, piece)
