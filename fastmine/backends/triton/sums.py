"""What a loss's kernel adds up, and the last kernel, which makes `LossSums` of it.

Each program keeps compensated sums of its own, and one program then adds those in float64. Their
order is fixed, so they are the same on every run. The gradients go back through the normalisation,
and are divided by the count if a mean was asked for.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .. import protocol
from ..protocol import LossSums, Request
from .gradient import FIXED_POINT_ONE, NO_SUMS, Accumulator, add_rows
from .launch import INF, Block, Count, Kernel, block_indices, kernel, specialisation
from .points import (
    MOST_PARTS,
    OFFSETS,
    POISON,
    SQUARES,
    Frame,
    Points,
    load_points,
    read_frame,
    row_starts,
    unscaled,
)

_ACTIVE = protocol.Count.ACTIVE


class _OutputFields(NamedTuple):
    """It holds no integer, since Triton 3.6 loses a 1 in a tuple within a tuple."""

    gradient: Accumulator
    costs: Accumulator
    anchor_weights: Any
    sums: Any  # for each program: COST, MARGIN_SLOPE, TO_POSITIVES, TO_NEGATIVES
    counts: Any  # for each program: ACTIVE, LEFT_OUT, POSITIVES, NEGATIVES


class Output(_OutputFields):
    _fields = _OutputFields._fields  # as in `Points`
    specialisation: tuple[object, ...]


def add_up(
    loss: Kernel,
    programs: int,
    points: Points,
    result: LossSums,
    request: Request,
    pairs: bool,
    *arguments: object,
) -> None:
    """Launches a kernel that takes the points, an `Output` and the arguments; fills `result`."""
    output = Output(
        gradient=Accumulator(result.grad, result.ref_grad),
        costs=NO_SUMS if result.costs is None else Accumulator(result.costs, None),
        anchor_weights=request.anchor_weights,
        sums=points.scales.new_empty(programs, 4),
        counts=result.counts.new_empty(programs, 4),
    )
    output.specialisation = specialisation(output)
    if torch.are_deterministic_algorithms_enabled():
        _add_in_fixed_point(loss, programs, points, output, arguments)
    else:
        loss.launch(programs, points, output, *arguments)
    anchors = result.costs if result.grad is None else result.grad
    rows = 0 if anchors is None else anchors.shape[0]
    if result.ref_grad is not None:
        rows += result.ref_grad.shape[0]
    over_active = int(request.mean_over == _ACTIVE)
    finish.launch(
        1 + finish.blocks(rows), points, output, result, programs, int(pairs), over_active
    )


def _add_in_fixed_point(
    loss: Kernel, programs: int, points: Points, output: Output, arguments: tuple[object, ...]
) -> None:
    sizing, fixed = {}, {}
    for name in ("gradient", "costs"):
        if (sums := getattr(output, name)).anchors is not None:
            largest = torch.zeros_like(points.norms)
            sizing[name] = sums._replace(largest=largest, terms=largest.long())
            values = [v if v is None else torch.zeros_like(v, dtype=torch.int64) for v in sums[:2]]
            fixed[name] = sizing[name]._replace(anchors=values[0], refs=values[1])
    if sizing:
        loss.launch(programs, points, output._replace(**sizing), *arguments)
    loss.launch(programs, points, output._replace(**fixed), *arguments)
    for name, sums in fixed.items():
        first, target = len(sums.terms) - len(sums.anchors), sizing[name]
        shares, largest = (
            sums.terms.double()[:, None] / FIXED_POINT_ONE.value,
            sums.largest[:, None],
        )
        target.anchors.copy_(sums.anchors).view(len(sums.anchors), -1).mul_(shares[first:]).mul_(
            largest[first:]
        )
        if target.refs is not None:
            target.refs.copy_(sums.refs).mul_(shares[:first]).mul_(largest[:first])


@triton.jit
def weights_of(output: Output, frame: Frame, rows: Block) -> Block:
    if output.anchor_weights is None:
        weights = tl.full(rows.shape, 1, frame.unit.dtype)
    else:
        weights = tl.load(output.anchor_weights + (rows - frame.first), rows <= frame.last, 0.0)
    return weights


@triton.jit
def no_totals(frame: Frame, ROWS: tl.constexpr) -> tuple[Block, ...]:
    """Sums, what their additions have rounded away, and counts."""
    sums = tl.full((ROWS, 2, 2), 0, frame.unit.dtype)
    return sums, sums, tl.full((ROWS, 2, 2), 0, tl.int64)


@triton.jit
def _stack(a: Block, b: Block, c: Block, d: Block) -> Block:
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def add_totals(
    output: Output, frame: Frame, totals: Block, rows: Block, sums: Block, counts: Block
) -> tuple[Block, ...]:
    """Adds four sums and four counts for each row, in the order of `Output`."""
    if output.costs.anchors is not None:
        add_rows(output.costs, frame, rows, tl.arange(0, 1), 1, sums[0][:, None], sums[0] != 0)
    terms = _stack(*sums) + totals[1]
    total = totals[0] + terms
    lost = tl.where(tl.abs(total) < INF, terms - (total - totals[0]), 0)
    return total, lost, totals[2] + _stack(*counts)


@triton.jit
def store_totals(output: Output, totals: Block) -> None:
    places = 4 * tl.program_id(0) + 2 * tl.arange(0, 2)[:, None] + tl.arange(0, 2)
    tl.store(output.sums + places, tl.sum(totals[0], 0))
    tl.store(output.counts + places, tl.sum(totals[2], 0))


@triton.jit
def _over_programs(table: Block, programs: Block, dtype: tl.constexpr) -> Block:
    """The sums of a table's four columns."""
    total, each = tl.zeros((4,), dtype), tl.arange(0, MOST_PARTS)[:, None]
    for start in range(0, programs, MOST_PARTS):
        parts = tl.load(table + 4 * (start + each) + tl.arange(0, 4), start + each < programs, 0)
        total += tl.sum(parts.to(dtype), 0)
    return total


@triton.jit
def _mined_count(counts: Block, pairs: Block) -> Block:
    """The POSITIVES, and for `pairs` the NEGATIVES too."""
    place = tl.arange(0, 4)
    return tl.sum(tl.where((place == 2) | (place == 2 + pairs), counts, 0))


@triton.jit
def _conclude(
    points: Points,
    frame: Frame,
    output: Output,
    result: LossSums,
    summaries: Block,
    poison: Block,
    programs: Block,
    pairs: Block,
    divisor: Block,
) -> None:
    place, each = tl.arange(0, 4), tl.arange(0, MOST_PARTS)[:, None]
    counted = tl.where(poison == 0, programs, 0)
    sums = _over_programs(output.sums, counted, tl.float64)
    counts = _over_programs(output.counts, counted, tl.int64)
    tl.store(result.sums + place, tl.where(place < 2, sums + poison, unscaled(frame, sums)))
    tl.store(result.counts + 1 + place, counts)
    tl.store(result.counts, _mined_count(counts, pairs))
    if result.loss is not None:
        tl.store(result.loss, (tl.sum(tl.where(place == 0, sums, 0)) + poison) / divisor)

    inside = each < frame.parts
    variance = tl.sum(tl.load(summaries + SQUARES, inside, 0.0)) / frame.anchor_count
    for start in range(0, points.width, 16):
        offsets = tl.load(summaries + OFFSETS + start + tl.arange(0, 16), inside, 0.0)
        mean = tl.sum(offsets, 0) / frame.anchor_count
        variance -= tl.sum(mean * mean)
    tl.store(result.sums + 4, tl.sqrt(tl.maximum(variance, 0)) + poison)


@kernel(ROWS=16, DIMS=64, num_warps=8, maxnreg=128)
def finish(
    points: Points,
    output: Output,
    result: LossSums,
    programs: Count,
    pairs: Count,
    over_active: Count,
    ROWS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Program 0 adds up. The others take the points from the last back, as far as need be."""
    frame, part = read_frame(points), tl.arange(0, MOST_PARTS)[:, None]
    summaries = points.summaries + part.to(tl.int64) * (OFFSETS + 2 * points.width)
    poison = tl.sum(tl.load(summaries + POISON, part < frame.parts, 0.0))
    divisor = tl.full((), 1, tl.float64)
    if result.loss is not None:  # every program finds it, which saves a launch
        counts = _over_programs(output.counts, programs, tl.int64)
        active = tl.sum(tl.where(tl.arange(0, 4) == 0, counts, 0))
        count = tl.where(over_active != 0, active, _mined_count(counts, pairs))
        divisor = tl.maximum(count, 1).to(tl.float64)
    if tl.program_id(0) == 0:
        _conclude(points, frame, output, result, summaries, poison, programs, pairs, divisor)
    else:
        total = frame.first.to(tl.int64) + frame.anchor_count
        back, live = block_indices(tl.program_id(0) - 1, total, ROWS)
        rows, live = total - 1 - back, live[:, None]
        anchors = rows[:, None] - frame.first
        if result.costs is not None:
            spoilt = tl.where(poison == 0, False, live & (anchors >= 0))
            tl.store(result.costs + anchors, poison, spoilt)
        if result.grad is not None:
            factor = 1 / divisor + poison
            lengths = _project(points, frame, output.gradient, rows, live, factor, DIMS)
            tl.store(result.grad_norms + anchors, lengths, live & (anchors >= 0))


@triton.jit
def _project(
    points: Points,
    frame: Frame,
    gradient: Accumulator,
    rows: Block,
    live: Block,
    factor: Block,
    DIMS: tl.constexpr,
) -> Block:
    """Turns the points' gradients into `factor` times the rows', in place; returns lengths."""
    width = points.dims
    starts, present = row_starts(gradient.anchors, gradient.refs, frame.first, rows, width)
    radial = tl.zeros(starts.shape, tl.float64)
    squares, scale = radial, radial + factor
    if points.inverse_lengths is not None:
        scale *= tl.load(points.inverse_lengths + rows[:, None])
        for start in range(0, width, DIMS):
            dims = start + tl.arange(0, DIMS)
            mask = live & present & (dims < width)
            values = tl.load(starts + dims, mask, 0.0).to(tl.float64)
            radial += tl.sum(values * load_points(points, rows, dims, mask)[0], 1, keep_dims=True)
    for start in range(0, width, DIMS):
        dims = start + tl.arange(0, DIMS)
        mask = live & present & (dims < width)
        values = tl.load(starts + dims, mask, 0.0).to(tl.float64)
        if points.inverse_lengths is not None:
            values -= radial * load_points(points, rows, dims, mask)[0]
        values *= scale
        tl.store(starts + dims, values, mask)
        squares += tl.sum(values * values, 1, keep_dims=True)
    return tl.sqrt(squares)
