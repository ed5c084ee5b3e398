"""The operations that return indices. They take checked batches and have no gradient."""

import warnings

import torch
from torch import Tensor

from ..backends.protocol import (
    FARTHEST,
    NEAREST,
    Backend,
    Batch,
    Job,
    Pick,
    Progress,
    TripletRule,
    working_type,
)
from .dispatch import choose
from .guards import first_non_finite_row, guard_indices
from .memory import plain
from .prepare import prepare

_BYTES_PER_TRIPLET = 24


def _ready(
    batch: Batch, name: str | None, primitive: str, rule: TripletRule | None = None, k: int = 0
) -> tuple[Batch, Backend]:
    """The batch as the chosen back end takes it, which may be on another device."""
    rows, refs = batch.rows, batch.refs
    if rows.requires_grad or refs is not None:
        batch = batch._replace(rows=rows.detach(), refs=None if refs is None else refs.detach())
    backend, device = choose(name, Job(primitive, rows.device, batch, rule, k=k))
    batch = prepare(batch, device)
    if batch.self_indices is not None and guard_indices(batch)[1]:
        raise IndexError(f"self_indices holds a value outside -1 to {len(batch.references) - 1}")
    return batch, backend


def extremes(
    batch: Batch,
    positive: Pick = FARTHEST,
    negative: Pick = NEAREST,
    backend: str | None = None,
    progress: Progress | None = None,
) -> Tensor:
    """2×B: each anchor's picked positive and negative, or −1."""
    rule = TripletRule(positive=positive, negative=negative)
    ready, chosen = _ready(batch, backend, "extremes", rule)
    return _picks(ready, chosen, rule, progress).to(batch.rows.device)


def _picks(batch: Batch, backend: Backend, rule: TripletRule, progress: Progress | None) -> Tensor:
    if batch.is_empty:
        return torch.full((2, len(batch.rows)), -1, device=batch.rows.device)
    return backend.extremes(batch, rule.positive, rule.negative, progress)


def triplets(
    batch: Batch,
    rule: TripletRule,
    limit: int,
    backend: str | None = None,
    progress: Progress | None = None,
) -> Tensor:
    """3×T: the rule's triplets, or an error if there are more than `limit`."""
    home, picked = batch.rows.device, rule.mining == "extremes"
    batch, chosen = _ready(batch, backend, "extremes" if picked else "list_triplets", rule)

    def refuse_above_limit(count: int) -> None:
        if count > limit:
            raise ValueError(
                f"this would list {count:,} triplets ({count * _BYTES_PER_TRIPLET / 1e9:,.1f} GB), "
                f"more than max_triplets={limit:,}. triplet_loss applies the same rule without "
                "listing them; or mine a subset, or raise max_triplets"
            )

    def allocate(count: int) -> Tensor:
        refuse_above_limit(count)
        return torch.empty((3, count), dtype=torch.int64, device=batch.rows.device)

    if picked:
        picks = _picks(batch, chosen, rule, progress)
        count = picks.shape[1]
        found = torch.cat([torch.arange(count, device=picks.device).unsqueeze_(0), picks])
        if count and int(picks.min()) < 0:
            found = found[:, picks.amin(0) >= 0]
            if found.shape[1] == 0:
                _warn_if_non_finite(batch)
        refuse_above_limit(found.shape[1])
        return found.to(home)

    if batch.is_empty or _warn_if_non_finite(batch):
        return allocate(0).to(home)
    if len(batch.rows) * len(batch.references) ** 2 > limit:
        refuse_above_limit(_count_from_labels(batch, rule))
    return chosen.list_triplets(batch, rule, allocate, progress).to(home)


def _warn_if_non_finite(batch: Batch) -> bool:
    # Not an error: under a gradient scaler the loss that follows is NaN and the step is skipped.
    if all(first_non_finite_row(rows) is None for rows in (batch.rows, batch.refs)):
        return False
    warnings.warn("no triplets were mined: the embeddings hold NaN or infinity", stacklevel=4)
    return True


def _count_from_labels(batch: Batch, rule: TripletRule) -> int:
    """How many triplets the rule gives, where the labels alone tell; otherwise 0."""
    everything = rule.low == -torch.inf and rule.high == torch.inf
    labels = batch.labels
    if labels is None or labels.dim() != 1 or not (rule.mining == "semihard" or everything):
        return 0
    ref_labels = labels if batch.ref_labels is None else batch.ref_labels
    ordered = ref_labels.sort().values
    positives = torch.searchsorted(ordered, labels, right=True) - torch.searchsorted(
        ordered, labels
    )
    negatives = len(ordered) - positives
    if batch.refs is None:
        positives -= 1
    elif batch.self_indices is not None:
        present, same = batch.self_indices >= 0, ref_labels[batch.self_indices] == labels
        positives -= (present & same).long()
        negatives -= (present & ~same).long()
    per_positive = negatives.clamp(max=1) if rule.mining == "semihard" else negatives
    return sum((positives * per_positive).tolist())  # in Python, where it cannot overflow


def nearest(
    batch: Batch, k: int, backend: str | None, progress: Progress | None
) -> tuple[Tensor, Tensor]:
    """Each anchor's k nearest references, among those that labels and `beyond` leave."""
    home = batch.rows.device
    batch, chosen = _ready(batch, backend, "nearest", k=k)
    if batch.rows.shape[0] == 0:
        indices = torch.empty((0, k), dtype=torch.int64, device=home)
        return indices.to(working_type(batch.rows)), indices
    if k >= (others := batch.references.shape[0]):
        own = batch.self_indices
        others -= batch.refs is None or (own is not None and bool((own >= 0).any()))
        if k > others:
            raise ValueError(f"k is {k}, but a query has only {others} other rows to choose from")
    if not chosen.CHECKS_VALUES:
        _refuse_non_finite(batch)
    try:
        found, indices = chosen.nearest(batch, k, progress)
    except OverflowError:
        _refuse_non_finite(batch)
        raise
    return found.to(home), indices.to(home)


def match_ranks(
    batch: Batch, groups: Tensor | None, ref_groups: Tensor | None, backend: str | None
) -> Tensor:
    """The primitive of that name, for finite rows. The result is on the CPU."""
    batch, chosen = _ready(batch, backend, "match_ranks")
    device = batch.rows.device
    moved = (None if part is None else plain(part.to(device)) for part in (groups, ref_groups))
    return chosen.match_ranks(batch, *moved).cpu()


def _refuse_non_finite(batch: Batch) -> None:
    for name, rows in (("queries", batch.rows), ("references", batch.refs)):
        if (row := first_non_finite_row(rows)) is not None:
            raise ValueError(f"row {row} of {name} holds NaN or infinity") from None
