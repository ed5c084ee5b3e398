"""The gradient of a loss over a whole batch, in the memory of one chunk."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor, nn

from ..arguments.values import as_tensor, check_choice, check_count, check_indices, check_number
from ..torch_private import as_one_forward_pass
from .accumulation import Accumulation, backward
from .chunked import ChunkedForward
from .model_inputs import check_loss, check_model, count_rows, in_groups, run_model, take_rows
from .nested import Path
from .ranks import check_ranks
from .thinning import thin


@torch.enable_grad()
def cached_backward(
    model: nn.Module,
    inputs: Any,
    loss_fn: Callable[[Any], Tensor],
    *,
    chunk_size: int,
    group_size: int = 1,
    keep: float = 1.0,
    labels: Any = None,
    draw: str = "importance",
    generator: Generator | None = None,
) -> Tensor:
    """Adds the gradient of `loss_fn(model(inputs))` to `.grad`, and returns the loss, detached.

    It runs the model on each chunk in turn, keeps only the outputs, and takes the loss of them all.
    Then it runs each chunk again, with the same random numbers and buffers, and accumulates its
    gradient. So each chunk is the model's batch, with statistics of its own. A parameter's hooks
    run once, on the sum, and `DistributedDataParallel` averages once.

    A module's hooks see both runs, and also a trial of two or three samples, whose shapes show
    which tensors have the samples on their first axis. Those are joined, and one that is the same
    for every chunk, such as CLIP's scale, is passed on. It is an error for `loss_fn` to use any
    other part of the output, or a tensor that the model or a hook has stored.

    The default generators of torch, NumPy and Python are rewound, as are generators and numbers
    that are a module's attributes. Any other state that changes an output is an error.

    Args:
        model: maps any n rows of `inputs` to tensors with n rows, which may be nested.
        inputs: a tensor, or anything with `len(inputs)` and `inputs[rows]`, where `rows` is a 1-d
            int64 tensor on the CPU; or tuples and dicts of these, as the model's arguments. A dict
            is passed whole if the model needs one argument that no key names. Strings, numbers
            and None go to every chunk, so give one for each sample as a list, not a tuple.
        loss_fn: maps the output for all the rows to a scalar. It may use the model's parameters.
        chunk_size: the samples in a chunk.
        group_size: states that the longer inputs and outputs have so many neighbouring rows for
            each sample, as a query has several passages.
        keep: below 1, only this share of the rows is back-propagated, weighted so that the
            gradient is right on average. It states that no row's output depends on another row.
            Whole chunks are drawn if one is seen to, or if the model draws random numbers or uses
            batch statistics. If no more rows than that have a gradient, it is exact.
        labels: lets the draw give each identity its share, if its rows are not neighbours already.
        draw: "importance" draws rows by the length of their gradient; "uniform" is the control.
        generator: a CPU generator for the draw.
    """
    if torch.compiler.is_compiling():  # the loop over chunks is not to be traced
        options = {"chunk_size": chunk_size, "group_size": group_size, "keep": keep, "draw": draw}
        eager = torch.compiler.disable(cached_backward)
        return eager(model, inputs, loss_fn, labels=labels, generator=generator, **options)
    check_model(model)
    group_size = check_count("group_size", group_size)
    count = count_rows(in_groups(inputs, group_size))
    chunk_size = min(check_count("chunk_size", chunk_size), count)
    if not 0 < (keep := check_number("keep", keep)) <= 1:
        raise ValueError(f"keep must be above 0 and at most 1, not {keep}")
    check_choice("draw", draw, ("importance", "uniform"))
    if labels is not None:
        labels = as_tensor("labels", labels, torch.device("cpu"))
        check_indices("labels", labels, getattr(labels, "device", torch.device("cpu")))
        if len(labels) != count:
            raise ValueError(f"labels has {len(labels)} rows but inputs has {count}")
    chunks = torch.arange(count).split(chunk_size)
    check_ranks(model, len(chunks), keep)

    with as_one_forward_pass(model) as finish:
        if keep == 1 and len(chunks) == 1:
            whole = take_rows(in_groups(inputs, group_size), chunks[0])
            loss = check_loss(loss_fn(run_model(model, whole)))
            backward([finish(loss)])
            return loss.detach()

        with Accumulation(model) as accumulation:
            inputs = in_groups(accumulation.detached(inputs), group_size)
            forward = ChunkedForward(model, inputs, chunks, group_size)
            loss, grads = _loss_and_gradients(loss_fn, forward, accumulation)
            shared = {path: grads.pop(path) for path in forward.output.shared if path in grads}
            passes, run = list(enumerate(chunks)), forward.replay
            if keep < 1 and grads:
                size = None if forward.may_regroup() else chunk_size
                grads, wanted = thin(grads, keep, draw, size, labels, generator)
                passes = [(number, rows) for number, rows in passes if wanted[rows].any()]
                if size is None:
                    groups = wanted.nonzero()[:, 0].split(chunk_size)
                    passes, run = [(0, rows) for rows in groups], forward.regroup
            total = sum(len(rows) for _, rows in passes)
            for number, rows in passes:
                shares = {path: grad * (len(rows) / total) for path, grad in shared.items()}
                with forward.history.rewound(number):
                    _back_propagate(run(rows), take_rows(grads, rows) | shares, accumulation)
        backward([finish(accumulation.root(loss.device))])
    return loss


def _loss_and_gradients(
    loss_fn: Callable[[Any], Tensor], forward: ChunkedForward, accumulation: Accumulation
) -> tuple[Tensor, dict[Path, Tensor]]:
    """The loss, and its gradient at each of the output's tensors that it uses."""
    leaves = forward.output.tensors()
    torch.clear_autocast_cache()  # its cast weights belong to a chunk's graph
    loss = forward.stored.checked_loss(loss_fn, forward.output.nested(leaves))
    accumulation.add([loss])
    return loss.detach(), {
        path: leaf.grad for path, leaf in leaves.items() if leaf.grad is not None
    }


def _back_propagate(
    outputs: dict[Path, Tensor], grads: dict[Path, Tensor], accumulation: Accumulation
) -> None:
    if paths := [path for path in grads if outputs[path].requires_grad]:
        roots = [outputs[path] for path in paths]
        accumulation.add(roots, [grads[path].reshape(outputs[path].shape) for path in paths])
