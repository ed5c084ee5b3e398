"""The CPU back end: hands tensors' addresses to the SIMD kernels in csrc/cpu/metric."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .codes import METRICS, REDUCTIONS
from .instruction_sets import kernels
from .protocol import (
    TOTALS,
    Batch,
    LossResult,
    Pick,
    Progress,
    Reduction,
    Rule,
    TripletRule,
)

_MINING = {"hard": 0, "semihard": 1, "band": 2, "pairs": 3}


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _converted(batch: Batch, dtype: torch.dtype) -> Batch:
    refs = None if batch.refs is None else batch.refs.to(dtype)
    return batch._replace(rows=batch.rows.to(dtype), refs=refs)


def _at_least_float32(batch: Batch) -> Batch:
    return _converted(batch, torch.float32) if batch.rows.itemsize == 2 else batch


def _run(kernel: str, batch: Batch, *arguments: Any) -> bool:
    """False if the rows are floats whose squares leave float32's range: try again in float64."""
    rows, refs, labels, ref_labels, self_indices, listed, metric, normalize = batch
    count, width = rows.shape
    fields = (
        rows.dtype is torch.float64,
        rows.data_ptr(),
        _address(refs),
        count,
        count if refs is None else refs.shape[0],
        width,
        _address(labels),
        _address(ref_labels),
        0 if labels is None or labels.dim() == 1 else labels.shape[1],
        _address(self_indices),
        _address(listed),
        -1 if listed is None else listed.shape[1],
        METRICS[metric],
        normalize,
    )
    return getattr(kernels("metric"), kernel)(fields, torch.get_num_threads(), *arguments)


def _rule_fields(rule: Rule) -> tuple[int, tuple[float, ...]]:
    if isinstance(rule, TripletRule):
        return _MINING[rule.mining], (0.0, *rule[1:])
    return _MINING["pairs"], rule


def _float32(tensor: Any) -> Any:
    return None if tensor is None else tensor.float()


def loss(
    batch: Batch,
    rule: Rule,
    reduction: Reduction,
    grad: bool,
    ref_grad: bool,
    anchor_weights: Tensor | None,
) -> LossResult:
    batch = _at_least_float32(batch)
    rows = batch.rows
    result = LossResult(
        rows.new_empty(rows.shape[0] if reduction == "none" else ()),
        rows.new_empty(len(TOTALS), dtype=torch.float64),
        torch.empty_like(rows) if grad else None,
        torch.empty_like(batch.references) if ref_grad else None,
        rows.new_empty(rows.shape[0]) if grad else None,
    )
    addresses = map(_address, (anchor_weights, *result))
    if _run("loss", batch, *_rule_fields(rule), REDUCTIONS[reduction], *addresses):
        return result
    weights = None if anchor_weights is None else anchor_weights.double()
    wide = loss(_converted(batch, torch.float64), rule, reduction, grad, ref_grad, weights)
    return LossResult(wide.loss.float(), wide.totals, *map(_float32, wide[2:]))


def extremes(batch: Batch, positive: Pick, negative: Pick, progress: Progress | None) -> Tensor:
    batch = _at_least_float32(batch)
    picks = batch.rows.new_empty(2, batch.rows.shape[0], dtype=torch.int64)
    if _run("extremes", batch, positive, negative, picks.data_ptr(), progress):
        return picks
    return extremes(_converted(batch, torch.float64), positive, negative, progress)


def list_triplets(
    batch: Batch, rule: TripletRule, allocate: Callable[[int], Tensor], progress: Progress | None
) -> Tensor:
    batch = _at_least_float32(batch)
    made: list[Tensor] = []

    def make_room(count: int) -> int:
        made.append(allocate(count))
        return made[0].data_ptr()

    if _run("list_triplets", batch, *_rule_fields(rule), make_room, progress):
        return made[0]
    return list_triplets(_converted(batch, torch.float64), rule, allocate, progress)


def nearest(batch: Batch, k: int, progress: Progress | None) -> tuple[Tensor, Tensor]:
    batch = _at_least_float32(batch)
    found = batch.rows.new_empty(batch.rows.shape[0], k)
    indices = torch.empty_like(found, dtype=torch.int64)
    if _run("nearest", batch, k, found.data_ptr(), indices.data_ptr(), progress):
        return found, indices
    found, indices = nearest(_converted(batch, torch.float64), k, progress)
    return found.float(), indices


def distances(batch: Batch) -> Tensor:
    batch = _at_least_float32(batch)
    matrix = batch.rows.new_empty(batch.rows.shape[0], batch.references.shape[0])
    if _run("distances", batch, matrix.data_ptr()):
        return matrix
    return distances(_converted(batch, torch.float64)).float()


def distances_gradient(
    batch: Batch, distances: Tensor, upstream: Tensor, ref_grad: bool = False
) -> tuple[Tensor, Tensor | None]:
    batch = _at_least_float32(batch)
    gradients = (
        torch.empty_like(batch.rows),
        torch.empty_like(batch.references) if ref_grad else None,
    )
    if _run("distances_gradient", batch, *map(_address, (distances, upstream, *gradients))):
        return gradients
    wide = _converted(batch, torch.float64)
    gradients = distances_gradient(wide, distances.double(), upstream.double(), ref_grad)
    return gradients[0].float(), _float32(gradients[1])
