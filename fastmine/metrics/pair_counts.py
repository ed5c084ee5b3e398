"""Histograms of the distances of all pairs, in bounded memory, and the threshold for a given FAR.

Distances are binned by their bits, which sort as the distances do.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.protocol import Batch
from ..ops.distances import distance_matrix
from .pairs import genuine_pairs, labels_of, totals
from .rates import threshold_between

BLOCK = 1024
SAMPLE_ROWS = 1500
BIN_BITS = 21
SLACK = 2**14  # about 0.1% of a float32 distance: room for rounding, and for a short threshold


class PairCounts(NamedTuple):
    """Bin 0 holds all below the bits `low`, and bin i the i-th stretch of 2^`shift` from there."""

    same: np.ndarray
    different: np.ndarray
    low: int
    shift: int

    def start(self, bins: Any) -> Any:
        return self.low + ((bins - 1) << self.shift)


def as_distance(bits: Any, size: int = 4) -> Any:
    """The floats of `size` bytes that have these bits."""
    return np.asarray(bits, f"i{size}").view(f"f{size}")


def _as_bits(distances: Any, size: int) -> Any:
    return np.asarray(distances, f"f{size}").view(f"i{size}")


def _float_size(batch: Batch) -> int:
    return max(batch.rows.element_size(), 4)


def _bits_between(batch: Batch, rows: Tensor, refs: Tensor | None, backend: str | None) -> Any:
    matrix = distance_matrix(
        Batch(rows, refs, metric=batch.metric, normalize=batch.normalize), backend
    )
    return _as_bits(matrix.cpu().numpy(), _float_size(batch))


def count_pairs(
    batch: Batch, low: int = 0, high: int = 2**31 - 1, shift: int = 16, backend: str | None = None
) -> PairCounts:
    """Counts the pairs whose distance has bits below `high`. The defaults cover float32."""
    size = ((high - 1 - low) >> shift) + 2
    counts = PairCounts(np.zeros(size, np.int64), np.zeros(size, np.int64), low, shift)
    labels, blocks = labels_of(batch), batch.rows.split(BLOCK)
    for i, rows in enumerate(blocks):
        for j, columns in enumerate([*blocks[:i], None]):
            bits = _bits_between(batch, rows, columns, backend)
            below = bits < high
            if columns is None:  # a block holds each of its own pairs twice
                below &= np.tri(len(rows), k=-1, dtype=bool)
            own, theirs = labels[i * BLOCK :][:BLOCK], labels[j * BLOCK :][:BLOCK]
            genuine = genuine_pairs(own, theirs)
            genuine &= below
            _count(counts, counts.same, bits, genuine)
            _count(counts, counts.different, bits, below ^ genuine)
    return counts


def _count(counts: PairCounts, bins: np.ndarray, bits: np.ndarray, chosen: np.ndarray) -> None:
    # Most pairs fall in no bin or in the first, so only the others are gathered.
    values = bits[chosen & (bits >= counts.low)]
    bins[0] += np.count_nonzero(chosen) - len(values)
    if len(values) and values.min() == values.max():  # as on collapsed rows
        bins[((values[0] - counts.low) >> counts.shift) + 1] += len(values)
    else:
        np.add.at(bins, ((values - counts.low) >> counts.shift) + 1, 1)


def accepted(batch: Batch, threshold: float) -> tuple[int, int]:
    """How many genuine pairs, and how many impostor pairs, lie within the threshold."""
    above = max(int(_as_bits(threshold, _float_size(batch))) + 1, 0)
    counts = count_pairs(batch, above, above)
    return int(counts.same[0]), int(counts.different[0])


def threshold_for(batch: Batch, allowed: int, backend: str | None = None) -> tuple[float, int]:
    """The loosest threshold with at most `allowed` false accepts, and its true accepts.

    It is exact. A sample only says where to look first, and a pass over all pairs counts that
    range by single values. A miss or a wide range costs another pass.
    """
    size = _float_size(batch)
    end = int(_as_bits(np.inf, size)) + 1
    low, high = _likely_range(batch, allowed / totals(labels_of(batch))[1], backend)
    while True:
        shift = max((high - 1 - low).bit_length() - BIN_BITS, 0)
        counts = count_pairs(batch, low, high, shift, backend)
        place = int(np.searchsorted(counts.different.cumsum(), allowed, side="right"))
        if place == 0:
            low, high = 0, low
        elif place == len(counts.different):
            if high >= end:  # only NaN is left
                raise OverflowError("the rows' squared lengths overflow float64")
            low, high = high, end
        elif shift:
            low, high = max(counts.start(place) - SLACK, 0), min(counts.start(place + 1), high)
        else:
            break
    # No pair lies between the last one that is accepted and the first impostor too many.
    last = int(np.flatnonzero(counts.same[:place] + counts.different[:place]).max(initial=0))
    taken, refused = as_distance([max(counts.start(last), 0), counts.start(place)], size).tolist()
    in_range = torch.finfo(torch.float32).tiny < refused < np.inf
    if size == 4 and not (in_range or (refused == 0 and _zeros_are_exact(batch))):
        # At the ends of float32's range, different distances round to one value.
        return threshold_for(batch._replace(rows=batch.rows.to(torch.float64)), allowed, backend)
    if refused == np.inf:
        raise OverflowError("the rows' squared lengths overflow float64")
    return threshold_between(taken, refused, f"f{size}"), int(counts.same[:place].sum())


def _zeros_are_exact(batch: Batch) -> bool:
    """Whether no value is so small that the square of a difference could underflow float32."""
    for rows in batch.rows.split(BLOCK):
        sizes = rows.float().abs()
        unit = sizes.amax(1, keepdim=True) if batch.normalize else 1
        if ((sizes > 0) & (sizes < 1e-10 * unit)).any():
            return False
    return True


def _likely_range(batch: Batch, far: float, backend: str | None) -> tuple[int, int]:
    infinity = int(_as_bits(np.inf, _float_size(batch)))
    rows = np.random.default_rng(0).permutation(len(batch.rows))[:SAMPLE_ROWS]
    impostors = np.triu(~genuine_pairs(labels_of(batch)[rows], labels_of(batch)[rows]), 1)
    bits = _bits_between(batch, batch.rows[rows], None, backend)[impostors]
    if not len(bits):
        return 0, infinity
    ranks = [int(0.7 * far * len(bits)), min(int(1.4 * far * len(bits)) + 2, len(bits) - 1)]
    bits.partition(ranks[1])
    low, high = np.sort(bits[: ranks[1] + 1])[ranks].clip(0, infinity).tolist()
    return max(low - SLACK, 0), high + SLACK
