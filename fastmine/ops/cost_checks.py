"""Refuses a user's cost that would be silently wrong when it sees only some rows at a time."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .graph import leaves_of
from .random_state import RandomState
from .recording import is_capturing

Cost = Callable[..., Tensor]
_CHECKED_ROWS = 16


def checked_costs(
    cost: Cost, s: Tensor, rows: Tensor, tensors: Sequence[Tensor], *own: Tensor
) -> Tensor:
    """`own` are the leaves behind `s`."""
    costs = cost(s, rows, *tensors)
    if not isinstance(costs, Tensor) or not costs.is_floating_point():
        kind = costs.dtype if isinstance(costs, Tensor) else type(costs).__name__
        raise TypeError(f"cost must return a tensor of floats, not {kind}")
    if costs.shape != rows.shape:
        raise ValueError(
            f"cost returned shape {tuple(costs.shape)} for s of shape {tuple(s.shape)}; it must "
            f"return one cost for each row, of shape ({len(rows)},), as with reduction='none'"
        )
    if strangers := {*leaves_of([costs])} - {*own, *tensors}:
        raise ValueError(
            f"cost uses {_name_of(cost, strangers)}, which requires a gradient and would get none; "
            "pass it to similarity_loss after the keys and take it as an argument, or detach it"
        )
    return costs


class RowCheck:
    """Gives a stripe's last rows to the cost again: fewer, in other places, and in reverse.

    Make it before the cost sees the stripe. A cost that draws random numbers shows nothing.
    """

    def __init__(self, s: Tensor, rows: Tensor) -> None:
        self.first = max(len(s) - _CHECKED_ROWS, 1)
        self.s, self.rows = s[self.first :].flip(0), rows[self.first :].flip(0)
        self.random_state = RandomState.now(s.device)

    def fails(
        self, cost: Cost, tensors: Sequence[Tensor], costs: Tensor, low_precision: bool
    ) -> Tensor:
        """Whether they cost something else than they did among the stripe's `costs`."""
        if not len(self.s) or is_capturing(costs.device) or self.random_state.has_advanced():
            return costs.new_zeros((), dtype=torch.bool)
        with torch.no_grad():
            found, again = (
                checked_costs(cost, self.s.clone(), self.rows.clone(), tensors) for _ in range(2)
            )
        # The cost's own products may round differently on another number of rows.
        differs = is_beyond(found, costs[self.first :].flip(0), 0.1 if low_precision else 1e-3)
        return differs & (found == again).all()


def is_beyond(found: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    """Whether any cost is that far off, relative to itself and to the others. NaN is not."""
    sizes = expected.abs().nan_to_num(posinf=0)
    return (
        (found - expected).abs() > tolerance * (sizes + sizes.sum() / max(len(sizes), 1)) + 1e-6
    ).any()


def refuse_or_spoil(flag: Tensor, factor: Tensor, message: str) -> Tensor:
    """`factor`, unless the flag is set. A GPU then gives NaN, since an error would stall it."""
    if flag.is_cpu and flag:
        raise ValueError(message)
    return factor.masked_fill(flag, math.nan)


def _name_of(cost: Cost, leaves: set[Tensor]) -> str:
    for name, value in _visible(cost):
        if isinstance(value, Tensor) and leaves.intersection(leaves_of([value])):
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
