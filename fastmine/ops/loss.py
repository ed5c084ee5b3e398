"""Every loss as one differentiable operation.

The forward pass also yields the gradients, and the backward pass scales them. Only reduction "none"
runs the kernel again, since each anchor's weight is unknown until then.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.protocol import Batch
from ..stats import Totals
from ..torch_private import direct_apply, func_transform_is_running, saved_tensors_are_spent
from . import operator
from .evaluate import Evaluation, Wanted, evaluate
from .first_order import first_order_only, without_graph
from .objective import Objective, is_constant, slope_names, tensor_fields
from .recording import is_traced, needs_autograd

Evaluator = Callable[[Batch, Objective, Wanted, Tensor | None], Evaluation]
_BATCH_TENSORS = ("rows", "refs", "labels", "ref_labels", "self_indices", "listed")
# The rows, the references, and those numbers of the rule that are tensors.
Inputs = Sequence[Tensor | None]


class Report(NamedTuple):
    """What a loss found besides its value. Nothing is computed from it until it is read."""

    counts: Tensor
    sums: Tensor
    repeats: int
    divisor: Tensor | int
    grad_norms: Tensor | None  # None if no gradient was needed, or with reduction "none"

    @property
    def totals(self) -> Totals:
        return Totals(self.counts, self.sums, self.repeats)

    @property
    def scores(self) -> Tensor | None:
        return None if self.grad_norms is None else self.grad_norms / self.divisor


def fused_loss(batch: Batch, objective: Objective) -> tuple[Tensor, Report]:
    """The loss of a checked batch, connected to autograd."""
    traced = is_traced()
    fields = tensor_fields(objective.rule) if traced or not is_constant(objective.rule) else {}
    inputs: Inputs = batch.rows, batch.refs, *fields.values()
    sources = inputs
    # A graph from jit.trace is run with or without gradients, unchanged.
    if not (traced and torch.jit.is_tracing()):
        sources = _sources(inputs) if torch.is_grad_enabled() else (None,) * len(inputs)
    wanted = Wanted() if objective.reduction == "none" else _wanted(sources)

    if traced:
        made = operator.call(batch, objective, wanted, None)
    elif any(wanted) or needs_autograd(*inputs):
        reports: list[Report] = []
        apply = _FusedLoss.apply if func_transform_is_running() else _apply
        return apply((batch, objective, fields, sources, wanted, reports), *inputs), reports[0]
    else:
        made = evaluate(batch, objective, wanted)
    return made.loss, _report(made, objective)


def inspect_loss(batch: Batch, objective: Objective, scores: bool = False) -> tuple[Tensor, Report]:
    """The same with no graph, and with the scores only if they are asked for."""
    with torch.no_grad():
        made = evaluate(batch, objective, Wanted(rows=scores))
    return made.loss, _report(made, objective)


def _report(made: Evaluation, objective: Objective) -> Report:
    return Report(made.counts, made.sums, objective.repeats, made.divisor, made.grad_norms)


def _sources(inputs: Inputs) -> Inputs:
    """The inputs that get a gradient, with None for the others."""
    return [x if x is not None and x.requires_grad else None for x in inputs]


def _wanted(sources: Inputs) -> Wanted:
    slopes = len(sources) > 2 and any(x is not None for x in sources[2:])
    return Wanted(sources[0] is not None, sources[1] is not None, slopes)


def _save(
    ctx: Any,
    batch: Batch,
    objective: Objective,
    fields: dict[str, Tensor],
    sources: Inputs,
    made: Evaluation,
) -> None:
    """A constant side is not kept, so a memory bank may be written to before the backward pass."""
    ctx.call = objective, tuple(fields), made.divisor, batch.metric, batch.normalize
    if objective.reduction == "none":
        tensors = [getattr(batch, name) for name in _BATCH_TENSORS]
        ctx.save_for_backward(*sources, *tensors, *fields.values())
    else:
        ctx.save_for_backward(*sources, made.grad, made.ref_grad, made.slopes)


def _save_traced(ctx: Any, batch: Batch, objective: Objective, made: Evaluation) -> None:
    fields = tensor_fields(objective.rule)
    _save(ctx, batch, objective, fields, _sources([batch.rows, batch.refs, *fields.values()]), made)


def _backward(ctx: Any, upstream: Tensor, run: Evaluator) -> list[Tensor | None]:
    """The gradients of the inputs."""
    saved = ctx.saved_tensors
    if not torch.is_grad_enabled():  # only `create_graph` leaves it on
        return _gradients(ctx, saved, upstream, run)
    gradients = without_graph(_gradients, ctx, saved, upstream, run)
    return first_order_only(gradients, *saved[: len(gradients)], upstream)


def _gradients(
    ctx: Any, saved: tuple[Any, ...], upstream: Tensor, run: Evaluator
) -> list[Tensor | None]:
    objective, fields, divisor, metric, normalize = ctx.call
    count = 2 + len(fields)
    sources, kept = saved[:count], saved[count:]
    if objective.reduction == "none":
        tensors = dict(zip([*_BATCH_TENSORS, *fields], kept, strict=True))
        rule = objective.rule._replace(**{name: tensors.pop(name) for name in fields})
        batch = Batch(**tensors, metric=metric, normalize=normalize)
        made = run(batch, objective._replace(rule=rule), _wanted(sources), upstream)
        kept, scale = (made.grad, made.ref_grad, made.slopes), upstream.new_ones(()) / made.divisor
    else:
        scale = upstream if type(divisor) is int and divisor == 1 else upstream.div(divisor)
    rows, refs, (grad, ref_grad, slopes) = sources[0], sources[1], kept
    # A classifier's gradient may take gigabytes, so it is scaled where it lies if that is safe.
    in_place = run is evaluate and saved_tensors_are_spent(upstream)
    gradients = [
        None if rows is None else _scaled(grad, scale, rows.dtype, in_place),
        None if refs is None else _scaled(ref_grad, scale, refs.dtype, in_place),
    ]
    for place, name in enumerate(fields, 2):
        names, number = slope_names(objective.rule), sources[place]
        has_slope = number is not None and name in names
        gradients.append(
            (slopes[names.index(name)] * scale).to(number.device) if has_slope else None
        )
    return gradients


def _scaled(grad: Tensor, scale: Tensor, dtype: torch.dtype, in_place: bool) -> Tensor:
    """In one pass, which rounds to half precision only after any loss scale has been applied."""
    if grad.dtype is dtype:
        return grad.mul_(scale) if in_place else grad * scale
    return torch.mul(grad, scale, out=torch.empty_like(grad, dtype=dtype))


class _FusedLoss(torch.autograd.Function):
    """The eager path, which costs half of what a registered operator does.

    Autograd inspects every argument and result, so all that it need not see travels in `call`.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Tensor | None) -> Tensor:
        batch, objective, fields, sources, wanted, reports = call
        made = evaluate(batch, objective, wanted)
        reports.append(_report(made, objective))
        _save(ctx, batch, objective, fields, sources, made)
        return made.loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_backward(ctx, upstream, evaluate)


_apply = direct_apply(_FusedLoss)
operator.register_autograd(_save_traced, _backward)
