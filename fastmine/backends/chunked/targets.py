"""The pass over a stripe's rows where each has one positive, its target.

The target is measured directly, and its gradient goes past the products. For plain cross-entropy
the pass reads a row twice, for its largest entry and then for the exponentials. Those are the
weights up to a factor for the row, so that no third read is needed: 10 bytes a pair in float16.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..protocol import Batch, Request, SoftmaxRule
from ..softmax_formulas import angular_margin, cross_entropy, softplus
from .fusion import fused
from .points import Frames, points_of
from .products import Precision, padded
from .row_sums import Found, RowSums, unstacked
from .stripes import Columns, Pairs, Stripe, Stripes, Weights

# Logits are cut off this far below the largest. That changes no sum, and keeps the slow subnormal
# numbers out of a CPU's products.
LOWEST = {torch.float32: -70.0, torch.float64: -600.0}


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
        self.ids = None if batch.ref_ids is None else padded(batch.ref_ids, stripes.width)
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
    """Gives each class's weight to the first of its nearest sub-centres."""
    shares = []
    for centre in unstacked(centres.transpose(0, 1)):
        shares.append(centre.clone().eq_(nearest).mul_(weights))
        weights = weights - shares[-1]
    return padded(torch.cat(shares, 1), width)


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
    turned: Direction | None,
) -> Found:
    target, scale = _measure(targets, stripe, frames), rule.scale
    is_ignoring, is_smoothing = rule.ignore_above < math.inf, rule.smoothing > 0
    # To compare it with other columns, the target must be rounded as they are.
    at_target = Columns(*(None if x is None else x[targets.columns] for x in columns))
    rounded = stripe.relative(targets.products, at_target).amax(1)

    s = centres = stripe.relative(product, columns)
    if targets.columns.shape[1] > 1:
        centres = s[:, : targets.columns.shape[1] * targets.classes].unflatten(
            1, (-1, targets.classes)
        )
        s = centres.amax(1)
    if targets.ids is not None:
        s.masked_fill_(targets.ids == targets.ids[targets.columns], -math.inf)
    if is_ignoring:
        s.masked_fill_(s > (rounded + rule.ignore_above)[:, None], -math.inf)
    count = torch.full_like(rounded, targets.classes - 1)
    is_negative = None
    if is_ignoring or targets.ids is not None or (is_smoothing and request.grad):
        is_negative = s.clone().gt_(-math.inf)
        count = is_negative.sum(1)
    total, largest = s.nan_to_num(neginf=0).sum(1), s.amax(1)
    hits = rounded > largest
    largest = largest.where(count > 0, 0)

    zeros, lowest = torch.zeros_like(total), LOWEST[s.dtype]
    change, by_s, by_angle = (
        angular_margin(target.distance, rule.angle) if rule.angular else (zeros, zeros, zeros)
    )
    near = target.relative + change - rule.positive_offset  # the target's logit ÷ scale
    if rule.form == "sigmoid":
        near = near + stripe.shifts()
        z = s.add_((stripe.shifts() - rule.negative_offset)[:, None]).mul_(scale).clamp_(min=lowest)
        costs = softplus(-scale * near) + softplus(z).sum(1) * (count > 0)
        weights = z.sigmoid() if request.slopes else z.sigmoid_()
        pushed, pull = weights.sum(1), -(-scale * near).sigmoid()
        by_far = (weights * z).sum(1) / scale if request.slopes else zeros
        rate, even = zeros + 1, zeros
    else:
        gaps = s if centres is s and turned is None else s.clone()
        gaps.sub_(largest[:, None]).mul_(scale).clamp_(min=lowest)
        weights = gaps.exp() if request.slopes else gaps.exp_()
        powers, top = weights.sum(1), largest - rule.negative_offset
        far = total - count * rule.negative_offset
        costs, push, even = cross_entropy(
            rule, scale * near, scale * top + powers.log(), scale * far, count
        )
        rate, pushed = push / powers, push + even * count
        pull = -pushed
        below_top = (weights * gaps).sum(1) / scale if request.slopes else zeros
        by_far = push * top + rate * below_top + even * far

    from_one = 1 - stripe.shifts()
    sums = RowSums(
        costs=costs,
        terms=zeros + 1,
        positives=zeros + 1,
        negatives=count,
        to_positives=target.distance if frames.own.normalize else from_one - target.relative,
        to_negatives=count * from_one - total,
        hits=hits,
        scale=by_far + pull * near,
        positive_scale=zeros,
        positive_offset=-scale * pull,
        negative_offset=-scale * pushed,
        angle=scale * pull * by_angle,
    ).stacked()
    direction = torch.stack(Direction(largest, rate, even, pull))
    if not request.grad:
        return Found(sums, direction=direction)

    factors = scale * (zeros + 1 if request.anchor_weights is None else request.anchor_weights)
    # A softmax's pushes and pull cancel exactly, if they are added in this order.
    totals, pair = factors * ((pushed + pull) + pull * by_s), factors * pull * (1 + by_s)
    is_exponential = rule.form != "sigmoid" and not is_smoothing and turned is None
    if is_exponential:
        factors = factors * rate
    elif is_smoothing and is_negative is not None:
        weights.mul_(rate[:, None]).addcmul_(even[:, None], is_negative)
    elif turned is not None:
        weights.mul_(rate[:, None])
    if turned is not None:
        turned_pull = turned.pull[target.columns]
        down = s.add_(stripe.offsets[:, None]).sub_(
            columns.offsets.nan_to_num(neginf=0) + turned.largest
        )
        down = down.mul_(scale).clamp_(lowest, 0).exp_().mul_(turned.rate)
        if is_smoothing and is_negative is not None:
            down.addcmul_(turned.even, is_negative)
        totals = totals + scale * (down.sum(1) + turned_pull)
        pair = pair + scale * turned_pull
        weights, factors = down.addcmul_(weights, (factors / scale)[:, None]), zeros + scale
    if centres is not s:
        weights = to_nearest_centres(weights, centres, s, product.shape[1])
    rounding = Weights.of_shares if is_exponential else Weights.of
    pairs = Pairs(target.columns, target.centred, pair)
    return Found(sums, rounding(weights, factors, totals, precision), pairs, direction)
