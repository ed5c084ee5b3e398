"""The matrix of similarities, a stripe of whole rows at a time, and the gradient through it.

With the points u = a + c and v = b + d centred, s = u·v = a·b + c·b + u·d. The first term is the
vendor's product, the second belongs to the column and the third to the row. Given a stripe's
weights W = ∂cost/∂s, two more products add W·v and Wᵀ·u to the gradients.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import products
from .bits import DIGITS, leading_bits, power_of_two
from .fusion import fused, writable
from .points import Axes, Frame, Frames, Points, points_of, to_rows
from .products import ALIGNMENT, TOP, Precision, aligned, padded, parts

# A stripe's size, unless the rows themselves are larger, and the numbers in a block of rows. A
# CPU's stay in its cache. A GPU's take long enough to hide their launches.
CPU_PAIRS, GPU_BYTES = 2**21, 800_000_000
CPU_BLOCK, GPU_BLOCK = 2**20, 2**25
_SHORTEST, _TALLEST = 128, 4096
# glibc gives a freed block of over 32 MiB back. Ones just below that pile up unused in its heap.
_MAPPED_PAIRS = 9_000_000
_PAIR_BYTES = {"plain": 8, "half": 6, "split": 10}  # of a product and its weights


class Columns(NamedTuple):
    """What turns a column of a product into similarities. Padding gets −∞."""

    offsets: Tensor
    factors: Tensor | None


class Stripe(NamedTuple):
    points: Points
    operand: Tensor
    factors: Tensor | None
    offsets: Tensor  # a·d, which with `base` is the part of s that a row has in all its columns
    base: Tensor

    def relative(self, product: Tensor, columns: Columns) -> Tensor:
        """s without the row's part, in place. No softmax depends on that, and it costs digits."""
        product = writable(product)
        if self.factors is not None and columns.factors is not None:
            product.mul_(self.factors[:, None]).mul_(columns.factors)
        return product.add_(columns.offsets)

    def shifts(self) -> Tensor:
        return self.offsets + self.base


class Weights(NamedTuple):
    """W = factors·values, row by row."""

    values: Tensor  # the `parts`, one below another
    factors: Tensor
    sums: Tensor  # of each row of W and of its pair, unrounded
    excess: Tensor | None = None  # what rounding has added to those

    @classmethod
    def of_shares(cls, x: Tensor, factors: Tensor, sums: Tensor, precision: Precision) -> "Weights":
        """For W = factors·x, where each row's largest x is about 1. It overwrites x."""
        if precision == "plain":
            return cls(x, factors, sums)
        split = parts(x.mul_(TOP), precision, left=True)
        return cls(split[0] if len(split) == 1 else torch.cat(split), factors / TOP, sums)

    @classmethod
    def of(cls, x: Tensor, factors: Tensor, sums: Tensor, precision: Precision) -> "Weights":
        """For any x."""
        if precision == "plain":
            return cls(x, factors, sums)
        size = power_of_two(x.abs().amax(1))
        x, factors = x / size[:, None], factors * size
        excess = None
        if precision == "half":
            excess = (leading_bits(x, DIGITS[torch.float16]) - x).sum(1) * factors
        return cls.of_shares(x, factors, sums, precision)._replace(excess=excess)


class Pairs(NamedTuple):
    """One column for each row of a stripe, whose weight does not go through the products."""

    columns: Tensor
    centred: Tensor  # their points
    weights: Tensor


class Stripes:
    """Iterating gives the rows of each stripe. Memory is linear in B + M."""

    def __init__(
        self,
        rows: Tensor,
        refs: Tensor,
        frames: Frames,
        precision: Precision,
        ref_grad: bool,
        temporaries: int = 0,
    ) -> None:
        """`temporaries` are the bytes a pair that a pass holds beside product and weights."""
        self.rows, self.refs, self.precision, self._has_ref_grad = rows, refs, precision, ref_grad
        pair_bytes = _PAIR_BYTES[precision] + (0 if rows.is_cpu else temporaries)
        self.frames, self.height = frames, stripe_height(rows, refs, precision, pair_bytes)
        centre = frames.own.centre
        self._axes = Axes.of(centre)
        self._ref_sums: Tensor | None = None
        self._ref_unit = centre.new_ones(())

        blocks = products.blocks(len(refs), precision)
        self.width = blocks * aligned(-(-len(refs) // blocks), precision)
        depth = aligned(refs.shape[1], precision) * products.PARTS[precision]
        new, is_plain = centre.new_empty, precision == "plain"
        self._keys = new(self.width, depth, dtype=centre.dtype if is_plain else torch.float16)
        self._keys[len(refs) :].zero_()
        offsets = new(self.width).fill_(-math.inf)
        self.columns = Columns(offsets, None if is_plain else torch.ones_like(offsets))
        self._inverse_lengths = new(len(refs), 1) if is_plain and frames.own.normalize else None
        for block in self._blocks(len(refs)):
            made = _operand(refs[block], frames.turned(), precision, self._keys[block])
            offsets[block] = made.offsets
            if self.columns.factors is not None:
                self.columns.factors[block] = made.factors
            if self._inverse_lengths is not None:
                self._inverse_lengths[block] = made.inverse_lengths
        self.is_finite = offsets[: len(refs)].isfinite().all()

    def __iter__(self) -> Iterator[slice]:
        return _slices(len(self.rows), self.height)

    def _blocks(self, count: int) -> Iterator[slice]:
        numbers = CPU_BLOCK if self.refs.is_cpu else GPU_BLOCK
        return _slices(count, aligned(max(numbers // self.refs.shape[1], 1), "half"))

    def stripe(self, rows: slice) -> Stripe:
        stripe = _stripe(self.rows[rows], self.frames, self.precision)
        self.is_finite = self.is_finite & stripe.offsets.isfinite().all()
        return stripe

    def product(self, stripe: Stripe) -> Tensor:
        """It is the largest tensor by far, so drop it before `gradient`."""
        return products.product(stripe.operand, self._keys.T)

    def gradient(self, stripe: Stripe, weights: Weights, pairs: Pairs | None = None) -> Tensor:
        """The gradient of the stripe's rows. That of the references is added up."""
        if self._has_ref_grad:
            self._add_to_refs(stripe, weights, pairs)
        count = products.PARTS[self.precision]
        values, keys = (
            weights.values.unflatten(0, (count, -1)),
            self._keys.unflatten(1, (count, -1)),
        )
        first, *others = (
            products.long_product(values[i], keys[:, i], self.precision) for i in range(count)
        )
        is_plain = self.precision == "plain"
        weights = weights._replace(values=weights.factors)  # a compiled pass need not see them
        return _row_gradient(
            sum(others, first), stripe.points, weights, pairs, self.frames, is_plain
        )

    def _add_to_refs(self, stripe: Stripe, weights: Weights, pairs: Pairs | None) -> None:
        left, own = weights.values.T, None if pairs is None else pairs.weights
        right, on_axes, unit = _weighted_points(
            stripe.points.centred, weights.factors, own, self._axes, self.frames.own, self.precision
        )
        if self.height >= len(self.rows):  # the only stripe, whose unit is applied at the end
            self._ref_sums, self._ref_unit = products.product(left, right), unit
        else:
            if self._ref_sums is None:
                self._ref_sums = unit.new_zeros(self.width, right.shape[1])
            if self.precision == "plain":
                self._ref_sums.addmm_(left, right)
            else:  # addmm takes no factor that lies on the device
                for block in self._blocks(self.width):
                    self._ref_sums[block].addcmul_(products.product(left[block], right), unit)
        if pairs is not None:
            add_rows(
                self._ref_sums, pairs.columns, on_axes * (pairs.weights / self._ref_unit)[:, None]
            )

    def ref_gradient(self) -> Tensor:
        """After the last stripe. It is NaN throughout if any input is not finite."""
        assert self._ref_sums is not None
        sums, is_plain = (
            self._ref_sums[: len(self.refs), : self.refs.shape[1]],
            self.precision == "plain",
        )
        unit = self._ref_unit.where(self.is_finite, math.nan) * (
            1 if is_plain else self.frames.own.unit
        )
        for block in self._blocks(len(self.refs)):
            lengths = None if self._inverse_lengths is None else self._inverse_lengths[block]
            kept = Points(self._keys[block], lengths) if is_plain else None
            _ref_gradient(
                sums[block], unit, self.refs[block], kept, self._axes, self.frames.turned()
            )
        return sums.contiguous()


def stripe_height(rows: Tensor, refs: Tensor, precision: Precision, pair_bytes: int) -> int:
    """A stripe takes about as much memory as the rows do, which keeps the products efficient.

    Each further stripe reads and writes the references' gradient. A single one is gone before that
    is made, and so may be larger.
    """
    count, row_bytes = len(rows), len(refs) * pair_bytes
    room = 3.75 * refs.numel() + 4.5 * rows.numel()
    least = CPU_PAIRS * pair_bytes if rows.is_cpu else GPU_BYTES
    most = max(int(max(room, least) // row_bytes), _SHORTEST if rows.is_cpu else ALIGNMENT)
    if rows.is_cpu and most * len(refs) > 2 * CPU_PAIRS:
        most = max(most, _MAPPED_PAIRS // len(refs))
    is_small = rows.is_cpu and count <= 2 * _SHORTEST and count * len(refs) <= 8 * CPU_PAIRS
    if is_small or count * row_bytes <= room + 3 * refs.numel():
        most = max(most, count)
    most = min(most, _TALLEST, products.LONGEST_SUM[precision])
    stripes = -(-count // most)
    return aligned(-(-count // stripes), "half")


def _slices(count: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def add_rows(sums: Tensor, places: Tensor, rows: Tensor) -> None:
    """In a fixed order: on a GPU index_put_ sorts, and on a CPU index_add_ is serial."""
    if sums.is_cpu:
        sums.index_add_(0, places, rows)
    else:
        sums.index_put_((places,), rows, accumulate=True)


def _rounded(
    centred: Tensor, frame: Frame, precision: Precision, left: bool
) -> tuple[Tensor, Tensor | None]:
    """An operand of a stripe's product, and the factor of each of its rows."""
    if precision == "plain":
        return centred, None
    x = padded(centred / frame.unit, aligned(centred.shape[1], precision))
    operand = torch.cat(parts(x, precision, left, on_grid=True), 1)
    if precision == "split":
        return operand, frame.unit.repeat(len(x))
    # With each row's length put right, the error of a·b shrinks with the distance from a to b.
    length = leading_bits(x, DIGITS[torch.float16]).norm(dim=1)
    return operand, frame.unit * (x.norm(dim=1) / length).where(length > 0, 1)


@fused
def _stripe(rows: Tensor, frames: Frames, precision: Precision) -> Stripe:
    own, other = frames
    points = points_of(rows, own)
    operand, factors = _rounded(points.centred, own, precision, left=True)
    return Stripe(
        points, operand, factors, points.centred @ other.centre, own.centre @ other.centre
    )


class _Block(NamedTuple):
    offsets: Tensor
    factors: Tensor
    inverse_lengths: Tensor


@fused
def _operand(refs: Tensor, frames: Frames, precision: Precision, out: Tensor) -> _Block:
    own, other = frames
    points = points_of(refs, own)
    operand, factors = _rounded(points.centred, own, precision, left=False)
    out.copy_(operand)
    return _Block(points.centred @ other.centre, factors, points.inverse_lengths)  # type: ignore[arg-type]


@fused
def _weighted_points(
    centred: Tensor,
    factors: Tensor,
    pair_weights: Tensor | None,
    axes: Axes,
    frame: Frame,
    precision: Precision,
) -> tuple[Tensor, Tensor, Tensor]:
    """The right side of Wᵀ·u, the same without its factors, and the unit of the product."""
    on_axes = axes.to_axes(centred)
    if precision == "plain":
        return on_axes * factors[:, None], on_axes, factors.new_ones(())
    on_axes = padded(on_axes / frame.unit, aligned(centred.shape[1], precision))
    sizes = factors.abs() if pair_weights is None else factors.abs() + pair_weights.abs() * 2.0**-60
    unit = sizes.amax().clamp(min=torch.finfo(sizes.dtype).tiny)
    return (
        torch.cat(parts(on_axes * (factors / unit)[:, None], precision, left=False)),
        on_axes,
        unit,
    )


@fused
def _row_gradient(
    sums: Tensor,
    points: Points,
    weights: Weights,
    pairs: Pairs | None,
    frames: Frames,
    is_plain: bool,
) -> Tensor:
    own, other = frames
    sums = sums[:, : len(own.centre)] * (1 if is_plain else other.unit) * weights.factors[:, None]
    if pairs is not None:
        sums.addcmul_(pairs.weights[:, None], pairs.centred)
    if weights.excess is not None and own.normalize:  # so that it weighs b − a, not b
        sums.addcmul_(-weights.excess[:, None], points.centred)
    return to_rows(sums, weights.sums, points, frames)


@fused
def _ref_gradient(
    sums: Tensor,
    unit: Tensor,
    refs: Tensor,
    points: Points | None,
    axes: Axes,
    frames: Frames,
) -> None:
    sums.mul_(unit)
    weights = sums.new_zeros(len(sums)) if frames.other.is_origin else axes.take_weights(sums)
    to_rows(sums, weights, points or points_of(refs, frames.own), frames)
