"""Rows of the distance matrix, and the gradient of any weighted sum of them.

With cᵢⱼ from `pull_factors`, the gradient for xᵢ is (Σⱼ cᵢⱼ)xᵢ − Σⱼ cᵢⱼyⱼ: a float64 matrix
product. Pairs so close that even this would cancel are left out of it, and added directly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Block, Count, any_of, block_indices, kernel, paired_registers, splits
from .metric import DOT, EUCLIDEAN, in_metric, pull_factors, tile_distances, tile_kernel
from .space import Side, Space, load_rows, share_label

POSITIVE, NEGATIVE = tl.constexpr(1), tl.constexpr(2)  # an anchor's own row is 0


def fill_distances(space: Space, anchors: Side, distances: Tensor, kinds: Tensor | None) -> None:
    """Writes d from `anchors` to every reference, and whether each is positive or negative."""
    tiles = measure.blocks(len(anchors.norms)) * measure.blocks(space.ref_count, "COLUMNS")
    words = None if kinds is None else space.words
    measure[(tiles,)](
        *space.measuring(anchors), distances, kinds, words, maxnreg=paired_registers()
    )


def add_pulls(
    space: Space,
    anchors: Side,
    distances: Tensor,
    weights: Tensor,
    pulls: Tensor | None,
    ref_pulls: Tensor | None,
) -> None:
    """Adds the gradients of Σ weights·distances for `anchors` and for the references."""
    for transposed, target in ((False, pulls), (True, ref_pulls)):
        mine, others = (space.refs, anchors) if transposed else (anchors, space.refs)
        if target is None:
            continue
        count, other_count = len(mine.norms), len(others.norms)
        blocks = pull.blocks(count), pull.blocks(mine.width, "DIMS")
        # Unsplit, each sum has one writer, so its order is fixed.
        most = 1 if torch.are_deterministic_algorithms_enabled() else -(-other_count // 256)
        grid = *blocks, splits(blocks[0] * blocks[1], most)
        sides = mine, others, count, other_count, space.metric
        pull[grid](*sides, distances, weights, target, transposed)


@tile_kernel
def measure(
    anchors: Side,
    refs: Side,
    count: Count,
    ref_count: Count,
    metric: Count,
    distances: Block,
    kinds: Block,
    WORDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DIMS: tl.constexpr,
    DIRECT_DIMS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(count, ROWS)
    rows, live_rows = block_indices(tl.program_id(0) % blocks, count, ROWS)
    columns, live_columns = block_indices(tl.program_id(0) // blocks, ref_count, COLUMNS)
    other = columns[None, :] != tl.load(anchors.own + rows)[:, None]
    d = tile_distances(anchors, refs, rows, columns, other, metric, DIMS, DIRECT_DIMS)
    d = tl.where(metric == DOT, d, tl.where(other, d, tl.abs(0 * d)))

    entries = rows[:, None] * ref_count + columns[None, :]
    live = live_rows[:, None] & live_columns[None, :]
    tl.store(distances + entries, in_metric(d, metric), live)
    if kinds is not None:
        shared = share_label(anchors, refs, rows[:, None], columns[None, :], WORDS)
        tl.store(kinds + entries, tl.where(other, tl.where(shared, POSITIVE, NEGATIVE), 0), live)


@triton.jit
def _factors(
    mine: Side,
    others: Side,
    rows: Block,
    columns: Block,
    entries: Block,
    live: Block,
    distances: Block,
    weights: Block,
    metric: Block,
) -> tuple[Block, Block]:
    """A tile of c, and which of its pairs are too close for the matrix product."""
    d = tl.load(distances + entries).to(tl.float64)
    factors = pull_factors(tl.load(weights + entries).to(tl.float64), d, metric)
    factors = tl.where(live[None, :], factors, 0)
    norms = tl.load(mine.norms + rows)[:, None] + tl.load(others.norms + columns)[None, :]
    close = tl.where(metric == EUCLIDEAN, d * d, d) < norms * mine.cancelled * mine.cancelled
    return factors, tl.where(metric == DOT, False, close & (factors != 0))


@kernel(ROWS=32, COLUMNS=16, DIMS=128, num_warps=8, num_stages=3)
def pull(
    mine: Side,
    others: Side,
    count: Count,
    other_count: Count,
    metric: Count,
    distances: Block,
    weights: Block,
    pulls: Block,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    rows, live_rows = block_indices(tl.program_id(0), count, ROWS)
    dims, width = tl.program_id(1) * DIMS + tl.arange(0, DIMS), mine.width
    part, parts, tiles = tl.program_id(2), tl.num_programs(2), tl.cdiv(other_count, COLUMNS)
    if TRANSPOSED:
        starts, step = rows[:, None], count
    else:
        starts, step = rows[:, None] * other_count, 1
    matrices = distances, weights, metric

    products, totals = tl.zeros((ROWS, DIMS), tl.float64), tl.zeros((ROWS, COLUMNS), tl.float64)
    skipped = tl.zeros((ROWS, COLUMNS), tl.int1)
    for tile in range(part, tiles, parts):
        columns, live = block_indices(tile, other_count, COLUMNS)
        entries = starts + columns[None, :] * step
        factors, close = _factors(mine, others, rows, columns, entries, live, *matrices)
        factors = tl.where(close, 0, factors)
        y = load_rows(others.points, columns, dims, width)
        products = tl.dot(factors, y, products, out_dtype=tl.float64)
        totals += factors
        skipped |= close
    x = load_rows(mine.points, rows, dims, width)
    gradient = tl.where(metric == DOT, 0, tl.sum(totals, 1)[:, None] * x) - products

    if any_of(skipped):
        for tile in tl.range(part, tiles, parts, num_stages=1, disable_licm=True):
            columns, live = block_indices(tile, other_count, COLUMNS)
            entries = starts + columns[None, :] * step
            factors, close = _factors(mine, others, rows, columns, entries, live, *matrices)
            pending = tl.where(tl.max(close.to(tl.int32), 0) > 0, columns, other_count)
            column = tl.min(pending)
            while column < other_count:
                factor = tl.sum(tl.where(close & (columns[None, :] == column), factors, 0), 1)
                y = tl.load(others.points + column * width + dims, dims < width, 0.0)
                gradient += factor[:, None] * (load_rows(mine.points, rows, dims, width) - y)
                column = tl.min(tl.where(pending > column, pending, other_count))
    mask = live_rows[:, None] & (dims < width)
    tl.atomic_add(pulls + rows[:, None] * width + dims, gradient, mask, sem="relaxed")
