"""Exact extremes and nearest neighbours at the speed of float16 tensor cores: filter, then refine.

1. `sift` bounds every distance from below (see `halves`), at one multiply-add and one minimum a
   pair. The references are dealt into slots, a group of a few from each tile. For each anchor, a
   slot keeps its best group, and the least bound of the rest.
2. `refine` measures the kept groups in float64, best first, until no bound can beat its answer.
3. Where the rest of a slot still could, it measures all of that slot. If that would take too
   long, it queues the anchor for an exact scan instead.

Rows are sorted by label first, so that nearly every tile holds only negatives and needs no mask.
Side 0 is the positives, whose distances are negated so that both sides look for a minimum.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .halves import TILE, Halves, floors_of, frame_of, halves_of
from .keys import NO_KEY, key_distance, pack
from .launch import (
    INF,
    Block,
    Count,
    any_of,
    architecture,
    block_indices,
    kernel,
    paired_registers,
    splits,
)
from .metric import DOT, direct_distances
from .scan import Queue
from .space import Side, Space, on_side, share_label

MOST_NEIGHBOURS = 32  # beyond this, too many of them fall into one slot
_EXTREME_SLOTS, _NEIGHBOUR_SLOTS = 128, 1024  # the most for an anchor
_HELD_WIDTH = tl.constexpr(128)  # anchors up to this wide stay on the chip


class Slots(NamedTuple):
    """For each side, anchor, part and slot. A part is every so-many-th tile."""

    bounds: Any
    tiles: Any
    rests: Any


def _sift_tile(width: int, multi_hot: bool) -> dict[str, int]:
    """SLOTS is such that, in the tensor cores' layout, one thread holds all of a group."""
    if architecture() != 90:
        return {"ROWS": 32 if multi_hot else 64, "SLOTS": 32, "num_stages": 3}
    if multi_hot:
        return {"ROWS": 64, "SLOTS": 16, "num_stages": 2}
    if width > _HELD_WIDTH.value:
        return {"ROWS": 128, "SLOTS": 16, "num_stages": 3}
    # Two or three programs then fit a multiprocessor, and one reduces while another multiplies.
    if width < _HELD_WIDTH.value:
        return {"ROWS": 64, "SLOTS": 16, "num_stages": 3, "num_warps": 4}
    return {"ROWS": 128, "SLOTS": 16, "num_stages": 2, "maxnreg": paired_registers()}


class Sieve:
    def __init__(self, space: Space) -> None:
        self.space, self.frame = space, frame_of(space)
        self.refs, ref_labels = self._sorted(space.refs)
        own = space.batch.refs is None
        self.anchors, labels = (self.refs, ref_labels) if own else self._sorted(space.anchors)
        # Where each anchor's class starts and ends among the references.
        self.classes = [
            torch.searchsorted(ref_labels, labels, out_int32=True, right=right)
            if space.words is None
            else None
            for right in (False, True)
        ]

    def _sorted(self, side: Side) -> tuple[Halves, Tensor]:
        if self.space.words is None:
            labels, order = side.labels.sort(stable=True)
        else:
            labels, order = side.labels, torch.arange(len(side.labels), device=side.labels.device)
        return halves_of(side, order, self.frame, self.space.metric), labels

    def search(self, keys: Tensor, rows: slice, k: int | None = None) -> Queue:
        """Fills `keys` for the anchors at `rows` of the label order.

        They are 2×B, of the farthest positives and nearest negatives, or B×k, of the nearest
        negatives in no order. Returns the anchors that it could not settle.
        """
        space, length = self.space, rows.stop - rows.start
        padded, width = self.refs.points.shape
        tile = _sift_tile(width, space.words is not None)
        blocks = -(-length // tile["ROWS"])
        sides, most = (2, _EXTREME_SLOTS) if k is None else (1, _NEIGHBOUR_SLOTS)
        most_parts = most // tile["SLOTS"]
        parts = min(splits(blocks, most_parts) if k is None else most_parts, padded // TILE.value)

        bounds = keys.new_empty((sides, length, parts, tile["SLOTS"]), dtype=torch.float32)
        slots = Slots(bounds, torch.empty_like(bounds, dtype=torch.int32), torch.empty_like(bounds))
        pairing = space.anchors, space.refs, self.anchors, self.refs, space.ref_count
        shared = *pairing, slots, rows.start, length
        sift[(blocks, parts, sides)](*shared, *self.classes, space.words, width, **tile)

        lengths = keys.new_zeros(sides, dtype=torch.int32)
        queue = Queue(keys.new_empty((sides, space.count)), lengths, self.refs.order)
        measuring = space.count, space.metric, self.frame, parts
        answer = keys, space.index_mask, k or 1, queue
        sizes = space.words, most_parts, tile["SLOTS"], 1 if k is None else MOST_NEIGHBOURS
        refine[(refine.blocks(length), sides)](*shared, *measuring, *answer, *sizes)
        return queue


@triton.jit
def _products(
    held: Block, left: Block, halves: Halves, columns: Block, WIDTH: tl.constexpr
) -> Block:
    """hᵢ·hⱼ, for anchors that are `held` whole, or else are read from `left` piece by piece."""
    right = halves.points + columns[:, None] * WIDTH + tl.arange(0, held.shape[1])
    if WIDTH <= _HELD_WIDTH:
        products = tl.dot(held, tl.trans(tl.load(right)))
    else:
        products = tl.zeros((held.shape[0], TILE), tl.float32)
        for start in tl.range(0, WIDTH, held.shape[1]):
            products = tl.dot(tl.load(left + start), tl.trans(tl.load(right + start)), products)
    return products


@triton.jit
def _keep(bounds: Block, tile: Block, best: Block, tiles: Block, rests: Block) -> tuple[Block, ...]:
    SLOTS: tl.constexpr = best.shape[1]
    least = tl.min(tl.reshape(bounds, (bounds.shape[0], TILE // SLOTS, SLOTS)), 1)
    rests = tl.minimum(rests, tl.maximum(best, least))
    return tl.minimum(best, least), tl.where(least < best, tile, tiles), rests


@kernel(num_warps=8)
def sift(
    anchors: Side,
    refs: Side,
    halves: Halves,
    ref_halves: Halves,
    ref_count: Count,
    slots: Slots,
    first: Count,
    length: Count,
    class_starts: Block,
    class_ends: Block,
    WORDS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    # Rows past the end repeat the last, and so store what it stores.
    items = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), length - 1)
    part, parts, side = tl.program_id(1), tl.num_programs(1), 1 - tl.program_id(2)
    places = (first + items).to(tl.int64)
    DIMS: tl.constexpr = WIDTH if WIDTH <= _HELD_WIDTH else 64
    left = halves.points + places[:, None] * WIDTH + tl.arange(0, DIMS)
    held = tl.load(left)
    floors = floors_of(ref_halves, ref_count, side)
    best = tl.full((ROWS, SLOTS), INF, tl.float32)
    tiles, rests = tl.zeros((ROWS, SLOTS), tl.int32), best

    # This part's tiles from `mixed_start` to `mixed_end` may hold positives.
    tile_count = tl.cdiv(ref_count, TILE)
    mixed_start, mixed_end = part, tile_count
    if WORDS is None:
        starts, ends = tl.load(class_starts + places), tl.load(class_ends + places)
        mixed_start = part + parts * tl.cdiv(tl.min(starts) // TILE - part, parts)
        mixed_end = part + parts * tl.cdiv(tl.cdiv(tl.max(ends), TILE) - part, parts)
        # Modulo 2³², the positives and the negatives are each one run of places.
        origins = tl.where(side == 0, starts, tl.where(starts < ends, ends, 0))
        spans = tl.where(side == 0, ends - starts, tl.minimum(starts - ends, -1)).to(tl.uint32)

    for tile in range(mixed_start, mixed_end, parts):
        spots = tile * TILE + tl.arange(0, TILE)
        columns = spots.to(tl.int64)
        if WORDS is None:
            wanted = (spots[None, :] - origins[:, None]).to(tl.uint32) < spans[:, None]
        else:
            inside = tl.minimum(columns, ref_count - 1)[None, :]
            wanted = share_label(anchors, refs, places[:, None], inside, WORDS).to(tl.int32) != side
        products = _products(held, left, ref_halves, columns, WIDTH)
        bounds = tl.load(floors + columns)[None, :] + (2.0 - 4 * side) * products
        best, tiles, rests = _keep(tl.where(wanted, bounds, INF), tile, best, tiles, rests)

    if WORDS is None:
        mixed = mixed_end - mixed_start
        for step in range(part, side * (tile_count - mixed), parts):
            tile = step + tl.where(step < mixed_start, 0, mixed)
            columns = tile.to(tl.int64) * TILE + tl.arange(0, TILE)
            products = _products(held, left, ref_halves, columns, WIDTH)
            bounds = tl.load(floors + columns)[None, :] - 2 * products
            best, tiles, rests = _keep(bounds, tile, best, tiles, rests)

    entries = (tl.program_id(2).to(tl.int64) * length + items) * parts + part
    entries = entries[:, None] * SLOTS + tl.arange(0, SLOTS)
    tl.store(slots.bounds + entries, best)
    tl.store(slots.tiles + entries, tiles)
    tl.store(slots.rests + entries, rests)


@triton.jit
def _examine(
    kept: Block,
    first: Block,
    wanted: Block,
    anchors: Side,
    refs: Side,
    rows: Block,
    order: Block,
    ref_count: Block,
    side: Block,
    metric: Block,
    index_mask: Block,
    WORDS: tl.constexpr,
    SLOTS: tl.constexpr,
    DIMS: tl.constexpr,
) -> Block:
    """Measures the group that starts at place `first`, and keeps the least keys."""
    spots = first + tl.arange(0, TILE // SLOTS)[None, :] * SLOTS
    columns = tl.load(order + tl.minimum(spots, ref_count - 1))
    wanted = wanted & (spots < ref_count) & on_side(anchors, refs, rows, columns, side, WORDS)
    d = direct_distances(anchors, refs, rows, tl.where(wanted, columns, 0), metric, DIMS)
    found = pack(d * (2 * side - 1), columns, wanted, index_mask)
    best = tl.min(found, 1, keep_dims=True)
    worst, place = tl.max(kept, 1, return_indices=True, keep_dims=True)
    while any_of(best < worst):
        kept = tl.where(
            tl.arange(0, kept.shape[1])[None, :] == place, tl.minimum(best, worst), kept
        )
        found = tl.where(found == best, NO_KEY, found)
        best = tl.min(found, 1, keep_dims=True)
        worst, place = tl.max(kept, 1, return_indices=True, keep_dims=True)
    return kept


@triton.jit
def _matters(bounds: Block, kept: Block, floor: Block, unit: Block, index_mask: Block) -> Block:
    """Whether a reference with such a bound could equal or beat one of the kept keys."""
    worst = tl.max(kept, 1, keep_dims=True)
    reach = key_distance(worst, index_mask) * unit
    limit = tl.where(worst == NO_KEY, INF, reach + tl.abs(reach) * 2.0**-20 - floor)
    return (bounds <= limit) & (bounds < INF)


@kernel(ROWS=1, DIMS=32, num_warps=1)
def refine(
    anchors: Side,
    refs: Side,
    halves: Halves,
    ref_halves: Halves,
    ref_count: Count,
    slots: Slots,
    first: Count,
    length: Count,
    count: Count,
    metric: Count,
    frame: Block,
    parts: Count,
    keys: Block,
    index_mask: Count,
    k: Count,
    queue: Queue,
    WORDS: tl.constexpr,
    MOST_PARTS: tl.constexpr,
    SLOTS: tl.constexpr,
    MOST_KEPT: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    items, live = block_indices(tl.program_id(0), length, ROWS)
    items, live = items[:, None], live[:, None]
    side = 1 - tl.program_id(1)
    rows = tl.load(halves.order + first + items)
    floor = tl.load(floors_of(halves, count, side) + first + items)
    scale = tl.load(frame + refs.width)
    units = floor, scale * scale * tl.where(metric == DOT, 2, 1), index_mask
    pairing = anchors, refs, rows, ref_halves.order, ref_count, side, metric, index_mask

    entries = (tl.program_id(1).to(tl.int64) * length + items) * parts * SLOTS
    each, places = tl.arange(0, MOST_PARTS * SLOTS)[None, :], tl.arange(0, MOST_KEPT)[None, :]
    kept = tl.where(places < k, tl.full((ROWS, MOST_KEPT), NO_KEY, tl.int64), -NO_KEY)

    bounds = tl.load(slots.bounds + entries + each, each < parts * SLOTS, INF)
    least, slot = tl.min(bounds, 1, return_indices=True, keep_dims=True)
    while any_of(_matters(least, kept, *units)):
        spot = tl.load(slots.tiles + entries + slot).to(tl.int64) * TILE + slot % SLOTS
        kept = _examine(kept, spot, least < INF, *pairing, WORDS, SLOTS, DIMS)
        bounds = tl.where(each == slot, INF, bounds)
        least, slot = tl.min(bounds, 1, return_indices=True, keep_dims=True)

    rests = tl.load(slots.rests + entries + each, each < parts * SLOTS, INF)
    doubtful = _matters(rests, kept, *units)
    # A slot is 1/(parts·SLOTS) of the references, and one warp gets through them slowly.
    unsettled = tl.sum(doubtful.to(tl.int32), 1, keep_dims=True) > parts // 4
    pending = tl.where(doubtful & ~unsettled, each, -1)
    slot = tl.max(pending, 1, keep_dims=True)
    while any_of(slot >= 0):
        measured = tl.load(slots.tiles + entries + slot, slot >= 0, 0)
        for step in range(0, tl.cdiv(ref_count, TILE), parts):
            tile = step + tl.maximum(slot, 0) // SLOTS
            spot = tile.to(tl.int64) * TILE + (slot & (SLOTS - 1))
            kept = _examine(
                kept, spot, (slot >= 0) & (tile != measured), *pairing, WORDS, SLOTS, DIMS
            )
        slot = tl.max(tl.where(pending < slot, pending, -1), 1, keep_dims=True)

    # The scan rounds differently, so it must start afresh for equal rows to stay tied.
    output = side + tl.num_programs(1) - 2
    offset = output.to(tl.int64) * count
    tl.store(keys + (offset + rows) * k + places, kept, live & ~unsettled & (places < k))
    turn = tl.atomic_add(queue.lengths + output + 0 * rows, 1, live & unsettled, sem="relaxed")
    tl.store(queue.anchors + offset + turn, rows, live & unsettled)
