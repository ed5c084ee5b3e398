"""The last exchange of a step, which turns each rank's sums into the whole batch's loss."""

import torch
from torch import Tensor

from ..backends.chunked.bits import power_of_two
from ..backends.protocol import Batch, LossSums, Sum, sums_type
from ..ops.objective import Objective
from .collectives import Shares, stack_ranks


def whole_loss(
    costs: Tensor, own: LossSums, batch: Batch, objective: Objective, shares: Shares
) -> tuple[Tensor, LossSums]:
    """`costs` are this rank's: added up, or for reduction "none" each anchor's."""
    totals = _totals(own, batch, shares)._replace(repeats=objective.repeats)
    divisor = objective.divisor(totals.counts)
    if objective.reduction == "none":
        return costs / divisor, totals
    # The factor of the number of ranks is there to be averaged away.
    gradient = (costs - costs.detach()) * len(shares.sizes) / divisor
    return gradient + (totals.sums[Sum.COST] / divisor).to(costs.dtype), totals


def unit_rows(rows: Tensor) -> Tensor:
    """In `sums_type`. A zero row stays zero, and gets no gradient."""
    rows = rows.to(sums_type(rows.device))
    rows = rows / power_of_two(rows.detach().abs().amax(-1, keepdim=True))
    lengths = rows.norm(dim=-1, keepdim=True)
    return rows * (lengths != 0) / lengths.where(lengths != 0, 1)


def _totals(own: LossSums, batch: Batch, shares: Shares) -> LossSums:
    """Every rank adds the same numbers in the same order, and so gets the same bits."""
    points = _points(batch)
    mean = points.sum(0) / max(len(points), 1)
    parts = {
        "counts": own.counts,
        "hits": own.counts.new_zeros(2) if own.hits is None else own.hits,
        "rows": own.counts.new_full((1,), len(points)),
        "sums": own.sums,
        "squares": (points - mean).square().sum()[None],
        "mean": mean,
    }
    every = _stack_together(parts, shares)
    rows, means = every["rows"], every["mean"]
    count = rows.sum().clamp(min=1)
    between = (rows * (means - (rows * means).sum(0) / count).square()).sum()
    sums = every["sums"].sum(0)
    sums[Sum.SPREAD].copy_(((every["squares"].sum() + between) / count).sqrt())
    return LossSums(every["counts"].sum(0), sums, None, None, None, None, hits=every["hits"].sum(0))


def _points(batch: Batch) -> Tensor:
    """The rows as `Stats.spread` measures them."""
    rows = batch.rows.detach()
    points = unit_rows(rows) if batch.normalize else rows.to(sums_type(rows.device))
    if batch.metric == "cosine":
        return torch.cat([points, ~rows.any(1, keepdim=True)], 1)
    return points


def _stack_together(parts: dict[str, Tensor], shares: Shares) -> dict[str, Tensor]:
    """Vectors of several types travel as one of bytes. The widest types must come first."""
    own = [part.view(torch.uint8) for part in parts.values()]
    every = stack_ranks(torch.cat(own), shares.group).split([len(part) for part in own], 1)
    named = zip(parts.items(), every, strict=True)
    return {name: x.flatten().view(like.dtype).view(len(x), -1) for (name, like), x in named}
