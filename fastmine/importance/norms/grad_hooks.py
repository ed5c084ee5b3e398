"""Catches the gradients of the layers' outputs in the backward pass, and turns them into terms.

Before that, the graph is searched for any other path to a parameter, whose share would be missed.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ...torch_private import version_of
from .layers import Layer, TermMaker
from .owners import Rows
from .terms import Pullback, Term, by_sample, in_working_type
from .total import Total

_UNKNOWN_USE = (
    "has a parameter that reaches the loss other than through a linear, convolution, embedding, "
    "normalisation, attention or recurrent layer, or by being broadcast over the samples. "
    "Use it in one of those ways, outside TorchScript. In place of x @ W, use an nn.Linear"
)
# Every hook depends on this leaf. Asking for its gradient runs them all, and spares autograd the
# parameters' own gradients.
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class _Use(NamedTuple):
    """One use of some parameters."""

    layer: Layer
    rows: Rows
    makers: list[tuple[Any, TermMaker]]  # of the trainable parameters
    others: list[Any]  # the graph's nodes for the remaining arguments
    input_version: int


class GradHooks:
    def __init__(self, model: nn.Module, weights: list[nn.Parameter], total: Total) -> None:
        self._model, self._total, self._samples = model, total, len(total.squares)
        self._trainable = {id(weight): weight for weight in weights}
        self._obstacles: dict[int, str] = {}
        self._uses: Counter[int] = Counter()
        self._terms: dict[int, list[Term | None]] = {}

    def on_layer(self, output: Tensor, layer: Layer, rows: Rows, arguments: list[Tensor]) -> Tensor:
        """The output of a layer that was given those tensors, with a hook on it."""
        makers = [(weight, make) for weight, make in layer.makers if id(weight) in self._trainable]
        others = {id(tensor): tensor for tensor in arguments}
        # A tensor in two roles gets no hook, so that the search of the graph refuses it.
        if not makers or not output.requires_grad or len(others) < len(arguments):
            return output
        for weight, _ in makers:
            del others[id(weight)]
        nodes = [_node(tensor) for tensor in others.values() if tensor.requires_grad]
        use = _Use(layer, rows, makers, nodes, version_of(layer.inputs))
        return _Hook.apply(output, _ANCHOR, self, use)

    def on_shared(self, copies: Tensor, source: Tensor, rows: Rows) -> Tensor:
        """`copies` with a hook on it. `source` is either one of its slices, or all of them."""
        nodes = list(_graph(source))
        leaves = (id(getattr(node, "variable", None)) for node in nodes)
        weights = [self._trainable[leaf] for leaf in leaves if leaf in self._trainable]
        if not weights or any(_use_of(node) for node in nodes):
            return copies

        def maker(weight: Tensor) -> TermMaker:
            if source.numel() == copies.numel():
                owners = torch.tensor(rows.as_owners(copies.dim(), self._samples))
                return lambda _, grad: Pullback(source, weight, grad.movedim(0, rows.axis), owners)
            if weight is source:
                return lambda _, grad: grad.reshape(len(grad), -1)
            return lambda _, grad: Pullback(source, weight, grad.reshape(-1, *source.shape))

        # These terms need no input, so the anchor stands in for one.
        use = _Use(Layer(_ANCHOR, 0, []), rows, [(w, maker(w)) for w in weights], [], 0)
        return _Hook.apply(copies, _ANCHOR, self, use)

    def note_obstacle(self, tensors: Iterable[Tensor], reason: str) -> None:
        """Keeps the reason, in case one of these is a parameter that reaches the loss unhooked."""
        self._obstacles.update({id(tensor): reason for tensor in tensors})

    def refuse_hidden_use(self, tensors: Iterable[Tensor], func: Any) -> None:
        """Inside `autograd.Function.forward`, a use of a parameter leaves no trace in the graph."""
        for tensor in tensors:
            if id(tensor) in self._trainable and func.__name__ != "__get__":
                self._refuse(
                    tensor,
                    "uses a parameter inside an autograd.Function, as a reentrant checkpoint does. "
                    "Pass use_reentrant=False to a checkpoint",
                )

    def backward(self, loss: Tensor) -> None:
        for node in _graph(loss):
            if use := _use_of(node):
                self._uses.update(id(weight) for weight, _ in use.makers)
            elif id(leaf := getattr(node, "variable", node)) in self._trainable:
                self._refuse(leaf, self._obstacles.get(id(leaf), _UNKNOWN_USE))
        if self._uses:
            torch.autograd.grad(loss, _ANCHOR, allow_unused=True)

    def receive(self, use: _Use, grad: Tensor) -> None:
        """Gives a parameter's terms to the total, as soon as all its uses have been heard from."""
        layer, rows, first = use.layer, use.rows, use.makers[0][0]
        if not self._uses:
            self._refuse(first, "is differentiated inside the model or loss_fn. Do that apart")
        if version_of(layer.inputs) != use.input_version:
            self._refuse(first, "had its input changed in place after it ran. Change a copy")
        grad, inputs = in_working_type(grad), layer.inputs
        if layer.makers:
            inputs = inputs.to(grad.dtype) if inputs.is_floating_point() else inputs
            inputs = inputs.movedim(rows.axis, 0) if rows.axis else inputs
        grad = grad.movedim(rows.axis, 0) if rows.axis else grad
        empty = not grad.numel() or (layer.makers and not inputs.numel())
        if layer.kernel and not empty and rows.owners is None and first is layer.makers[0][0]:
            unshared = all(self._uses[id(weight)] == 1 for weight, _ in use.makers)
            if unshared and self._total.add_layer(layer, inputs, grad, len(use.makers) > 1):
                return
        for weight, make in use.makers:
            terms = self._terms.setdefault(id(weight), [])
            terms.append(
                None if empty else by_sample(make(inputs, grad), rows.owners, self._samples)
            )
            if len(terms) == self._uses[id(weight)]:
                present = [term for term in self._terms.pop(id(weight)) if term is not None]
                if present and not self._total.add_terms(weight, present):
                    self._refuse(
                        weight, "shares a parameter with another kind of layer. Untie them"
                    )

    def _refuse(self, weight: Tensor, reason: str) -> NoReturn:
        name = next(name for name, other in self._model.named_parameters() if other is weight)
        path = name.rpartition(".")[0]
        kind = type(dict(self._model.named_modules())[path]).__name__
        layer = f"layer {path!r}" if path else "the model"
        raise ValueError(
            f"per_sample_grad_norms cannot handle {name!r}: {layer} ({kind}) {reason}. Or freeze "
            "the parameter with requires_grad_(False), to get the norm over the others"
        )


class _Hook(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, anchor: Tensor, hooks: GradHooks, use: _Use) -> Tensor:
        ctx.hooks, ctx.use = hooks, use
        # This is no copy, and as it is no view either, an in-place activation may follow.
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        use, ctx.use = ctx.use, None  # frees the layer's input
        ctx.hooks.receive(use, grad)
        return grad, None, None, None


def in_checkpoint() -> bool:
    """A checkpoint runs its layers again without the hooks, and needs the same tensors saved."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("they are in use"):
            return False
    except RuntimeError:  # torch documents this error for hooks that are already installed
        return True


def _node(tensor: Tensor) -> Any:
    return tensor.grad_fn or get_gradient_edge(tensor).node


def _use_of(node: Any) -> _Use | None:
    return use if isinstance(use := getattr(node, "use", None), _Use) else None


def _graph(result: Tensor) -> Iterator[Any]:
    """The nodes that lead to a result, without the paths that a hook accounts for."""
    pending, seen = [_node(result)], {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            use = _use_of(node)
            pending += use.others if use else [following for following, _ in node.next_functions]
