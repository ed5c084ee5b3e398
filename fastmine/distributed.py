"""The losses over a batch that is spread across the ranks of `torch.distributed`.

Each rank takes its own rows as anchors and everyone's rows as references, so the work is shared
and nothing is mined twice. Every rank returns the loss of the whole batch. Averaging the ranks'
parameter gradients, as `DistributedDataParallel` does, gives those of a single process.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from fastmine.checks import FLOAT_TYPES
from fastmine.inputs import Listed, labelled_batch
from fastmine.modules import ContrastiveLoss, TripletLoss
from fastmine.stats import Stats

__all__ = ["GlobalBatchLoss", "contrastive_loss", "triplet_loss"]


class GlobalBatchLoss(nn.Module):
    """Runs a `TripletLoss` or `ContrastiveLoss` across `group`; without ranks, as it is.

    Every rank must call it, and `backward`, at every step. Ranks may hold different numbers of
    rows, or none. `stats` describes the whole batch. Reduction "none" gives this rank's anchors.
    """

    def __init__(self, loss: TripletLoss | ContrastiveLoss, group: Any = None) -> None:
        super().__init__()
        if not isinstance(loss, TripletLoss | ContrastiveLoss):
            raise TypeError(f"loss must be fastmine's TripletLoss or ContrastiveLoss, not {loss!r}")
        self.loss, self.group = loss, group
        self._stats: Stats | None = None

    @property
    def stats(self) -> Stats | None:
        return self._stats or self.loss.stats

    def forward(
        self, embeddings: Tensor, labels: Tensor, *, triplets: Listed | None = None
    ) -> Tensor:
        """`triplets` replace mining, and index this rank's own rows."""
        listed = {} if triplets is None else {"triplets": triplets}
        self._stats = None
        if world_size(self.group) == 1:
            return self.loss(embeddings, labels, **listed)

        labelled_batch(embeddings, labels, None, None, None, "squared", False)
        labels = labels.long() if labels.dim() == 1 else (labels != 0).to(torch.uint8)
        sizes = _row_counts(embeddings, labels, self.group)
        rows = _Gather.apply(embeddings, sizes, self.group)
        all_labels = _Gather.apply(labels, sizes, self.group)
        first = sum(sizes[: dist.get_rank(self.group)])
        references = {
            "ref_embeddings": rows,
            "ref_labels": all_labels,
            "self_indices": torch.arange(first, first + len(labels), device=labels.device),
        }
        local = self.loss(embeddings, labels, **(listed or references))
        return self._combine(local, rows, labels, all_labels)

    def _combine(self, local: Tensor, rows: Tensor, labels: Tensor, all_labels: Tensor) -> Tensor:
        own, reduction = self.loss.stats, str(self.loss.reduction)
        assert own is not None
        # A pair is met twice, once from each end, and is either positive or negative.
        visits, positives, negatives = 1, own.mined, own.mined
        if isinstance(self.loss, ContrastiveLoss):
            visits, positives = 2, _similar_pairs(labels, all_labels)
            negatives -= positives
        count = {"mean": own.mined, "mean_active": own.active}.get(reduction)
        distances = (own.positive_distance * positives, own.negative_distance * negatives)
        parts = [local.detach().sum().item() * (1 if count is None else count), count or 0]
        parts += [*own[:3], *distances, positives, negatives]
        sums = torch.tensor(parts, dtype=torch.float64, device=local.device)
        dist.all_reduce(sums, group=self.group)
        total, all_count, mined, active, left_out, *measures = sums.tolist()
        self._stats = Stats(
            int(mined) // visits,
            int(active) // visits,
            int(left_out),
            measures[0] / max(measures[2], 1),
            measures[1] / max(measures[3], 1),
            _spread(rows.detach(), bool(self.loss.normalize)),
        )
        if reduction == "none":
            return local / visits
        divisor = visits if count is None else max(all_count, 1)
        # The factor of the world size is there to be averaged away.
        weight = (1 if count is None else count) / divisor * world_size(self.group)
        return total / divisor + (local - local.detach()) * weight


def triplet_loss(
    embeddings: Tensor, labels: Tensor, *, group: Any = None, **options: Any
) -> Tensor:
    """`fastmine.triplet_loss` over all ranks' rows. See `GlobalBatchLoss`."""
    return GlobalBatchLoss(TripletLoss(**options), group)(embeddings, labels)


def contrastive_loss(
    embeddings: Tensor, labels: Tensor, *, group: Any = None, **options: Any
) -> Tensor:
    """`fastmine.contrastive_loss` over all ranks' rows. See `GlobalBatchLoss`."""
    return GlobalBatchLoss(ContrastiveLoss(**options), group)(embeddings, labels)


def world_size(group: Any = None) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def _row_counts(embeddings: Tensor, labels: Tensor, group: Any) -> list[int]:
    """Every rank's number of rows. A mismatch is raised on all ranks, so that none hangs."""
    needs_grad = embeddings.requires_grad and torch.is_grad_enabled()
    form = {
        "embedding width": embeddings.shape[1],
        "dtype": FLOAT_TYPES.index(embeddings.dtype),
        "label columns": labels.shape[1:].numel(),
        "requires_grad": needs_grad,
    }
    mine = torch.tensor([[len(embeddings), *form.values()]], device=embeddings.device)
    sizes, *forms = _Gather.apply(mine, [1] * world_size(group), group).T.tolist()
    for name, values in zip(form, forms, strict=True):
        if len(set(values)) > 1:
            shown = [FLOAT_TYPES[value] for value in values] if name == "dtype" else values
            raise ValueError(f"the ranks must agree in {name}, but have {shown}")
    return sizes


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


def _similar_pairs(labels: Tensor, all_labels: Tensor) -> int:
    """How many (anchor, other row) pairs share a label."""
    if labels.dim() == 1:
        ordered = all_labels.sort().values
        ends = (
            torch.searchsorted(ordered, labels.contiguous(), right=side) for side in (True, False)
        )
        return int(torch.sub(*ends).sum()) - len(labels)
    others = all_labels.float().T
    shared = sum(int((part.float() @ others).count_nonzero()) for part in labels.split(256))
    return shared - int(labels.any(1).count_nonzero())


def _spread(rows: Tensor, normalize: bool) -> float:
    if not len(rows):
        return 0.0
    rows = F.normalize(rows.double(), dim=1) if normalize else rows.double()
    return rows.var(0, correction=0).sum().sqrt().item()
