"""ArcFace and CosFace with the classes spread over the ranks, as in Partial FC (An et al., 2022).

1. Every rank gathers all rows, and sets them against its own classes.
2. It sends each row's few sums to the rank that the row came from.
3. That rank joins them, and applies the margin and the cross-entropy.

The gradients go back the same way.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..arguments.batches import Labels
from ..arguments.values import check_choice, check_count, check_number
from ..backends.protocol import SLOPES, LossSums, SoftmaxRule, sums_type
from ..backends.softmax_formulas import angular_margin, cross_entropy, logits, masked_softmax
from ..modules import ArcFaceLoss, CosFaceLoss
from ..stats import Stats, read_stats
from ..torch_private import EditsLoadedState
from .agreement import Agreement, has_gradient
from .collectives import with_averaged_gradient, world_size
from .hooks import watch
from .placement import Placement, mesh_of, new_weight, own_classes
from .shard_sums import ShardSums, common_type, shard_sums
from .totals import whole_loss

_BACKENDS = None, "chunked"


class ShardedClassifierLoss(EditsLoadedState, nn.Module):  # type: ignore[misc]
    """`ArcFaceLoss` or `CosFaceLoss`, of whose classes each rank of `group` holds a part.

    It is called as `GlobalBatchLoss` is, with this rank's batch, and follows the same rules. The
    gradients of its own parameters are those of one process as they stand, with no averaging.

    Args:
        loss: the class, whose `options` become attributes of this module.
        sample: in training mode, the share of its classes that a rank uses at each step: those in
            the whole batch, and random others. The rest get a zero gradient.
        device: where the weight lies. By default that is the current GPU, or with gloo the CPU.

    Attributes:
        classes: this rank's range of classes.
        weight: the rows of those classes. In a `state_dict` they are a part of a `DTensor`.
    """

    def __init__(
        self,
        loss: type[ArcFaceLoss | CosFaceLoss],
        num_classes: int,
        embedding_size: int,
        *,
        sample: float = 1.0,
        group: Any = None,
        device: torch.device | str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if loss is not ArcFaceLoss and loss is not CosFaceLoss:
            raise TypeError(f"loss must be the class ArcFaceLoss or CosFaceLoss, not {loss!r}")
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            one_class = loss(1, embedding_size, **options)
        self.loss, self.sample, self.group = loss, sample, group
        self._option_names = one_class._option_names
        for name in self._option_names:
            setattr(self, name, getattr(one_class, name))
        self._checked_sample()
        check_choice("backend", self.backend, _BACKENDS)
        classes = own_classes(check_count("num_classes", num_classes), group)
        self.weight = new_weight(one_class.weight.shape[1:], classes, group, device)
        self.placement = Placement(classes, num_classes, mesh_of(group, self.weight.device))
        self._totals: LossSums | None = None
        self.register_state_dict_post_hook(_after_save)
        watch(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watch(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and type(value) is not nn.Parameter:
            raise TypeError(
                f"weight must be a plain Parameter, not a {type(value).__name__}. Keep "
                "ShardedClassifierLoss outside FSDP, which would mix the ranks' classes"
            )
        super().__setattr__(name, value)

    @property
    def classes(self) -> range:
        return self.placement.classes

    @property
    def stats(self) -> Stats | None:
        """The whole last batch's statistics, among the classes that were used."""
        return None if self._totals is None else read_stats(self._totals)

    def forward(self, embeddings: Tensor, labels: Labels, **options: Any) -> Tensor:
        """`options` hold for this call alone, such as a `margin` for each of this rank's rows."""
        return torch.compiler.disable(self._across_ranks)(embeddings, labels, options)

    def edit_loaded_state(self, state: dict[str, Any], prefix: str) -> None:
        if (name := prefix + "weight") in state:
            state[name] = self.placement.loaded(state[name])

    def extra_repr(self) -> str:
        shown = ("classes", "sample", *self._option_names)
        return ", ".join([self.loss.__name__, *(f"{n}={getattr(self, n)!r}" for n in shown)])

    def _checked_sample(self) -> float:
        if not 0 < check_number("sample", self.sample, "finite") <= 1:
            raise ValueError(f"sample must be above 0 and at most 1, not {self.sample}")
        return self.sample if self.training else 1.0

    def _across_ranks(self, embeddings: Tensor, labels: Labels, changes: dict[str, Any]) -> Tensor:
        with Agreement(self.group, embeddings) as agreement:
            sample, weight = self._checked_sample(), self.weight
            classes, width = self.placement.num_classes, weight.shape[-1]
            if self.classes != own_classes(classes, self.group):
                raise RuntimeError(
                    "this ShardedClassifierLoss was made for other ranks; make it after "
                    "init_process_group, and load its weights with torch.distributed.checkpoint"
                )
            if len(weight) != len(self.classes):
                raise ValueError(
                    f"weight has {len(weight)} rows, but this rank has {len(self.classes)} classes"
                )
            watch(self)
            own = {name: getattr(self, name) for name in self._option_names}
            options = self.loss.parse(**own | changes)
            check_choice("backend", options.objective.backend, _BACKENDS)
            # The checks need only the whole weight's shape.
            whole = weight.new_zeros(()).expand(classes, width)
            batch, objective = options.bind_classes(embeddings, labels, whole)
            rule = objective.rule
            assert isinstance(rule, SoftmaxRule) and batch.labels is not None
            shared = [name for name in SLOPES if _is_learnt_scalar(getattr(rule, name))]
            form = {
                "the loss": self.loss.__name__,
                "reduction": objective.reduction,
                "the weight's shape": (classes, *weight.shape[1:]),
                "the weight's requires_grad": has_gradient(weight),
                "the learnt options": tuple(shared),
            }
            shares = agreement.reach(batch, rule, form).rows

        numbers: Any = {name: _on_device(getattr(rule, name), embeddings) for name in SLOPES}
        numbers |= {name: with_averaged_gradient(numbers[name], self.group) for name in shared}
        rule = rule._replace(**numbers)
        mine = shard_sums(
            shares.gather(embeddings),
            shares.gather(batch.labels.long()) - self.classes.start,
            weight if weight.dim() == 3 else weight[:, None],
            objective._replace(rule=rule),
            sample,
            world_size(self.group),
        )
        dtype = common_type(embeddings, weight)
        every = ShardSums(*shares.to_owners(torch.stack(mine, 1)).unbind(2))
        costs, sums = _joined(every, rule, dtype)
        costs = costs if objective.reduction == "none" else costs.sum()
        loss, self._totals = whole_loss(costs, sums, batch, objective, shares)
        return loss.to(dtype)


def _after_save(head: ShardedClassifierLoss, state: dict[str, Any], prefix: str, _: Any) -> None:
    state[prefix + "weight"] = head.placement.saved(state[prefix + "weight"])


def _is_learnt_scalar(number: Any) -> bool:
    return has_gradient(number) and number.dim() == 0


def _on_device(number: float | Tensor, rows: Tensor) -> Tensor:
    wide = sums_type(rows.device)
    if isinstance(number, Tensor):
        return number.to(rows.device, wide, non_blocking=not rows.is_cpu)
    return rows.new_full((), number, dtype=wide)


def _joined(shards: ShardSums, rule: SoftmaxRule, dtype: torch.dtype) -> tuple[Tensor, LossSums]:
    """The costs of this rank's rows, given each of their sums from every rank."""
    log_sum = masked_softmax(shards.log_sum.T, shards.negatives.T > 0).log_sum
    total, distance = shards.total.sum(0), shards.distance.sum(0)
    count = shards.negatives.detach().sum(0)
    change: Any = angular_margin(distance, rule.angle).change if rule.angular else 0
    z = logits(rule, 1 - distance + change, positive=True).values
    costs = cross_entropy(rule, z, log_sum, rule.scale * total, count).costs

    with torch.no_grad():
        kept, zero = count > 0, costs.new_zeros(())
        # A tie is no hit, though the negatives were rounded and the target was not.
        is_hit = 1 - distance > shards.largest.amax(0) + 4 * torch.finfo(dtype).eps
        terms, hits = kept.sum(), (kept & is_hit).sum()
        counts = torch.stack([terms, terms, len(kept) - terms, terms, count.long().sum()])
        sums = torch.stack(
            [costs.sum(), zero, (distance * kept).sum(), (count - total).sum(), zero]
        )
    return costs, LossSums(counts, sums, None, None, None, None, hits=torch.stack([terms, hits]))
