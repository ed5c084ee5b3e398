"""The negatives' part of a cross-entropy whose classes come a block at a time.

A first pass gives each row's sums over a block. Once those of all blocks have been joined, the
softmax is known, and a second pass gives the gradients. The references are one block. A label
numbers one of its classes, which is then no negative, or else is out of range.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..protocol import Batch, Request, SoftmaxRule, sums_type
from .fusion import fused
from .points import frames_of
from .products import Precision, precision_for
from .row_sums import unstacked
from .stripes import Columns, Stripe, Stripes, Weights
from .targets import exponentials, to_nearest_centres


class NegativeSums(NamedTuple):
    """For each row, of `sums_type`. Without a negative the first two are −∞."""

    largest: Tensor  # s
    log_sum: Tensor  # of scale·s
    total: Tensor  # of s


class Upstream(NamedTuple):
    """The cost's derivatives by each row's sums over this block."""

    log_sum: Tensor
    total: Tensor  # 0 without smoothing


class NegativeGradients(NamedTuple):
    grad: Tensor
    ref_grad: Tensor | None
    slope: Tensor  # by the scale, if `slopes` were asked for


class _Pushes(NamedTuple):
    """For each row, ∂cost/∂s = rate·exp(scale·(s − largest)) + even."""

    largest: Tensor
    rate: Tensor
    even: Tensor


class _Block(NamedTuple):
    labels: Tensor  # a column
    classes: int
    sub_centers: int
    scale: Tensor


def negative_sums(batch: Batch, rule: SoftmaxRule) -> NegativeSums:
    """The rule's scale is a tensor on the device. Non-finite input makes every `log_sum` NaN."""
    stripes, found = _stripes(batch, ref_grad=False), []
    for part in stripes:
        stripe, block = stripes.stripe(part), _block(batch, rule, part)
        found.append(_sums_pass(stripes.product(stripe), stripe, stripes.columns, block))
    sums = NegativeSums(*unstacked(torch.cat(found, 1)))
    return sums._replace(log_sum=sums.log_sum.where(stripes.is_finite, math.nan))


def negative_gradients(
    batch: Batch, rule: SoftmaxRule, sums: NegativeSums, upstream: Upstream, request: Request
) -> NegativeGradients:
    is_alone = sums.largest == -math.inf
    top_share = (rule.scale * sums.largest - sums.log_sum).exp().masked_fill(is_alone, 0)
    largest = sums.largest.masked_fill(is_alone, 0)
    pushes = _Pushes(largest, upstream.log_sum * top_share * rule.scale, upstream.total)
    stripes, grads, gaps = _stripes(batch, request.ref_grad), [], []
    for part in stripes:
        stripe, block = stripes.stripe(part), _block(batch, rule, part)
        weights, own_gaps = _weights_pass(
            stripes.product(stripe),
            stripe,
            stripes.columns,
            block,
            _Pushes(*(x[part] for x in pushes)),
            rule.smoothing > 0,
            request.slopes,
            stripes.precision,
        )
        grads.append(stripes.gradient(stripe, weights))
        gaps.append(own_gaps)
        del weights
    ref_grad = stripes.ref_gradient() if request.ref_grad else None
    mean = largest + top_share * torch.cat(gaps) / rule.scale  # of s, under the softmax
    return NegativeGradients(torch.cat(grads), ref_grad, (upstream.log_sum * mean).sum())


def _stripes(batch: Batch, ref_grad: bool) -> Stripes:
    rows, refs = batch.rows, batch.references
    precision = precision_for(rows.device, rows.dtype, batch.low_precision)
    return Stripes(rows, refs, frames_of(rows, refs, batch.normalize), precision, ref_grad)


def _block(batch: Batch, rule: SoftmaxRule, part: slice) -> _Block:
    assert batch.labels is not None and isinstance(rule.scale, Tensor)
    classes = len(batch.references) // rule.sub_centers
    return _Block(batch.labels[part, None], classes, rule.sub_centers, rule.scale)


def _centres(s: Tensor, block: _Block) -> Tensor:
    return s[:, : block.sub_centers * block.classes].unflatten(1, (-1, block.classes))


def _fill_targets(x: Tensor, block: _Block, value: float) -> Tensor:
    columns = block.labels.clamp(0, block.classes - 1)
    return x.scatter_(1, columns, x.gather(1, columns).masked_fill(columns == block.labels, value))


@fused
def _sums_pass(product: Tensor, stripe: Stripe, columns: Columns, block: _Block) -> Tensor:
    centres = _centres(stripe.relative(product, columns), block)
    s = centres.amax(1) if block.sub_centers > 1 else centres[:, 0]
    total = _fill_targets(s, block, 0).sum(1)
    largest = _fill_targets(s, block, -math.inf).amax(1)
    powers = exponentials(s.sub_(largest.nan_to_num(neginf=0)[:, None]), block.scale).sum(1)

    wide = sums_type(product.device)
    shifts = stripe.shifts().to(wide)
    count = block.classes - ((block.labels >= 0) & (block.labels < block.classes)).sum(1)
    largest = largest + shifts
    log_sum = block.scale * largest + powers.to(wide).log()
    return torch.stack(NegativeSums(largest, log_sum, total + count * shifts))


@fused
def _weights_pass(
    product: Tensor,
    stripe: Stripe,
    columns: Columns,
    block: _Block,
    pushes: _Pushes,
    is_smoothing: bool,
    slopes: bool,
    precision: Precision,
) -> tuple[Weights, Tensor]:
    s = stripe.relative(product, columns)
    centres = _centres(s, block)
    nearest = centres.amax(1) if block.sub_centers > 1 else s
    top, factors = (pushes.largest - stripe.shifts()).to(s.dtype), pushes.rate.to(s.dtype)
    gaps = nearest - top[:, None] if block.sub_centers > 1 else s.sub_(top[:, None])
    weights = _fill_targets(exponentials(gaps.clone() if slopes else gaps, block.scale), block, 0)
    weighted_gaps = torch.zeros_like(top)
    if slopes:
        weighted_gaps = block.scale * gaps.nan_to_num_(posinf=0, neginf=0).mul_(weights).sum(1)
    if is_smoothing:
        weights.mul_(factors[:, None])[:, : block.classes].add_(pushes.even.to(s.dtype)[:, None])
        weights, factors = _fill_targets(weights, block, 0), torch.ones_like(factors)
    totals = factors * weights.sum(1)
    if block.sub_centers > 1:
        weights = to_nearest_centres(weights, centres, nearest, product.shape[1])
    rounding = Weights.of if is_smoothing else Weights.of_shares
    return rounding(weights, factors, totals, precision), weighted_gaps
