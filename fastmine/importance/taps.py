"""Catches each layer's input on the way forward, and its output's gradient on the way back.

Layers are recognised by the torch function that they call, so subclasses and functional code work.
Afterwards the graph is searched for any other path to a parameter, which would be missed.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from ..backends.protocol import working_type
from ..ops.memory import readable
from .fast_linear import linear
from .layers import RULES, TermMaker, UnsupportedCall
from .sample_axis import following_the_samples, is_in_doubt, reorders
from .terms import Term

_UNKNOWN_USE = (
    "has a parameter that reaches the loss other than as the weight or bias of a linear, "
    "convolution, embedding or normalisation layer"
)


class Taps(TorchFunctionMode):
    """While this is entered, the model's layers are tapped; `backward` then yields their terms."""

    def __init__(self, model: nn.Module, inputs: Any, samples: int, native: bool) -> None:
        super().__init__()
        self._model, self._inputs, self._samples, self._native = model, inputs, samples, native
        self._doubted: dict[int, Any] = {}
        self._reordered = False
        self._trainable = {id(weight) for weight in model.parameters() if weight.requires_grad}
        self._refusals: dict[int, str] = {}
        # Asking for this leaf's gradient runs every tap, and no parameter's gradient.
        self._anchor = torch.empty(0, requires_grad=True)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        output = (linear if self._native and func is F.linear else func)(*args, **kwargs)
        self._reordered |= reorders(func, args, kwargs, output, self._samples)
        if func not in RULES or not (output.requires_grad and output.is_floating_point()):
            return output
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        try:
            inputs, makers = RULES[func](*args, **kwargs)
            if inputs.shape[:1] != (self._samples,):
                raise UnsupportedCall(
                    f"was given shape {tuple(inputs.shape)}, but its first axis must be "
                    f"the {self._samples} samples"
                )
            if self._reordered:
                raise UnsupportedCall("runs after the model has put the samples in another order")
        except UnsupportedCall as refusal:
            self._refusals.update({id(tensor): str(refusal) for tensor in tensors})
            return output
        tapped = [(weight, make) for weight, make in makers if id(weight) in self._trainable]
        if not tapped:
            return output
        if is_in_doubt(func, inputs, self._inputs):
            self._doubted.update({id(weight): weight for weight, _ in tapped})
        for weight, _ in tapped:
            del tensors[[id(tensor) for tensor in tensors].index(id(weight))]
        others = [get_gradient_edge(tensor).node for tensor in tensors if tensor.requires_grad]
        return _Tap.apply(output, self._anchor, _Call(self, inputs, tapped, others))

    def backward(self, loss: Tensor, finish: Callable[[Tensor, list[Term]], None]) -> None:
        """Calls finish(parameter, terms) for each parameter, as soon as it has all its terms."""
        self._awaited, self._finish = self._count_uses(loss), finish
        self._terms: dict[int, list[Term]] = {}
        if self._awaited:
            torch.autograd.grad(loss, self._anchor, allow_unused=True)

    def check_sample_axes(self) -> None:
        """After `backward`: where shapes left a doubt, runs the model on two or three rows."""
        doubted = [weight for key, weight in self._doubted.items() if key in self._awaited]
        if not doubted:
            return
        reason = f"has a first axis of length {self._samples} that"
        try:
            following = following_the_samples(self._model, self._inputs, self._samples)
        except Exception as error:
            self.refuse(
                doubted[0],
                f"{reason} may not be the samples, and the model failed on a batch of another "
                f"size ({error}); give it whatever has a row per sample through inputs",
            )
        for weight in doubted:
            if id(weight) not in following:
                self.refuse(weight, f"{reason} does not follow the number of samples")

    def receive(self, weight: Tensor, term: Term | None) -> None:
        terms = self._terms.setdefault(id(weight), [])
        if term is not None:
            terms.append(term)
        self._awaited[id(weight)] -= 1
        if self._awaited[id(weight)] == 0 and self._terms.pop(id(weight)):
            self._finish(weight, terms)

    def refuse(self, weight: Tensor, reason: str) -> NoReturn:
        name = next(name for name, other in self._model.named_parameters() if other is weight)
        path = name.rpartition(".")[0]
        layer = f"layer {path!r}" if path else "the model"
        raise ValueError(
            f"per_sample_grad_norms cannot handle {name!r}: {layer} "
            f"({type(self._model.get_submodule(path)).__name__}) {reason}. "
            "Freeze it with requires_grad_(False) to get the norm over the other parameters"
        )

    def _count_uses(self, loss: Tensor) -> Counter[int]:
        uses: Counter[int] = Counter()
        pending: list[Any] = [get_gradient_edge(loss).node]
        seen = {None}
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            if isinstance(call := getattr(node, "call", None), _Call):
                uses.update(id(weight) for weight, _ in call.tapped)
                pending += call.others
            elif id(leaf := getattr(node, "variable", node)) in self._trainable:
                self.refuse(leaf, self._refusals.get(id(leaf), _UNKNOWN_USE))
            elif type(node).__name__ == "CheckpointFunctionBackward":
                raise ValueError(
                    "per_sample_grad_norms cannot see the layers inside a reentrant checkpoint; "
                    "pass use_reentrant=False to it"
                )
            else:
                pending += [following for following, _ in node.next_functions]
        return uses


class _Call:
    """One call of a layer. `others` are the graph's nodes for its untapped arguments."""

    def __init__(
        self, taps: Taps, inputs: Tensor, tapped: list[tuple[Any, TermMaker]], others: list[Any]
    ) -> None:
        self.taps, self.tapped, self.others = taps, tapped, others
        self.inputs, self.version = inputs, inputs._version

    def deliver(self, grad: Tensor) -> None:
        inputs = self.inputs
        if inputs._version != self.version:
            self.taps.refuse(self.tapped[0][0], "had its input changed in place after it ran")
        dtype = working_type(grad)
        inputs = readable(inputs.to(dtype) if inputs.is_floating_point() else inputs)
        grad = readable(grad.to(dtype))
        for weight, make in self.tapped:
            self.taps.receive(weight, make(inputs, grad) if grad.numel() * inputs.numel() else None)


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, anchor: Tensor, call: _Call) -> Tensor:
        ctx.call = call
        return output.detach()  # not a view, so an in-place activation may follow, and not a copy

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        call, ctx.call = ctx.call, None
        call.deliver(grad)
        return grad, None, None
