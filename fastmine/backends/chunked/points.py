"""Rows as their differences from a centre, and the way back for their gradients.

A row x stands for the point u = x ÷ |x|, or for x itself. In a collapsed batch the points differ
only in their last bits, so a = u − centre is computed without ever rounding u. Any centre gives
the same result; a near one gives more digits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..protocol import working_type
from .bits import DIGITS, leading_bits, power_of_two
from .fusion import fused
from .products import TOP

_CENTRE_ROWS = 31


class Frame(NamedTuple):
    """How one side's rows are measured."""

    centre: Tensor
    unit: Tensor  # a power of two, in multiples of which the points go into float16s
    normalize: bool
    is_origin: bool = False  # whether the centre is known to be 0, which saves a CPU some passes


class Frames(NamedTuple):
    own: Frame
    other: Frame

    def turned(self) -> "Frames":
        return Frames(self.other, self.own)


class Points(NamedTuple):
    centred: Tensor  # a
    inverse_lengths: Tensor | None  # a column, if the rows were normalised; 0 for a zero row


def frames_of(rows: Tensor, refs: Tensor | None, normalize: bool) -> Frames:
    own = _frame_of(rows, normalize)
    return Frames(own, own if refs is None else _frame_of(refs, normalize))


@fused
def lengths(rows: Tensor) -> Tensor:
    """Even where their squares are out of range."""
    size = power_of_two(rows.abs().amax(1))
    return (rows / size[:, None]).norm(dim=1) * size


def _frame_of(rows: Tensor, normalize: bool) -> Frame:
    some = rows[:: -(-len(rows) // _CENTRE_ROWS)].to(working_type(rows)).contiguous()
    frame = _frame_from(some, None if normalize else torch.stack(rows.aminmax()))
    return frame._replace(is_origin=_is_origin(frame.centre))


def _is_origin(centre: Tensor) -> bool:
    return centre.is_cpu and not centre.any()


@fused
def _frame_from(some: Tensor, extremes: Tensor | None) -> Frame:
    if extremes is None:
        some = torch.nn.functional.normalize(some / power_of_two(some.abs().amax(1, keepdim=True)))
        largest = some.new_ones(())
    else:
        largest = 2 * power_of_two(extremes.abs().amax().to(some.dtype))
    # Unlike the mean, the median stays in a cluster that has a few stray rows.
    centre = some.sort(0).values[len(some) // 2]
    # One that is no nearer than the origin would only make `to_axes` divide by a small number.
    is_useful = 4 * centre.square().sum() > some.square().sum(1).mean()
    return Frame(centre * is_useful, (largest / TOP).clamp(min=2.0**-100), extremes is None)


def points_of(rows: Tensor, frame: Frame) -> Points:
    centre = frame.centre
    x = rows.to(centre.dtype)
    if not frame.normalize:
        return Points(x - centre, None)
    largest = x.abs().amax(1, keepdim=True)
    size, is_zero = power_of_two(largest), largest == 0
    e = x / size  # exact, and its squares are in range
    if frame.is_origin:
        inverse = e.norm(dim=1, keepdim=True).reciprocal().masked_fill(is_zero, 0)
        return Points(e.mul_(inverse), inverse / size)
    # Factors of half the digits have exact products, so this is x − t·centre, rounded once.
    half = DIGITS[x.dtype] // 2
    t = leading_bits(e.norm(dim=1, keepdim=True), half).masked_fill(is_zero, 1)
    head = leading_bits(centre, half)
    e.addcmul_(t, -head).addcmul_(t, head - centre)
    # x ÷ t = centre + e ÷ t has the squared length 1 + excess.
    excess = (2 * (e @ centre)[:, None] + e.norm(dim=1, keepdim=True).square() / t) / t
    excess = (excess + (centre @ centre - 1)).masked_fill(is_zero, 0)
    root = (1 + excess).sqrt()
    centred = e.mul_(1 / (t * root)).addcmul_(-excess / (root * (1 + root)), centre)
    return Points(centred, (1 / (t * root) / size).masked_fill(is_zero, 0))


def to_rows(sums: Tensor, weights: Tensor, points: Points, frames: Frames) -> Tensor:
    """The gradient of the rows, in place of `sums`, given ∂/∂u = sums + weights·other.centre."""
    own, other = frames
    if points.inverse_lengths is None:
        return sums.addcmul_(weights[:, None], other.centre)
    a = points.centred  # only the part across u counts
    if own.is_origin and other.is_origin:
        return sums.addcmul_(-(sums * a).sum(1, keepdim=True), a).mul_(points.inverse_lengths)
    # Taking off weights·u first leaves no large part along it.
    g = sums.addcmul_(weights[:, None], other.centre - own.centre).addcmul_(-weights[:, None], a)
    along = -((g * a).sum(1) + g @ own.centre)[:, None]
    return g.addcmul_(along, a).addcmul_(along, own.centre).mul_(points.inverse_lengths)


class Axes(NamedTuple):
    """Writes a point as a multiple of the centre, plus a rest that is 0 in one coordinate.

    That coordinate then holds the multiple. So one product gives both of the sums that `to_rows`
    needs, where a column of ones would spoil its shape, and a second pass would read it all again.
    """

    pivot: Tensor  # 1 at the centre's largest coordinate; 0 throughout for a zero centre
    height: Tensor  # the centre there, or 1
    centre: Tensor

    @classmethod
    def of(cls, centre: Tensor) -> "Axes":
        place = torch.arange(len(centre), device=centre.device)
        pivot = ((place == centre.abs().argmax()) & (centre != 0)).to(centre.dtype)
        return cls(pivot, centre @ pivot + (1 - pivot.sum()), centre)

    def to_axes(self, centred: Tensor) -> Tensor:
        own = (centred @ self.pivot)[:, None]
        rest = centred.addcmul(own / self.height, -self.centre)
        return rest.addcmul_(own + self.height, self.pivot)

    def take_weights(self, sums: Tensor) -> Tensor:
        """Takes the multiples of the centre out of weighted sums of `to_axes`."""
        own = sums @ self.pivot
        sums.mul_(1 - self.pivot)
        return own / self.height
