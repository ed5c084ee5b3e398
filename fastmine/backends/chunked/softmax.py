"""Adds up a `SoftmaxRule` over stripes."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..autocast import without_autocast
from ..protocol import (
    SLOPES,
    Batch,
    LossSums,
    Request,
    SoftmaxRule,
    row_numbers,
    sums_type,
    working_type,
)
from .fusion import fused, is_fused
from .labelled import LabelsPass
from .points import Frames, frames_of, lengths
from .products import precision_for
from .row_sums import RowSums, unstacked
from .stripes import Stripes
from .targets import Direction, TargetsPass

# The bytes a pair that a pass holds if it is not compiled, by (has targets, is in half precision).
_TEMPORARIES = {(True, True): 2, (True, False): 12, (False, True): 48, (False, False): 48}


class _Walk(NamedTuple):
    """What the stripes gave."""

    table: Tensor  # the `RowSums`, stacked
    direction: Direction
    grad: Tensor | None
    ref_grad: Tensor | None
    spread: Tensor
    is_finite: Tensor


def softmax_sums(batch: Batch, rule: SoftmaxRule, request: Request) -> LossSums:
    """The rule's numbers may be tensors, which stay on the device."""
    with torch.no_grad(), without_autocast(batch.rows.device):
        rows, per_row = batch.rows.detach(), bool(row_numbers(rule))
        batch = batch._replace(rows=rows, refs=None if batch.refs is None else batch.refs.detach())
        numbers: Any = {n: _on_device(getattr(rule, n), rows) for n in (*SLOPES, "positive_weight")}
        rule, frames = rule._replace(**numbers), frames_of(rows, batch.refs, batch.normalize)
        down = None
        if rule.both_ways:  # the columns' sums come first, from a fourth product
            ids = None if batch.ref_ids is None else batch.ref_ids[: len(rows)]
            turned = batch._replace(rows=batch.references[: len(rows)], refs=rows, ref_ids=ids)
            forward = request._replace(grad=False, ref_grad=False)
            down = _walk(turned, rule, forward, frames.turned(), None)
        walk = _walk(batch, rule, request, frames, None if down is None else down.direction)
        has_targets = batch.refs is not None and batch.ref_labels is None
        is_one_class = len(batch.references) == rule.sub_centers and rule.form == "pairs"
        if has_targets and is_one_class and not rule.both_ways:  # no anchor has a negative
            walk.table.zero_()
        other = None if down is None else down.table
        result = _totals(walk.table, other, walk.spread, walk.is_finite, request, per_row)
        grad = None if walk.grad is None else walk.grad.masked_fill_(~walk.is_finite, math.nan)
        norms = None if grad is None else lengths(grad)
        return result._replace(grad=grad, ref_grad=walk.ref_grad, grad_norms=norms)


def _on_device(number: float | Tensor, rows: Tensor) -> Tensor:
    """Copying from the CPU would make the host wait, and filling does not."""
    if isinstance(number, Tensor) and (number.dim() or not number.is_cpu):
        return number.detach().to(rows.device, working_type(rows))
    return rows.new_full((), float(number), dtype=working_type(rows))


def _walk(
    batch: Batch, rule: SoftmaxRule, request: Request, frames: Frames, down: Direction | None
) -> _Walk:
    rows, is_alone = batch.rows, batch.refs is None
    ref_grad = request.ref_grad or (request.grad and is_alone)
    precision = precision_for(rows.device, rows.dtype, batch.low_precision)
    has_targets = not is_alone and batch.ref_labels is None
    temporaries = 0 if is_fused(rows.device) else _TEMPORARIES[has_targets, precision == "half"]
    stripes = Stripes(rows, batch.references, frames, precision, ref_grad, temporaries)
    run = (
        TargetsPass(batch, stripes, request, down)
        if has_targets
        else LabelsPass(batch, rule, stripes)
    )

    new, dtype = rows.new_zeros, working_type(rows)
    table = new(len(RowSums._fields), len(rows), dtype=dtype)
    directions = new(len(Direction._fields), len(rows), dtype=dtype)
    grad = rows.new_empty(rows.shape, dtype=dtype) if request.grad else None
    mean, squares = new(rows.shape[1], dtype=dtype), new((), dtype=dtype)
    for part in stripes:
        stripe, weights = stripes.stripe(part), request.anchor_weights
        numbers: Any = {name: x[part] for name, x in row_numbers(rule).items()}
        asked = Request(
            grad=request.grad,
            slopes=request.slopes,
            anchor_weights=None if weights is None else weights[part],
        )
        found = run(part, stripe, rule._replace(**numbers), asked)
        table[:, part] = found.sums
        if found.direction is not None:
            directions[:, part] = found.direction
        if grad is not None and found.weights is not None:
            grad[part] = stripes.gradient(stripe, found.weights, found.pairs)
        del found
        mean += stripe.points.centred.sum(0)
        squares += stripe.points.centred.norm().square()

    spread = (squares / len(rows) - (mean / len(rows)).square().sum()).clamp(min=0).sqrt()
    for_refs = stripes.ref_gradient() if ref_grad else None
    if grad is not None and for_refs is not None and is_alone:
        grad, for_refs = grad.add_(for_refs), None
    return _Walk(
        table,
        Direction(*unstacked(directions)),
        grad,
        for_refs,
        spread,
        stripes.is_finite,
    )


@fused
def _totals(
    table: Tensor,
    down: Tensor | None,
    spread: Tensor,
    is_finite: Tensor,
    request: Request,
    per_row: bool,
) -> LossSums:
    """All but the gradients. The columns of CLIP's form add their terms, but no pairs."""
    rows, wide = RowSums(*unstacked(table)), sums_type(table.device)
    both = rows if down is None else RowSums(*unstacked(table + down))
    slopes = torch.stack([getattr(both, name) for name in SLOPES])
    if request.anchor_weights is not None:
        slopes = slopes * request.anchor_weights
    slopes = slopes.to(wide) if per_row else slopes.sum(1, dtype=wide)

    def counted(*parts: Tensor) -> Tensor:
        return torch.stack([part.long() for part in parts]).sum(1) * is_finite

    no_slope = torch.zeros_like(both.costs)
    sums = torch.stack([both.costs, no_slope, rows.to_positives, rows.to_negatives]).sum(
        1, dtype=wide
    )
    return LossSums(
        counts=counted(both.terms, both.terms, rows.terms == 0, rows.positives, rows.negatives),
        sums=torch.cat([sums, spread.to(wide)[None]]).where(is_finite, math.nan),
        costs=both.costs.where(is_finite, math.nan) if request.per_anchor else None,
        grad=None,
        ref_grad=None,
        grad_norms=None,
        slopes=slopes.where(is_finite, math.nan) if request.slopes else None,
        hits=counted(rows.positives == 1, rows.hits) if request.hits else None,
    )
