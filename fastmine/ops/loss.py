"""Every loss as one differentiable operation.

The forward pass also yields the gradients, and the backward pass scales them. Only reduction "none"
runs the kernel again, since each anchor's weight is unknown until then.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends.protocol import Batch, LossSums, Request, SoftmaxRule
from ..torch_private import saved_tensors_are_spent
from . import operator
from .evaluate import evaluate
from .first_order import first_order_only, scaled, without_graph
from .objective import Objective, slope_names, tensor_fields
from .recording import asks_low_precision, is_traced, needs_autograd

Evaluator = Callable[[Batch, Objective, Request], LossSums]
# By name: "rows", any "refs", and those numbers of the rule that are tensors.
Inputs = dict[str, Tensor]


def fused_loss(batch: Batch, objective: Objective) -> tuple[Tensor, LossSums]:
    """The loss of a checked batch, connected to autograd, and what else was found."""
    traced, inputs = is_traced(), _inputs(batch, objective)
    batch = _with_precision(batch, objective)
    # A graph from jit.trace is run with or without gradients, unchanged.
    if traced and torch.jit.is_tracing():
        sources = inputs
    else:
        sources = _sources(inputs) if torch.is_grad_enabled() else {}
    request = _request(objective, {} if objective.reduction == "none" else sources)

    if traced:
        result = operator.call(batch, objective, request)
        loss = result.loss
    elif needs_autograd(*inputs.values()):
        results: list[LossSums] = []
        loss = _FusedLoss.apply(batch, objective, request, results, *inputs.values())
        [result] = results
    else:
        result = evaluate(batch, objective, request)
        loss = result.loss
    assert loss is not None
    return loss, result._replace(loss=None, grad=None, ref_grad=None, slopes=None)


def inspect_loss(
    batch: Batch, objective: Objective, scores: bool = False
) -> tuple[Tensor, LossSums]:
    """The same with no graph, and with the scores only if they are asked for."""
    with torch.no_grad():
        result = evaluate(
            _with_precision(batch, objective), objective, objective.request(rows=scores)
        )
    assert result.loss is not None
    return result.loss, result


def _with_precision(batch: Batch, objective: Objective) -> Batch:
    """Notes what the caller asked for, as autocast is off in a compiled graph or backward pass."""
    if not isinstance(objective.rule, SoftmaxRule):
        return batch
    return batch._replace(low_precision=asks_low_precision(batch.rows, batch.refs))


def _inputs(batch: Batch, objective: Objective) -> Inputs:
    sides = {"rows": batch.rows} if batch.refs is None else {"rows": batch.rows, "refs": batch.refs}
    return sides | tensor_fields(objective.rule)


def _sources(inputs: Inputs) -> Inputs:
    """The inputs that get a gradient."""
    return {name: x for name, x in inputs.items() if x.requires_grad}


def _request(objective: Objective, sources: Inputs, weights: Tensor | None = None) -> Request:
    slopes = any(name not in ("rows", "refs") for name in sources)
    return objective.request("rows" in sources, "refs" in sources, slopes, weights)


def _save(ctx: Any, batch: Batch, objective: Objective, result: LossSums) -> None:
    """A constant side is not kept, so a memory bank may be written to before the backward pass."""
    inputs = _inputs(batch, objective)
    saved = _sources(inputs)
    ctx.objective, ctx.divisor = objective, result.divisor
    ctx.inputs, ctx.sources = list(inputs), list(saved)
    if objective.reduction == "none":
        tensors = tensor_fields(batch)
        ctx.batch = batch._replace(**dict.fromkeys(tensors))  # type: ignore[arg-type]
        saved |= tensors | inputs
    else:
        saved |= {"grad": result.grad, "ref_grad": result.ref_grad, "slopes": result.slopes}  # type: ignore[dict-item]
    ctx.names = list(saved)
    ctx.save_for_backward(*saved.values())


def _backward(ctx: Any, upstream: Tensor, run: Evaluator) -> dict[str, Tensor | None]:
    """The gradient of each input, by name."""
    saved = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    sources = {name: saved[name] for name in ctx.sources}
    if run is not evaluate and torch.__version__ < "2.13":
        # torch 2.10 refuses a compiled graph's second derivative only if the backward pass reads
        # an input, and otherwise gives zero. This adds nothing, but reads one.
        for source in sources.values():
            upstream = upstream + (source * (0 * upstream.sum())).sum()
    found = without_graph(_gradients, ctx, saved, sources, upstream, run)
    gradients = [found.get(name) for name in ctx.inputs]
    gradients = first_order_only(gradients, *sources.values(), upstream)
    return dict(zip(ctx.inputs, gradients, strict=True))


def _gradients(
    ctx: Any, saved: dict[str, Tensor], sources: Inputs, upstream: Tensor, run: Evaluator
) -> dict[str, Tensor]:
    objective = ctx.objective
    if objective.reduction == "none":
        batch = ctx.batch._replace(**{n: x for n, x in saved.items() if n in Batch._fields})
        rule = objective.rule._replace(**{n: saved[n] for n in tensor_fields(objective.rule)})
        result = run(batch, objective._replace(rule=rule), _request(objective, sources, upstream))
        saved, scale = result.tensors(), upstream.new_ones(()) / result.divisor
    else:
        is_one = isinstance(ctx.divisor, int) and ctx.divisor == 1
        scale = upstream if is_one else upstream / ctx.divisor
    # A classifier's gradient may take gigabytes, so it is scaled where it lies if that is safe.
    in_place = run is evaluate and saved_tensors_are_spent(upstream)
    gradients, with_slopes = {}, slope_names(objective.rule)
    for name, source in sources.items():
        if name in ("rows", "refs"):
            grad = saved["grad" if name == "rows" else "ref_grad"]
            gradients[name] = scaled(grad, scale, source.dtype, in_place)
        elif name in with_slopes:
            slope = saved["slopes"][with_slopes.index(name)] * scale
            gradients[name] = slope.sum_to_size(source.shape).to(source.device)
    return gradients


class _FusedLoss(torch.autograd.Function):
    """The eager path, which costs a quarter of what a registered operator does."""

    @staticmethod
    def forward(
        ctx: Any,
        batch: Batch,
        objective: Objective,
        request: Request,
        results: list[LossSums],
        *inputs: Tensor,
    ) -> Tensor | None:
        result = evaluate(batch, objective, request)
        results.append(result)
        _save(ctx, batch, objective, result)
        return result.loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, None, *_backward(ctx, upstream, evaluate).values()


operator.register_autograd(_save, _backward)


class Report:
    """How a loss module that 0.3.0 pickled holds its last batch."""

    def __new__(  # type: ignore[misc]
        cls, counts: Tensor, sums: Tensor, repeats: int, divisor: Tensor | int, norms: Tensor | None
    ) -> LossSums:
        return LossSums(counts, sums, None, None, None, norms, divisor=divisor, repeats=repeats)
