"""The autograd graph behind some tensors."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor


def graph_of(roots: Iterable[Tensor]) -> Iterator[Any]:
    """The nodes that lead to these tensors."""
    pending: list[Any] = [root.grad_fn for root in roots]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]


def leaves_of(roots: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that a backward pass from these would give a gradient."""
    ends = [node.variable for node in graph_of(roots) if hasattr(node, "variable")]
    return [*ends, *(root for root in roots if root.is_leaf and root.requires_grad)]
