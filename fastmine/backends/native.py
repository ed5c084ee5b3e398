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
    working_type,
)

_MINING = {"hard": 0, "semihard": 1, "band": 2, "pairs": 3}


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _converted(batch: Batch, dtype: torch.dtype) -> Batch:
    refs = None if batch.refs is None else batch.refs.to(dtype)
    return batch._replace(rows=batch.rows.to(dtype), refs=refs)


def _run(kernel: str, batch: Batch, *arguments: Any) -> bool:
    """False if the rows are floats whose squares leave float32's range: try again in float64."""
    if batch.rows.itemsize == 2:
        batch = _converted(batch, torch.float32)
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
    rows = batch.rows
    dtype, shape = working_type(rows), rows.shape
    value = rows.new_empty(shape[0] if reduction == "none" else (), dtype=dtype)
    totals = rows.new_empty(len(TOTALS), dtype=torch.float64)
    gradients = (
        torch.empty_like(rows, dtype=dtype) if grad else None,
        torch.empty_like(batch.references, dtype=dtype) if ref_grad else None,
        rows.new_empty(shape[0], dtype=dtype) if grad else None,
    )
    addresses = map(_address, (anchor_weights, value, totals, *gradients))
    if _run("loss", batch, *_rule_fields(rule), REDUCTIONS[reduction], *addresses):
        return LossResult(value, totals, *gradients)
    weights = None if anchor_weights is None else anchor_weights.double()
    wide = loss(_converted(batch, torch.float64), rule, reduction, grad, ref_grad, weights)
    return LossResult(wide.loss.float(), wide.totals, *map(_float32, wide[2:]))


def extremes(batch: Batch, positive: Pick, negative: Pick, progress: Progress | None) -> Tensor:
    picks = batch.rows.new_empty((2, len(batch.rows)), dtype=torch.int64)
    if _run("extremes", batch, positive, negative, picks.data_ptr(), progress):
        return picks
    return extremes(_converted(batch, torch.float64), positive, negative, progress)


def list_triplets(
    batch: Batch, rule: TripletRule, allocate: Callable[[int], Tensor], progress: Progress | None
) -> Tensor:
    made: list[Tensor] = []

    def make_room(count: int) -> int:
        made.append(allocate(count))
        return made[0].data_ptr()

    if _run("list_triplets", batch, *_rule_fields(rule), make_room, progress):
        return made[0]
    return list_triplets(_converted(batch, torch.float64), rule, allocate, progress)


def nearest(batch: Batch, k: int, progress: Progress | None) -> tuple[Tensor, Tensor]:
    found = batch.rows.new_empty((len(batch.rows), k), dtype=working_type(batch.rows))
    indices = torch.empty_like(found, dtype=torch.int64)
    if _run("nearest", batch, k, found.data_ptr(), indices.data_ptr(), progress):
        return found, indices
    found, indices = nearest(_converted(batch, torch.float64), k, progress)
    return found.float(), indices


def distances(batch: Batch) -> Tensor:
    shape = batch.rows.shape[0], batch.references.shape[0]
    matrix = batch.rows.new_empty(shape, dtype=working_type(batch.rows))
    if _run("distances", batch, matrix.data_ptr()):
        return matrix
    return distances(_converted(batch, torch.float64)).float()


def distances_gradient(
    batch: Batch, distances: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor | None]:
    grad = upstream.new_empty(batch.rows.shape)
    ref_grad = None if batch.refs is None else upstream.new_empty(batch.refs.shape)
    if _run("distances_gradient", batch, *map(_address, (distances, upstream, grad, ref_grad))):
        return grad, ref_grad
    wide = _converted(batch, torch.float64)
    grad, ref_grad = distances_gradient(wide, distances.double(), upstream.double())
    return grad.float(), _float32(ref_grad)
