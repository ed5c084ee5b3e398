"""What a loss module reports about its last batch."""

from typing import NamedTuple

from torch import Tensor


class Stats(NamedTuple):
    """Distances are the loss's own: after normalisation, and squared if the loss squares them."""

    mined: int  # triplets, or pairs
    active: int  # those of them that cost something
    left_out: int  # anchors with no positive or no negative
    positive_distance: float  # the mean d(a, p) over what was mined
    negative_distance: float  # the mean d(a, n)
    spread: float  # root mean square distance of the rows from their mean; near 0 is a collapse


def read_stats(totals: Tensor, visits: int) -> Stats:
    """Copies a kernel's totals from the device; it saw each mined item `visits` times."""
    mined, active, left_out, *measures = totals.tolist()
    return Stats(int(mined) // visits, int(active) // visits, int(left_out), *measures)
