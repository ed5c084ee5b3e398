"""Checks on the values in tensors, which a compiled graph can only make inside an operator."""

import torch
from torch import Tensor

from ..backends.protocol import Batch, PairRule, Rule, SoftmaxRule


def first_non_finite_row(rows: Tensor | None) -> int | None:
    if rows is None or rows.numel() == 0 or all(bound.isfinite() for bound in rows.aminmax()):
        return None
    return int(rows.isfinite().all(1).logical_not().nonzero()[0])


def guard_indices(batch: Batch, rule: Rule | None = None) -> tuple[Batch, Tensor | None]:
    """Refuses indices that are out of range.

    On an accelerator that would stall the host, so there they are clamped, and the second result
    is a flag on the device that says whether any were.
    """
    if batch.listed is None and batch.self_indices is None and batch.refs is None:
        return batch, None
    anchors, refs = batch.rows.shape[0], batch.references.shape[0]
    pairs = isinstance(rule, PairRule)
    if batch.listed is not None:
        name, indices, lowest = "pairs" if pairs else "triplets", batch.listed, 0
        limits = [anchors, refs, 2 if pairs else refs]
    elif batch.self_indices is not None:
        name, indices, lowest, limits = "self_indices", batch.self_indices[None], -1, [refs]
    elif batch.labels is not None and batch.refs is not None and batch.ref_labels is None:
        if isinstance(rule, SoftmaxRule) and rule.in_range:
            return batch, None
        classes = (refs - rule.queue) // rule.sub_centers if isinstance(rule, SoftmaxRule) else refs
        name, indices, lowest, limits = "labels", batch.labels[None], 0, [classes]
    else:
        return batch, None
    if indices.numel() == 0:
        return batch, None

    if indices.is_cpu or 0 in limits:
        smallest, largest = (bound.tolist() for bound in indices.aminmax(dim=1))
        if pairs and batch.listed is not None and not 0 <= smallest[2] <= largest[2] <= 1:
            raise ValueError("pairs[2] marks the similar pairs, so each value must be 0 or 1")
        for low, high, limit in zip(smallest, largest, limits, strict=True):
            if low < lowest or high >= limit:
                culprit = low if low < lowest else high
                shown = (
                    "targets" if name == "labels" and getattr(rule, "has_targets", False) else name
                )
                raise IndexError(f"{shown} holds {culprit}, outside {lowest} to {limit - 1}")
        return batch, None
    safe = torch.stack([indices[i].clamp(lowest, n - 1) for i, n in enumerate(limits)])
    clamped = (safe != indices).any()
    if batch.listed is not None:
        return batch._replace(listed=safe), clamped
    return batch._replace(**{name: safe[0]}), clamped  # type: ignore[arg-type]
