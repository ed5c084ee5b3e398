"""One watched forward pass and one backward pass."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...options import check_backend
from ..inputs import (
    check_loss,
    check_model,
    count_rows,
    run_model,
    unsynchronised,
    without_autocast,
)
from ..replay import running_statistics_kept
from .calls import tensors_in
from .guesses import guesses_hold
from .layout import ChannelsLast
from .taps import Taps, whole_gradient
from .total import Total
from .tracker import Tracker, Trust
from .watcher import Watcher


@torch.enable_grad()
def per_sample_grad_norms(
    model: nn.Module, inputs: Any, loss_fn: Callable[[Any], Tensor], *, backend: str | None = None
) -> Tensor:
    """For each sample, the norm of its share of the gradient of `loss_fn(model(inputs))`.

    The shares add up to the gradient. A sample's share is what flows through its own rows of each
    layer, wherever the model has moved them. It takes one forward and one backward pass, and
    changes neither `.grad` nor running statistics.

    Args:
        model: its trainable parameters must belong to linear, convolution, embedding,
            normalisation, attention or recurrent layers, or be broadcast over the samples. Any
            other is an error that names it, as is a layer whose rows are no one sample's.
        inputs: a tensor with a row per sample, or a tuple or dict of them as the model's arguments.
        loss_fn: maps the model's output to a scalar.
        backend: "cpu", "triton" or "reference"; None picks the fastest.
    """
    check_backend(backend)
    if backend == "cuda":
        raise ValueError(
            "backend='cuda' does not do per-sample norms; use backend='triton' or None"
        )
    weights, samples = check_model(model), count_rows(inputs)
    torch.clear_autocast_cache()  # it may hold weights that were cast without a graph
    with _uncompiled(), running_statistics_kept(model), unsynchronised(model):
        if samples > 1:
            return _squares(model, inputs, loss_fn, weights, samples, backend).sqrt_()
        # With one sample, any axis of length 1 might be the samples'.
        loss = check_loss(loss_fn(run_model(model, inputs)))
        squares = Total(weights[0], samples, backend).squares
        with without_autocast(squares.device):
            for grad in whole_gradient(loss, weights):
                squares += grad.to(squares).square().sum()
        return squares.sqrt_()


def _squares(
    model: nn.Module,
    inputs: Any,
    loss_fn: Callable[[Any], Tensor],
    weights: list[nn.Parameter],
    samples: int,
    backend: str | None,
) -> Tensor:
    """A pass that made a wrong guess, or failed in another layout, is made again without."""
    trust, may_change_layout, random_state = Trust.MIXED, True, torch.get_rng_state()

    def attempt(tracker: Tracker, layout: ChannelsLast) -> Tensor | None:
        taps, total = Taps(model, weights, samples), Total(weights[0], samples, backend)
        with Watcher(tracker, taps, total.is_native, layout):
            output = run_model(model, inputs)
        if layout.was_used:
            layout.restore(results := tensors_in(output))
            if tracker.saw_hidden_code(results):
                raise RuntimeError("code out of sight may depend on the layout")
        if tracker.is_in_doubt and not guesses_hold(model, inputs, samples, trust):
            return None
        loss = check_loss(loss_fn(output))
        with without_autocast(total.squares.device):
            taps.backward(loss, total)
        return total.squares

    while True:
        tracker, layout = Tracker(inputs, samples, trust), ChannelsLast(may_change_layout)
        try:
            if (squares := attempt(tracker, layout)) is not None:
                return squares
            trust = Trust(tracker.trust_needed - 1)
        except RuntimeError:
            if not layout.was_used:
                raise
            may_change_layout = False
        finally:
            layout.restore_all()
        tracker.restore_inputs()
        torch.set_rng_state(random_state)


def _uncompiled() -> contextlib.AbstractContextManager[Any]:
    """A compiled graph would hide its layers. The compiler is slow to import, so it is not."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()
