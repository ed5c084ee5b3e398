"""What one rank's classes add to each row's softmax, as one differentiable operation.

The classes are taken a block at a time, in both passes, so that nothing but the weight's gradient
is as large as the weight.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..backends.autocast import without_autocast
from ..backends.chunked import negatives
from ..backends.chunked.negatives import NegativeSums, Upstream
from ..backends.chunked.stripes import add_rows
from ..backends.protocol import Batch, Request, SoftmaxRule, sums_type, working_type
from ..ops.objective import Objective
from ..ops.recording import asks_low_precision
from . import cpu_negatives
from .totals import unit_rows

# The rows of the weight in a block. A CPU's stay in its cache, and a GPU's hide their launches.
CPU_BLOCK, GPU_BLOCK = 2**13, 2**16
_MOST_BLOCKS = 32  # as each row's sums over each are kept
_TARGET_NUMBERS = 2**21  # measured at once, in float64


class ShardSums(NamedTuple):
    """For each row. These are all that travels back to its owner."""

    largest: Tensor  # as in `NegativeSums`
    log_sum: Tensor
    total: Tensor
    negatives: Tensor  # how many
    distance: Tensor  # 1 − s for the row's own class, or 0 if that is on another rank


class _Shard(NamedTuple):
    labels: Tensor  # places among the classes in use; −1 for a class that is elsewhere
    used: Tensor | None  # the classes in use, in order, unless all are
    rule: SoftmaxRule
    passes: Any  # the module that has `negative_sums` and `negative_gradients`
    low_precision: bool
    ranks: int


def shard_sums(
    rows: Tensor, labels: Tensor, weight: Tensor, objective: Objective, sample: float, ranks: int
) -> ShardSums:
    """`weight` is C×K×D, `labels` count from its first class, and the rule's scale is a tensor.

    The weight's gradient is divided by `ranks`, in place of the averaging that it never gets.
    """
    is_here = (labels >= 0) & (labels < len(weight))
    labels = labels.where(is_here, -1)
    used = _sampled(labels, len(weight), sample) if sample < 1 and len(weight) else None
    if used is not None:
        labels = torch.searchsorted(used, labels).where(is_here, -1)
    rule = objective.rule
    assert isinstance(rule, SoftmaxRule)
    is_plain = not rule.smoothing and weight.shape[1] == 1
    passes = cpu_negatives if rows.is_cpu and is_plain and objective.backend is None else negatives
    shard = _Shard(labels, used, rule, passes, asks_low_precision(rows, weight), ranks)
    largest, log_sum, total, distance = _Sums.apply(rows, weight, rule.scale, shard)
    count = len(weight if used is None else used) - is_here.to(total.dtype)
    return ShardSums(largest, log_sum, total, count, distance * is_here)


def common_type(rows: Tensor, weight: Tensor) -> torch.dtype:
    return torch.promote_types(working_type(rows), working_type(weight))


def _sampled(labels: Tensor, classes: int, share: float) -> Tensor:
    """As in Partial FC: the batch's classes, and random others until they are that share."""
    priorities = torch.rand(1 + classes, device=labels.device).index_fill_(0, labels + 1, 2)[1:]
    count = max(int(share * classes), int((priorities == 2).sum()), 1)
    return priorities.topk(count, sorted=False).indices.sort().values


def _blocks(rows: Tensor, weight: Tensor, shard: _Shard) -> Iterator[tuple[slice | Tensor, Batch]]:
    """Each block's classes, and the rows set against them."""
    dtype = torch.promote_types(rows.dtype, weight.dtype)
    count = len(weight if shard.used is None else shard.used)
    step = (CPU_BLOCK if rows.is_cpu else GPU_BLOCK) // weight.shape[1]
    step = max(step, count // _MOST_BLOCKS + 1)
    batch = Batch(rows.to(dtype), metric="dot", normalize=True, low_precision=shard.low_precision)
    for first in range(0, count if len(rows) else 0, step):
        places = slice(first, first + step)
        classes = places if shard.used is None else shard.used[places]
        refs = weight[classes].transpose(0, 1).flatten(0, 1).to(dtype)
        yield classes, batch._replace(refs=refs, labels=shard.labels - first)


def _targets(rows: Tensor, weight: Tensor, shard: _Shard) -> Iterator[tuple[slice, Tensor]]:
    """Some rows at a time, and their classes. Any class stands in for one that is elsewhere."""
    if not len(weight):
        return
    own = shard.labels if shard.used is None else shard.used[shard.labels]
    # A GPU adds the gradients of one class one after another, so the stand-ins differ.
    own = own.where(shard.labels >= 0, torch.arange(len(rows), device=own.device) % len(weight))
    step = _TARGET_NUMBERS // weight.shape[1:].numel() + 1
    for first in range(0, len(rows), step):
        yield slice(first, first + step), own[first : first + step]


def _distances(rows: Tensor, centres: Tensor) -> Tensor:
    """1 − s between each row and the nearest of its K centres, with all its digits."""
    u, v = unit_rows(rows)[:, None], unit_rows(centres)
    return ((u - v).square().sum(2) / 2).where(u.any(2) & v.any(2), 1).min(1).values


def _rule(shard: _Shard, rows: Tensor, weight: Tensor, scale: Tensor) -> SoftmaxRule:
    working: Any = scale.to(common_type(rows, weight))
    return SoftmaxRule(scale=working, smoothing=shard.rule.smoothing, sub_centers=weight.shape[1])


class _Sums(torch.autograd.Function):
    """Also measures the targets, since autograd would give them a second whole gradient."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, scale: Tensor, shard: _Shard
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        rule = _rule(shard, rows, weight, scale)
        none = rows.new_full((len(rows),), -math.inf, dtype=sums_type(rows.device))
        sums, ctx.blocks = NegativeSums(none, none.clone(), torch.zeros_like(none)), []
        with without_autocast(rows.device):
            for _, batch in _blocks(rows.detach(), weight.detach(), shard):
                ctx.blocks.append(block := shard.passes.negative_sums(batch, rule))
                sums = NegativeSums(
                    largest=sums.largest.maximum(block.largest),
                    log_sum=sums.log_sum.logaddexp(block.log_sum),
                    total=sums.total + block.total,
                )
            distances = torch.zeros_like(none)
            for part, classes in _targets(rows, weight, shard):
                distances[part] = _distances(rows[part], weight[classes])
        ctx.shard = shard
        ctx.save_for_backward(rows, weight, scale, sums.log_sum)
        ctx.mark_non_differentiable(sums.largest)
        return *sums, distances

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, _: Tensor, by_log_sum: Tensor, by_total: Tensor, by_distance: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
        rows, weight, scale, log_sum = (x.detach() for x in ctx.saved_tensors)
        _, for_weight, for_scale, _ = ctx.needs_input_grad
        shard, rule = ctx.shard, _rule(ctx.shard, rows, weight, scale)
        request = Request(grad=True, ref_grad=for_weight, slopes=for_scale)
        grad, slope = (
            torch.zeros_like(rows, dtype=common_type(rows, weight)),
            torch.zeros_like(scale),
        )
        weight_grad = torch.zeros_like(weight) if for_weight else None
        with without_autocast(rows.device):
            blocks = zip(_blocks(rows, weight, shard), ctx.blocks, strict=True)
            for (classes, batch), sums in blocks:
                share = (sums.log_sum - log_sum).exp().masked_fill(log_sum == -math.inf, 0)
                upstream = Upstream(by_log_sum * share / shard.ranks, by_total / shard.ranks)
                block = shard.passes.negative_gradients(batch, rule, sums, upstream, request)
                grad += block.grad
                slope += block.slope
                if weight_grad is not None:
                    by_class = block.ref_grad.unflatten(0, (weight.shape[1], -1)).transpose(0, 1)
                    weight_grad[classes] = by_class.to(weight.dtype)
            for part, classes in _targets(rows, weight, shard):
                pair = [x.to(grad.dtype).requires_grad_() for x in (rows[part], weight[classes])]
                with torch.enable_grad():
                    distances = _distances(*pair)
                by_rows, by_centres = torch.autograd.grad(
                    distances, pair, by_distance[part] / shard.ranks
                )
                grad[part] += by_rows
                if weight_grad is not None:
                    add_rows(weight_grad, classes, by_centres.to(weight.dtype))
        return grad.mul_(shard.ranks), weight_grad, slope * shard.ranks if for_scale else None, None
