"""`triplets_per_anchor`: the library's own random triplets, without its masks for every label."""

import numpy as np
import torch
from pytorch_metric_learning.utils.loss_and_miner_utils import get_random_triplet_indices
from torch import Tensor


def draw_triplets(labels: Tensor, ref_labels: Tensor | None, each: int) -> tuple[Tensor, ...]:
    """Asks torch's generator for the same numbers in the same order, so a seed means the same."""
    refs = labels if ref_labels is None else ref_labels
    if type(each) is not int or labels.is_floating_point() or refs.is_floating_point():
        return get_random_triplet_indices(labels, ref_labels, each)
    shared, total = refs is labels, refs.shape[0]
    anchors, anchor_labels = _by_label(labels)
    members, member_labels = (anchors, anchor_labels) if shared else _by_label(refs)
    first = member_labels.searchsorted(anchor_labels)  # where each anchor's class is in `members`
    sizes = member_labels.searchsorted(anchor_labels, "right") - first

    (usable,) = ((sizes > shared) & (sizes < total)).nonzero()
    if not len(usable):
        return (labels.new_empty(0, dtype=torch.int64),) * 3
    anchors_in_class = np.bincount(first[usable])
    (classes,) = anchors_in_class.nonzero()
    class_sizes = member_labels.searchsorted(member_labels[classes], "right") - classes
    counts = anchors_in_class[classes] * each
    positives, negatives = [], []
    for size, count in zip(class_sizes.tolist(), counts.tolist(), strict=True):
        positives.append(torch.randint(size - shared, (count,)))
        negatives.append(torch.randint(total - size, (count,)))
    to_positive, to_negative = (torch.cat(draws).cpu().numpy() for draws in (positives, negatives))

    places = usable.repeat(each)
    first = first[places]
    to_positive += first
    if shared:
        to_positive += to_positive >= places  # steps over the anchor
    # The k-th negative is row k, moved on by each member with at most k negatives before it.
    starts = member_labels.searchsorted(member_labels)
    negatives_before = members - (np.arange(total) - starts)
    passed = (starts * total + negatives_before).searchsorted(first * total + to_negative, "right")
    columns = anchors[places], members[to_positive], to_negative + passed - first
    return tuple(torch.from_numpy(column).to(labels.device) for column in columns)


def _by_label(labels: Tensor) -> tuple[np.ndarray, np.ndarray]:
    values = labels.numpy(force=True)
    order = values.argsort(kind="stable")
    return order, values[order]
