"""The terms of a `SoftmaxRule`, as differentiable formulas over listed pairs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...backends.protocol import SoftmaxRule, unknown_rule


class Similarities(NamedTuple):
    """Some positive pairs, or some negative ones."""

    anchors: Tensor  # each pair's anchor, numbered from 0
    values: Tensor


def softmax_terms(
    rule: SoftmaxRule, positives: Similarities, negatives: Similarities, anchors: int
) -> tuple[Tensor, Tensor]:
    """The anchors of the terms, and the terms. An angular margin has been applied already."""
    (p, near), (n, far) = positives, negatives
    positive_scale = rule.positive_scale if rule.form == "separate" else rule.scale
    z_p = positive_scale * (near - rule.positive_offset)
    z_n = rule.scale * (far - rule.negative_offset)
    if rule.self_paced:
        z_p = z_p * (2 - rule.positive_offset - near).relu().detach()
        z_n = z_n * (far + rule.negative_offset).relu().detach()

    p_counts, n_counts = p.bincount(minlength=anchors), n.bincount(minlength=anchors)
    kept = (p_counts > 0) & (n_counts > 0)
    negative = _log_sum_exp(z_n, n, anchors)
    match rule.form:
        case "pairs":
            return p[kept[p]], _softplus(negative[p] - z_p)[kept[p]]
        case "mean":
            mean = z_p.new_zeros(anchors).index_add(0, p, z_p) / p_counts.clamp(min=1)
            terms = negative.logaddexp(_log_sum_exp(z_p, p, anchors)) - mean
        case "joint":
            terms = _softplus(negative + _log_sum_exp(-z_p, p, anchors))
        case "separate":
            kept = (p_counts > 0) | (n_counts > 0)
            terms = _softplus(negative) * (n_counts > 0) / rule.scale
            terms += _softplus(_log_sum_exp(-z_p, p, anchors)) * (p_counts > 0) / positive_scale
        case _:
            raise unknown_rule(rule)
    return kept.nonzero()[:, 0], terms[kept]


def _softplus(x: Tensor) -> Tensor:
    return x.logaddexp(x.new_zeros(()))


def _log_sum_exp(logits: Tensor, owners: Tensor, anchors: int) -> Tensor:
    """For each anchor; 0 for one that has no logit, which keeps the gradient finite."""
    largest = logits.new_full((anchors,), -math.inf)
    largest = largest.scatter_reduce(0, owners, logits.detach(), "amax").nan_to_num(neginf=0)
    sums = torch.zeros_like(largest).index_add(0, owners, (logits - largest[owners]).exp())
    return largest + sums.where(sums != 0, 1).log()
