"""Layers that torch runs in one piece: where they expect the samples, and how they come apart."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from . import attention, recurrent
from .calls import Call, tensors_in
from .rows import Mark, Mixed, Rows


class Plan(NamedTuple):
    rows: Mark  # of the inputs that `run` gives to its linear layers
    outputs: list[Mark]
    run: Callable[[attention.Linear], Any]
    obstacle: str | None = None


def _attention(call: Call) -> Plan:
    args, kwargs = call.args, call.kwargs
    batched = args[0].dim() == 3
    rows = _common_rows(call, [(tensor, 1 if batched else -1) for tensor in args[:3]])
    return Plan(
        rows,
        [_along(rows, 1), rows],
        lambda linear: attention.attention(linear, *args, **kwargs),
        None if attention.is_supported(args, kwargs) else "adds keys or values of its own",
    )


def _cell(call: Call) -> Plan:
    rows = _common_rows(call, [(tensor, 0) for tensor in tensors_in(call.args[:2])])
    step = recurrent.CELLS[call.func]
    return Plan(rows, [rows] * 2, lambda linear: recurrent.cell(linear, step, *call.args))


def _network(call: Call) -> Plan:
    args, packed = call.args, recurrent.is_packed(call.args)
    states = [(tensor, 1) for tensor in tensors_in(args[2 if packed else 1])]
    if packed:
        output = call.mark(args[0])
        rows = _common_rows(call, states, _packed_rows(call, output))
    else:
        axis = 0 if args[-1] else 1
        rows = _common_rows(call, [(args[0], axis), *states])
        output = _along(rows, axis)
    outputs = [output if isinstance(rows, Rows) else rows, *[_along(rows, 1)] * len(states)]
    step = recurrent.NETWORKS[call.func]
    return Plan(rows, outputs, lambda linear: recurrent.network(linear, step, *args))


def _packed_rows(call: Call, of_data: Mark) -> Mark:
    """Whose the sequences are, if each step lists the same ones as far as they go on."""
    if not isinstance(of_data, Rows) or of_data.axis != 0:
        return of_data if isinstance(of_data, Mixed) else call.mixed()
    data, sizes = call.args[:2]
    steps = of_data.numbers(data.shape[:1]).split(sizes.tolist())
    if all(step.equal(steps[0][: len(step)]) for step in steps):
        return of_data.first(len(steps[0]), call.samples)
    return call.mixed()


def _common_rows(call: Call, axes: list[tuple[Tensor, int]], also: Mark = None) -> Mark:
    """The rows that these tensors have along these axes, moved to the first."""
    found = {also} - {None}
    for tensor, axis in axes:
        mark = call.mark(tensor)
        if isinstance(mark, Rows):
            found.add(_along(mark, 0) if mark.axis == axis else Mixed(_WRONG_AXIS))
        elif isinstance(mark, Mixed):
            return mark
    if not found:
        return None
    return found.pop() if len(found) == 1 else call.mixed()


def _along(rows: Mark, axis: int) -> Mark:
    return rows._replace(axis=axis) if isinstance(rows, Rows) else rows


_WRONG_AXIS = "a layer that takes them for a sequence (see its batch_first)"
PLANS: dict[Any, Callable[[Call], Plan]] = {
    F.multi_head_attention_forward: _attention,
    **dict.fromkeys(recurrent.CELLS, _cell),
    **dict.fromkeys(recurrent.NETWORKS, _network),
}
