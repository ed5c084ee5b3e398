"""Refuses a user's cost that would be silently wrong when it sees only some rows at a time."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

Cost = Callable[..., Tensor]


def checked_costs(cost: Cost, s: Tensor, rows: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    costs = cost(s, rows, *tensors)
    if not isinstance(costs, Tensor) or not costs.is_floating_point():
        kind = costs.dtype if isinstance(costs, Tensor) else type(costs).__name__
        raise TypeError(f"cost must return a tensor of floats, not {kind}")
    if costs.shape != rows.shape:
        raise ValueError(
            f"cost returned shape {tuple(costs.shape)} for s of shape {tuple(s.shape)}; it must "
            f"return one cost for each row, of shape ({len(rows)},), as with reduction='none'"
        )
    if strangers := _leaves(costs) - {s, *tensors}:
        raise ValueError(
            f"cost uses {_name_of(cost, strangers)}, which requires a gradient and would get none; "
            "pass it to similarity_loss after the keys and take it as an argument, or detach it"
        )
    return costs


def mixes_rows(cost: Cost, s: Tensor, rows: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """Whether a row's cost is seen to change when it has another place and another neighbour."""
    if len(s) < 3:
        return s.new_zeros((), dtype=torch.bool)

    def costs_of(first: int) -> Tensor:
        part = slice(first, first + 2)
        return checked_costs(cost, s[part].clone(), rows[part].clone(), tensors)

    with torch.no_grad():
        (_, second), (_, again), (first, _) = costs_of(0), costs_of(0), costs_of(1)
    is_repeatable = second == again  # a random cost shows nothing
    return is_repeatable & ~torch.isclose(first, second, rtol=1e-3, atol=1e-6, equal_nan=True)


def refuse_or_spoil(flag: Tensor, factor: Tensor, message: str) -> Tensor:
    """`factor`, unless the flag is set. A GPU then gives NaN, since an error would stall it."""
    if flag.is_cpu and flag:
        raise ValueError(message)
    return factor.masked_fill(flag, math.nan)


def _leaves(tensor: Tensor) -> set[Tensor]:
    """The tensors that a backward pass from here would give a gradient."""
    if tensor.grad_fn is None:
        return {tensor} if tensor.requires_grad else set()
    seen, pending = {tensor.grad_fn}, [tensor.grad_fn]
    while pending:
        following = {node for node, _ in pending.pop().next_functions if node is not None} - seen
        seen |= following
        pending += following
    return {node.variable for node in seen if hasattr(node, "variable")}


def _name_of(cost: Cost, leaves: set[Tensor]) -> str:
    for name, value in _visible(cost):
        if isinstance(value, Tensor) and _leaves(value) & leaves:
            return f"`{name}`"
    return f"a tensor of shape {tuple(next(iter(leaves)).shape)}"


def _visible(cost: Any) -> Iterator[tuple[str, Any]]:
    """What a function can reach without being given it, by name."""
    named: dict[str, Any] = {}
    if isinstance(cost, functools.partial):
        named, cost = dict(cost.keywords), cost.func
    cost = inspect.unwrap(cost)
    if inspect.isfunction(cost) or inspect.ismethod(cost):
        variables = inspect.getclosurevars(cost)
        defaults = {name: p.default for name, p in inspect.signature(cost).parameters.items()}
        named = {**variables.globals, **variables.nonlocals, **defaults, **named}
    named["self"] = getattr(cost, "__self__", cost)
    for name, value in named.items():
        yield name, value
        if isinstance(value, nn.Module):
            yield from value.named_parameters(prefix=name)
