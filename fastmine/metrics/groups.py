"""Groups, such as cameras: a row with a query's label and its group is not searched."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments.values import check_length
from ..backends.protocol import Batch
from .arrays import integers


class Groups(NamedTuple):
    rows: Tensor
    refs: Tensor


def checked_groups(name: str, batch: Batch, groups: Any, gallery_groups: Any) -> Groups | None:
    if batch.refs is None and gallery_groups is not None:
        raise ValueError("gallery_groups belongs to gallery, which was not given")
    if batch.refs is not None and (groups is None) != (gallery_groups is None):
        raise ValueError("with a gallery, groups and gallery_groups must be given together")
    if groups is None:
        return None
    groups = integers("groups", groups)
    check_length("groups", groups, name, batch.rows)
    if batch.refs is None:
        return Groups(groups, groups)
    gallery_groups = integers("gallery_groups", gallery_groups)
    check_length("gallery_groups", gallery_groups, "gallery", batch.refs)
    return Groups(groups, gallery_groups)


def without_own_group(batch: Batch, groups: Groups | None) -> Batch:
    """The batch to search. A search skips rows with the query's label, so each pair of a class
    number and a group gets a label of its own."""
    if groups is None:
        return batch._replace(labels=None, ref_labels=None)
    classes = torch.cat(_class_numbers(batch)).unique(return_inverse=True)[1]
    kinds, cameras = torch.cat(groups).unique(return_inverse=True)
    both, count = (classes * len(kinds) + cameras).to(batch.rows.device), len(batch.rows)
    return batch._replace(
        labels=both[:count], ref_labels=None if batch.refs is None else both[count:]
    )


def count_matches(batch: Batch, searched: Batch) -> Tensor:
    """For each query, how many of the rows that `searched` leaves have its class number."""
    if searched.labels is None:
        return _count_equal(batch) - int(batch.refs is None)
    return _count_equal(batch) - _count_equal(searched)


def _count_equal(batch: Batch) -> Tensor:
    labels, ref_labels = _class_numbers(batch)
    ordered = ref_labels.sort().values
    return torch.searchsorted(ordered, labels, right=True) - torch.searchsorted(ordered, labels)


def _class_numbers(batch: Batch) -> list[Tensor]:
    assert batch.labels is not None
    sides = batch.labels, batch.labels if batch.ref_labels is None else batch.ref_labels
    return [side.cpu().long().contiguous() for side in sides]
