"""The gradient of a loss over a whole batch, in the memory of one chunk."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor, nn

from ..checks import check_choice, check_count, check_indices, check_margin
from .inputs import check_loss, check_model, count_rows, take_rows, unsynchronised, without_autocast
from .replay import ChunkedForward, State, rewound
from .thinning import thin_chunks, thin_rows


@torch.enable_grad()
def cached_backward(
    model: nn.Module,
    inputs: Any,
    loss_fn: Callable[[Tensor], Tensor],
    *,
    chunk_size: int,
    keep: float = 1.0,
    labels: Tensor | None = None,
    draw: str = "importance",
    generator: Generator | None = None,
) -> Tensor:
    """Adds the gradient of `loss_fn(model(inputs))` to `.grad`, and returns the loss, detached.

    The batch is embedded in chunks without a graph, the loss is taken over all of it, and then the
    rows with a gradient are embedded again and back-propagated, a chunk at a time. With dropout or
    batch normalisation the same chunks are replayed with the same masks, and running statistics
    move once. `DistributedDataParallel` averages the gradients once, after the last chunk.

    Args:
        model: maps n rows of `inputs` to a tensor with n rows.
        inputs: a tensor, or anything with `len(inputs)` and `inputs[rows]`, where `rows` is a 1-d
            int64 tensor on the CPU; or a tuple or dict of these, as the model's arguments.
        loss_fn: maps all the embeddings to a scalar.
        chunk_size: the most rows that the model is given at once.
        keep: below 1, only this share of the rows is back-propagated, weighted so that the
            gradient is right on average. Where chunks must be replayed, whole chunks are drawn.
        labels: lets the draw give each identity its share, if its rows are not neighbours already.
        draw: "importance" draws rows by the length of their gradient; "uniform" is the control.
        generator: a CPU generator for the draw.
    """
    check_model(model)
    count = count_rows(inputs)
    chunk_size = min(check_count("chunk_size", chunk_size), count)
    if not 0 < (keep := check_margin("keep", keep)) <= 1:
        raise ValueError(f"keep must be above 0 and at most 1, not {keep}")
    check_choice("draw", draw, ("importance", "uniform"))
    if labels is not None:
        check_indices("labels", labels, getattr(labels, "device", torch.device("cpu")))
        if len(labels) != count:
            raise ValueError(f"labels has {len(labels)} rows but inputs has {count}")

    forward = ChunkedForward(model, inputs, count, chunk_size)
    loss, grad = _loss_and_gradient(loss_fn, forward.embeddings)
    # Synchronised batch normalisation waits for every rank in every chunk.
    may_skip = not any(isinstance(m, nn.SyncBatchNorm) and m.training for m in model.modules())
    wanted = grad.any(1).cpu() | (not may_skip)
    would_skip = may_skip and (keep < 1 or not bool(wanted.all()))
    regroup = would_skip and forward.rows_are_independent()
    # A gradient that overflowed must reach the parameters, where a gradient scaler looks for it.
    if keep < 1 and may_skip and bool(grad.isfinite().all()):
        scores = grad.cpu().double().norm(dim=1) if draw == "importance" else torch.ones(count)
        if regroup:
            grad = thin_rows(grad, scores, keep, labels, generator)
        else:
            grad = thin_chunks(grad, scores, keep, chunk_size, generator)
        wanted = grad.any(1).cpu()

    if not wanted.any():
        wanted[0] = True  # one pass leaves zeros in `.grad`, and meets the other ranks
    passes: list[tuple[Tensor, State | None]]
    if regroup:
        passes = [(rows, None) for rows in wanted.nonzero()[:, 0].split(chunk_size)]
    else:
        chunks = zip(forward.chunks, forward.states, strict=True)
        passes = [(rows, state) for rows, state in chunks if not would_skip or wanted[rows].any()]
    _back_propagate(model, forward, passes, grad)
    return loss


def _loss_and_gradient(
    loss_fn: Callable[[Tensor], Tensor], embeddings: Tensor
) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient with one flat row per sample, in float32 at least."""
    leaf = embeddings.detach().requires_grad_()
    # Autocast may have kept weights that it cast without a graph.
    torch.clear_autocast_cache()
    loss = check_loss(loss_fn(leaf.clone()))  # the copy may be changed in place
    with without_autocast(leaf.device):
        loss.backward()
    grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
    wide = torch.promote_types(grad.dtype, torch.float32)
    return loss.detach(), grad.reshape(len(grad), -1).to(wide)


def _back_propagate(
    model: nn.Module,
    forward: ChunkedForward,
    passes: list[tuple[Tensor, State | None]],
    grad: Tensor,
) -> None:
    torch.clear_autocast_cache()
    for number, (rows, state) in enumerate(passes, start=1):
        with (
            contextlib.nullcontext() if number == len(passes) else unsynchronised(model),
            contextlib.nullcontext() if state is None else rewound(state),
        ):
            output = forward.embed(rows)
            if not forward.reproduces(output, rows, regrouped=state is None):
                raise RuntimeError(
                    "the same rows gave other embeddings the second time. Randomness in the model "
                    "or in indexing inputs must come from torch's default generators, and a row's "
                    "embedding must not depend on its place in the chunk"
                )
            with without_autocast(output.device):
                output.backward(take_rows(grad, rows).view_as(output).to(output.dtype))
