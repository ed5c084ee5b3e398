"""The formulas of a `SoftmaxRule`, on whole rows of similarities.

The reference has autograd differentiate the costs. The chunked back end reads the derivatives that
stand beside them, so each back end checks the other.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .protocol import SoftmaxRule, unknown_rule


class Logits(NamedTuple):
    values: Tensor  # z
    slopes: Any  # ∂z/∂s


def logits(rule: SoftmaxRule, s: Tensor, positive: bool) -> Logits:
    """The similarities as logits of positives, or of negatives."""
    offset = rule.positive_offset if positive else rule.negative_offset
    slopes: Any = rule.positive_scale if positive and rule.form == "separate" else rule.scale
    if rule.self_paced:
        slopes = slopes * (2 - offset - s if positive else s + offset).relu().detach()
    return Logits(slopes * (s - offset), slopes)


class Softmax(NamedTuple):
    """Of some entries of each row. All is 0 for a row that has none, so gradients stay finite."""

    log_sum: Tensor
    shares: Tensor
    size: Tensor


def masked_softmax(z: Tensor, mask: Tensor) -> Softmax:
    z, count = z.masked_fill(~mask, -math.inf), mask.sum(1)
    largest = z.detach().amax(1).where(count > 0, 0)
    powers = (z - largest[:, None]).exp()
    total = powers.sum(1).where(count > 0, 1)
    return Softmax(largest + total.log(), powers / total[:, None], count)


def softplus(x: Tensor) -> Tensor:
    return torch.nn.functional.softplus(x, threshold=40)  # the default of 20 is for float32


class Terms(NamedTuple):
    """What a rule makes of each anchor."""

    costs: Tensor
    number: Tensor  # of terms; 0 if the anchor is left out
    push: Tensor  # ∂cost/∂N, where N is the log-sum-exp of the negatives' logits
    pulls: Tensor  # ∂cost/∂zₚ
    by_scale: Any = 0  # ∂cost/∂scale, with the logits held fixed
    by_positive_scale: Any = 0


def labelled_terms(
    rule: SoftmaxRule,
    z: Tensor,
    is_positive: Tensor,
    negatives: Softmax,
    finer: Tensor | None = None,
) -> Terms:
    """For any number of positives, whose logits are z[is_positive].

    `finer` may give the differences between a row's positive logits with more digits.
    """
    far, count = negatives.log_sum, is_positive.sum(1)
    has_positive, has_negative = count > 0, negatives.size > 0
    kept = has_positive & has_negative
    match rule.form:
        case "pairs":
            excess = (far[:, None] - z).where(is_positive & kept[:, None], -math.inf)
            pushes = excess.sigmoid()
            return Terms(softplus(excess).sum(1), count * kept, pushes.sum(1), -pushes)
        case "mean":
            near = masked_softmax(z, is_positive)
            excess = (far - near.log_sum).where(kept, -math.inf)
            push = excess.sigmoid()
            own_costs, own_pulls = _among_positives(z if finer is None else finer, is_positive)
            pulls = (own_pulls - push[:, None] * near.shares) * kept[:, None]
            return Terms(softplus(excess) + own_costs * kept, kept.long(), push, pulls)
        case "joint":
            near = masked_softmax(-z, is_positive)
            excess = (far + near.log_sum).where(kept, -math.inf)
            push = excess.sigmoid()
            return Terms(softplus(excess), kept.long(), push, -push[:, None] * near.shares)
        case "separate" | "proxy":
            near, is_proxy = masked_softmax(-z, is_positive), rule.form == "proxy"
            far_weight = 1 if is_proxy else 1 / rule.scale
            near_weight = rule.positive_weight if is_proxy else 1 / rule.positive_scale
            far_costs = far_weight * softplus(far) * has_negative
            near_costs = near_weight * softplus(near.log_sum) * has_positive
            return Terms(
                costs=far_costs + near_costs,
                number=(has_positive | has_negative).long(),
                push=far_weight * far.sigmoid() * has_negative,
                pulls=-(near_weight * near.log_sum.sigmoid())[:, None] * near.shares,
                by_scale=0 if is_proxy else -far_costs * far_weight,
                by_positive_scale=0 if is_proxy else -near_costs * near_weight,
            )
    raise unknown_rule(rule)


def _among_positives(z: Tensor, is_positive: Tensor) -> tuple[Tensor, Tensor]:
    """LSEₚ z − meanₚ z, and its derivatives, which cancel as the positives come together."""
    count = is_positive.sum(1, keepdim=True).clamp(min=1)
    largest = z.detach().masked_fill(~is_positive, -math.inf).amax(1, keepdim=True)
    gaps = (z - largest).where(is_positive, 0)
    total, below = (gaps.exp() * is_positive).sum(1, keepdim=True), gaps.expm1()
    total = total.where(total > 0, 1)
    costs = total.log() - gaps.sum(1, keepdim=True) / count
    return costs[:, 0], (below - below.sum(1, keepdim=True) / count) * is_positive / total


class CrossEntropy(NamedTuple):
    costs: Tensor
    push: Tensor  # ∂cost/∂N
    even: Tensor  # what smoothing adds to each ∂cost/∂zₙ


def cross_entropy(
    rule: SoftmaxRule, z: Tensor, log_sum: Tensor, total: Tensor, count: Tensor
) -> CrossEntropy:
    """For one positive with the logit z, and `count` negatives with that log-sum-exp and total."""
    excess = (log_sum - z).where(count > 0, -math.inf)
    even = -rule.smoothing / (count + 1).to(z.dtype)
    return CrossEntropy(softplus(excess) + even * (total - count * z), excess.sigmoid(), even)


class Margin(NamedTuple):
    """What ArcFace adds to a positive's s = cos θ."""

    change: Tensor
    by_s: Tensor  # its derivatives
    by_angle: Tensor


def angular_margin(distance: Tensor, angle: Any) -> Margin:
    """`distance` is 1 − cos θ, which unlike the cosine keeps its digits at a small θ."""
    cos, square = 1 - distance, distance * (2 - distance)
    sin = square.where(square > 0, 1).sqrt() * (square > 0)
    cotangent = (cos / sin).where(square > 0, 0)
    shrink = -2 * (angle / 2).sin().square()  # cos(angle) − 1
    turns = (cos >= -angle.cos()) | (angle < 0)
    return Margin(
        change=torch.where(turns, cos * shrink - sin * angle.sin(), -angle * angle.sin()),
        by_s=torch.where(turns, shrink + cotangent * angle.sin(), 0),
        by_angle=-torch.where(
            turns, cos * angle.sin() + sin * angle.cos(), angle.sin() + angle * angle.cos()
        ),
    )
