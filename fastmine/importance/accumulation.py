"""Gradient accumulation, in which whatever needs a whole gradient waits for the sum."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.autocast import without_autocast
from ..ops.graph import leaves_of
from ..torch_private import has_gradient_hooks, without_tensor_hooks
from .nested import map_leaves
from .ranks import averaged_parameters, sharded_modules


class Accumulation(contextlib.ExitStack):
    """In this block, backward passes add to `.grad` as usual. Three things wait for `root`.

    They are a tensor's hooks, the graph that made the inputs, and `DistributedDataParallel`.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self._inputs: dict[Tensor, Tensor] = {}
        self._sums: dict[Tensor, Tensor | None] = {}

    def __enter__(self) -> "Accumulation":
        # A reentrant checkpoint keeps its parameters out of the graph that `add` searches.
        self._postpone_hooks(self._model.parameters())
        return self

    def detached(self, inputs: Any) -> Any:
        def detach(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                return self._inputs.setdefault(leaf, leaf.detach().requires_grad_())
            return leaf

        return map_leaves(detach, inputs)

    def add(self, roots: Sequence[Tensor], grads: Sequence[Tensor] | None = None) -> None:
        self._postpone_hooks(leaves_of(roots))
        backward(roots, grads)

    def root(self, device: torch.device) -> Tensor:
        """After the block, a scalar whose backward pass gives them their sums."""
        sums = {tensor: total for tensor, total in self._sums.items() if total is not None}
        for tensor, detached in self._inputs.items():
            if detached.grad is not None:
                sums[tensor] = sums[tensor] + detached.grad if tensor in sums else detached.grad
        # A pass that brings a parameter no gradient still has its `.grad` averaged.
        averaged = {w: None for w in averaged_parameters(self._model) if w not in self._sums}
        given = averaged | sums
        zero = torch.zeros((), device=device, requires_grad=True)
        return _WithGradients.apply(list(given.values()), zero, *given)

    def _postpone_hooks(self, leaves: Iterable[Tensor]) -> None:
        for leaf in filter(has_gradient_hooks, leaves):
            if sharded_modules(self._model):
                names = (name for name, weight in self._model.named_parameters() if weight is leaf)
                raise ValueError(
                    f"{next(names, 'a tensor')} has a gradient hook, which under FSDP would run "
                    "once for each chunk. Remove it, and change .grad after cached_backward"
                )
            self.enter_context(self._summed_apart(leaf))

    @contextlib.contextmanager
    def _summed_apart(self, leaf: Tensor) -> Iterator[None]:
        earlier, leaf.grad = leaf.grad, None
        try:
            with without_tensor_hooks([leaf]):
                yield
        finally:
            self._sums[leaf], leaf.grad = leaf.grad, earlier


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grads: list[Tensor | None], zero: Tensor, *tensors: Tensor) -> Tensor:
        ctx.grads = grads
        return zero.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.grads


def backward(roots: Sequence[Tensor], grads: Sequence[Tensor] | None = None) -> None:
    """As after the `autocast` block. A checkpoint would find weights cast without a graph."""
    torch.clear_autocast_cache()
    with without_autocast(roots[0].device):
        torch.autograd.backward(roots, grads)
