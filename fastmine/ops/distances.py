"""The distance matrix as a differentiable operation."""

from typing import Any

import torch
from torch import Tensor

from ..backends.protocol import Backend, Batch, Job, working_type
from .cosine import without_axis
from .dispatch import choose
from .first_order import first_order_only, without_graph
from .memory import plain
from .prepare import prepare
from .recording import is_traced, needs_autograd


def distance_matrix(batch: Batch, backend: str | None) -> Tensor:
    """d(i, j) for a checked batch, connected to autograd."""
    rows, refs = batch.rows, batch.refs
    apply = (
        _operator if is_traced() else _Distances.apply if needs_autograd(rows, refs) else _matrix
    )
    return apply(rows, refs, batch.metric, batch.normalize, backend)


def _blank_matrix(rows: Tensor, refs: Tensor | None, *_: Any) -> Tensor:
    refs = rows if refs is None else refs
    dtype = torch.promote_types(working_type(rows), working_type(refs))
    return rows.new_zeros((rows.shape[0], refs.shape[0]), dtype=dtype)


def _blank_gradients(matrix: Tensor, _: Tensor, ref_grad: bool, *arguments: Any) -> list[Tensor]:
    return [matrix.new_zeros(side.shape) for side in arguments[: 1 + ref_grad]]


def _matrix(
    rows: Tensor, refs: Tensor | None, metric: str, normalize: bool, backend: str | None
) -> Tensor:
    chosen, batch = _ready(rows, refs, metric, normalize, backend)
    return _blank_matrix(rows, refs) if batch.is_empty else chosen.distances(batch).to(rows.device)


def _matrix_gradients(
    matrix: Tensor,
    upstream: Tensor,
    ref_grad: bool,
    rows: Tensor,
    refs: Tensor | None,
    metric: str,
    normalize: bool,
    backend: str | None,
) -> list[Tensor]:
    if matrix.numel() == 0:
        return _blank_gradients(matrix, upstream, ref_grad, rows, refs)
    chosen, batch = _ready(rows, refs, metric, normalize, backend)
    matrix, upstream = (plain(part.to(batch.rows.device)) for part in (matrix, upstream))
    made = chosen.distances_gradient(batch, matrix, upstream, ref_grad)
    gradients = [gradient for gradient in made if gradient is not None]
    if batch.rows.shape[1] != rows.shape[1]:
        gradients = list(map(without_axis, gradients, (batch.rows, batch.references)))
    return [gradient.to(rows.device) for gradient in gradients]


def _ready(
    rows: Tensor, refs: Tensor | None, metric: Any, normalize: bool, name: str | None
) -> tuple[Backend, Batch]:
    batch = Batch(rows, refs, metric=metric, normalize=normalize)
    backend, device = choose(name, Job("distances", rows.device, batch))
    return backend, prepare(batch, device)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs[:2])
    ctx.options = inputs[2:]


def _backward(ctx: Any, upstream: Tensor, run: Any) -> tuple[Tensor | None, ...]:
    matrix, rows, refs = ctx.saved_tensors
    ref_grad = refs is not None and ctx.needs_input_grad[1]
    gradients = without_graph(run, matrix, upstream, ref_grad, rows, refs, *ctx.options)
    guarded = first_order_only(gradients, rows, refs, upstream)
    return *guarded, *[None] * (5 - len(guarded))


class _Distances(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        matrix = _matrix(*inputs)
        _save(ctx, inputs, matrix)
        return matrix

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, upstream, _matrix_gradients)


_operator = torch.library.custom_op("fastmine::distances", _matrix, mutates_args=())
_operator.register_fake(_blank_matrix)
_gradient_operator = torch.library.custom_op(
    "fastmine::distances_gradient", _matrix_gradients, mutates_args=()
)
_gradient_operator.register_fake(_blank_gradients)
_operator.register_autograd(
    lambda ctx, upstream: _backward(ctx, upstream, _gradient_operator), setup_context=_save
)
