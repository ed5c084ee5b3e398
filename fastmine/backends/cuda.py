"""The CUDA C++ back end: batch-hard and classifier scores, where launching costs more than working.

The kernels are in csrc/cuda. They run on torch's current stream, in memory from its allocator.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..torch_private import current_stream_handle
from .protocol import (
    FARTHEST,
    NEAREST,
    Batch,
    Job,
    LossSums,
    PairRule,
    Pick,
    Progress,
    Request,
    Rule,
    TripletRule,
    unknown_rule,
    working_type,
)

CHECKS_VALUES = False
# `backend=None` takes these kernels up to this B²·D, with D counted as at least 128. That is 5,792
# rows of 128 columns, or 2,364 of 768. It rests on counts of the kernels' work, until the crossover
# that `make gpu-check` measures replaces it.
CROSSOVER = 2**32

_MOST_ROWS = 2**24
_MISSING_PRIMITIVES = {
    "list_triplets": "mining other than 'hard'",
    "nearest": "neighbour search",
    "distances": "distances",
    "outer_product_norms": "per-sample gradient norms",
}


@functools.cache
def _kernels() -> Any:
    return importlib.import_module("fastmine._native.cuda")


def refusal(job: Job | None) -> str | None:
    if (cause := _process_refusal()) is not None or job is None:
        return cause
    if (cause := _device_refusal(job.device)) is not None:
        return cause
    if (feature := _missing_feature(job)) is not None:
        return f"it does not do {feature}"
    if job.batch is not None and not job.by_name:
        count, width = job.batch.rows.shape
        if count * count * max(width, 128) > CROSSOVER:
            return "the batch is large enough for Triton to be faster"
    return None


@functools.cache
def _process_refusal() -> str | None:
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "torch sees no NVIDIA GPU"
    try:
        _kernels()
    except ModuleNotFoundError:
        return "fastmine was built without its CUDA kernels; reinstall it with nvcc on the PATH"
    except ImportError as error:
        return f"fastmine's CUDA kernels cannot start ({error})"
    return None


@functools.cache
def _device_refusal(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"it needs tensors on a cuda device, not on {device}"
    if torch.cuda.get_device_capability(device) < (7, 5):
        return "it needs a GPU of compute capability 7.5 or newer"
    try:
        with torch.cuda.device(device):
            _kernels().require_device(torch.cuda.current_device())
    except RuntimeError as error:
        return (
            f"the driver cannot load its kernels on {device} ({error}); update the driver, or "
            "reinstall fastmine with this GPU's architecture in CUDAARCHS"
        )
    return None


def _missing_feature(job: Job) -> str | None:
    if job.primitive == "classifier_scores":
        return None
    batch, rule = job.batch, job.rule
    if job.primitive not in ("hinge_sums", "extremes") or batch is None or rule is None:
        return _MISSING_PRIMITIVES.get(job.primitive, job.primitive)
    if (feature := _missing_in_rule(rule)) is not None:
        return feature
    if batch.listed is not None:
        return "listed triplets"
    if batch.refs is not None:
        return "references"
    if batch.labels is None or batch.labels.dim() != 1:
        return "anything but one label per row"
    if batch.metric == "dot":
        return "dot products"
    if batch.rows.shape[0] > _MOST_ROWS:
        return f"more than {_MOST_ROWS:,} rows"
    return None


def _missing_in_rule(rule: Rule) -> str | None:
    match rule:
        case PairRule():
            return "pair losses"
        case TripletRule(mining="semihard" | "band"):
            return "mining other than 'hard'"
        case TripletRule(mining="extremes"):
            if (rule.positive, rule.negative) != (FARTHEST, NEAREST):
                return "picks other than the hardest"
            return "swap" if rule.swap else None
    raise unknown_rule(rule)


@functools.lru_cache(maxsize=64, typed=True)
def _require(rule: Rule) -> None:
    """The kernels know one rule, and must not compute it in another's place."""
    if (feature := _missing_in_rule(rule)) is not None:
        raise ValueError(f"backend='cuda' does not do {feature}")


def _launch(kernel: Callable[..., None], matrix: Tensor, *arguments: Any) -> None:
    index = matrix.get_device()
    with torch.cuda.device(index):
        kernel(*arguments, index, current_stream_handle(index))


@functools.lru_cache(maxsize=64)
def _workspace_bytes(shape: torch.Size) -> int:
    return _kernels().workspace_bytes(*shape)


def _workspace(rows: Tensor) -> Tensor:
    return rows.new_empty(_workspace_bytes(rows.shape), dtype=torch.uint8)


def hinge_sums(batch: Batch, rule: Rule, request: Request) -> LossSums:
    _require(rule)
    result = LossSums.allocate(batch, request, divides=True)
    workspace = _workspace(batch.rows)
    _launch(_kernels().hinge_sums, batch.rows, batch, rule, request, result, workspace)
    return result


def extremes(batch: Batch, positive: Pick, negative: Pick, progress: Progress | None) -> Tensor:
    _require(TripletRule(positive=positive, negative=negative))
    rows = batch.rows
    picks = rows.new_empty((2, rows.shape[0]), dtype=torch.int64)
    _launch(_kernels().extremes, rows, batch, picks, _workspace(rows))
    if progress:
        progress(1.0)
    return picks


def classifier_scores(logits: Tensor, targets: Tensor) -> Tensor:
    scores = logits.new_empty(logits.shape[0], dtype=working_type(logits))
    _launch(_kernels().classifier_scores, logits, logits, targets, scores)
    return scores
