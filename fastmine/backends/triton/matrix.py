"""The distance matrix itself and its gradient, and what is made from a stripe of its rows."""

from collections.abc import Iterator

import torch
import triton.language as tl
from torch import Tensor

from ..protocol import Batch, Progress, TripletRule
from .gradient import add_tile_gradients
from .keys import pack
from .launch import Block, Count, block_indices, in_steps, kernel
from .points import Points, read_frame, relations, scaled_on_host, unscaled
from .sums import Output, no_totals, store_totals
from .tiles import tile_at, tile_count, tile_distances

STRIPE_ENTRIES = 2**23
_POSITIVE, _NEGATIVE = tl.constexpr(1), tl.constexpr(2)  # an anchor's own row is 0


def fill_matrix(points: Points, start: int, matrix: Tensor, kinds: Tensor | None = None) -> Tensor:
    """Writes the rows from `start`: as the negatives' keys if `matrix` is int64, else as distances.

    With `kinds`, which say what each pair is, the distances stay in the kernels' units.
    """
    count, ref_count = matrix.shape
    tiles = measure.blocks(count) * measure.blocks(ref_count, "COLUMNS")
    measure.launch(tiles, points, matrix, kinds, start, count)
    return matrix


def stripe_height(ref_count: int) -> int:
    return max(STRIPE_ENTRIES // ref_count, 1)


def mined_triplets(
    points: Points, batch: Batch, rule: TripletRule, progress: Progress | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Some (anchor, positive) pairs at a time, in order, with a mask of their mined negatives."""
    ref_count, scale = len(batch.references), scaled_on_host(points, batch)
    height = stripe_height(ref_count)
    for rows in in_steps(batch.rows, height, progress):
        d = points.scales.new_empty((rows.stop - rows.start, ref_count))
        kinds = torch.empty_like(d, dtype=torch.int8)
        fill_matrix(points, rows.start, d, kinds)
        negative = kinds == _NEGATIVE.value
        d, to_positives = d.where(negative, torch.nan), d
        for pairs in (kinds == _POSITIVE.value).nonzero().split(height):
            a, p = pairs.unbind(1)
            to_negatives, to_positive = d[a], to_positives[a, p][:, None]
            if rule.mining == "band":
                gaps = to_negatives.sub_(to_positive)
                mined = (gaps > rule.low * scale) & (gaps <= rule.high * scale)
            else:
                least, nearest = to_negatives.where(to_negatives > to_positive, torch.inf).min(1)
                farthest = to_negatives.nan_to_num_(-torch.inf).argmax(1)
                picks = nearest.where(least < torch.inf, farthest)[:, None]
                mined = negative[a] & (torch.arange(ref_count, device=a.device) == picks)
            yield rows.start + a, p, mined


def ranked_matches(points: Points, rows: slice, ref_count: int, ignored: Tensor | None) -> Tensor:
    """A stripe of `match_ranks`, by sorting its rows. `ignored` positives are not ranked."""
    d = points.scales.new_empty((rows.stop - rows.start, ref_count))
    kinds = torch.empty_like(d, dtype=torch.int8)
    fill_matrix(points, rows.start, d, kinds)
    if ignored is not None:
        kinds.masked_fill_(ignored & (kinds == _POSITIVE.value), 0)
    kinds = kinds.gather(1, d.masked_fill_(kinds == 0, torch.inf).argsort(dim=1, stable=True))
    hits, ranks = kinds == _POSITIVE.value, torch.arange(1, ref_count + 1, device=d.device)
    count, first = hits.sum(1), hits.byte().argmax(1) + hits.any(1)
    precisions = hits.cumsum(1, dtype=torch.float64).mul_(hits).div_(ranks)
    overall = precisions.sum(1)
    within_count = precisions.mul_(ranks <= count[:, None]).sum(1)
    return torch.stack([count, first, within_count, overall, (hits * ranks).amax(1)], 1)


@kernel(ROWS=32, COLUMNS=64, num_warps=4, num_stages=3, maxnreg=255)
def measure(
    points: Points,
    matrix: Block,
    kinds: Block,
    start: Count,
    count: Count,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    frame, blocks = read_frame(points), tl.cdiv(count, ROWS)
    items, live = block_indices(tl.program_id(0) % blocks, count, ROWS)
    rows = frame.first + start + items.to(tl.int32)
    columns = tl.program_id(0) // blocks * COLUMNS + tl.arange(0, COLUMNS)
    inside = live[:, None] & (columns < frame.ref_count)
    d = tile_distances(points, frame, rows, columns, inside)[0]
    positive, negative = relations(points, frame, rows, columns, live)
    entries = (items * frame.ref_count)[:, None] + columns
    if matrix.dtype.element_ty == tl.int64:
        tl.store(matrix + entries, pack(frame, d, columns, negative), inside)
    elif kinds is None:
        tl.store(matrix + entries, unscaled(frame, d), inside)
    else:
        tl.store(matrix + entries, d, inside)
        tl.store(kinds + entries, positive * _POSITIVE + negative * _NEGATIVE, inside)


@kernel(ROWS=16, COLUMNS=64, num_warps=8, num_stages=2, maxnreg=255)
def weighted_distances(
    points: Points,
    output: Output,
    matrix: Block,
    BOTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The gradient of Σ matrix·d. It measures d again, since the stored one may have overflowed."""
    frame = read_frame(points)
    for tile in tl.range(
        tl.program_id(0), tile_count(frame, ROWS, COLUMNS), tl.num_programs(0), disable_licm=True
    ):
        rows, live, columns = tile_at(frame, tile, ROWS, COLUMNS)
        starts = matrix + (rows - frame.first).to(tl.int64) * frame.ref_count
        inside = live[:, None] & (columns < frame.ref_count)
        weights = tl.load(starts[:, None] + columns, inside, 0.0).to(frame.unit.dtype)
        d, close = tile_distances(points, frame, rows, columns, weights != 0)
        add_tile_gradients(points, frame, output.gradient, rows, columns, weights, d, close, BOTH)
    store_totals(output, no_totals(frame, 1))
