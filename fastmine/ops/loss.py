"""Every loss as one differentiable operation.

The forward pass also yields the gradient, and the backward pass scales it. Only reduction "none"
runs the kernel again, since each anchor's weight is unknown until then.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.protocol import (
    TOTALS,
    Batch,
    LossResult,
    PairRule,
    Reduction,
    Rule,
    TripletRule,
    working_type,
)
from .dispatch import checks_values, choose
from .first_order import first_order_only, without_graph
from .guards import guard_indices
from .memory import plain
from .prepare import prepare
from .recording import is_traced, needs_autograd


class Objective(NamedTuple):
    """What to compute on a batch, and with which back end."""

    rule: Rule
    reduction: Reduction = "mean"
    backend: str | None = None


class Outcome(NamedTuple):
    loss: Tensor  # differentiable
    totals: Tensor
    grad_norms: Tensor | None  # None if no gradient was needed, or with reduction "none"


def fused_loss(batch: Batch, objective: Objective) -> Outcome:
    """The loss of a checked batch, connected to autograd."""
    rows, refs = batch.rows, batch.refs
    ahead = objective.reduction != "none" and torch.is_grad_enabled()
    ref_grad = ahead and refs is not None and refs.requires_grad
    grad = ref_grad or (ahead and rows.requires_grad)
    if is_traced():
        if torch.jit.is_tracing():  # such a graph is run with or without gradients, unchanged
            grad = objective.reduction != "none"
            ref_grad = grad and refs is not None
        loss, totals, _, _, norms = _call_operator(batch, objective, grad, ref_grad, None)
        return Outcome(loss, totals, norms if grad else None)
    if not (grad or needs_autograd(rows, refs)):
        return Outcome(*evaluate(batch, objective, False)[:2], None)
    reports: list[Any] = []
    loss = _FusedLoss.apply(rows, refs, (batch, objective, grad, ref_grad, reports))
    return Outcome(loss, *reports)


def evaluate(
    batch: Batch,
    objective: Objective,
    grad: bool,
    ref_grad: bool = False,
    anchor_weights: Tensor | None = None,
) -> LossResult:
    """The loss of a checked batch and its gradients, outside autograd."""
    rule, reduction, name = objective
    batch, clamped = prepare(batch), None
    backend = choose(name, batch, rule)
    if not checks_values(backend, batch):
        batch, clamped = guard_indices(batch, isinstance(rule, PairRule))
        if batch.is_empty:
            return _nothing_mined(batch, objective, grad, ref_grad)
    weights = None if anchor_weights is None else plain(anchor_weights)
    try:
        result = backend.loss(batch, rule, reduction, grad, ref_grad, weights)
    except IndexError:
        guard_indices(batch, isinstance(rule, PairRule))  # names the culprit
        raise
    if clamped is not None:
        for part in (result.loss, result.grad, result.ref_grad, result.grad_norms):
            if part is not None:
                part.masked_fill_(clamped, torch.nan)
    return result


def _blank_result(batch: Batch, reduction: str, grad: bool, ref_grad: bool) -> LossResult:
    rows, refs = batch.rows, batch.references
    dtype = torch.promote_types(working_type(rows), working_type(refs))
    return LossResult(
        rows.new_zeros(rows.shape[:1] if reduction == "none" else (), dtype=dtype),
        rows.new_zeros(len(TOTALS), dtype=torch.float64),
        rows.new_zeros(rows.shape, dtype=dtype) if grad else None,
        rows.new_zeros(refs.shape, dtype=dtype) if ref_grad else None,
        rows.new_zeros(rows.shape[:1], dtype=dtype) if grad else None,
    )


def _nothing_mined(batch: Batch, objective: Objective, grad: bool, ref_grad: bool) -> LossResult:
    result = _blank_result(batch, objective.reduction, grad, ref_grad)
    if isinstance(objective.rule, TripletRule) and batch.listed is None:
        result.totals[TOTALS.index("left_out")] = len(batch.rows)
    result.loss.masked_fill_(
        ~(batch.rows.isfinite().all() & batch.references.isfinite().all()), torch.nan
    )
    return result


def _save(
    ctx: Any, batch: Batch, objective: Objective, grad: Tensor | None, ref_grad: Tensor | None
) -> None:
    if objective.reduction == "none":
        ctx.again = objective, batch[6:]
        ctx.save_for_backward(*batch[:6])
        return
    ctx.again = None
    # A constant side is not kept, so a memory bank may be written to before the backward pass.
    wanted = ctx.needs_input_grad
    rows, refs = batch.rows if wanted[0] else None, batch.refs if wanted[1] else None
    ctx.save_for_backward(rows, refs, grad, ref_grad)


def _gradients(ctx: Any, upstream: Tensor, run: Any) -> list[Tensor | None]:
    saved = ctx.saved_tensors
    if ctx.again is None:
        rows, refs, grad, ref_grad = saved
        # Scaled in the working type; autograd then casts to half precision, after any loss scale.
        gradients = [
            None if rows is None else grad.mul(upstream),
            None if refs is None else ref_grad.mul(upstream),
        ]
    else:
        objective, geometry = ctx.again
        wants_rows, wants_refs = ctx.needs_input_grad[:2]
        result = without_graph(run, Batch(*saved, *geometry), objective, True, wants_refs, upstream)
        gradients = [result[2] if wants_rows else None, result[3] if wants_refs else None]
    return first_order_only(gradients, saved[0], saved[1], upstream)


class _FusedLoss(torch.autograd.Function):
    """The eager path, which costs half of what a registered operator does.

    Autograd inspects every argument and result, so all that it need not see travels in `call`.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, refs: Tensor | None, call: tuple[Any, ...]) -> Tensor:
        batch, objective, wants_grad, wants_ref_grad, reports = call
        loss, totals, grad, ref_grad, norms = evaluate(batch, objective, wants_grad, wants_ref_grad)
        reports += totals, norms
        _save(ctx, batch, objective, grad, ref_grad)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, upstream, evaluate), None


# The compiled path. An operator takes only tensors, numbers and strings, and returns no None.


def _call_operator(
    batch: Batch, objective: Objective, grad: bool, ref_grad: bool, anchor_weights: Tensor | None
) -> list[Tensor]:
    rule, reduction, backend = objective
    mining, numbers = (rule.mining, rule[1:]) if isinstance(rule, TripletRule) else (None, rule)
    floats = [float(number) for number in numbers]
    return _operator(*batch, mining, floats, reduction, backend, grad, ref_grad, anchor_weights)


def _unflatten(arguments: tuple[Any, ...]) -> tuple[Batch, Objective]:
    mining, numbers, reduction, backend = arguments[8:12]
    rule: Rule
    if mining is None:
        rule = PairRule(*numbers)._replace(power=int(numbers[2]))
    else:
        rule = TripletRule(mining, numbers[0], bool(numbers[1]), bool(numbers[2]), *numbers[3:])
    return Batch(*arguments[:8]), Objective(rule, reduction, backend)


def _as_tensors(result: LossResult) -> tuple[Tensor, ...]:
    return tuple(result.loss.new_empty(0) if part is None else part for part in result)


@torch.library.custom_op(
    "fastmine::loss",
    mutates_args=(),
    schema="(Tensor rows, Tensor? refs, Tensor? labels, Tensor? ref_labels, Tensor? self_indices, "
    "Tensor? listed, str metric, bool normalize, str? mining, float[] numbers, str reduction, "
    "str? backend, bool grad, bool ref_grad, Tensor? anchor_weights) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _operator(*arguments: Any) -> Any:
    return _as_tensors(evaluate(*_unflatten(arguments), *arguments[12:]))


@_operator.register_fake
def _operator_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return _as_tensors(_blank_result(Batch(*arguments[:8]), arguments[10], *arguments[12:14]))


def _operator_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    _save(ctx, *_unflatten(inputs), *output[2:4])


def _operator_backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    # torch 2.10 refuses a compiled graph's second derivative only if the backward pass reads an
    # input, and otherwise gives zero. This adds nothing, but reads one.
    for side in ctx.saved_tensors[:2] if torch.__version__ < "2.13" else ():
        if side is not None:
            upstream = upstream + (side * (0 * upstream.sum())).sum()
    return *_gradients(ctx, upstream, _call_operator), *[None] * 13


_operator.register_autograd(_operator_backward, setup_context=_operator_context)
