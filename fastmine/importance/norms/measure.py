"""One tracked forward pass and one backward pass."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...arguments.options import check_backend
from ...backends.autocast import without_autocast
from ...torch_private import without_tensor_hooks
from ..model_inputs import check_loss, check_model, count_rows, run_model, unsynchronised
from ..nested import map_leaves
from ..ranks import sharded_modules
from ..replay import running_statistics_kept
from .grad_hooks import GradHooks
from .interceptor import Interceptor
from .propagation import tensors_in
from .total import Total
from .tracker import Tracker

# Their operators run on other tensor objects than the model's, so a write could go unseen.
UNTRACKED_DEVICES = ("lazy", "xla")


@torch.enable_grad()
def per_sample_grad_norms(
    model: nn.Module, inputs: Any, loss_fn: Callable[[Any], Tensor], *, backend: str | None = None
) -> Tensor:
    """For each sample, the norm of its share of the gradient of `loss_fn(model(inputs))`.

    The shares add up to the gradient. A sample's share is what flows through its own rows of each
    layer, wherever the model has moved them. It takes one forward and one backward pass, and
    changes neither `.grad` nor running statistics.

    The shares include the loss's reduction, and under batch statistics a sample's effect on the
    others. If a module is called twice, a sample's two gradients are added before the norm.

    Tied weights and non-reentrant checkpoints work, but not attention, recurrent layers or
    broadcast parameters inside a checkpoint. Also refused are complex layers, a parametrised
    weight, and a parameter used by `loss_fn`, an `autograd.Function` or TorchScript. Each sample's
    rows in a layer are padded to the most that any has, so a model that loops over its samples
    needs memory quadratic in the batch.

    Args:
        model: its trainable parameters must belong to linear, convolution, embedding,
            normalisation, attention or recurrent layers, or be broadcast over the samples. Any
            other is an error that names it, as is a layer whose rows are no one sample's.
        inputs: a tensor with a row per sample, or tuples and dicts of them, nested to any depth.
        loss_fn: maps the model's output to a scalar.
        backend: "cpu", "triton" or "reference"; None picks the fastest.
    """
    check_backend(backend)
    weights, samples = check_model(model), count_rows(inputs)
    if (device := weights[0].device.type) in UNTRACKED_DEVICES:
        raise ValueError(
            f"per_sample_grad_norms cannot follow the samples on the {device} device; "
            "move the model and its inputs to the CPU"
        )
    if sharded_modules(model):
        raise ValueError("per_sample_grad_norms needs whole parameters, which FSDP has sharded")
    total = Total(weights[0], samples, backend)
    inputs = map_leaves(lambda leaf: leaf, inputs)  # a model may add its results to a dict
    torch.clear_autocast_cache()  # it may hold weights that were cast without a graph
    with (
        torch.compiler.set_stance("force_eager"),  # a compiled graph would hide its layers
        running_statistics_kept(model),
        unsynchronised(model),
        without_tensor_hooks(weights),
        _refusing_nested_tensors(model),
    ):
        tracker, hooks = Tracker(inputs, samples), GradHooks(model, weights, total)
        with Interceptor(tracker, hooks), tracker:
            output = run_model(model, inputs)
        loss = check_loss(loss_fn(output))
        with without_autocast(total.squares.device):
            if samples > 1:
                hooks.backward(loss)
            else:
                for grad in torch.autograd.grad(loss, weights, allow_unused=True):
                    if grad is not None:
                        total.squares += grad.to_dense().abs().to(total.squares).square().sum()
    return total.squares.sqrt_()


def _refusing_nested_tensors(model: nn.Module) -> contextlib.ExitStack:
    """A frozen `TransformerEncoder` zeroes its padding, but not while its functions are watched."""

    def check(name: str, encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)) | kwargs
        first = encoder.layers[0]
        trains = any(t.requires_grad for t in (*tensors_in(given.values()), *first.parameters()))
        padded = given.get("src_key_padding_mask") is not None
        if padded and not (first.training or (trains and torch.is_grad_enabled())):
            raise ValueError(
                f"per_sample_grad_norms cannot follow the nested tensors of {name!r}, a frozen "
                "TransformerEncoder in eval mode. Build it with enable_nested_tensor=False"
            )

    hooks = contextlib.ExitStack()
    for name, layer in model.named_modules():
        if isinstance(layer, nn.TransformerEncoder) and layer.use_nested_tensor:
            hook = functools.partial(check, name)
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
    return hooks
