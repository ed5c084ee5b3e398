"""What a loss module reports about its last batch."""

import math
from typing import NamedTuple

from torch import Tensor

from .backends.protocol import Count, LossSums, Sum


class Stats(NamedTuple):
    """Distances are the loss's own: after normalisation, and squared if the loss squares them.

    For a softmax loss, `mined` counts the terms, all of which are active, and a distance is 1 − s.
    With cosines, zero rows count as one more direction in the spread.
    """

    mined: int  # triplets, or pairs
    active: int  # those of them that cost something
    left_out: int  # anchors with no positive or no negative
    positive_distance: float  # the mean d(a, p) over what was mined
    negative_distance: float  # the mean d(a, n)
    spread: float  # root mean square distance of the rows from their mean; near 0 is a collapse
    # For a softmax loss, over the rows that have exactly one positive: how often it is nearer than
    # every negative, before any margin. NaN if there is no such row.
    accuracy: float = math.nan


def read_stats(result: LossSums) -> Stats:
    """A result's counts and sums stay on their device until this reads them."""
    counts, sums = result.counts.tolist(), result.sums.tolist()
    judged, right = (0, 0) if result.hits is None else result.hits.tolist()
    return Stats(
        mined=counts[Count.MINED] // result.repeats,
        active=counts[Count.ACTIVE] // result.repeats,
        left_out=counts[Count.LEFT_OUT],
        positive_distance=sums[Sum.TO_POSITIVES] / max(counts[Count.POSITIVES], 1),
        negative_distance=sums[Sum.TO_NEGATIVES] / max(counts[Count.NEGATIVES], 1),
        spread=sums[Sum.SPREAD],
        accuracy=right / judged if judged else math.nan,
    )


class Totals:
    """How objects that 0.3.0 pickled hold the counts of their last batch."""

    def __new__(cls, counts: Tensor, sums: Tensor, repeats: int) -> LossSums:  # type: ignore[misc]
        return LossSums(counts, sums, None, None, None, None, repeats=repeats)
