"""The gradient of a loss over a whole batch, in the memory of one chunk."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor, nn

from ..arguments.values import as_tensor, check_choice, check_count, check_indices, check_number
from ..torch_private import as_one_forward_pass
from .chunked import ChunkedForward
from .gradient_sums import GradientSums
from .model_inputs import (
    check_loss,
    check_model,
    count_rows,
    run_model,
    take_rows,
    without_autocast,
)
from .nested import Path
from .thinning import thin

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@torch.enable_grad()
def cached_backward(
    model: nn.Module,
    inputs: Any,
    loss_fn: Callable[[Any], Tensor],
    *,
    chunk_size: int,
    keep: float = 1.0,
    labels: Any = None,
    draw: str = "importance",
    generator: Generator | None = None,
) -> Tensor:
    """Adds the gradient of `loss_fn(model(inputs))` to `.grad`, and returns the loss, detached.

    The gradient is that of running the model on each chunk in turn and joining the outputs. The
    chunks' activations are not kept: the backward pass makes them again, a chunk at a time, with
    the same random numbers and buffers. Running statistics move once per chunk. The model's hooks
    run twice, but a parameter's once, and `DistributedDataParallel` averages once.

    The default generators of torch, NumPy and Python are rewound, as are generators and numbers
    that are a module's attributes. Any other state that changes an output is an error.

    Outputs are joined along their first axis, so one of shape (T, B, D) with T = `chunk_size` is
    misread. It is an error for `loss_fn` to use a parameter, or another part of the output that
    differs between chunks. It may add an auxiliary loss that the model leaves on itself; if each
    call overwrites that, it is the last chunk's.

    Args:
        model: maps n rows of `inputs` to tensors with n rows, which may be nested.
        inputs: a tensor, or anything with `len(inputs)` and `inputs[rows]`, where `rows` is a 1-d
            int64 tensor on the CPU; or tuples and dicts of these, as the model's arguments. A dict
            is passed whole if the model needs one argument that no key names. Strings, numbers
            and None go to every chunk, so give one for each sample as a list, not a tuple.
        loss_fn: maps the output for all the rows to a scalar.
        chunk_size: the most rows that the model is given at once.
        keep: below 1, only this share of the rows is back-propagated, weighted so that the
            gradient is right on average. It states that no row's output depends on another row.
            Whole chunks are drawn if the model draws random numbers or uses batch statistics, and
            `SyncBatchNorm` is refused. If no more rows than that have a gradient, it is exact.
        labels: lets the draw give each identity its share, if its rows are not neighbours already.
        draw: "importance" draws rows by the length of their gradient; "uniform" is the control.
        generator: a CPU generator for the draw.
    """
    check_model(model)
    count = count_rows(inputs)
    chunk_size = min(check_count("chunk_size", chunk_size), count)
    if not 0 < (keep := check_number("keep", keep)) <= 1:
        raise ValueError(f"keep must be above 0 and at most 1, not {keep}")
    check_choice("draw", draw, ("importance", "uniform"))
    if labels is not None:
        labels = as_tensor("labels", labels, torch.device("cpu"))
        check_indices("labels", labels, getattr(labels, "device", torch.device("cpu")))
        if len(labels) != count:
            raise ValueError(f"labels has {len(labels)} rows but inputs has {count}")
    if keep < 1 and any(isinstance(m, nn.SyncBatchNorm) and m.training for m in model.modules()):
        raise ValueError("keep must be 1 with SyncBatchNorm, which joins the rows of all ranks")

    chunks = torch.arange(count).split(chunk_size)
    sums = GradientSums()
    with as_one_forward_pass(model) as finish:
        if keep == 1 and len(chunks) == 1:
            loss = check_loss(loss_fn(run_model(model, take_rows(inputs, chunks[0]))))
            _backward(finish(loss))
            return loss.detach()
        with sums.in_place_of(model, inputs) as inputs:
            forward = ChunkedForward(model, inputs, chunks)
            loss, grads = _loss_and_gradients(loss_fn, forward)
            passes, run = list(enumerate(chunks)), forward.replay
            if keep < 1 and grads:
                regroup = not (forward.history.changed or _has_batch_statistics(model))
                size = None if regroup else chunk_size
                grads, wanted = thin(grads, keep, draw, size, labels, generator)
                passes = [(number, rows) for number, rows in passes if wanted[rows].any()]
                if regroup:
                    groups = wanted.nonzero()[:, 0].split(chunk_size)
                    passes, run = [(0, rows) for rows in groups], forward.regroup
            for number, rows in passes:
                with forward.history.rewound(number):
                    _back_propagate(run(rows), take_rows(grads, rows))
        _backward(finish(sums.root(loss.device)))
    return loss


def _loss_and_gradients(
    loss_fn: Callable[[Any], Tensor], forward: ChunkedForward
) -> tuple[Tensor, dict[Path, Tensor]]:
    """The loss, and its gradient at each of the output's tensors that it uses."""
    tensors = forward.output.differentiable()
    leaves = {path: tensor.detach().requires_grad_() for path, tensor in tensors.items()}
    copies = {path: leaf.clone() for path, leaf in leaves.items()}  # they may be changed in place
    loss = check_loss(loss_fn(forward.output.nested(copies)))
    _backward(loss)
    return loss.detach(), {
        path: leaf.grad for path, leaf in leaves.items() if leaf.grad is not None
    }


def _has_batch_statistics(model: nn.Module) -> bool:
    layers = [module for module in model.modules() if isinstance(module, _BATCH_NORMS)]
    return any(layer.training or layer.running_mean is None for layer in layers)


def _back_propagate(outputs: dict[Path, Tensor], grads: dict[Path, Tensor]) -> None:
    if paths := [path for path in grads if outputs[path].requires_grad]:
        with without_autocast(outputs[paths[0]].device):
            torch.autograd.backward([outputs[p] for p in paths], [grads[p] for p in paths])


def _backward(scalar: Tensor) -> None:
    with without_autocast(scalar.device):
        scalar.backward()
