"""The operations that return indices. They take checked batches and have no gradient."""

import warnings

import torch
from torch import Tensor

from ..backends.protocol import Batch, Pick, Progress, TripletRule, working_type
from .dispatch import choose
from .prepare import guard_indices, prepare

FARTHEST, NEAREST = Pick(farthest=True), Pick(farthest=False)
_BYTES_PER_TRIPLET = 24


def _ready(batch: Batch) -> Batch:
    refs = None if batch.refs is None else batch.refs.detach()
    batch, clamped = guard_indices(prepare(Batch(batch.rows.detach(), refs, *batch[2:])))
    if clamped is not None and clamped:
        raise IndexError(f"self_indices holds a value outside -1 to {len(batch.references) - 1}")
    return batch


def _first_non_finite_row(rows: Tensor | None) -> int | None:
    if rows is None or rows.numel() == 0 or all(bound.isfinite() for bound in rows.aminmax()):
        return None
    return int(rows.isfinite().all(1).logical_not().nonzero()[0])


def extremes(
    batch: Batch,
    positive: Pick = FARTHEST,
    negative: Pick = NEAREST,
    backend: str | None = None,
    progress: Progress | None = None,
) -> Tensor:
    """2×B: each anchor's picked positive and negative, or −1."""
    batch = _ready(batch)
    chosen = choose(backend, batch, "extremes")
    if batch.is_empty:
        return torch.full((2, len(batch.rows)), -1, device=batch.rows.device)
    return chosen.extremes(batch, positive, negative, progress)


def triplets(
    batch: Batch,
    rule: TripletRule,
    limit: int,
    backend: str | None = None,
    progress: Progress | None = None,
) -> Tensor:
    """3×T: the rule's triplets, or an error if there are more than `limit`."""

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

    if rule.mining == "hard":
        picks = extremes(batch, backend=backend, progress=progress)
        anchors = (picks.amin(0) >= 0).nonzero().T
        refuse_above_limit(anchors.shape[1])
        if anchors.shape[1] == 0:
            _warn_if_non_finite(batch)
        return torch.cat(
            [anchors, picks if anchors.shape[1] == len(picks[0]) else picks[:, anchors[0]]]
        )

    batch = _ready(batch)
    chosen = choose(backend, batch, "list_triplets")
    if batch.is_empty or _warn_if_non_finite(batch):
        return allocate(0)
    if len(batch.rows) * len(batch.references) ** 2 > limit:
        refuse_above_limit(_count_from_labels(batch, rule))
    return chosen.list_triplets(batch, rule, allocate, progress)


def _warn_if_non_finite(batch: Batch) -> bool:
    # Not an error: under a gradient scaler the loss that follows is NaN and the step is skipped.
    if all(_first_non_finite_row(rows) is None for rows in (batch.rows, batch.refs)):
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
    """Each anchor's k nearest references."""
    batch = _ready(batch)
    chosen = choose(backend, batch, "nearest")
    if len(batch.rows) == 0:
        indices = torch.empty((0, k), dtype=torch.int64, device=batch.rows.device)
        return indices.to(working_type(batch.rows)), indices
    own = batch.refs is None or (batch.self_indices is not None and (batch.self_indices >= 0).any())
    if k > (others := len(batch.references) - int(own)):
        raise ValueError(f"k is {k}, but a query has only {others} other rows to choose from")
    for name, rows in (("queries", batch.rows), ("references", batch.refs)):
        if (row := _first_non_finite_row(rows)) is not None:
            raise ValueError(f"row {row} of {name} holds NaN or infinity")
    return chosen.nearest(batch, k, progress)
