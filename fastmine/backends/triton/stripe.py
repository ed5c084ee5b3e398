"""A stripe: the distances from a few anchors to every reference, in a buffer of bounded size.

A kernel over a stripe gives each anchor to one program, which walks along its row.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .costs import pair_cost
from .keys import pack
from .launch import Block, Count, Real, block_indices, kernel
from .ledger import LEFT_OUT, add_sum, add_sums, anchor_weight
from .matrix import NEGATIVE, POSITIVE


class Stripe(NamedTuple):
    distances: Any  # float64
    kinds: Any  # int8
    weights: Any  # float64: ∂loss/∂distances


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


@kernel(ROWS=1, COLUMNS=512, num_warps=8)
def weigh_pairs(
    stripe: Stripe,
    count: Count,
    ref_count: Count,
    sums: Block,
    anchor_weights: Block,
    positive_margin: Real,
    negative_margin: Real,
    power: Count,
    weight: Real,
    beyond: Real,
    within: Real,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, live, starts = stripe_rows(count, ref_count, ROWS)
    scale = anchor_weight(anchor_weights, rows)
    zero, none = tl.zeros((ROWS, COLUMNS), tl.float64), tl.zeros((ROWS, COLUMNS), tl.int32)
    costs, to_positives, to_negatives = zero, zero, zero
    actives, positives, negatives = none, none, none
    for first in range(0, ref_count, COLUMNS):
        columns, d, positive, negative = load_tile(stripe, starts, live, first, ref_count, COLUMNS)
        cost, slopes, active, positive, negative = pair_cost(
            d, positive, negative, positive_margin, negative_margin, power, weight, beyond, within
        )
        tl.store(stripe.weights + starts + columns, slopes * scale, live & (columns < ref_count))
        costs += cost
        actives += active.to(tl.int32)
        positives += positive.to(tl.int32)
        negatives += negative.to(tl.int32)
        to_positives += tl.where(positive, d, 0)
        to_negatives += tl.where(negative, d, 0)
    counts = actives, positives + negatives, positives, negatives
    add_sums(sums, rows, live, costs, *counts, to_positives, to_negatives)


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
