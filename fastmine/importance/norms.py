"""The length of each sample's contribution to the parameters' gradient."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.protocol import working_type
from ..ops.dispatch import resolve
from ..options import check_backend
from .inputs import check_loss, check_model, count_rows, run_model
from .kernels import kernels
from .layout import in_fastest_layout
from .replay import running_statistics_kept
from .taps import Taps
from .terms import Term, squared_norms


@torch.enable_grad()
def per_sample_grad_norms(
    model: nn.Module, inputs: Any, loss_fn: Callable[[Any], Tensor], *, backend: str | None = None
) -> Tensor:
    """For each sample, the norm of its share of the gradient of `loss_fn(model(inputs))`.

    The shares add up to the gradient. A sample's share is what flows through its own row of each
    layer, so every layer's input must have the samples on its first axis. It takes one forward and
    one backward pass, and changes neither `.grad` nor running statistics.

    Args:
        model: its trainable parameters must belong to linear, convolution, embedding or
            normalisation layers. Any other is an error that names it.
        inputs: a tensor with a row per sample, or a tuple or dict of them as the model's arguments.
        loss_fn: maps the model's output to a scalar.
        backend: "cpu", "triton" or "reference"; None picks the fastest.
    """
    check_backend(backend)
    if backend == "cuda":
        raise ValueError(
            "backend='cuda' does not do per-sample norms; use backend='triton' or None"
        )
    check_model(model)
    samples, inputs = count_rows(inputs), in_fastest_layout(model, inputs)
    first = next(weight for weight in model.parameters() if weight.requires_grad)
    taps = Taps(model, inputs, samples, native=resolve(backend, first.device) == "cpu")
    total = first.new_zeros(samples, dtype=working_type(first))

    def add(weight: Tensor, terms: list[Term]) -> None:
        squares = squared_norms(terms, kernels(resolve(backend, weight.device)))
        if squares is None:
            taps.refuse(weight, "shares a parameter with a layer of another kind")
        total.add_(squares.to(total.device))

    torch.clear_autocast_cache()  # it may hold weights that were cast without a graph
    no_sync = getattr(model, "no_sync", contextlib.nullcontext)
    with running_statistics_kept(model), _uncompiled():
        with taps, no_sync():
            output = run_model(model, inputs)
        loss = check_loss(loss_fn(output))
        with torch.autocast(first.device.type, enabled=False):
            taps.backward(loss, add)
        taps.check_sample_axes()
    return total.sqrt_()


def _uncompiled() -> contextlib.AbstractContextManager[Any]:
    """A compiled graph would hide its layers. The compiler is slow to import, so it is not."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()
