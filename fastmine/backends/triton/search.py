"""Finds extremes and neighbours: through the sieve where that pays, and exactly in any case."""

import torch
import triton.language as tl
from torch import Tensor

from ..protocol import Pick, Progress
from .keys import no_keys, pack
from .launch import Block, Count, architecture, in_steps, kernel
from .scan import HARDEST, scan_hardest, scan_picks
from .sieve import MOST_NEIGHBOURS, Sieve
from .space import Side, Space
from .stripe import Stripe, load_tile, stripe_rows, stripes

# The multiply-adds from which the sieve should repay its launches, by whether the GPU has fast
# float64. Both are about 0.1 ms of a scan, by the data sheets; neither has been measured.
SIEVE_FROM = {True: 2**30, False: 2**25}
_FAST_FLOAT64 = 80, 90, 100
STEP_WORK = 2**39  # multiply-adds between one report of progress and the next
NEIGHBOUR_STEP = 4096  # anchors, at 12 KB of candidates each


def _sieve_pays(space: Space) -> bool:
    if architecture() < 80:  # Triton leaves their tensor cores idle, and the tiles would not fit
        return False
    work = space.count * space.ref_count * space.refs.width
    return work >= SIEVE_FROM[architecture() in _FAST_FLOAT64]


def extreme_keys(
    space: Space, picks: tuple[Pick, Pick], progress: Progress | None = None, wait: bool = False
) -> Tensor:
    """2×B keys of each anchor's positive and negative."""
    points = space.anchors.points
    keys = no_keys(points, 2, space.count)
    sieve = Sieve(space) if picks == HARDEST and _sieve_pays(space) else None
    step = max(STEP_WORK // space.refs.points.numel(), 1024) if wait else space.count
    for rows in in_steps(points, step, progress, wait):
        if sieve is not None:
            scan_hardest(space, keys, rows, sieve.search(keys, rows))
        elif picks == HARDEST:
            scan_hardest(space, keys, rows)
        else:
            scan_picks(space, keys, rows, picks)
    return keys


def neighbour_keys(space: Space, k: int, progress: Progress | None) -> Tensor:
    """B×k keys of each anchor's nearest negatives, in order."""
    if k > MOST_NEIGHBOURS or not _sieve_pays(space):
        return _select(space, space.anchors, k, progress)
    sieve, keys = Sieve(space), no_keys(space.anchors.points, space.count, k)
    for rows in in_steps(keys, NEIGHBOUR_STEP, progress):
        queue = sieve.search(keys, rows, k)
        if length := int(queue.lengths):
            unsettled = queue.anchors[0, :length]
            keys[unsettled] = _select(space, space.anchors.take(unsettled), k, None)
    return keys.sort(1).values


def _select(space: Space, anchors: Side, k: int, progress: Progress | None) -> Tensor:
    nearest = no_keys(anchors.points, len(anchors.norms), k)
    for measured in stripes(space, anchors, progress):
        count = len(measured.anchors.norms)
        keys = measured.stripe.weights.view(torch.int64)  # a search has no other use for them
        measured.run(key_negatives, keys, space.index_mask)
        nearest[measured.rows] = keys[:count].topk(k, largest=False).values
    return nearest


@kernel(ROWS=1, COLUMNS=2048, num_warps=16)
def key_negatives(
    stripe: Stripe,
    count: Count,
    ref_count: Count,
    keys: Block,
    index_mask: Count,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A key for each negative, so that any selection of the smallest breaks ties by index."""
    _rows, live, starts = stripe_rows(count, ref_count, ROWS)
    for first in range(0, ref_count, COLUMNS):
        columns, d, _positive, negative = load_tile(stripe, starts, live, first, ref_count, COLUMNS)
        found = pack(d, columns, negative, index_mask)
        tl.store(keys + starts + columns, found, live & (columns < ref_count))
