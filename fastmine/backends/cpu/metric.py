"""The kernels that csrc/cpu/metric_bindings.cpp binds.

A kernel returns False for rows that float32 cannot do justice to, and is then given float64 ones.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import chunked
from ..protocol import (
    Batch,
    HingeRule,
    LossSums,
    Pick,
    Progress,
    Request,
    Rule,
    SoftmaxRule,
    TripletRule,
    row_numbers,
    working_type,
)
from .instruction_sets import kernels


def _run(kernel: str, *arguments: Any) -> bool:
    return getattr(kernels("metric"), kernel)(torch.get_num_threads(), *arguments)


def _double(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.double()


def _in_float64(batch: Batch) -> Batch:
    return batch._replace(
        rows=batch.rows.double(), refs=_double(batch.refs), beyond=_double(batch.beyond)
    )


def _new(batch: Batch, *shape: int) -> Tensor:
    return batch.rows.new_empty(shape, dtype=working_type(batch.rows))


def _sums(kernel: str, batch: Batch, rule: Rule, request: Request) -> LossSums:
    result = LossSums.allocate(batch, request)
    if _run(kernel, batch, rule, request.anchor_weights, result):
        return result
    del result
    request = request._replace(anchor_weights=_double(request.anchor_weights))
    return _sums(kernel, _in_float64(batch), rule, request)


def hinge_sums(batch: Batch, rule: HingeRule, request: Request) -> LossSums:
    return _sums("hinge_sums", batch, rule, request)


def softmax_sums(batch: Batch, rule: SoftmaxRule, request: Request) -> LossSums:
    """The kernel knows the plain losses. Their variants run on torch's products."""
    is_variant = rule.smoothing or rule.ignore_above < math.inf or rule.sub_centers > 1
    if is_variant or rule.form == "sigmoid" or row_numbers(rule) or batch.ref_ids is not None:
        return chunked.softmax_sums(batch, rule, request)
    return _sums("softmax_sums", batch, rule, request)


def extremes(batch: Batch, positive: Pick, negative: Pick, progress: Progress | None) -> Tensor:
    picks = batch.rows.new_empty(2, batch.rows.shape[0], dtype=torch.int64)
    if _run("extremes", batch, positive, negative, picks, progress):
        return picks
    return extremes(_in_float64(batch), positive, negative, progress)


def list_triplets(
    batch: Batch, rule: TripletRule, allocate: Callable[[int], Tensor], progress: Progress | None
) -> Tensor:
    made: list[Tensor] = []

    def make_room(count: int) -> Tensor:
        made.append(allocate(count))
        return made[0]

    if _run("list_triplets", batch, rule, make_room, progress):
        return made[0]
    return list_triplets(_in_float64(batch), rule, allocate, progress)


def nearest(batch: Batch, k: int, progress: Progress | None) -> tuple[Tensor, Tensor]:
    found = _new(batch, batch.rows.shape[0], k)
    indices = torch.empty_like(found, dtype=torch.int64)
    if _run("nearest", batch, k, found, indices, progress):
        return found, indices
    found, indices = nearest(_in_float64(batch), k, progress)
    return found.float(), indices


def match_ranks(
    batch: Batch, groups: Tensor | None, ref_groups: Tensor | None, whole: bool = True
) -> Tensor:
    sums = batch.rows.new_empty(batch.rows.shape[0], 5, dtype=torch.float64)
    if _run("match_ranks", batch, groups, ref_groups, whole, sums):
        return sums
    return match_ranks(_in_float64(batch), groups, ref_groups, whole)


def distances(batch: Batch) -> Tensor:
    matrix = _new(batch, batch.rows.shape[0], batch.references.shape[0])
    if _run("distances", batch, matrix):
        return matrix
    return distances(_in_float64(batch)).float()


def distances_gradient(
    batch: Batch, distances: Tensor, weights: Tensor, ref_grad: bool
) -> tuple[Tensor, Tensor | None]:
    for_rows = _new(batch, *batch.rows.shape)
    for_refs = _new(batch, *batch.references.shape) if ref_grad else None
    if _run("distances_gradient", batch, distances, weights, for_rows, for_refs):
        return for_rows, for_refs
    wide = _in_float64(batch), distances.double(), weights.double()
    for_rows, for_refs = distances_gradient(*wide, ref_grad)
    return for_rows.float(), None if for_refs is None else for_refs.float()
