"""Groups unit vectors by average linkage, in memory that grows only with their number.

Two clusters merge while the mean squared distance between their rows is at most the threshold.
That is the squared distance between the clusters' means, plus both variances. SciPy's linkage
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
    labels = np.arange(len(embeddings))
    means, variances = embeddings, embeddings.new_zeros(len(embeddings))
    for _ in range(ROUNDS):
        merged = np.arange(len(means))
        for part in _parts(means, variances, threshold):
            distances = fastmine.pairwise_distances(means[part])
            distances.add_(variances[part]).add_(variances[part, None])
            tree = linkage(squareform(distances.numpy(), checks=False), "average")
            found = fcluster(tree, threshold, "distance") - 1
            _, firsts = np.unique(found, return_index=True)
            merged[part] = part[firsts[found]]
        _, labels, sizes = np.unique(merged[labels], return_inverse=True, return_counts=True)
        if len(sizes) == len(means):
            break
        means, variances = _means_and_variances(embeddings, labels)
    return np.argsort(-sizes, kind="stable").argsort()[labels]


def _means_and_variances(embeddings: Tensor, labels: np.ndarray) -> tuple[Tensor, Tensor]:
    """Measured from each cluster's first row, so that copies of one row have exactly no spread."""
    _, firsts, counts = np.unique(labels, return_index=True, return_counts=True)
    origins, owners, sizes = embeddings[firsts], torch.from_numpy(labels), torch.from_numpy(counts)
    offsets = origins[owners].neg_().add_(embeddings)
    shifts = torch.zeros_like(origins).index_add_(0, owners, offsets) / sizes[:, None]
    squares = origins.new_zeros(len(origins)).index_add_(0, owners, offsets.square_().sum(1))
    return origins + shifts, (squares / sizes - shifts.square().sum(1)).clamp_(min=0)


def _parts(means: Tensor, variances: Tensor, threshold: float) -> Iterator[np.ndarray]:
    """Sets of two rows or more, within which clusters may merge."""
    if (count := len(means)) <= LARGEST_PART:
        if count > 1:
            yield np.arange(count)
        return
    distances, neighbours = fastmine.nearest_neighbors(means, k=NEIGHBOURS)
    near = distances + variances[:, None] + variances[neighbours] <= threshold
    starts, ends = near.nonzero()[:, 0].int().numpy(), neighbours[near].int().numpy()
    graph = coo_array((np.ones(len(starts), bool), (starts, ends)), shape=(count, count))
    _, components = connected_components(graph, directed=False)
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
