"""The CUDA C++ back end: batch-hard and classifier scores, where launching costs more than working.

The kernels are in csrc/cuda. They run on torch's current stream, in memory from its allocator.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .codes import METRICS, REDUCTIONS, STORAGES
from .protocol import (
    TOTALS,
    Batch,
    LossResult,
    PairRule,
    Pick,
    Progress,
    Reduction,
    Rule,
    TripletRule,
    working_type,
)

# `backend=None` takes these kernels for batches of up to this many B²·D multiplications. It is the
# crossover that `make gpu-check` reports, and 0 until they have passed that check on a GPU.
CROSSOVER = 0

_HARDEST = Pick(farthest=True), Pick(farthest=False)
_LARGEST_SIDE = 2**24


@functools.cache
def _kernels() -> Any:
    return importlib.import_module("fastmine._native.cuda")


def absence() -> str | None:
    """Why the kernels cannot run in this process, or None if they can."""
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "torch sees no NVIDIA GPU"
    try:
        _kernels().require_driver()
    except ModuleNotFoundError:
        return "fastmine was built without its CUDA kernels; reinstall it with nvcc on the PATH"
    except (ImportError, RuntimeError) as error:
        return f"fastmine's CUDA kernels cannot start ({error})"
    return None


@functools.cache
def _device_lack(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"tensors on {device}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "GPUs of compute capability below 8.0"
    return None


def lack(batch: Batch, operation: str | Rule) -> str | None:
    """What the operation needs and these kernels do not do, or None."""
    if isinstance(operation, PairRule):
        return "pair losses"
    if batch.listed is not None:
        return "listed triplets"
    if isinstance(operation, TripletRule):
        if operation.mining != "hard":
            return "mining other than 'hard'"
        if operation.swap:
            return "swap"
    elif operation != "extremes":
        return {"list_triplets": "mining other than 'hard'", "nearest": "neighbour search"}.get(
            operation, operation
        )
    if batch.refs is not None:
        return "references"
    if batch.labels is None or batch.labels.dim() != 1:
        return "anything but one label per row"
    if batch.metric == "dot":
        return "dot products"
    if max(batch.rows.shape) > _LARGEST_SIDE:
        return f"more than {_LARGEST_SIDE:,} rows or columns"
    return _device_lack(batch.rows.device)


def is_proven(device: torch.device) -> bool:
    """Whether `backend=None` may use these kernels on a device."""
    return CROSSOVER > 0 and _device_lack(device) is None


def is_fastest(batch: Batch, operation: str | Rule) -> bool:
    """Whether `backend=None` takes these kernels. Losses only: "extremes" may be for any picks."""
    rows = batch.rows
    return (
        isinstance(operation, TripletRule)
        and is_proven(rows.device)
        and rows.shape[0] * rows.numel() <= CROSSOVER
        and lack(batch, operation) is None
    )


def _refuse(what: str | None) -> None:
    if what is not None:
        raise ValueError(f"backend='cuda' does not do {what}; use backend='triton' or None")


def _launch(kernel: Callable[..., None], matrix: Tensor, *arguments: Any) -> None:
    index = matrix.get_device()
    # The public torch.cuda.current_stream builds an object, which takes as long as a launch.
    stream = torch._C._cuda_getCurrentRawStream(index)
    with torch.cuda.device(index):
        kernel(*_describe(matrix), *arguments, index, stream)


def _describe(matrix: Tensor) -> tuple[int, ...]:
    return matrix.data_ptr(), STORAGES[matrix.dtype], *matrix.shape


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _workspace(rows: Tensor, grad: bool) -> Tensor:
    return rows.new_empty(_kernels().workspace_bytes(*rows.shape, grad), dtype=torch.uint8)


def loss(
    batch: Batch,
    rule: TripletRule,
    reduction: Reduction,
    grad: bool,
    ref_grad: bool,
    anchor_weights: Tensor | None,
) -> LossResult:
    rows, dtype = batch.rows, working_type(batch.rows)
    count = rows.shape[0]
    result = LossResult(
        rows.new_empty(count if reduction == "none" else (), dtype=dtype),
        rows.new_empty(len(TOTALS), dtype=torch.float64),
        rows.new_empty(rows.shape, dtype=dtype) if grad else None,
        None,
        rows.new_empty(count, dtype=dtype) if grad else None,
    )
    workspace = _workspace(rows, grad)
    _launch(
        _kernels().loss,
        rows,
        _address(batch.labels),
        batch.normalize,
        workspace.data_ptr(),
        METRICS[batch.metric],
        rule.margin,
        rule.soft,
        REDUCTIONS[reduction],
        _address(anchor_weights),
        result.loss.data_ptr(),
        result.totals.data_ptr(),
        _address(result.grad),
        _address(result.grad_norms),
    )
    return result


def extremes(batch: Batch, positive: Pick, negative: Pick, progress: Progress | None) -> Tensor:
    if (positive, negative) != _HARDEST:
        _refuse("picks other than the hardest")
    rows = batch.rows
    picks = rows.new_empty((2, rows.shape[0]), dtype=torch.int64)
    workspace = _workspace(rows, False)
    _launch(
        _kernels().extremes,
        rows,
        _address(batch.labels),
        batch.normalize,
        workspace.data_ptr(),
        picks.data_ptr(),
    )
    if progress:
        progress(1.0)
    return picks


def classifier_scores(logits: Tensor, targets: Tensor) -> Tensor:
    """‖softmax − one-hot‖ per row; 0 for the target −100, and NaN for another out of range."""
    _refuse(_device_lack(logits.device))
    scores = logits.new_empty(logits.shape[0], dtype=working_type(logits))
    _launch(_kernels().classifier_scores, logits, targets.data_ptr(), scores.data_ptr())
    return scores
