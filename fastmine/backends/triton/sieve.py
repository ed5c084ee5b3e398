"""Exact extremes and nearest neighbours at the speed of float16 tensor cores: filter, then refine.

1. Centre and scale the points to z, round them to float16 h, and measure r = |z − h|. With
   m = max(|z|, |h|) and slack = r²/ρ + (ρ + γ)m², Cauchy–Schwarz and 2ab ≤ a²/ρ + ρb² give
       |2 zᵢ·zⱼ − 2 hᵢ·hⱼ| ≤ slackᵢ + slackⱼ,
   where γ covers the float32 sums. So with floor = ±|z|² − slack,
       ±|zᵢ − zⱼ|² ≥ floorᵢ + floorⱼ ∓ 2 hᵢ·hⱼ.
2. `sift` takes the least such bound in each group of a few references, at one multiply-add and
   one minimum a pair. Each slot keeps its best group, and the least bound of all it let go.
3. `refine` measures the kept groups in float64, best first, until no bound can beat its answer.
   If one that was let go still could, the anchor is queued for an exact scan.

Rows are sorted by label first, so that nearly every tile holds only negatives and needs no mask.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .keys import NO_KEY, key_distance, pack
from .launch import INF, Block, Count, any_of, block_indices, kernel, splits
from .space import DOT, Side, Space, direct_distances, load_rows, on_side, share_label

MOST_NEIGHBOURS = 16  # beyond this, two of them too often fall into one slot
_SLOTS = tl.constexpr(16)  # for each anchor in each program of `sift`
_EXTREME_SPLITS, _NEIGHBOUR_SPLITS = 8, 64
_SAMPLES = tl.constexpr(32)
_RHO = tl.constexpr(2.0**-12)  # about r/|z|, where the bound is tightest


class Halves(NamedTuple):
    """One side in label order, padded to whole tiles with rows that are never picked."""

    points: Any  # float16
    floors: Any  # 2 × rows, float32: of −d for the positives, of d for the negatives
    order: Any


class Candidates(NamedTuple):
    """For each side, anchor, split and slot."""

    bounds: Any
    tiles: Any
    rests: Any  # one for all the slots of a split


class Sieve:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.width = -(-space.refs.width // 64) * 64
        self.frame = space.refs.points.new_empty(space.refs.width + 1)  # the centre, the scale
        survey[(1,)](space.refs, space.ref_count, space.metric, self.frame)
        self.refs, ref_labels = self.anchors, labels = self._halve(space.refs)
        if space.batch.refs is not None:
            self.anchors, labels = self._halve(space.anchors)
        self.classes: tuple[Tensor | None, ...] = None, None
        if space.words is None:
            self.classes = tuple(
                torch.searchsorted(ref_labels, labels, out_int32=True, right=right)
                for right in (False, True)
            )

    def _halve(self, side: Side) -> tuple[Halves, Tensor]:
        count = len(side.norms)
        if self.space.words is None:
            labels, order = side.labels.sort(stable=True)
        else:
            labels, order = side.labels, torch.arange(count, device=side.labels.device)
        padded = sift.blocks(count, "COLUMNS") * sift.tile["COLUMNS"]
        points = order.new_empty((padded, self.width), dtype=torch.float16)
        halves = Halves(points, order.new_empty((2, padded), dtype=torch.float32), order)
        shape = count, padded, self.width
        halve[(halve.blocks(padded),)](side, halves, self.frame, self.space.metric, *shape)
        return halves, labels

    def search(self, keys: Tensor, rows: slice, k: int | None = None) -> tuple[Tensor, Tensor]:
        """Fills `keys` for the anchors at `rows` of the label order.

        They are 2×B, of the farthest positives and nearest negatives, or B×k, of the nearest
        negatives in no order. Returns the unsettled anchors of each side, and their numbers.
        """
        space, length = self.space, rows.stop - rows.start
        blocks, tiles = sift.blocks(length), sift.blocks(space.ref_count, "COLUMNS")
        sides, most = (2, _EXTREME_SPLITS) if k is None else (1, _NEIGHBOUR_SPLITS)
        parts = min(splits(blocks, most) if k is None else most, tiles)
        shape = sides, length, parts, _SLOTS.value
        candidates = Candidates(
            keys.new_empty(shape, dtype=torch.float32),
            keys.new_empty(shape, dtype=torch.int32),
            keys.new_empty(shape[:3], dtype=torch.float32),
        )
        queue, queued = (
            keys.new_empty((sides, space.count)),
            keys.new_zeros(sides, dtype=torch.int32),
        )
        shared = *space.measuring(space.anchors), self.anchors, self.refs, candidates
        shared += rows.start, length, space.words
        sift[(blocks, parts, sides)](*shared, *self.classes, self.width)
        answer = keys, space.index_mask, k or 1, queue, queued
        sizes = parts, most, 1 if k is None else MOST_NEIGHBOURS, sift.tile["COLUMNS"]
        refine[(refine.blocks(length), sides)](*shared, self.frame, *answer, *sizes)
        return queue, queued


@triton.jit
def _median(samples: Block) -> Block:
    """Of each column."""
    below = tl.sum((samples[:, None, :] > samples[None, :, :]).to(tl.int32), 1)
    return tl.max(tl.where(below <= _SAMPLES // 2, samples, -INF), 0)


@kernel(DIMS=16, num_warps=8)
def survey(refs: Side, count: Count, metric: Count, frame: Block, DIMS: tl.constexpr) -> None:
    """A centre and a scale that no outlier can drag. They affect the speed, never the answer."""
    rows = tl.arange(0, _SAMPLES).to(tl.int64) * 2147483647 % count
    reach = tl.zeros((_SAMPLES, 1), tl.float64)
    for start in range(0, refs.width, DIMS):
        dims = start + tl.arange(0, DIMS)
        x = load_rows(refs.points, rows, dims, refs.width)
        centre = tl.where(metric == DOT, 0, _median(x))
        tl.store(frame + dims, centre, dims < refs.width)
        reach = tl.maximum(reach, tl.max(tl.abs(x - centre), 1, keep_dims=True))
    typical = tl.max(_median(reach))
    typical = tl.where(typical > 0, typical, tl.max(reach))
    tl.store(frame + refs.width, tl.where((typical > 1e-37) & (typical < 1e38), 1 / typical, 1))


@kernel(ROWS=16, DIMS=64, num_warps=4)
def halve(
    side: Side,
    halves: Halves,
    frame: Block,
    metric: Count,
    count: Count,
    padded: Count,
    width: Block,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    places, live = block_indices(tl.program_id(0), padded, ROWS)
    rows = tl.load(halves.order + tl.minimum(places, count - 1))
    scale = tl.load(frame + side.width)
    norms = tl.zeros((ROWS,), tl.float64)
    half_norms, residuals = tl.zeros_like(norms), tl.zeros_like(norms)
    for start in range(0, width, DIMS):
        dims = start + tl.arange(0, DIMS)
        centre = tl.load(frame + dims, dims < side.width, 0.0)
        z = (load_rows(side.points, rows, dims, side.width) - centre) * scale
        # Neither infinite nor subnormal; whatever that costs shows up in the residual.
        h = tl.where(tl.abs(z) >= 2.0**-14, tl.minimum(tl.maximum(z, -65504), 65504), 0)
        h = h.to(tl.float32).to(tl.float16)
        tl.store(halves.points + places[:, None] * width + dims, h, live[:, None])
        h = h.to(tl.float32).to(tl.float64)
        norms += tl.sum(z * z, 1)
        half_norms += tl.sum(h * h, 1)
        residuals += tl.sum((z - h) * (z - h), 1)

    # Twice what is lost if every float32 addition truncates, as tensor cores may.
    gamma = (width + 16) * 2.0**-22
    slack = 1.001 * residuals / _RHO + (_RHO + gamma) * tl.maximum(norms, half_norms) + 1e-30
    norms = tl.where(metric == DOT, 0, norms)
    for negative in tl.static_range(2):
        floors = tl.where(slack < 1e37, (2 * negative - 1) * norms - slack, -INF)
        floors = tl.where(places < count, floors, INF)
        tl.store(halves.floors + places + negative * padded.to(tl.int64), floors, live)


@triton.jit
def _floors(halves: Halves, count: Block, side: Block, TILE: tl.constexpr) -> Block:
    return halves.floors + (side * tl.cdiv(count, TILE)).to(tl.int64) * TILE


@triton.jit
def _products(
    held: Block, left: Block, halves: Halves, columns: Block, WIDTH: tl.constexpr
) -> Block:
    """hᵢ·hⱼ, for anchors that are `held` whole, or else are read from `left` piece by piece."""
    dims = tl.arange(0, held.shape[1])
    right = halves.points + columns[:, None] * WIDTH + dims
    if held.shape[1] == WIDTH:
        products = tl.dot(held, tl.trans(tl.load(right)))
    else:
        products = tl.zeros((held.shape[0], columns.shape[0]), tl.float32)
        for start in range(0, WIDTH, held.shape[1]):
            products = tl.dot(tl.load(left + start), tl.trans(tl.load(right + start)), products)
    return products


@triton.jit
def _keep(bounds: Block, tile: Block, best: Block, tiles: Block, rests: Block) -> tuple[Block, ...]:
    # A group is every 16th column: in the tensor cores' layout, one thread holds it all.
    least = tl.min(tl.reshape(bounds, (bounds.shape[0], bounds.shape[1] // _SLOTS, _SLOTS)), 1)
    rests = tl.minimum(rests, tl.maximum(best, least))
    return tl.minimum(best, least), tl.where(least < best, tile, tiles), rests


@kernel(ROWS=128, COLUMNS=128, num_warps=8, num_stages=2)
def sift(
    anchors: Side,
    refs: Side,
    count: Count,
    ref_count: Count,
    metric: Count,
    halves: Halves,
    ref_halves: Halves,
    candidates: Candidates,
    first: Count,
    length: Count,
    WORDS: tl.constexpr,
    class_starts: Block,
    class_ends: Block,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    items, live = block_indices(tl.program_id(0), length, ROWS)
    part, parts, side = tl.program_id(1), tl.num_programs(1), 1 - tl.program_id(2)
    places = first + items
    DIMS: tl.constexpr = WIDTH if WIDTH <= 128 else 64
    left = halves.points + places[:, None] * WIDTH + tl.arange(0, DIMS)
    held = tl.load(left)
    floors = _floors(ref_halves, ref_count, side, COLUMNS)
    best = tl.full((ROWS, _SLOTS), INF, tl.float32)
    tiles, rests = tl.zeros((ROWS, _SLOTS), tl.int32), best

    tile_count = tl.cdiv(ref_count, COLUMNS)
    mixed_start, mixed_end = 0, tile_count
    if WORDS is None:
        starts, ends = tl.load(class_starts + places), tl.load(class_ends + places)
        mixed_start, mixed_end = tl.min(starts) // COLUMNS, tl.cdiv(tl.max(ends), COLUMNS)
        mixed = mixed_end - mixed_start
        for step in range(part, side * (tile_count - mixed), parts):
            tile = step + tl.where(step < mixed_start, 0, mixed)
            columns = tile.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
            products = _products(held, left, ref_halves, columns, WIDTH)
            bounds = tl.load(floors + columns)[None, :] - 2 * products
            best, tiles, rests = _keep(bounds, tile, best, tiles, rests)

    for tile in tl.range(mixed_start + part, mixed_end, parts, num_stages=1):
        spots = tile * COLUMNS + tl.arange(0, COLUMNS)
        columns = spots.to(tl.int64)
        if WORDS is None:
            shared = (starts[:, None] <= spots[None, :]) & (spots[None, :] < ends[:, None])
        else:
            inside = tl.minimum(columns, ref_count - 1)[None, :]
            shared = share_label(anchors, refs, places[:, None], inside, WORDS)
        products = _products(held, left, ref_halves, columns, WIDTH)
        bounds = tl.load(floors + columns)[None, :] + (2.0 - 4 * side) * products
        bounds = tl.where(shared.to(tl.int32) != side, bounds, INF)
        best, tiles, rests = _keep(bounds, tile, best, tiles, rests)

    entries = (tl.program_id(2).to(tl.int64) * length + items) * parts + part
    slots = entries[:, None] * _SLOTS + tl.arange(0, _SLOTS)
    tl.store(candidates.bounds + slots, best, live[:, None])
    tl.store(candidates.tiles + slots, tiles, live[:, None])
    tl.store(candidates.rests + entries, tl.min(rests, 1), live)


@kernel(ROWS=1, DIMS=64, num_warps=1)
def refine(
    anchors: Side,
    refs: Side,
    count: Count,
    ref_count: Count,
    metric: Count,
    halves: Halves,
    ref_halves: Halves,
    candidates: Candidates,
    first: Count,
    length: Count,
    WORDS: tl.constexpr,
    frame: Block,
    keys: Block,
    index_mask: Count,
    k: Count,
    queue: Block,
    queued: Block,
    parts: Count,
    MOST_PARTS: tl.constexpr,
    MOST_KEPT: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    items, live = block_indices(tl.program_id(0), length, ROWS)
    items, live = items[:, None], live[:, None]
    side = 1 - tl.program_id(1)
    rows = tl.load(halves.order + first + items)
    floor = tl.load(_floors(halves, count, side, TILE) + first + items)
    scale = tl.load(frame + refs.width)
    unit = scale * scale * tl.where(metric == DOT, 2, 1)

    entries = (tl.program_id(1).to(tl.int64) * length + items) * parts
    slots, places = tl.arange(0, MOST_PARTS * _SLOTS)[None, :], tl.arange(0, MOST_KEPT)[None, :]
    bounds = tl.load(candidates.bounds + entries * _SLOTS + slots, slots < parts * _SLOTS, INF)
    kept = tl.where(places < k, tl.full((ROWS, MOST_KEPT), NO_KEY, tl.int64), -NO_KEY)
    worst = tl.full((ROWS, 1), NO_KEY, tl.int64)
    limit = tl.full((ROWS, 1), INF, tl.float64)  # the largest bound that could still matter

    least, slot = tl.min(bounds, 1, return_indices=True, keep_dims=True)
    while any_of((least <= limit) & (least < INF)):
        tile = tl.load(candidates.tiles + entries * _SLOTS + slot).to(tl.int64)
        spots = tile * TILE + slot % _SLOTS + tl.arange(0, TILE // _SLOTS)[None, :] * _SLOTS
        columns = tl.load(ref_halves.order + tl.minimum(spots, ref_count - 1))
        wanted = (least < INF) & (spots < ref_count)
        wanted &= on_side(anchors, refs, rows, columns, side, WORDS)
        d = direct_distances(anchors, refs, rows, tl.where(wanted, columns, 0), metric, DIMS)
        found = pack(d * (2 * side - 1), columns, wanted, index_mask)
        best = tl.min(found, 1, keep_dims=True)
        while any_of(best < worst):
            replaced = places == tl.argmax(kept, 1, keep_dims=True)
            kept = tl.where(replaced, tl.minimum(best, worst), kept)
            worst = tl.max(kept, 1, keep_dims=True)
            found = tl.where(found == best, NO_KEY, found)
            best = tl.min(found, 1, keep_dims=True)
        reach = key_distance(worst, index_mask) * unit
        limit = tl.where(worst == NO_KEY, INF, reach + tl.abs(reach) * 2.0**-20 - floor)
        bounds = tl.where(slots == slot, INF, bounds)
        least, slot = tl.min(bounds, 1, return_indices=True, keep_dims=True)

    part = tl.arange(0, MOST_PARTS)[None, :]
    rest = tl.min(tl.load(candidates.rests + entries + part, part < parts, INF), 1, keep_dims=True)
    output = side + tl.num_programs(1) - 2
    offset = output.to(tl.int64) * count
    tl.store(keys + (offset + rows) * k + places, kept, live & (places < k))
    unsettled = live & (rest <= limit) & (rest < INF)
    turn = tl.atomic_add(queued + output + 0 * rows, 1, unsettled, sem="relaxed")
    tl.store(queue + offset + turn, rows, unsettled)
