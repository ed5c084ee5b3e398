"""Adds up costs over strips of anchors, in memory linear in the batch.

Each strip is differentiated at once and then dropped. As with the kernels, the backward pass only
scales the gradients, so a memory's queue may be written to before it.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ...backends.protocol import Batch, working_type
from ...ops.distances import distance_matrix
from ...ops.first_order import first_order_only
from ...ops.objective import tensor_fields
from ..paths import keep_nan
from .strips import anchors_of, strips
from .terms import Term


class Strip(NamedTuple):
    anchors: slice
    batch: Batch  # with only those anchors for its rows
    d: Tensor  # their distances to all of the references


class Costs(NamedTuple):
    """A part of the costs of one of the loss's terms."""

    total: Tensor
    size: int  # how many costs there are
    active: int  # how many of them are above 0
    term: int = 0
    # If these are given, the total has no graph, and its gradient is that of Σ slopes·distances.
    distances: Tensor | None = None
    slopes: Tensor | None = None


class Sums(NamedTuple):
    """Each holds an entry for every term."""

    totals: Tensor
    sizes: list[int]
    active: list[int]

    def reduced(self, terms: list[Term], batch: Batch) -> Tensor:
        parts = zip(terms, self.totals, self.sizes, self.active, strict=True)
        first, *others = (term.reduce(total, size, active) for term, total, size, active in parts)
        return keep_nan(sum(others, first), batch.rows, batch.refs)


Scorer = Callable[[Strip, Any], Iterable[Costs]]  # takes a strip and the rule


def sum_over_strips(batch: Batch, rule: Any, score: Scorer, terms: int = 1) -> Sums:
    """Differentiable by the rows, the references, and those numbers of the rule that are learnt."""
    sizes, active = [0] * terms, [0] * terms

    def every_cost(rows: Tensor, refs: Tensor | None, *numbers: Tensor) -> Iterable[Costs]:
        whole = batch._replace(rows=rows, refs=refs)
        learnt = rule._replace(**dict(zip(tensor_fields(rule), numbers, strict=True)))
        for anchors in strips(whole):
            part = anchors_of(whole, anchors)
            for costs in score(Strip(anchors, part, distance_matrix(part, None)), learnt):
                sizes[costs.term] += costs.size
                active[costs.term] += costs.active
                yield costs
                del costs  # or it would keep its strip alive beside the next

    inputs = batch.rows, batch.refs, *tensor_fields(rule).values()
    totals = _SumOfCosts.apply((every_cost, terms, torch.is_grad_enabled()), *inputs)
    return Sums(totals, sizes, active)


class _SumOfCosts(torch.autograd.Function):
    """Each term keeps its own gradients, since its divisor is known only at the end."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Any) -> Tensor:
        every_cost, terms, grad = call
        ctx.wanted = [grad and needed for needed in ctx.needs_input_grad[1:]]
        leaves = [
            None if x is None else x.to(working_type(x), copy=True).requires_grad_(wanted)
            for x, wanted in zip(inputs, ctx.wanted, strict=True)
        ]
        learnt = [x for x in leaves if x is not None and x.requires_grad]
        gradients = [x.new_zeros(terms, *x.shape) for x in learnt]
        totals = [inputs[0].new_zeros((), dtype=working_type(inputs[0]))] * terms
        # These hooks hide the strips from a caller's checkpoint, which would run again for each.
        with torch.set_grad_enabled(grad), saved_tensors_hooks(Tensor.detach, Tensor.detach):
            for costs in every_cost(*leaves):
                totals[costs.term] = totals[costs.term] + costs.total.detach()
                _add_gradients(costs, learnt, gradients)
                del costs
        sources = (x for x, wanted in zip(inputs, ctx.wanted, strict=True) if wanted)
        ctx.save_for_backward(*sources, *gradients)
        return torch.stack(totals)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        sources, gradients = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        scaled = [
            (g * upstream.to(g.device).view(-1, *[1] * (g.dim() - 1))).sum(0) for g in gradients
        ]
        guarded = iter(first_order_only(scaled, *sources, upstream))
        return None, *(next(guarded) if wanted else None for wanted in ctx.wanted)


def _add_gradients(costs: Costs, leaves: list[Tensor], gradients: list[Tensor]) -> None:
    output = costs.total if costs.distances is None else costs.distances
    if output.requires_grad:
        found = torch.autograd.grad(output, leaves, costs.slopes, True, allow_unused=True)
        for gradient, part in zip(gradients, found, strict=True):
            if part is not None:
                gradient[costs.term] += part
