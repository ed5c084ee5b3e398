"""A user's cost as one differentiable operation, over the chunked back end's stripes.

Autograd differentiates the cost of each stripe at once, and the stripe is then dropped. As with
the fused losses, the backward pass only scales the gradients, except for reduction "none".
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import get_device_states, set_device_states

from ..backends.chunked.fusion import fused
from ..backends.chunked.points import frames_of
from ..backends.chunked.products import Precision, padded, precision_for, without_autocast
from ..backends.chunked.stripes import Columns, Stripe, Stripes, Weights
from ..backends.protocol import Batch, is_autocast, working_type
from ..torch_private import saved_tensors_are_spent
from .cost_checks import checked_costs, mixes_rows, refuse_or_spoil
from .first_order import first_order_only, scaled, without_graph
from .prepare import prepare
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
    low_precision = asks_low_precision(batch.rows, batch.references)
    call = _Call(cost, batch.normalize, low_precision, reduction, torch.is_grad_enabled())
    return _CustomLoss.apply(call, batch.rows, batch.refs, *tensors)


class _CustomLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> Tensor:
        ctx.call, ctx.needed = call, [call.records and x.requires_grad for x in inputs]
        if call.reduction == "none":
            ctx.replay = _replay(inputs[0]) if any(ctx.needed) else None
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
        with ctx.replay():
            costs, gradients = _walk(ctx.call, inputs, ctx.needed, upstream)
        # Recording may change a compiled cost's last bits.
        tolerance = 1e-4 * ctx.costs.abs().nan_to_num().sum() / max(len(costs), 1)
        has_changed = ((costs - ctx.costs).abs() > tolerance + 1e-4 * costs.abs()).any()
        scale = refuse_or_spoil(
            has_changed,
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


def _replay(rows: Tensor) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """A context that brings back the present random state and autocast."""
    kind, state = rows.device.type, torch.get_rng_state()
    devices, states = get_device_states(rows)
    dtype = torch.get_autocast_dtype(kind) if is_autocast(rows.device) else None

    @contextlib.contextmanager
    def replay() -> Iterator[None]:
        autocast = torch.autocast(kind, dtype) if dtype else without_autocast(rows.device)
        with torch.random.fork_rng(devices, device_type=kind if devices else "cuda"), autocast:
            torch.set_rng_state(state)
            if devices:
                set_device_states(devices, states, device_type=kind)
            yield

    return replay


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
        if mixes is None:
            mixes = mixes_rows(call.cost, s, rows, leaves)
        s.requires_grad_(rows_grad or keys_grad)
        # These hooks hide the stripes from a caller's checkpoint, which would run again for each.
        with (
            torch.set_grad_enabled(call.records),
            saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            own = checked_costs(call.cost, s, rows, leaves)
        costs[part] = own.detach()
        weights, *others = _differentiated(
            own, [s, *leaves], None if upstream is None else upstream[part]
        )
        del own, s
        totals = [_added(total, other) for total, other in zip(totals, others, strict=True)]
        if rows_grad or keys_grad:
            with without_autocast(device):
                weights = costs.new_zeros(len(rows), len(keys)) if weights is None else weights
                found = stripes.gradient(stripe, _weights(weights, stripes.width, precision))
            if grad is not None:
                grad[part] = found
        del weights

    with without_autocast(device):
        gradients = [grad, stripes.ref_gradient() if keys_grad else None, *totals]
    assert mixes is not None
    factor = refuse_or_spoil(
        mixes,
        costs.new_ones(()).where(stripes.is_finite, math.nan),
        "a row's cost changes with its place in s or with the other rows there, but s holds only "
        "some of the rows; look up each row's own data with `rows`, and reduce only along dim 1",
    )
    if grad is not None:
        grad *= factor
    return costs * factor, gradients


def _differentiated(
    costs: Tensor, sources: list[Tensor], weights: Tensor | None
) -> list[Tensor | None]:
    wanted = [x for x in sources if x.requires_grad]
    if not (wanted and costs.requires_grad):
        return [None] * len(sources)
    weights = torch.ones_like(costs) if weights is None else weights.to(costs.dtype)
    with without_autocast(costs.device):
        found = iter(torch.autograd.grad(costs, wanted, weights, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in sources]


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
