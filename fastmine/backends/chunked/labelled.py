"""The pass over a stripe's rows for a batch whose labels give any number of positives."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..protocol import Batch, Request, SoftmaxRule
from ..softmax_formulas import labelled_terms, logits, masked_softmax
from .fusion import fused
from .points import frames_of, points_of
from .products import Precision, padded
from .row_sums import Found, RowSums
from .stripes import Columns, Stripe, Stripes, Weights


class Labels(NamedTuple):
    own: Tensor
    of_columns: Tensor  # padded like the columns
    self_indices: Tensor
    same: Tensor | None  # for multi-hot labels, which pairs share one


class Product(NamedTuple):
    values: Tensor
    stripe: Stripe
    columns: Columns


class LabelsPass:
    def __init__(self, batch: Batch, rule: SoftmaxRule, stripes: Stripes) -> None:
        assert batch.labels is not None
        self.stripes, self.labels, self.self_indices = stripes, batch.labels, batch.self_indices
        if self.self_indices is None:
            every = torch.arange(len(batch.rows), device=batch.rows.device)
            self.self_indices = every if batch.refs is None else torch.full_like(every, -1)
        ref_labels = batch.labels if batch.ref_labels is None else batch.ref_labels
        self.ref_labels, self.within = padded(ref_labels.t(), stripes.width).t(), None
        is_float32 = stripes.precision != "half" and batch.rows.dtype is not torch.float64
        if rule.form == "mean" and is_float32 and batch.normalize and ref_labels.dim() == 1:
            self.within = _within_classes(stripes, batch.labels, ref_labels)

    def __call__(self, part: slice, stripe: Stripe, rule: SoftmaxRule, request: Request) -> Found:
        stripes, own, within = self.stripes, self.labels[part], None
        same = _shares_a_label(own, self.ref_labels) if own.dim() == 2 else None
        assert self.self_indices is not None
        labels = Labels(own, self.ref_labels, self.self_indices[part], same)
        if self.within is not None:
            near = self.within.stripe(part)
            within = Product(self.within.product(near), near, self.within.columns)
        return _row_pass(
            stripes.product(stripe),
            stripe,
            stripes.columns,
            labels,
            within,
            rule,
            request,
            stripes.precision,
        )


def _within_classes(stripes: Stripes, labels: Tensor, ref_labels: Tensor) -> Stripes:
    """For SupCon, whose gradient on a tight class rests on how its positives' cosines differ.

    A float32 cosine near 1 has lost those digits. Measured from one row of the class, as p and q,
    a positive's s is p·q − ½|q|² plus a constant of the anchor's. That takes one more product.
    """
    own, other = stripes.frames
    refs, (ordered, order) = points_of(stripes.refs, other), ref_labels.sort(stable=True)

    def origins(of: Tensor) -> Tensor:
        return refs.centred[order[torch.searchsorted(ordered, of).clamp(max=len(order) - 1)]]

    p = q = refs.centred - origins(ref_labels)
    if stripes.rows is not stripes.refs or labels is not ref_labels:
        p = (points_of(stripes.rows, own).centred - origins(labels)) + (own.centre - other.centre)
    within = Stripes(p, q, frames_of(p, q, False), stripes.precision, ref_grad=False)
    assert refs.inverse_lengths is not None
    is_zero = refs.inverse_lengths[:, 0] == 0
    within.columns.offsets[: len(q)] -= (q.square().sum(1) + is_zero) / 2
    return within


def _shares_a_label(own: Tensor, of_columns: Tensor) -> Tensor:
    """For bit sets. It takes a word at a time, so that no temporary is larger than the stripe."""
    same = _words_overlap(own[:, 0], of_columns[:, 0])
    for word in range(1, own.shape[1]):
        same |= _words_overlap(own[:, word], of_columns[:, word])
    return same


@fused
def _words_overlap(own: Tensor, of_columns: Tensor) -> Tensor:
    return (own[:, None] & of_columns) != 0


@fused
def _row_pass(
    product: Tensor,
    stripe: Stripe,
    columns: Columns,
    labels: Labels,
    within: Product | None,
    rule: SoftmaxRule,
    request: Request,
    precision: Precision,
) -> Found:
    is_real = columns.offsets > -math.inf
    relative = stripe.relative(product, columns._replace(offsets=columns.offsets.where(is_real, 0)))
    place = torch.arange(product.shape[1], device=product.device)
    is_other = is_real & (place != labels.self_indices[:, None])
    same = labels.own[:, None] == labels.of_columns if labels.same is None else labels.same
    is_positive, is_negative = same & is_other, ~same & is_other

    is_softmax = rule.form in ("pairs", "mean")  # which no shift of a whole row changes
    s = relative if is_softmax else relative + stripe.shifts()[:, None]
    near, far = logits(rule, s, positive=True), logits(rule, s, positive=False)
    negatives = masked_softmax(far.values, is_negative)
    finer = (
        None
        if within is None
        else rule.scale * within.stripe.relative(within.values, within.columns)
    )
    terms = labelled_terms(rule, near.values, is_positive, negatives, finer)
    pushes = terms.push[:, None] * negatives.shares
    on_positives, on_negatives = terms.pulls * near.slopes, pushes * far.slopes

    zeros, positives = torch.zeros_like(terms.costs), is_positive.sum(1)
    kept, from_one = terms.number > 0, 1 - stripe.shifts()
    near_sums = relative.where(is_positive, 0).sum(1)
    nearest_negative = relative.where(is_negative, -math.inf).amax(1)
    sums = RowSums(
        costs=terms.costs,
        terms=terms.number,
        positives=positives * kept,
        negatives=negatives.size * kept,
        to_positives=(positives * from_one - near_sums) * kept,
        to_negatives=(negatives.size * from_one - relative.where(is_negative, 0).sum(1)) * kept,
        hits=kept & (positives == 1) & (near_sums > nearest_negative),
        scale=zeros,
        positive_scale=zeros,
        positive_offset=zeros,
        negative_offset=zeros,
        angle=zeros,
    )
    if request.slopes:  # each logit is proportional to its scale
        by_near, by_far = (terms.pulls * near.values).sum(1), (pushes * far.values).sum(1)
        has_own = rule.form == "separate"
        sums = sums._replace(
            scale=(by_far if has_own else by_far + by_near) / rule.scale + terms.by_scale,
            positive_scale=by_near * has_own / rule.positive_scale + terms.by_positive_scale,
            positive_offset=-on_positives.sum(1),
            negative_offset=-on_negatives.sum(1),
        )
    if not request.grad:
        return Found(sums.stacked())
    weights = on_positives + on_negatives
    factors = zeros + 1 if request.anchor_weights is None else request.anchor_weights
    totals = zeros if is_softmax else weights.sum(1) * factors
    return Found(sums.stacked(), Weights.of(weights, factors, totals, precision))
