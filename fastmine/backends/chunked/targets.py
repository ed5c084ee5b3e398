"""The pass over a stripe's rows where each has one positive, its target.

The target is measured directly, and its gradient goes past the products. For plain cross-entropy
the pass reads a row twice, for its largest entry and then for the exponentials. Those are the
weights up to a factor for the row, so that no third read is needed: 10 bytes a pair in float16.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..protocol import Batch, Request, SoftmaxRule, working_type
from ..softmax_formulas import Margin, angular_margin, cross_entropy, softplus
from .fusion import fused
from .points import Frames, points_of
from .products import Precision, padded
from .row_sums import Found, RowSums, unstacked
from .stripes import Columns, Pairs, Stripe, Stripes, Weights

# Logits are cut off this far below the largest. That changes no sum, and keeps the slow subnormal
# numbers out of a CPU's products.
_LOWEST = {torch.float32: -70.0, torch.float64: -600.0}
_EXACT_CODES = 2**24  # the integers that a float32 holds


class Targets(NamedTuple):
    columns: Tensor  # R×K: each row's target, with its sub-centres
    rows: Tensor  # their rows of the references, one after another
    products: Tensor  # what the product had there, before it was set to −∞
    ids: Tensor | None  # of all columns
    classes: int


class Direction(NamedTuple):
    """A softmax of each row: ∂cost/∂z = rate·exp(scale·(relative − largest)) + even."""

    largest: Tensor
    rate: Tensor
    even: Tensor
    pull: Tensor  # ∂cost/∂z for the target


class TargetsPass:
    def __init__(
        self, batch: Batch, stripes: Stripes, request: Request, down: Direction | None
    ) -> None:
        """`down` has the columns' softmaxes, for CLIP's form."""
        assert batch.labels is not None
        self.labels, self.stripes, self.down = batch.labels, stripes, None
        self.ids = None
        if (ids := batch.ref_ids) is not None:
            if len(ids) <= _EXACT_CODES:  # a CPU compares floats much faster
                ids = torch.searchsorted(ids.sort().values, ids).to(working_type(batch.rows))
            self.ids = padded(ids, stripes.width)
        if down is not None and request.grad:
            weights = 1 if request.anchor_weights is None else request.anchor_weights
            parts = down.largest, down.rate * weights, down.even * weights, down.pull * weights
            self.down = Direction(*(padded(part, stripes.width) for part in parts))

    def __call__(self, part: slice, stripe: Stripe, rule: SoftmaxRule, request: Request) -> Found:
        stripes, refs = self.stripes, self.stripes.refs
        classes = len(refs) // rule.sub_centers
        columns = self.labels[part, None] + torch.arange(0, len(refs), classes, device=refs.device)
        product = stripes.product(stripe)
        own = product.gather(1, columns)
        targets = Targets(columns, refs.index_select(0, columns.flatten()), own, self.ids, classes)
        return _row_pass(
            product.scatter_(1, columns, -math.inf),
            stripe,
            stripes.columns,
            targets,
            stripes.frames,
            rule,
            request,
            stripes.precision,
            self.down,
        )


class _Target(NamedTuple):
    columns: Tensor
    centred: Tensor
    relative: Tensor
    distance: Tensor  # 1 − s, with all its digits; only for normalised rows


def _measure(targets: Targets, stripe: Stripe, frames: Frames) -> _Target:
    """The nearest of each row's sub-centres."""
    own, other = frames
    a, points = stripe.points.centred[:, None], points_of(targets.rows, other)
    b = points.centred.view(*targets.columns.shape, -1)
    relative = distance = (a * b).sum(2) + b @ own.centre
    if points.inverse_lengths is not None and stripe.points.inverse_lengths is not None:
        is_zero = (stripe.points.inverse_lengths == 0) | (points.inverse_lengths == 0).view(
            b.shape[:2]
        )
        distance = ((a - b) + (own.centre - other.centre)).square().sum(2).masked_fill(
            is_zero, 2
        ) / 2
    best = relative.argmax(1, keepdim=True)
    return _Target(
        columns=targets.columns.gather(1, best)[:, 0],
        centred=b.gather(1, best[:, :, None].expand(-1, 1, b.shape[2]))[:, 0],
        relative=relative.gather(1, best)[:, 0],
        distance=distance.gather(1, best)[:, 0],
    )


def to_nearest_centres(weights: Tensor, centres: Tensor, nearest: Tensor, width: int) -> Tensor:
    """Gives each class's weight to the first of its nearest sub-centres. It overwrites both."""
    others = unstacked(centres.transpose(0, 1))[:-1]
    shares = []
    for centre in others:
        shares.append(centre.eq_(nearest).mul_(weights))
        weights.sub_(shares[-1])
    return padded(torch.cat([*shares, weights], 1), width)


def exponentials(gaps: Tensor, scale: Tensor | float) -> Tensor:
    """exp(scale·gaps) in place, for gaps of at most 0. Base 2 is the fast one on every device."""
    lowest = _LOWEST[gaps.dtype] / math.log(2)
    return gaps.mul_(scale / math.log(2)).clamp_(lowest, 0).exp2_()


class _Negatives(NamedTuple):
    values: Tensor  # their `relative` s, with −∞ in all other columns
    flags: Tensor | None  # 1 for a negative, where that is needed
    size: Tensor
    total: Tensor
    largest: Tensor  # 0 if there is none


def _negatives(s: Tensor, rounded: Tensor, targets: Targets, rule: SoftmaxRule) -> _Negatives:
    def keep(flags: Tensor) -> None:  # masked_fill_ takes five times as long on a CPU
        s.clamp_max_(flags.sub_(0.5).mul_(math.inf))

    if targets.ids is not None:
        keep(targets.ids.expand_as(s).clone().ne_(targets.ids[targets.columns]).to(s.dtype))
    if rule.ignore_above < math.inf:
        keep(s.clone().le_((rounded + rule.ignore_above)[:, None]))
    flags, count = None, torch.full_like(rounded, targets.classes - 1)
    if targets.ids is not None or rule.ignore_above < math.inf or rule.smoothing > 0:
        flags = s.clone().gt_(-math.inf)
        count = flags.sum(1)
    return _Negatives(s, flags, count, s.nan_to_num(neginf=0).sum(1), s.amax(1).where(count > 0, 0))


class _Costs(NamedTuple):
    """With ∂cost/∂zₙ = rate·weights + even, which add up to `pushed`."""

    costs: Tensor
    weights: Tensor
    rate: Tensor
    even: Tensor
    pushed: Tensor
    pull: Tensor  # ∂cost/∂zₚ
    by_scale: Tensor  # ∂cost/∂scale through the negatives, if slopes are wanted


def _softmax_costs(near: Tensor, far: _Negatives, rule: SoftmaxRule, slopes: bool) -> _Costs:
    """`near` is the target's logit ÷ scale. It overwrites the negatives' values."""
    scale, gaps = rule.scale, far.values.sub_(far.largest[:, None])
    weights = exponentials(gaps.clone() if slopes else gaps, scale)
    powers, top = weights.sum(1), far.largest - rule.negative_offset
    total = far.total - far.size * rule.negative_offset
    log_sum = scale * top + powers.log()
    costs, push, even = cross_entropy(rule, scale * near, log_sum, scale * total, far.size)
    rate, pushed, by_scale = push / powers, push + even * far.size, push * top + even * total
    if slopes:
        by_scale = by_scale + rate * gaps.nan_to_num_(neginf=0).mul_(weights).sum(1)
    return _Costs(costs, weights, rate, even, pushed, -pushed, by_scale)


def _sigmoid_costs(
    near: Tensor, far: _Negatives, shifts: Tensor, rule: SoftmaxRule, slopes: bool
) -> _Costs:
    z = far.values.add_((shifts - rule.negative_offset)[:, None]).mul_(rule.scale)
    z, z_p = z.clamp_(min=_LOWEST[z.dtype]), rule.scale * (near + shifts)
    costs, zeros = softplus(-z_p) + softplus(z).sum(1) * (far.size > 0), torch.zeros_like(near)
    weights, pull = z.sigmoid() if slopes else z.sigmoid_(), -(-z_p).sigmoid()
    by_scale = (weights * z).sum(1) / rule.scale + pull * shifts if slopes else zeros
    return _Costs(costs, weights, zeros + 1, zeros, weights.sum(1), pull, by_scale)


def _column_weights(
    far: _Negatives, stripe: Stripe, columns: Columns, down: Direction, rule: SoftmaxRule
) -> Tensor:
    """∂cost/∂z of the columns' softmaxes, which leave out the column's part of s, not the row's."""
    tops = columns.offsets.nan_to_num(neginf=0) + down.largest
    weights = exponentials((far.values + stripe.offsets[:, None]).sub_(tops), rule.scale)
    weights.mul_(down.rate)
    return weights if far.flags is None else weights.addcmul_(down.even, far.flags)


@fused
def _row_pass(
    product: Tensor,
    stripe: Stripe,
    columns: Columns,
    targets: Targets,
    frames: Frames,
    rule: SoftmaxRule,
    request: Request,
    precision: Precision,
    down: Direction | None,
) -> Found:
    target, scale = _measure(targets, stripe, frames), rule.scale
    # To compare it with other columns, the target must be rounded as they are.
    factors_there = None if columns.factors is None else columns.factors[targets.columns]
    at_target = Columns(columns.offsets[targets.columns], factors_there)
    rounded = stripe.relative(targets.products, at_target).amax(1)
    s, centres, nearest = stripe.relative(product, columns), None, None
    if rule.sub_centers > 1:
        centres = s[:, : rule.sub_centers * targets.classes].unflatten(1, (-1, targets.classes))
        nearest = centres.amax(1)
        s = nearest.clone()
    far = _negatives(s, rounded, targets, rule)
    from_columns = None if down is None else _column_weights(far, stripe, columns, down, rule)

    zeros, from_one = torch.zeros_like(rounded), 1 - stripe.shifts()
    margin = (
        angular_margin(target.distance, rule.angle) if rule.angular else Margin(zeros, zeros, zeros)
    )
    near = target.relative + margin.change - rule.positive_offset
    if rule.form == "sigmoid":
        row = _sigmoid_costs(near, far, stripe.shifts(), rule, request.slopes)
    else:
        row = _softmax_costs(near, far, rule, request.slopes)
    sums = RowSums(
        costs=row.costs,
        terms=zeros + 1,
        positives=zeros + 1,
        negatives=far.size,
        to_positives=target.distance if frames.own.normalize else from_one - target.relative,
        to_negatives=far.size * from_one - far.total,
        hits=(rounded > far.largest) | (far.size == 0),
        scale=row.by_scale + row.pull * near,
        positive_scale=zeros,
        positive_offset=-scale * row.pull,
        negative_offset=-scale * row.pushed,
        angle=scale * row.pull * margin.by_angle,
    ).stacked()
    if not request.grad:
        return Found(
            sums, direction=torch.stack(Direction(far.largest, row.rate, row.even, row.pull))
        )

    weights = row.weights
    factors = scale * (zeros + 1 if request.anchor_weights is None else request.anchor_weights)
    # A softmax's pushes and pull cancel exactly, if they are added in this order.
    totals = factors * ((row.pushed + row.pull) + row.pull * margin.by_s)
    pair = factors * row.pull * (1 + margin.by_s)
    is_exponential = rule.form != "sigmoid" and not rule.smoothing > 0 and down is None
    if rule.smoothing > 0 and far.flags is not None:
        weights.mul_(row.rate[:, None]).addcmul_(row.even[:, None], far.flags)
    else:
        factors = factors * row.rate
    if down is not None and from_columns is not None:
        totals = totals + scale * (from_columns.sum(1) + down.pull[target.columns])
        pair = pair + scale * down.pull[target.columns]
        weights, factors = from_columns.addcmul_(weights, (factors / scale)[:, None]), zeros + scale
    if centres is not None and nearest is not None:
        weights = to_nearest_centres(weights, centres, nearest, product.shape[1])
    rounding = Weights.of_shares if is_exponential else Weights.of
    return Found(
        sums,
        rounding(weights, factors, totals, precision),
        Pairs(target.columns, target.centred, pair),
    )
