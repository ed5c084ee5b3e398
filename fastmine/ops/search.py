"""The operations that return indices. They take checked batches and have no gradient."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import cpu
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
from .memory import plain, readable
from .prepare import prepare

_BYTES_PER_TRIPLET = 24
_CHECKED_AT_ONCE = 2**22


def _ready(
    batch: Batch, name: str | None, primitive: str, rule: TripletRule
) -> tuple[Batch, Backend]:
    """The batch as the chosen back end takes it, which may be on another device."""
    choice = choose(name, Job(primitive, batch.rows.device, batch, rule))
    return _checked(prepare(_detached(batch), choice.device)), choice.backend


def _ready_to_search(
    batch: Batch, name: str | None, primitive: str, k: int | None, may_scan: bool = True
) -> tuple[Batch, Backend, bool]:
    """The same, and whether the CPU will scan the rows where they lie."""
    choice = choose(name, Job(primitive, batch.rows.device, batch, k=k or 0))
    scanned = may_scan and choice.backend is cpu and cpu.scans(batch, k)
    ready = (prepare_labels if scanned else prepare)(_detached(batch), choice.device)
    return _checked(ready), choice.backend, scanned


def _detached(batch: Batch) -> Batch:
    rows, refs = batch.rows, batch.refs
    if rows.requires_grad or refs is not None:
        return batch._replace(rows=rows.detach(), refs=None if refs is None else refs.detach())
    return batch


def _checked(batch: Batch) -> Batch:
    if batch.self_indices is not None and guard_indices(batch)[1]:
        raise IndexError(f"self_indices holds a value outside -1 to {len(batch.references) - 1}")
    return batch


def prepare_labels(batch: Batch, device: torch.device) -> Batch:
    """As `prepare`, but rows on `device` stay as they are if each one's values are adjacent."""

    def adjacent(rows: Tensor) -> Tensor:
        rows = readable(rows.to(device))
        return rows if rows.stride(1) == 1 else rows.contiguous()

    rest = prepare(batch._replace(rows=batch.rows[:0], refs=None), device)
    refs = None if batch.refs is None else adjacent(batch.refs)
    return rest._replace(rows=adjacent(batch.rows), refs=refs)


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
    batch: Batch,
    k: int,
    backend: str | None,
    progress: Progress | None,
    ref_name: str = "references",
    may_scan: bool = True,
) -> tuple[Tensor, Tensor]:
    """Each anchor's k nearest references, among those that labels and `beyond` leave."""
    home = batch.rows.device
    batch, chosen, scanned = _ready_to_search(batch, backend, "nearest", k, may_scan)
    if batch.rows.shape[0] == 0:
        indices = torch.empty((0, k), dtype=torch.int64, device=home)
        return indices.to(working_type(batch.rows)), indices
    if k >= (others := batch.references.shape[0]):
        own = batch.self_indices
        others -= batch.refs is None or (own is not None and bool((own >= 0).any()))
        if k > others:
            raise ValueError(f"k is {k}, but a query has only {others} other rows to choose from")
    with _finite_rows(batch, chosen, ref_name):
        found, indices = (cpu.scan_nearest if scanned else chosen.nearest)(batch, k, progress)
    return found.to(home), indices.to(home)


class MatchRanks(NamedTuple):
    """The columns of the primitive `match_ranks`, on the CPU."""

    matches: Tensor
    first: Tensor
    precisions_within_r: Tensor
    precisions: Tensor
    last: Tensor


def match_ranks(
    batch: Batch, groups: Sequence[Tensor] | None, whole: bool, may_scan: bool, backend: str | None
) -> MatchRanks:
    """`groups` are the anchors' and the references'."""
    batch, chosen, scanned = _ready_to_search(batch, backend, "match_ranks", None, may_scan)
    device = batch.rows.device
    own, theirs = (None, None) if groups is None else (plain(part.to(device)) for part in groups)
    with _finite_rows(batch, chosen, "gallery"):
        if scanned:
            sums = cpu.scan_match_ranks(batch, own, theirs)
        else:
            sums = chosen.match_ranks(batch, own, theirs, whole)
    return MatchRanks(*sums.cpu().unbind(1))


@contextlib.contextmanager
def _finite_rows(batch: Batch, backend: Backend, ref_name: str) -> Iterator[None]:
    """Names a row that is not finite. A kernel that notices one saves a pass beforehand."""

    def refuse() -> None:
        refuse_non_finite("queries", batch.rows)
        if batch.refs is not None:
            refuse_non_finite(ref_name, batch.refs)

    if not backend.CHECKS_VALUES:
        refuse()
    try:
        yield
    except OverflowError:
        refuse()
        raise


def refuse_non_finite(name: str, rows: Tensor) -> None:
    step = _CHECKED_AT_ONCE // rows.shape[1] + 1
    for start in range(0, len(rows), step):
        if (row := first_non_finite_row(rows[start : start + step])) is not None:
            raise ValueError(f"row {start + row} of {name} holds NaN or infinity") from None
