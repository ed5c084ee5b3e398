"""Each anchor's farthest or nearest positive and negative, from float64 tiles that are not kept.

This serves small batches, picks with limits, and the anchors that the sieve could not settle.
"""

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from ..protocol import Pick
from .keys import NO_KEY, key_distance, pack
from .launch import Block, Count, Real, any_of, block_indices, exact, splits
from .metric import in_metric, tile_distances, tile_kernel
from .space import Side, Space, on_side

HARDEST = Pick(farthest=True), Pick(farthest=False)
# The host cannot know how long a queue is, so a fixed number of programs work through it.
_QUEUE_BLOCKS = 4


class Queue(NamedTuple):
    """The anchors that are left to scan."""

    anchors: Any  # sides × B
    lengths: Any  # how many there are on each side
    order: Any  # of the references, in which a class lies together


def scan_hardest(space: Space, keys: Tensor, rows: slice, queue: Queue | None = None) -> None:
    """Lowers 2×B `keys` to the hardest picks of `rows`, or of those among them that are queued."""
    _launch(space, keys, rows, queue, HARDEST, None)


def scan_picks(space: Space, keys: Tensor, rows: slice, picks: tuple[Pick, Pick]) -> None:
    """Lowers 2×B `keys` to any two picks; a semi-hard one comes after the one it depends on."""
    for side in (1, 0) if picks[0].semihard else (0, 1):
        _launch(space, keys, rows, None, picks, side)


def _launch(
    space: Space,
    keys: Tensor,
    rows: slice,
    queue: Queue | None,
    picks: tuple[Pick, Pick],
    side: int | None,
) -> None:
    """Scans one side within its pick's limits, or both sides with none."""
    limited = side is not None
    sides, pick = 1 if limited else 2, picks[side or 0]
    blocks = scan.blocks(rows.stop - rows.start)
    blocks = blocks if queue is None else min(blocks, _QUEUE_BLOCKS)
    grid = blocks, splits(blocks * sides, scan.blocks(space.ref_count, "COLUMNS")), sides
    farthest = picks[0].farthest | picks[1].farthest << 1
    work = keys, space.index_mask, rows.start, rows.stop, queue, side or 0, farthest
    limits = float(pick.low), float(pick.high), int(pick.semihard), limited
    scan[grid](*space.measuring(space.anchors), *work, *limits, space.words)


@tile_kernel
def scan(
    anchors: Side,
    refs: Side,
    count: Count,
    ref_count: Count,
    metric: Count,
    keys: Block,
    index_mask: Count,
    first: Count,
    last: Count,
    queue: Queue,  # or None
    first_side: Count,
    farthest: Count,  # one bit for each side
    low: Real,
    high: Real,
    semihard: Count,
    LIMITED: tl.constexpr,
    WORDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DIMS: tl.constexpr,
    DIRECT_DIMS: tl.constexpr,
) -> None:
    side = first_side + tl.program_id(2)
    sign = 1 - 2 * (farthest >> side & 1)
    offset = side.to(tl.int64) * count
    length = last - first
    if queue is not None:
        length = tl.load(queue.lengths + side)

    # Hoisting the addresses out of these loops would spill registers.
    blocks, tiles = tl.cdiv(length, ROWS), tl.cdiv(ref_count, COLUMNS)
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), disable_licm=True):
        rows, live = block_indices(block, length, ROWS)
        if queue is not None:
            rows = tl.load(queue.anchors + offset + rows)
        else:
            rows += first
        best = tl.full((ROWS,), NO_KEY, tl.int64)
        for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), disable_licm=True):
            # Indices past the end repeat the last, which changes no extreme.
            columns = block_indices(tile, ref_count, COLUMNS)[0]
            if queue is not None:
                columns = tl.load(queue.order + columns)
            wanted = on_side(anchors, refs, rows[:, None], columns[None, :], side, WORDS)
            if any_of(wanted):
                d = tile_distances(anchors, refs, rows, columns, wanted, metric, DIMS, DIRECT_DIMS)
                if LIMITED:
                    d = in_metric(d, metric)
                    wanted &= (exact(low) <= d) & (d <= exact(high))
                    if semihard != 0:
                        rival = tl.load(keys + (count - offset) + rows)[:, None]
                        limit = key_distance(rival, index_mask) * (
                            1 - 2 * (farthest >> 1 - side & 1)
                        )
                        # Shortened as the rival's distance was, so that a tie is still one.
                        short = key_distance(pack(d, 0, wanted, index_mask), index_mask)
                        wanted &= (rival != NO_KEY) & tl.where(
                            side == 0, short < limit, short > limit
                        )
                found = pack(d * sign, columns[None, :], wanted, index_mask)
                best = tl.minimum(best, tl.min(found, 1))
        tl.atomic_min(keys + offset + rows, best, live, sem="relaxed")
