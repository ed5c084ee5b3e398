"""A stripe: the distances from a few anchors to every reference, in a buffer of bounded size.

A kernel over a stripe gives each anchor to one program, which walks along its row.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..protocol import Progress
from .launch import Block, Count, Kernel, block_indices, in_steps, kernel
from .ledger import LEFT_OUT, add_sum
from .matrix import NEGATIVE, POSITIVE, fill_distances
from .space import Side, Space

# Entries in a stripe. Each takes 17 bytes, and up to 16 more for ranks and picks.
STRIPE_ENTRIES = 3_300_000
_HEIGHT_STEP = 32


class Stripe(NamedTuple):
    distances: Any  # float64
    kinds: Any  # int8
    weights: Any  # float64: ∂loss/∂distances


def fits_one_stripe(count: int, ref_count: int) -> bool:
    return count * ref_count <= STRIPE_ENTRIES


class Measured(NamedTuple):
    rows: slice
    anchors: Side
    stripe: Stripe

    def run(self, kernel: Kernel, *arguments: object) -> None:
        """Launches a kernel over the stripe."""
        count, ref_count = len(self.anchors.norms), self.stripe.distances.shape[1]
        kernel[(kernel.blocks(count),)](self.stripe, count, ref_count, *arguments)

    def part(self, values: Tensor | None) -> Tensor | None:
        return None if values is None else values[self.rows]


def stripes(
    space: Space, side: Side, progress: Progress | None = None, wait: bool = True
) -> Iterator[Measured]:
    """Measures `side` against the references, a stripe at a time, in one buffer."""
    points, count = side.points, len(side.norms)
    height = max(STRIPE_ENTRIES // space.ref_count // _HEIGHT_STEP, 1) * _HEIGHT_STEP
    height = count if fits_one_stripe(count, space.ref_count) else height
    shape = min(height, count), space.ref_count
    kinds = points.new_empty(shape, dtype=torch.int8)
    stripe = Stripe(points.new_empty(shape), kinds, points.new_empty(shape))
    for rows in in_steps(points, height, progress, wait):
        anchors = side.take(rows)
        fill_distances(space, anchors, stripe.distances, kinds)
        yield Measured(rows, anchors, stripe)


@triton.jit
def stripe_rows(count: Block, ref_count: Block, ROWS: tl.constexpr) -> tuple[Block, ...]:
    """This program's anchors, which of them exist, and where their rows start, as columns."""
    rows, live = block_indices(tl.program_id(0), count, ROWS)
    return rows[:, None], live[:, None], rows[:, None] * ref_count


@triton.jit
def load_tile(
    stripe: Stripe, starts: Block, live: Block, first: Block, end: Block, COLUMNS: tl.constexpr
) -> tuple[Block, ...]:
    """Columns from `first`, their distances, and which are positives and negatives before `end`."""
    columns = first + tl.arange(0, COLUMNS)[None, :]
    inside = live & (columns < end)
    kinds = tl.load(stripe.kinds + starts + columns, inside, 0)
    d = tl.load(stripe.distances + starts + columns, inside, 0.0)
    return columns, d, kinds == POSITIVE, kinds == NEGATIVE


@triton.jit
def count_left_out(
    stripe: Stripe,
    sums: Block,
    count: Block,
    ref_count: Block,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, live, starts = stripe_rows(count, ref_count, ROWS)
    positives, negatives = tl.zeros((ROWS, COLUMNS), tl.int1), tl.zeros((ROWS, COLUMNS), tl.int1)
    for first in range(0, ref_count, COLUMNS):
        _columns, _d, positive, negative = load_tile(
            stripe, starts, live, first, ref_count, COLUMNS
        )
        positives |= positive
        negatives |= negative
    both = tl.max(positives.to(tl.int32), 1) * tl.max(negatives.to(tl.int32), 1)
    add_sum(sums, rows, live, LEFT_OUT, 1 - both[:, None])


@kernel(ROWS=1, COLUMNS=512, num_warps=4)
def note_left_out(
    stripe: Stripe,
    count: Count,
    ref_count: Count,
    sums: Block,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    count_left_out(stripe, sums, count, ref_count, ROWS, COLUMNS)
