"""Runs a loss on a back end, and reduces its sums. Autograd is not involved yet."""

from typing import Any

import torch
from torch import Tensor

from ..backends.protocol import (
    Backend,
    Batch,
    Count,
    Job,
    LossSums,
    PairRule,
    Request,
    Rule,
    SoftmaxRule,
    Sum,
    row_numbers,
    sums_type,
    working_type,
)
from .composed import composed_sums
from .cosine import norms_without_axis, without_axis
from .dispatch import Choice, choose
from .guards import guard_indices
from .memory import plain
from .objective import Objective, tensor_fields, with_numbers
from .prepare import prepare
from .recording import is_capturing

_GRADIENTS = ("grad", "ref_grad", "grad_norms", "slopes")


def evaluate(batch: Batch, objective: Objective, request: Request) -> LossSums:
    """The whole result, on the batch's device. All floats but `sums` are of the working type.

    `slopes` follows `slope_names`. With `request.anchor_weights`, the gradients are those of
    Σ weights·loss.
    """
    rule, home = objective.rule, batch.rows.device
    is_hinge = not isinstance(rule, SoftmaxRule)
    primitive = "hinge_sums" if is_hinge else "softmax_sums"
    asked = request._replace(slopes=False) if is_hinge and request.slopes else request
    choice = choose(objective.backend, Job(primitive, home, batch, rule, request=asked))
    if numbers := tensor_fields(rule):
        _refuse_frozen_numbers(numbers, home, choice)
        moved: Any = {name: x.to(choice.device) for name, x in numbers.items() if x.dim()}
        rule = (rule if choice.is_chunked else with_numbers(rule))._replace(**moved)
    if request.anchor_weights is not None:
        asked = asked._replace(anchor_weights=plain(request.anchor_weights.to(choice.device)))
    ready = prepare(batch, choice.device)
    result = _sums(choice.backend, primitive, ready, rule, asked)
    if batch.metric == "cosine" and ready.rows.shape[1] != batch.rows.shape[1]:
        result = _without_cosine_axis(result, ready)
    if is_hinge and request.slopes:
        result = result._replace(slopes=result.sums[Sum.MARGIN_SLOPE, None])

    result = _reduced(result, objective, working_type(ready.rows))
    if choice.device == home:
        return result
    result = result._replace(sums=result.sums.to(sums_type(home)))
    at_home: Any = {name: x.to(home) for name, x in result.tensors().items()}
    return result._replace(**at_home)


def _refuse_frozen_numbers(numbers: dict[str, Tensor], home: torch.device, choice: Choice) -> None:
    """A CUDA graph would replay the value that the host read while it was captured."""
    on_host = [name for name, x in numbers.items() if x.is_cpu or not choice.is_chunked]
    if on_host and is_capturing(home):
        cure = "put it on the GPU" if choice.is_chunked else "pass a number"
        raise RuntimeError(
            f"a CUDA graph cannot follow changes to the tensor that gives this loss its "
            f"{on_host[0].replace('_', ' ')}, since the host reads it; {cure}"
        )


def _reduced(result: LossSums, objective: Objective, dtype: torch.dtype) -> LossSums:
    """Adds the loss, and what the gradients have yet to be divided by."""
    loss, slopes, divisor = result.loss, result.slopes, result.divisor
    if loss is None:
        # A GPU's counts stay where they are, so that the host does not wait for them.
        counts = result.counts
        divisor = objective.divisor(counts.tolist() if counts.is_cpu else counts)
        cost = result.sums[Sum.COST] if result.costs is None else result.costs
        loss = (cost / divisor).to(dtype)
    elif slopes is not None:  # the kernel has divided the other gradients
        slopes = slopes / objective.divisor(result.counts)
    result = result._replace(
        loss=loss,
        costs=None,
        slopes=None if slopes is None else slopes.to(dtype, copy=True),
        divisor=divisor,
        repeats=objective.repeats,
    )
    if result.grad is None or result.grad.dtype is dtype:
        return result
    # A gradient that came in float64 might overflow undivided.
    parts: Any = {
        n: (x / divisor).to(dtype) for n, x in result.tensors().items() if n in _GRADIENTS
    }
    return result._replace(divisor=1, **parts)


def _sums(backend: Backend, primitive: str, batch: Batch, rule: Rule, request: Request) -> LossSums:
    """The primitive, for any batch: an empty one too, or one with a wrong index."""
    kernel = _nothing_mined if batch.is_empty else getattr(backend, primitive)
    # A softmax loss takes long enough for a pass over its labels not to count.
    if backend.CHECKS_VALUES and not batch.is_empty and not isinstance(rule, SoftmaxRule):
        try:
            return kernel(batch, rule, request)
        except IndexError:
            guard_indices(batch, rule)  # names the culprit
            raise
    batch, clamped = guard_indices(batch, rule)
    if clamped is not None:  # which makes every float of the result NaN
        batch = batch._replace(rows=batch.rows.masked_fill(clamped, torch.nan))
    if isinstance(rule, SoftmaxRule):
        return composed_sums(kernel, batch, rule, request)
    return kernel(batch, rule, request)


def _nothing_mined(batch: Batch, rule: Rule, request: Request) -> LossSums:
    result = LossSums.allocate(batch, request)
    if isinstance(rule, SoftmaxRule) and row_numbers(rule) and result.slopes is not None:
        result = result._replace(slopes=result.slopes.new_empty(len(result.slopes), 0))
    for part in result.tensors().values():
        part.zero_()
    if not isinstance(rule, PairRule) and batch.listed is None:
        result.counts[Count.LEFT_OUT].fill_(len(batch.rows))  # assigning would wait for a GPU
    _spoil(result, ~(batch.rows.isfinite().all() & batch.references.isfinite().all()))
    return result


def _spoil(result: LossSums, flag: Tensor) -> None:
    """Makes every float NaN if a flag on the device is set."""
    for part in result.tensors().values():
        if part.is_floating_point():
            part.masked_fill_(flag, torch.nan)


def _without_cosine_axis(result: LossSums, wider: Batch) -> LossSums:
    if result.grad is None or result.grad_norms is None:
        return result
    grad, ref_grad = without_axis(result.grad, wider.rows), result.ref_grad
    return result._replace(
        grad=grad,
        ref_grad=None if ref_grad is None else without_axis(ref_grad, wider.references),
        grad_norms=norms_without_axis(grad, result.grad_norms),
    )
