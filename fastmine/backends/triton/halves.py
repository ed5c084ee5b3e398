"""The points in float16, each with a floor that makes their products bound the true distances.

Centre and scale the points to z, round them to h, and measure r = |z − h|. With m = max(|z|, |h|)
and slack = r²/ρ + (ρ + γ)m², Cauchy–Schwarz and 2ab ≤ a²/ρ + ρb² give

    |2 zᵢ·zⱼ − 2 hᵢ·hⱼ| ≤ slackᵢ + slackⱼ,

where γ covers the float32 sums. So with floor = ±|z|² − slack, whatever the rounding did,

    ±|zᵢ − zⱼ|² ≥ floorᵢ + floorⱼ ∓ 2 hᵢ·hⱼ.

For dot products the centre is 0, and the floors leave out |z|².
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import INF, Block, Count, block_indices, kernel
from .metric import DOT
from .space import Side, Space, load_rows

TILE = tl.constexpr(128)  # the references that are sifted together
_WIDTH_STEP = 64
_SAMPLES = tl.constexpr(32)
_RHO = tl.constexpr(2.0**-12)  # about r/|z|, where the bound is tightest


class Halves(NamedTuple):
    """One side in a given order, padded to whole tiles with rows that are never picked."""

    points: Any  # float16
    floors: Any  # 2 × rows, float32: of −d for the positives, of d for the negatives
    order: Any


def frame_of(space: Space) -> Tensor:
    """The centre, and after it the scale."""
    frame = space.refs.points.new_empty(space.refs.width + 1)
    survey[(1,)](space.refs, space.ref_count, space.metric, frame)
    return frame


def halves_of(side: Side, order: Tensor, frame: Tensor, metric: int) -> Halves:
    count = len(order)
    padded, width = count + -count % TILE.value, side.width + -side.width % _WIDTH_STEP
    points = order.new_empty((padded, width), dtype=torch.float16)
    halves = Halves(points, order.new_empty((2, padded), dtype=torch.float32), order)
    halve[(halve.blocks(padded),)](side, halves, frame, metric, count, padded, width)
    return halves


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
def floors_of(halves: Halves, count: Block, side: Block) -> Block:
    return halves.floors + (side * tl.cdiv(count, TILE)).to(tl.int64) * TILE
