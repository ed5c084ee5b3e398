"""The CPU back end: hands tensors' addresses to the SIMD kernels in csrc/cpu/metric."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .codes import METRICS, REDUCTIONS, STORAGES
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
    working_like,
)

_MINING = {"hard": 0, "semihard": 1, "band": 2, "pairs": 3}


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _in_float64(batch: Batch) -> Batch:
    refs = None if batch.refs is None else batch.refs.double()
    return batch._replace(rows=batch.rows.double(), refs=refs)


def _run(kernel: str, batch: Batch, *arguments: Any) -> bool:
    """False if the rows are floats whose squares leave float32's range: try again in float64."""
    rows, refs, labels, ref_labels, self_indices, listed, metric, normalize = batch
    count, width = rows.shape
    fields = (
        STORAGES[rows.dtype],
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
    new, (count, width) = working_like(batch.rows).new_empty, batch.rows.shape
    result = LossResult(
        new(count if reduction == "none" else ()),
        new(len(TOTALS), dtype=torch.float64),
        new(count, width) if grad else None,
        new(*batch.references.shape) if ref_grad else None,
        new(count) if grad else None,
    )
    addresses = map(_address, (anchor_weights, *result))
    if _run("loss", batch, *_rule_fields(rule), REDUCTIONS[reduction], *addresses):
        return result
    weights = None if anchor_weights is None else anchor_weights.double()
    wide = loss(_in_float64(batch), rule, reduction, grad, ref_grad, weights)
    return LossResult(wide.loss.float(), wide.totals, *map(_float32, wide[2:]))


def extremes(batch: Batch, positive: Pick, negative: Pick, progress: Progress | None) -> Tensor:
    picks = batch.rows.new_empty(2, batch.rows.shape[0], dtype=torch.int64)
    if _run("extremes", batch, positive, negative, picks.data_ptr(), progress):
        return picks
    return extremes(_in_float64(batch), positive, negative, progress)


def list_triplets(
    batch: Batch, rule: TripletRule, allocate: Callable[[int], Tensor], progress: Progress | None
) -> Tensor:
    made: list[Tensor] = []

    def make_room(count: int) -> int:
        made.append(allocate(count))
        return made[0].data_ptr()

    if _run("list_triplets", batch, *_rule_fields(rule), make_room, progress):
        return made[0]
    return list_triplets(_in_float64(batch), rule, allocate, progress)


def nearest(batch: Batch, k: int, progress: Progress | None) -> tuple[Tensor, Tensor]:
    found = working_like(batch.rows).new_empty(batch.rows.shape[0], k)
    indices = torch.empty_like(found, dtype=torch.int64)
    if _run("nearest", batch, k, found.data_ptr(), indices.data_ptr(), progress):
        return found, indices
    found, indices = nearest(_in_float64(batch), k, progress)
    return found.float(), indices


def distances(batch: Batch) -> Tensor:
    matrix = working_like(batch.rows).new_empty(batch.rows.shape[0], batch.references.shape[0])
    if _run("distances", batch, matrix.data_ptr()):
        return matrix
    return distances(_in_float64(batch)).float()


def distances_gradient(
    batch: Batch, distances: Tensor, upstream: Tensor, ref_grad: bool = False
) -> tuple[Tensor, Tensor | None]:
    gradients = (
        upstream.new_empty(*batch.rows.shape),
        upstream.new_empty(*batch.references.shape) if ref_grad else None,
    )
    if _run("distances_gradient", batch, *map(_address, (distances, upstream, *gradients))):
        return gradients
    wide = _in_float64(batch)
    gradients = distances_gradient(wide, distances.double(), upstream.double(), ref_grad)
    return gradients[0].float(), _float32(gradients[1])
