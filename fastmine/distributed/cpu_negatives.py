"""The two passes of `backends.chunked.negatives` on the CPU's kernels, which are far faster there.

The form "separate" costs softplus(N) ÷ scale, plus a term for the positives. Offsets make the
softplus the identity and that term 0, which leaves N, the negatives' log-sum-exp.
"""

import math

import torch

from ..backends import cpu
from ..backends.chunked.negatives import NegativeGradients, NegativeSums, Upstream
from ..backends.protocol import SLOPES, Batch, Count, Request, SoftmaxRule, Sum, working_type
from ..ops.prepare import prepare

_LOWEST_LOGIT = 40  # from which softplus(x) is x in float64


def negative_sums(batch: Batch, rule: SoftmaxRule) -> NegativeSums:
    """Each row's `total` is the mean of the rows', which without smoothing is all that is read."""
    batch, rule = _labelled(batch), _separate(rule)
    found = cpu.softmax_sums(batch, rule, Request(per_anchor=True))
    assert found.costs is not None
    log_sum = rule.scale * (found.costs.double() + rule.negative_offset)
    if log_sum.isnan().any():
        return NegativeSums(log_sum, log_sum, log_sum)
    distances, _ = cpu.nearest(prepare(batch._replace(metric="cosine"), log_sum.device), 1, None)
    largest = 1 - distances[:, 0].double()
    total = found.counts[Count.NEGATIVES] - found.sums[Sum.TO_NEGATIVES]
    total = total.expand(len(largest)) / len(largest)
    return NegativeSums(largest, log_sum.masked_fill(largest == -math.inf, -math.inf), total)


def negative_gradients(
    batch: Batch, rule: SoftmaxRule, sums: NegativeSums, upstream: Upstream, request: Request
) -> NegativeGradients:
    rule = _separate(rule)
    weights = (upstream.log_sum * rule.scale).to(working_type(batch.rows))
    request = request._replace(per_anchor=True, anchor_weights=weights, slopes=True)
    found = cpu.softmax_sums(_labelled(batch), rule, request)
    assert found.grad is not None and found.slopes is not None
    # N is scale·(cost + offset), and the kernel gives the slope of the cost alone.
    by_factor = (upstream.log_sum * sums.log_sum.nan_to_num(neginf=0)).sum() / rule.scale
    slope = found.slopes[SLOPES.index("scale")] + by_factor
    return NegativeGradients(found.grad, found.ref_grad, slope)


def _labelled(batch: Batch) -> Batch:
    device = batch.rows.device
    classes = torch.arange(len(batch.references), device=device)
    return prepare(batch._replace(ref_labels=classes), device)


def _separate(rule: SoftmaxRule) -> SoftmaxRule:
    scale = float(rule.scale)
    offset = -1 - _LOWEST_LOGIT / scale
    # A positive's logit is above 1,000, and so its term below e⁻¹⁰⁰⁰.
    return SoftmaxRule(
        "separate", scale, positive_scale=100.0, positive_offset=-12.0, negative_offset=offset
    )
