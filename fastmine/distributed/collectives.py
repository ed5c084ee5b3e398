"""Exchanges between ranks, whose gradients are those of the sum of the ranks' losses."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size(group: Any = None) -> int:
    return dist.get_world_size(group) if has_ranks() else 1


class Shares(NamedTuple):
    """How some rows are spread over the ranks of a group."""

    sizes: list[int]
    group: Any

    @property
    def own(self) -> slice:
        """This rank's rows among all."""
        rank = dist.get_rank(self.group) if len(self.sizes) > 1 else 0
        first = sum(self.sizes[:rank])
        return slice(first, first + self.sizes[rank])

    def gather(self, rows: Tensor) -> Tensor:
        """All ranks' rows, in rank order."""
        return _Gather.apply(rows, self) if len(self.sizes) > 1 else rows

    def to_owners(self, rows: Tensor) -> Tensor:
        """Each rank gives something for every row, and gets ranks × its own rows of that."""
        ranks, count = len(self.sizes), self.own.stop - self.own.start
        if ranks > 1:
            rows = _AllToAll.apply(rows, self.sizes, [count] * ranks, self.group)
        return rows.view(ranks, count, *rows.shape[1:])


def stack_ranks(x: Tensor, group: Any) -> Tensor:
    """Every rank's x, along a new first axis, with no gradient."""
    if (ranks := world_size(group)) == 1:
        return x[None]
    every = x.new_empty(ranks, *x.shape)
    # torch 2.13 renamed this, and `reduce_scatter_tensor`.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(every.view(-1), x.contiguous().view(-1), group=group)
    return every


def with_averaged_gradient(x: Tensor, group: Any) -> Tensor:
    """For a tensor that every rank has, and that no `DistributedDataParallel` may be wrapping."""
    return _Averaged.apply(x, group) if world_size(group) > 1 else x


def _padded(rows: Tensor, count: int) -> Tensor:
    """gloo needs equally many rows from each rank."""
    if len(rows) == count:
        return rows
    return torch.cat([rows, rows.new_zeros(count - len(rows), *rows.shape[1:])])


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, shares: Shares) -> Tensor:
        ctx.shares, ctx.most = shares, max(*shares.sizes, 1)
        every = stack_ranks(_padded(rows, ctx.most), shares.group)
        if min(shares.sizes) == ctx.most:
            return every.flatten(0, 1)
        return torch.cat([part[:size] for part, size in zip(every, shares.sizes, strict=True)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        shares = ctx.shares
        if min(shares.sizes) < ctx.most:
            upstream = torch.cat([_padded(x, ctx.most) for x in upstream.split(shares.sizes)])
        summed = upstream.new_empty(ctx.most, *upstream.shape[1:])
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        scatter(summed, upstream.contiguous(), group=shares.group)
        return summed[: shares.own.stop - shares.own.start], None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        found = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(found, rows.contiguous(), received, sent, group)
        return found

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(upstream, *ctx.way_back), None, None, None


class _Averaged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return x.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return stack_ranks(upstream, ctx.group).mean(0), None
