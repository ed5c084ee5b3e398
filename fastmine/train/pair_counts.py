"""Histograms of the squared distances of all pairs, in bounded memory, and VAL at a given FAR.

Distances are binned by their float32 bits, which sort as the distances do.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

import fastmine

FAR = 1e-3
BLOCK = 1024
SAMPLE_ROWS = 1500
BIN_BITS = 21
INFINITY = int(np.float32(np.inf).view(np.int32))


class PairCounts(NamedTuple):
    """Bin 0 holds all below the bits `low`, and bin i the i-th stretch of 2^`shift` from there."""

    same: np.ndarray
    different: np.ndarray
    low: int
    shift: int

    def start(self, bins: Any) -> Any:
        return self.low + ((bins - 1) << self.shift)


def as_distance(bits: Any) -> Any:
    return np.asarray(bits, np.int32).view(np.float32)


def count_pairs(
    embeddings: Tensor, labels: np.ndarray, low: int = 0, high: int = INFINITY, shift: int = 16
) -> PairCounts:
    """Counts the pairs whose distance has bits below `high`."""
    size = ((high - 1 - low) >> shift) + 2
    counts = np.zeros(2 * size, np.int64)
    for bits, different in _pairs_below(embeddings, labels, high):
        np.add.at(counts, np.maximum(((bits - low) >> shift) + 1, 0) + size * different, 1)
    return PairCounts(counts[:size], counts[size:], low, shift)


def _pairs_below(
    embeddings: Tensor, labels: np.ndarray, high: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each such unordered pair once, a block at a time: its bits, and if its labels differ."""
    blocks = embeddings.float().split(BLOCK)
    for i, rows in enumerate(blocks):
        for j, columns in enumerate([*blocks[:i], None]):
            bits = fastmine.pairwise_distances(rows, columns).cpu().numpy().view(np.int32)
            below = bits < high
            if columns is None:
                below &= np.tri(len(rows), k=-1, dtype=bool)
            places = np.flatnonzero(below)
            row = places // bits.shape[1]
            column = places - row * bits.shape[1]
            yield bits.take(places), labels[i * BLOCK :][row] != labels[j * BLOCK :][column]


def val_at_far(embeddings: Tensor, labels: np.ndarray, far: float = FAR) -> dict[str, Any]:
    """The share of same-identity pairs accepted at the largest threshold with FAR at most `far`.

    It is exact. A sample says where to look for the first false accept too many, and a pass over
    all pairs counts that range by single float32 values. A miss or a wide range costs another pass.
    """
    sizes = np.unique(labels, return_counts=True)[1]
    same = int((sizes * (sizes - 1)).sum()) // 2
    allowed = int(far * (len(labels) * (len(labels) - 1) // 2 - same))
    low, high = _likely_range(embeddings, labels, far)
    while True:
        shift = max((high - 1 - low).bit_length() - BIN_BITS, 0)
        counts = count_pairs(embeddings, labels, low, high, shift)
        place = int(np.searchsorted(counts.different.cumsum(), allowed, side="right"))
        if place == 0:
            low, high = 0, low
        elif place == len(counts.different):
            if high == INFINITY:
                raise ValueError("The embeddings' distances are not finite")
            low, high = high, INFINITY
        elif shift:
            low, high = counts.start(place), min(counts.start(place + 1), high)
        else:
            break
    return {
        "val_at_far": int(counts.same[:place].sum()) / same,
        "far": far,
        "far_threshold": float(np.nextafter(as_distance(counts.start(place)), np.float32(-1))),
    }


def _likely_range(embeddings: Tensor, labels: np.ndarray, far: float) -> tuple[int, int]:
    rows = np.random.default_rng(0).permutation(len(labels))[:SAMPLE_ROWS]
    distances = fastmine.pairwise_distances(embeddings[rows].float()).cpu().numpy()
    bits = distances.view(np.int32)[labels[rows, None] != labels[rows]]
    if not len(bits):
        return 0, INFINITY
    ranks = [int(0.7 * far * len(bits)), min(int(1.4 * far * len(bits)) + 2, len(bits) - 1)]
    bits.partition(ranks[1])
    low, high = np.sort(bits[: ranks[1] + 1])[ranks].tolist()
    # The pass may round a distance differently, by up to the library's promised 1e-5.
    return max(min(low, INFINITY) - 256, 0), min(high + 256, INFINITY)
