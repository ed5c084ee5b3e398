"""A user's cost as one differentiable operation, over the chunked back end's stripes.

Autograd differentiates the cost of each stripe at once, and the stripe is then dropped. As with
the fused losses, the backward pass only scales the gradients, except for reduction "none".
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from ..backends.autocast import is_autocast, without_autocast
from ..backends.chunked.fusion import fused
from ..backends.chunked.points import frames_of
from ..backends.chunked.products import Precision, padded, precision_for
from ..backends.chunked.stripes import Columns, Stripe, Stripes, Weights
from ..backends.protocol import Batch, working_type
from ..torch_private import saved_tensors_are_spent, version_of
from .cost_checks import RowCheck, checked_costs, is_beyond, refuse_or_spoil
from .first_order import first_order_only, scaled, without_graph
from .prepare import prepare
from .random_state import RandomState
from .recording import asks_low_precision, refuse_recording

_COST_BYTES = 16  # for each pair, of what a usual cost and its backward pass hold


class _Call(NamedTuple):
    cost: Callable[..., Tensor]
    normalize: bool
    low_precision: bool
    reduction: str
    records: bool  # whether the caller had autograd on


def custom_loss(
    cost: Callable[..., Tensor], batch: Batch, tensors: Sequence[Tensor], reduction: str
) -> Tensor:
    refuse_recording()
    low_precision = asks_low_precision(batch.rows, batch.refs)
    call = _Call(cost, batch.normalize, low_precision, reduction, torch.is_grad_enabled())
    return _CustomLoss.apply(call, batch.rows, batch.refs, *tensors)


class _CustomLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> Tensor:
        ctx.call, ctx.needed = call, [call.records and x.requires_grad for x in inputs]
        if call.reduction == "none":
            device = inputs[0].device
            ctx.random_state = RandomState.now(device)
            ctx.autocast = torch.get_autocast_dtype(device.type) if is_autocast(device) else None
            costs, _ = _walk(call, inputs, [False] * len(inputs), None)
            ctx.costs = costs.clone()
            ctx.save_for_backward(*inputs)
            return costs
        costs, gradients = _walk(call, inputs, ctx.needed, None)
        ctx.divisor = max(len(costs), 1) if call.reduction == "mean" else 1
        # A constant input is not kept, so a queue may be written to before the backward pass.
        ctx.save_for_backward(
            *(x if n else None for x, n in zip(inputs, ctx.needed, strict=True)), *gradients
        )
        return costs.sum() / ctx.divisor

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs, gradients = saved[: len(ctx.needed)], saved[len(ctx.needed) :]
        found = without_graph(_gradients, ctx, inputs, gradients, upstream)
        return None, *first_order_only(found, *inputs, upstream)


def _gradients(
    ctx: Any, inputs: Sequence[Tensor], gradients: Sequence[Tensor | None], upstream: Tensor
) -> list[Tensor | None]:
    if ctx.call.reduction == "none":
        device = inputs[0].device
        autocast = (
            torch.autocast(device.type, ctx.autocast) if ctx.autocast else without_autocast(device)
        )
        with ctx.random_state.replayed(), autocast:
            costs, gradients = _walk(ctx.call, inputs, ctx.needed, upstream)
        scale = refuse_or_spoil(
            is_beyond(costs, ctx.costs, 1e-4),  # recording may change a compiled cost's last bits
            upstream.new_ones(()),
            'with reduction="none", cost is called again in the backward pass, and it gave other '
            "values there; what it reads must stay unchanged until then",
        )
    else:
        scale = upstream / ctx.divisor
    in_place = saved_tensors_are_spent(upstream)
    return [
        None if grad is None else scaled(grad, scale.to(grad.device), x.dtype, in_place)
        for x, grad in zip(inputs, gradients, strict=True)
    ]


def _walk(
    call: _Call, inputs: Sequence[Tensor], needed: Sequence[bool], upstream: Tensor | None
) -> tuple[Tensor, list[Tensor | None]]:
    """The costs, and the gradients of their sum, weighted by `upstream`, for the needed inputs."""
    queries, keys, *tensors = (x.detach() for x in inputs)
    rows_grad, keys_grad, *tensors_grad = needed
    batch, device = prepare(Batch(queries, keys), queries.device), queries.device
    costs = queries.new_empty(len(queries), dtype=working_type(batch.rows))
    if not len(queries):
        return costs, [
            torch.zeros_like(x) if n else None for x, n in zip(inputs, needed, strict=True)
        ]
    leaves = [x.requires_grad_(n) for x, n in zip(tensors, tensors_grad, strict=True)]
    totals: list[Tensor | None] = [None] * len(leaves)
    grad = torch.empty_like(batch.rows, dtype=costs.dtype) if rows_grad else None
    precision, mixes = precision_for(device, costs.dtype, call.low_precision), None
    with without_autocast(device):
        frames = frames_of(batch.rows, batch.refs, call.normalize)
        stripes = Stripes(batch.rows, batch.references, frames, precision, keys_grad, _COST_BYTES)

    for part in stripes:
        with without_autocast(device):
            stripe = stripes.stripe(part)
            s = _similarities(stripes.product(stripe), stripe, stripes.columns, len(keys))
        rows = torch.arange(part.start, part.stop, device=device)
        check = RowCheck(s, rows) if mixes is None else None
        weighting = None if upstream is None else upstream[part]
        costs[part], (weights, *others) = _differentiated(
            call, s, rows_grad or keys_grad, rows, leaves, weighting
        )
        del s
        if check is not None:
            mixes = check.fails(
                call.cost, leaves, costs[part], call.low_precision or precision == "half"
            )
        totals = [_added(total, other) for total, other in zip(totals, others, strict=True)]
        if rows_grad or keys_grad:
            with without_autocast(device):
                weights = costs.new_zeros(len(rows), len(keys)) if weights is None else weights
                found = stripes.gradient(stripe, _weights(weights, stripes.width, precision))
            if grad is not None:
                grad[part] = found
        del weights

    assert mixes is not None
    factor = refuse_or_spoil(
        mixes,
        costs.new_ones(()).where(stripes.is_finite, math.nan),
        "a row's cost changes with its place in s or with the other rows there, but s holds only "
        "some of the rows; look up each row's own data with `rows`, and reduce only along dim 1",
    )
    stripes.is_finite = ~factor.isnan()
    with without_autocast(device):
        ref_grad = stripes.ref_gradient() if keys_grad else None
    grad, *totals = (x if x is None else x.mul_(factor.to(x.device)) for x in (grad, *totals))
    return costs * factor, [grad, ref_grad, *totals]


class _Recorded(torch.autograd.Function):
    """Gives the stripe a gradient without a copy. Unlike a leaf, a cost may then change it."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, holder: list[Tensor]) -> Tensor:
        return holder.pop().detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None]:
        return None, None


def _differentiated(
    call: _Call,
    s: Tensor,
    needs_s: bool,
    rows: Tensor,
    leaves: list[Tensor],
    weights: Tensor | None,
) -> tuple[Tensor, list[Tensor | None]]:
    """A stripe's costs, and the gradients of their weighted sum for `s` and for the leaves."""
    anchor = s.new_empty(0).requires_grad_(needs_s)
    # These hooks hide the stripes from a caller's checkpoint, which would run again for each.
    with torch.set_grad_enabled(call.records), saved_tensors_hooks(_pack, _unpack):
        s = _Recorded.apply(anchor, [s])
        edges = [get_gradient_edge(x) if x.requires_grad else None for x in (s, *leaves)]
        costs = checked_costs(call.cost, s, rows, leaves, anchor)
    wanted: list[GradientEdge] = [edge for edge in edges if edge is not None]
    if not (wanted and costs.requires_grad):
        return costs.detach(), [None] * len(edges)
    weights = torch.ones_like(costs) if weights is None else weights.to(costs.dtype)
    with without_autocast(costs.device):
        found = iter(torch.autograd.grad(costs, wanted, weights, allow_unused=True))
    return costs.detach(), [None if edge is None else next(found) for edge in edges]


def _pack(x: Tensor) -> tuple[Tensor, int]:
    return x.detach(), version_of(x)


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    """Hooks turn off autograd's own check of this."""
    x, version = packed
    if version_of(x) != version:
        raise RuntimeError(
            f"cost changed a tensor of shape {tuple(x.shape)} in place, which its gradient needs"
        )
    return x


def _added(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    """In at least single precision."""
    if part is None:
        return total
    if total is None:
        return part.to(torch.promote_types(part.dtype, torch.float32), copy=True)
    return total.add_(part)


@fused
def _similarities(product: Tensor, stripe: Stripe, columns: Columns, count: int) -> Tensor:
    return stripe.relative(product, columns).add_(stripe.shifts()[:, None])[:, :count].contiguous()


@fused
def _weights(weights: Tensor, width: int, precision: Precision) -> Weights:
    sums = weights.sum(1)
    return Weights.of(padded(weights, width), torch.ones_like(sums), sums, precision)
