"""Catches the gradients of the layers' outputs on the way back, and turns them into terms.

Before that the graph is searched for any other path to a parameter, which would be missed.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ...backends.protocol import working_type
from ...ops.memory import readable
from .layers import Layer, TermMaker
from .rows import Rows
from .terms import Pullback, Term, by_sample
from .total import Total

_UNKNOWN_USE = (
    "has a parameter that reaches the loss other than through a linear, convolution, embedding, "
    "normalisation, attention or recurrent layer, or by being broadcast over the samples"
)
# Asking for this leaf's gradient runs every tap, and no parameter's gradient.
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class Taps:
    def __init__(self, model: nn.Module, weights: list[nn.Parameter], samples: int) -> None:
        self._model, self.samples = model, samples
        self._trainable = {id(weight): weight for weight in weights}
        self._refusals: dict[int, str] = {}
        self._uses: Counter[int] = Counter()
        self._terms: dict[int, list[Term | None]] = {}

    def has_parameters(self, layer: Layer) -> bool:
        return any(id(weight) in self._trainable for weight, _ in layer.makers)

    def on_layer(self, output: Tensor, layer: Layer, rows: Rows, arguments: list[Tensor]) -> Tensor:
        """Stands in for the output of a layer that was given those tensors."""
        tapped = [(weight, make) for weight, make in layer.makers if id(weight) in self._trainable]
        if not tapped or not output.requires_grad:
            return output
        untapped = {id(tensor): tensor for tensor in arguments}
        if len(untapped) < len(arguments):  # one tensor in two roles, left for the search to find
            return output
        for weight, _ in tapped:
            del untapped[id(weight)]
        others = [_node(tensor) for tensor in untapped.values() if tensor.requires_grad]
        return _Tap.apply(output, _ANCHOR, _Use(self, layer, rows, tapped, others))

    def on_broadcast(self, copies: Tensor, source: Tensor, rows: Rows) -> Tensor:
        """Stands in for a copy of `source` in each of the rows."""

        def maker(weight: Tensor) -> TermMaker:
            if weight is source:
                return lambda _, grad: grad.reshape(len(grad), -1)
            return lambda _, grad: Pullback(source, weight, grad.reshape(-1, *source.shape))

        leaves = (id(getattr(node, "variable", node)) for node in _graph(source))
        weights = [self._trainable[leaf] for leaf in leaves if leaf in self._trainable]
        if not weights or any(hasattr(node, "use") for node in _graph(source)):
            return copies
        tapped = [(weight, maker(weight)) for weight in weights]
        return _Tap.apply(copies, _ANCHOR, _Use(self, Layer(copies, 0, []), rows, tapped, []))

    def cannot_tap(self, tensors: Iterable[Tensor], reason: str) -> None:
        """Keeps the reason, in case one of these is a parameter that reaches the loss."""
        self._refusals.update({id(tensor): reason for tensor in tensors})

    def backward(self, loss: Tensor, total: Total) -> None:
        """Gives each parameter's terms to `total`, as soon as they are all there."""
        self._total = total
        for node in _graph(loss):
            if isinstance(use := getattr(node, "use", None), _Use):
                self._uses.update(id(weight) for weight, _ in use.tapped)
            elif id(leaf := getattr(node, "variable", node)) in self._trainable:
                self.refuse(leaf, self._refusals.get(id(leaf), _UNKNOWN_USE))
        if self._uses:
            torch.autograd.grad(loss, _ANCHOR, allow_unused=True)

    def receive(self, use: "_Use", inputs: Tensor, grad: Tensor) -> None:
        tapped, owners = use.tapped, use.rows.owners
        if not self._uses:
            self.refuse(tapped[0][0], "is differentiated inside the model or loss_fn")
        if not (empty := not grad.numel() * inputs.numel()) and owners is None:
            has_weight = use.layer.whole and tapped[0][0] is use.layer.makers[0][0]
            unshared = all(self._uses[id(weight)] == 1 for weight, _ in tapped)
            if (
                has_weight
                and unshared
                and self._total.add_layer(use.layer, inputs, grad, len(tapped) > 1)
            ):
                return
        for weight, make in tapped:
            terms = self._terms.setdefault(id(weight), [])
            terms.append(None if empty else by_sample(make(inputs, grad), owners, self.samples))
            if len(terms) == self._uses[id(weight)]:
                present = [term for term in self._terms.pop(id(weight)) if term is not None]
                if present and not self._total.add_terms(weight, present):
                    self.refuse(weight, "shares a parameter with a layer of another kind")

    def refuse(self, weight: Tensor, reason: str) -> NoReturn:
        name = next(name for name, other in self._model.named_parameters() if other is weight)
        path = name.rpartition(".")[0]
        layer = f"layer {path!r}" if path else "the model"
        raise ValueError(
            f"per_sample_grad_norms cannot handle {name!r}: {layer} "
            f"({type(self._model.get_submodule(path)).__name__}) {reason}. "
            "Freeze it with requires_grad_(False) to get the norm over the other parameters"
        )


def whole_gradient(loss: Tensor, weights: Iterable[Tensor]) -> list[Tensor]:
    """The gradients of those weights that reach the loss."""
    nodes = {id(getattr(node, "variable", node)) for node in _graph(loss)}
    reached = [weight for weight in weights if id(weight) in nodes]
    grads = torch.autograd.grad(loss, reached, materialize_grads=True) if reached else ()
    return [grad.to_dense() for grad in grads]


def _node(tensor: Tensor) -> Any:
    return tensor.grad_fn or get_gradient_edge(tensor).node


def _graph(result: Tensor) -> Iterator[Any]:
    """The nodes that lead to a result, without the paths that a tap stands in for."""
    pending, seen = [_node(result)], {None}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if type(node).__name__ == "CheckpointFunctionBackward":
            raise ValueError(
                "per_sample_grad_norms cannot see the layers inside a reentrant checkpoint; "
                "pass use_reentrant=False to it"
            )
        yield node
        if isinstance(use := getattr(node, "use", None), _Use):
            pending += use.others
        else:
            pending += [following for following, _ in node.next_functions]


class _Use:
    """One use of some parameters. `others` are the graph's nodes for the untapped arguments."""

    def __init__(
        self,
        taps: Taps,
        layer: Layer,
        rows: Rows,
        tapped: list[tuple[Any, TermMaker]],
        others: list[Any],
    ) -> None:
        self.taps, self.rows, self.tapped, self.others = taps, rows, tapped, others
        self.layer, self.version = layer, layer.inputs._version

    def deliver(self, grad: Tensor) -> None:
        inputs, taps = self.layer.inputs, self.taps
        if inputs._version != self.version:
            taps.refuse(self.tapped[0][0], "had its input changed in place after it ran")
        if grad.dtype is not (dtype := working_type(grad)):
            grad = grad.to(dtype)
        if inputs.dtype is not dtype and inputs.is_floating_point():
            inputs = inputs.to(dtype)
        inputs, grad = readable(inputs), readable(grad)
        if axis := self.rows.axis:
            inputs, grad = inputs.movedim(axis, 0), grad.movedim(axis, 0)
        taps.receive(self, inputs, grad)


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, anchor: Tensor, use: _Use) -> Tensor:
        ctx.use = use
        return output.detach()  # not a view, so an in-place activation may follow, and not a copy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        use, ctx.use = ctx.use, None
        use.deliver(grad)
        return grad, None, None
