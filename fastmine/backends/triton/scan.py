"""Each anchor's farthest or nearest positive and negative, from float64 tiles that are not kept.

This serves small batches, picks with limits, and the anchors that the sieve could not settle.
"""

import triton.language as tl
from torch import Tensor

from ..protocol import Pick
from .keys import NO_KEY, key_distance, pack
from .launch import (
    Block,
    Count,
    Real,
    any_of,
    block_indices,
    exact,
    kernel,
    splits,
)
from .space import Side, Space, in_metric, on_side, tile_distances

# The host cannot know how long a queue is, so a fixed number of programs work through it.
_QUEUE_BLOCKS = 4


def scan_hardest(
    space: Space, keys: Tensor, rows: slice, queue: tuple[Tensor, Tensor, Tensor] | None = None
) -> None:
    """Lowers 2×B `keys` to the farthest positives and the nearest negatives.

    A `queue` replaces `rows`: 2×B anchors, how many there are on each side, and an order of the
    references in which a class lies together.
    """
    _launch(space, keys, rows, queue or (None, None, None), 0, 2, Pick(farthest=True), False)


def scan_picks(space: Space, keys: Tensor, rows: slice, positive: Pick, negative: Pick) -> None:
    """Lowers 2×B `keys` to any two picks; a semi-hard one comes after the one it depends on."""
    picks = positive, negative
    for side in (1, 0) if positive.semihard else (0, 1):
        rival_farthest = picks[1 - side].farthest
        _launch(space, keys, rows, (None, None, None), side, 1, picks[side], True, rival_farthest)


def _launch(
    space: Space,
    keys: Tensor,
    rows: slice,
    queue: tuple[Tensor | None, ...],
    side: int,
    sides: int,
    pick: Pick,
    limited: bool,
    rival_farthest: bool = False,
) -> None:
    blocks = scan.blocks(rows.stop - rows.start)
    blocks = blocks if queue[0] is None else min(blocks, _QUEUE_BLOCKS)
    grid = blocks, splits(blocks * sides, scan.blocks(space.ref_count, "COLUMNS")), sides
    farthest = pick.farthest << side | rival_farthest << (1 - side)
    limits = float(pick.low), float(pick.high), int(pick.semihard), limited
    work = keys, space.index_mask, rows.start, rows.stop, *queue, side, farthest
    scan[grid](*space.measuring(space.anchors), *work, *limits, space.words)


@kernel(ROWS=32, COLUMNS=64, DIMS=16, DIRECT_DIMS=1, num_warps=8, num_stages=3)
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
    queue: Block,
    queued: Block,
    order: Block,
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
        length = tl.load(queued + side)

    # Hoisting the addresses out of these loops would spill registers.
    blocks, tiles = tl.cdiv(length, ROWS), tl.cdiv(ref_count, COLUMNS)
    for block in tl.range(tl.program_id(0), blocks, tl.num_programs(0), disable_licm=True):
        rows, live = block_indices(block, length, ROWS)
        if queue is not None:
            rows = tl.load(queue + offset + rows)
        else:
            rows += first
        best = tl.full((ROWS,), NO_KEY, tl.int64)
        for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), disable_licm=True):
            # Indices past the end repeat the last, which changes no extreme.
            columns = block_indices(tile, ref_count, COLUMNS)[0]
            if order is not None:
                columns = tl.load(order + columns)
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
