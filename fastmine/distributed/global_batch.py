"""Any loss module, with each rank's own rows as anchors and everyone's as references."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..arguments.batches import Labels, Listed
from ..backends.protocol import Batch, LossSums, SoftmaxRule
from ..modules import ContrastiveLoss, FusedLossModule, KeyedLoss, ProxyAnchorLoss, TripletLoss
from ..ops.composed import add_second_direction, if_repeated, query_ids
from ..ops.loss import fused_loss
from ..ops.objective import Objective
from ..stats import Stats
from .agreement import Agreement, Form, Sides, has_gradient
from .collectives import Shares, world_size
from .totals import whole_loss


class GlobalBatchLoss(nn.Module):
    """Runs any of fastmine's loss modules across `group`; without ranks, as it is.

    Every rank must call it, and `backward`, at every step, with its own part of the loss's
    arguments. Ranks may hold different numbers of rows, or none. `stats` describes the whole batch.
    Reduction "none" gives this rank's anchors, and the averaged gradient is then that of the mean
    of the ranks' losses.

    Labels and `key_ids` must mean the same on every rank, and the loss's own parameters must be
    equal there. `targets`, `triplets` and `pairs` index this rank's own rows, and `ref_embeddings`
    serve only its anchors. If one rank's batch is bad, or the ranks differ in width, dtype, label
    columns or `requires_grad`, all raise an error.
    """

    def __init__(self, loss: FusedLossModule, group: Any = None) -> None:
        super().__init__()
        if not isinstance(loss, FusedLossModule):
            raise TypeError(f"loss must be one of fastmine's loss modules, not {loss!r}")
        self.loss, self.group = loss, group

    def __setstate__(self, state: dict[str, Any]) -> None:
        """0.3.0 kept the whole batch's statistics here, and only the rank's own in the loss."""
        super().__setstate__(state)
        if (totals := vars(self).pop("_totals", None)) is not None:
            self.loss._last[:] = [totals]

    @property
    def stats(self) -> Stats | None:
        return self.loss.stats

    def forward(
        self, embeddings: Tensor, labels: Any = None, *, triplets: Listed | None = None, **more: Any
    ) -> Tensor:
        """Takes what the loss takes. For InfoNCE and the sigmoid loss, `labels` are the keys."""
        if triplets is not None:
            more["triplets"] = triplets
        if world_size(self.group) == 1:
            return self.loss(embeddings, labels, **more)
        # The sizes of the gathered tensors come from the other ranks, so no graph can hold them.
        return torch.compiler.disable(self._across_ranks)(embeddings, labels, more)

    def _across_ranks(self, embeddings: Tensor, labels: Any, more: dict[str, Any]) -> Tensor:
        """The module checks its arguments and runs its hooks as ever; only `compute` is ours."""
        with Agreement(self.group, embeddings) as agreement:
            vars(self.loss)["compute"] = functools.partial(self._compute, agreement)
            try:
                return self.loss(embeddings, labels, **more)
            finally:
                del self.loss.compute

    def _compute(self, agreement: Agreement, batch: Batch, objective: Objective) -> Tensor:
        rule, is_keyed = objective.rule, isinstance(self.loss, KeyedLoss)
        keys = len(batch.references) - getattr(rule, "queue", 0) if is_keyed else 0
        sides = agreement.reach(batch, rule, self._form(batch, objective), keys)
        summed = Objective(
            rule, "none" if objective.reduction == "none" else "sum", objective.backend
        )
        if isinstance(self.loss, ProxyAnchorLoss):
            # Its anchors are the proxies, which every rank has, so each finds the whole loss.
            labels = sides.rows.gather(_labels(batch))
            everyone = batch._replace(rows=sides.rows.gather(batch.rows), labels=labels)
            loss, totals = fused_loss(everyone, objective)
            totals = totals._replace(grad_norms=None)
        else:
            if is_keyed:
                part = _among_all_keys(batch, summed, sides)
            elif batch.refs is None and batch.listed is None:
                part = _Part(*fused_loss(_among_all_rows(batch, sides.rows), summed))
            else:  # class weights, references or a list: all that it needs is here
                part = _Part(*fused_loss(batch, summed))
            loss, totals = whole_loss(part.costs, part.sums, batch, objective, sides.rows)
        self.loss._last[:] = [totals]
        return loss

    def _form(self, batch: Batch, objective: Objective) -> Form:
        """What decides which exchanges follow."""
        form = {
            "the loss": type(self.loss).__name__,
            "reduction": objective.reduction,
            "having a list": batch.listed is not None,
            "having ref_embeddings": batch.ref_labels is not None,
            "label columns": None if batch.labels is None else batch.labels.shape[1:].numel(),
        }
        if isinstance(self.loss, KeyedLoss):
            return form | {
                "symmetric": objective.repeats > 1,
                "the keys' dtype": batch.references.dtype,
                "the keys' requires_grad": has_gradient(batch.refs),
                "having targets": objective.repeats > 1
                and getattr(objective.rule, "has_targets", False),
                "having key_ids": batch.ref_ids is not None,
            }
        return form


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


class _Part(NamedTuple):
    """What this rank's anchors add to the loss."""

    costs: Tensor
    sums: LossSums


def _labels(batch: Batch) -> Tensor:
    """In a type that is the same on every rank, and that every group carries."""
    assert batch.labels is not None
    return batch.labels.long() if batch.labels.dim() == 1 else (batch.labels != 0).byte()


def _numbers(shares: Shares, device: torch.device) -> Tensor:
    return torch.arange(shares.own.start, shares.own.stop, device=device)


def _among_all_rows(batch: Batch, shares: Shares) -> Batch:
    return batch._replace(
        refs=shares.gather(batch.rows),
        ref_labels=shares.gather(_labels(batch)),
        self_indices=_numbers(shares, batch.rows.device),
    )


def _among_all_keys(batch: Batch, objective: Objective, sides: Sides) -> _Part:
    """This rank's queries among all keys, and for CLIP's form their targets among all queries."""
    rule, targets, ids = objective.rule, _labels(batch), batch.ref_ids
    assert isinstance(rule, SoftmaxRule)

    def with_others(refs: Tensor) -> Tensor:
        if not rule.queue:
            return sides.keys.gather(refs)
        keys, queue = refs.split([len(refs) - rule.queue, rule.queue])
        return torch.cat([sides.keys.gather(keys), queue])

    one_way = rule._replace(both_ways=False)
    across = batch._replace(
        refs=with_others(batch.references),
        labels=targets + sides.keys.own.start,
        ref_ids=None if ids is None else with_others(ids.long()),
    )
    costs, sums = fused_loss(across, objective._replace(rule=one_way))
    if not rule.both_ways:
        return _Part(costs, sums)

    own_ids = query_ids(batch, rule, sides.keys.own.start)
    turned = batch._replace(
        rows=batch.references[targets],
        refs=sides.rows.gather(batch.rows),
        labels=_numbers(sides.rows, targets.device),
        ref_ids=None if own_ids is None else if_repeated(sides.rows.gather(own_ids)),
    )
    down = _Part(*fused_loss(turned, objective._replace(rule=one_way._replace(queue=0))))
    add_second_direction(sums, down.sums, len(targets))
    return _Part(costs + down.costs, sums)
