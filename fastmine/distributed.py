"""The losses over a batch that is spread across the ranks of `torch.distributed`.

Each rank takes its own rows as anchors and everyone's rows as references, so the work is shared
and nothing is mined twice. Every rank returns the loss of the whole batch. Averaging the ranks'
parameter gradients, as `DistributedDataParallel` does, gives those of a single process.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .arguments.batches import Labels, Listed
from .arguments.values import FLOAT_TYPES
from .backends.protocol import Batch, Count, LossSums, PairRule, SoftmaxRule, Sum
from .modules import ClassifierLoss, ContrastiveLoss, FusedLossModule, InfoNCELoss, TripletLoss
from .ops.loss import fused_loss, inspect_loss
from .ops.objective import Objective
from .stats import Stats, read_stats

__all__ = ["GlobalBatchLoss", "contrastive_loss", "triplet_loss"]


class GlobalBatchLoss(nn.Module):
    """Runs any of fastmine's loss modules across `group`; without ranks, as it is.

    Every rank must call it, and `backward`, at every step. Ranks may hold different numbers of
    rows, or none. `stats` describes the whole batch. Reduction "none" gives this rank's anchors,
    and the averaged gradient is then that of the mean of the ranks' losses.

    Labels must mean the same on every rank, and the loss's own parameters must be equal there. For
    InfoNCE each rank passes its own queries and keys. If the ranks differ in width, dtype, label
    columns or `requires_grad`, all raise an error. A step gathers the rows and labels, sums the
    rows' gradients, and makes a few small exchanges for which the host waits.
    """

    def __init__(self, loss: FusedLossModule, group: Any = None) -> None:
        super().__init__()
        if not isinstance(loss, FusedLossModule):
            raise TypeError(f"loss must be one of fastmine's loss modules, not {loss!r}")
        self.loss, self.group = loss, group
        self._totals: LossSums | None = None

    @property
    def stats(self) -> Stats | None:
        return self.loss.stats if self._totals is None else read_stats(self._totals)

    def forward(self, embeddings: Tensor, labels: Any, *, triplets: Listed | None = None) -> Tensor:
        """For InfoNCE, `labels` are this rank's keys. `triplets` index this rank's own rows."""
        listed = {} if triplets is None else {"triplets": triplets}
        self._totals = None
        ranks = world_size(self.group)
        if ranks == 1:
            return self.loss(embeddings, labels, **listed)
        if listed and not isinstance(self.loss, TripletLoss):
            raise TypeError(f"{type(self.loss).__name__} takes no triplets")

        # The objective is that of one process with all of the rows.
        options = self.loss.options()
        if isinstance(self.loss, InfoNCELoss):
            batch, objective = options.bind_keys(embeddings, labels)
        elif isinstance(self.loss, ClassifierLoss):
            batch, objective = options.bind_classes(embeddings, labels, self.loss.weight)
        else:
            batch, objective = options.bind(embeddings, labels)
        shares = _Shares(batch, self.group)
        rows = shares.gather(embeddings)
        if isinstance(self.loss, InfoNCELoss):
            parts = self._against_all_keys(batch, objective, shares, rows)
        else:
            local = self.loss(embeddings, labels, **(listed or shares.references(batch, rows)))
            assert self.loss.report is not None
            parts = [(local, self.loss.report)]
        return self._combine(parts, objective, _spread(rows, batch), embeddings.device)

    def _against_all_keys(
        self, batch: Batch, objective: Objective, shares: "_Shares", queries: Tensor
    ) -> list[tuple[Tensor, LossSums]]:
        """This rank's queries among all keys, and for CLIP's form its keys among all queries."""
        rule, own, keys = objective.rule, batch.labels, batch.references
        assert isinstance(rule, SoftmaxRule) and own is not None
        one_way = objective._replace(rule=rule._replace(both_ways=False), repeats=1)
        all_keys = _Gather.apply(keys, shares.ref_sizes, self.group)
        forward = batch._replace(refs=all_keys, labels=own + sum(shares.ref_sizes[: shares.rank]))
        loss = self.loss.compute(forward, one_way)
        assert self.loss.report is not None
        parts = [(loss, self.loss.report)]
        if rule.both_ways:
            turned = batch._replace(rows=keys[: len(own)], refs=queries, labels=own + shares.first)
            loss, report = fused_loss(turned, one_way)
            # As in one process, the second direction adds terms, but no pairs, to the statistics.
            counts, sums = (torch.zeros_like(part) for part in (report.counts, report.sums))
            counts[: Count.LEFT_OUT] = report.counts[: Count.LEFT_OUT]
            sums[Sum.COST] = report.sums[Sum.COST]
            parts.append((loss, LossSums(counts, sums, None, None, None, None)))
        return parts

    def _combine(
        self,
        parts: list[tuple[Tensor, LossSums]],
        objective: Objective,
        spread: float,
        device: torch.device,
    ) -> Tensor:
        counts = sum(_sum_over_ranks(own.counts, device, self.group) for _, own in parts)
        sums = sum(_sum_over_ranks(own.sums, device, self.group) for _, own in parts)
        assert isinstance(counts, Tensor) and isinstance(sums, Tensor)
        sums[Sum.SPREAD] = spread
        self._totals = LossSums(counts, sums, None, None, None, None, repeats=objective.repeats)
        divisor = int(objective.divisor(counts))
        # Each part has been divided by its own count, and is weighted by its share instead.
        first, *others = (
            loss * (int(objective._replace(repeats=own.repeats).divisor(own.counts)) / divisor)
            for loss, own in parts
        )
        local = sum(others, first)
        if objective.reduction == "none":
            return local
        # The factor of the number of ranks is there to be averaged away.
        return (local - local.detach()) * world_size(self.group) + float(sums[Sum.COST]) / divisor


def triplet_loss(
    embeddings: Tensor, labels: Labels, *, group: Any = None, **options: Any
) -> Tensor:
    """`fastmine.triplet_loss` over all ranks' rows. See `GlobalBatchLoss`."""
    return GlobalBatchLoss(TripletLoss(**options), group)(embeddings, labels)


def contrastive_loss(
    embeddings: Tensor, labels: Labels, *, group: Any = None, **options: Any
) -> Tensor:
    """`fastmine.contrastive_loss` over all ranks' rows. See `GlobalBatchLoss`."""
    return GlobalBatchLoss(ContrastiveLoss(**options), group)(embeddings, labels)


def world_size(group: Any = None) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


class _Shares:
    """Every rank's number of rows. A mismatch is raised on all ranks, so that none hangs."""

    def __init__(self, batch: Batch, group: Any) -> None:
        assert batch.labels is not None
        rows, refs, grad = batch.rows, batch.references, torch.is_grad_enabled()
        form = {
            "embedding width": rows.shape[1],
            "dtype": FLOAT_TYPES.index(rows.dtype),
            "the keys' dtype": FLOAT_TYPES.index(refs.dtype),
            "label columns": batch.labels.shape[1:].numel(),
            "requires_grad": rows.requires_grad and grad,
            "the keys' requires_grad": refs.requires_grad and grad,
        }
        mine = torch.tensor([[len(rows), len(refs), *form.values()]], device=rows.device)
        table = _Gather.apply(mine, [1] * world_size(group), group).T.tolist()
        self.sizes, self.ref_sizes, *forms = table
        for name, values in zip(form, forms, strict=True):
            if len(set(values)) > 1:
                shown = [FLOAT_TYPES[value] for value in values] if "dtype" in name else values
                raise ValueError(f"the ranks must agree in {name}, but have {shown}")
        self.group, self.rank = group, dist.get_rank(group)
        self.first = sum(self.sizes[: self.rank])  # this rank's first row, among all

    def gather(self, rows: Tensor) -> Tensor:
        return _Gather.apply(rows, self.sizes, self.group)

    def references(self, batch: Batch, rows: Tensor) -> dict[str, Tensor]:
        """The arguments that set a batch against all of the rows; none for one with classes."""
        labels = batch.labels
        if batch.refs is not None or labels is None:
            return {}
        return {
            "ref_embeddings": rows,
            "ref_labels": self.gather(labels.long() if labels.dim() == 1 else (labels != 0).byte()),
            "self_indices": torch.arange(len(labels), device=labels.device) + self.first,
        }


class _Gather(torch.autograd.Function):
    """All ranks' rows in rank order. Each row's gradient is summed over the ranks that used it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sizes: list[int], group: Any) -> Tensor:
        ctx.sizes, ctx.group = sizes, group
        padded = rows.new_zeros((max(*sizes, 1), *rows.shape[1:]))
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, group=group)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        summed = upstream.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(summed, group=ctx.group)
        return summed.split(ctx.sizes)[dist.get_rank(ctx.group)], None, None


def _sum_over_ranks(values: Tensor, device: torch.device, group: Any) -> Tensor:
    """The sum, on the CPU. It travels as int64 bits, since the device may have no float64."""
    bits = values.view(torch.int64).to(device)[None]
    return _Gather.apply(bits, [1] * world_size(group), group).cpu().view(values.dtype).sum(0)


def _spread(rows: Tensor, like: Batch) -> float:
    """The spread of all the rows, from a loss over an empty list."""
    nothing = rows.new_empty((3, 0), dtype=torch.int64)
    batch = Batch(rows, listed=nothing, metric=like.metric, normalize=like.normalize)
    return read_stats(inspect_loss(batch, Objective(PairRule()))[1]).spread
