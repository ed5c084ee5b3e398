"""The importance score of a classifier's sample."""

import torch
from torch import Tensor

from ..backends import importance_native
from ..backends.importance import IGNORED_TARGET
from ..backends.protocol import working_type
from ..checks import FLOAT_TYPES, MAX_WIDTH, check_indices, check_length, check_rows
from ..ops.dispatch import available_backends, load, resolve
from ..ops.memory import has_memory, readable
from ..ops.recording import refuse_recording
from ..options import check_backend
from .kernels import kernels


def classifier_scores(logits: Tensor, targets: Tensor, *, backend: str | None = None) -> Tensor:
    """‖softmax(logits) − one-hot(targets)‖ for each row: the length of cross-entropy's gradient.

    A target of −100 is ignored, as in torch, and scores 0. Any other that is not a class is an
    error on the CPU, and scores NaN on a GPU, where a check would stall the queue.
    """
    refuse_recording()
    if backend is None and _is_plain(logits, targets):  # the checks would take most of the time
        scores, valid = importance_native.scores_and_validity(logits, targets)
        if valid:
            return scores
    check_backend(backend)
    check_rows("logits", logits)
    check_indices("targets", targets, getattr(targets, "device", logits.device))
    if targets.device != logits.device:
        raise ValueError(f"targets is on {targets.device} but logits is on {logits.device}")
    check_length("targets", targets, "logits", logits)
    if backend is None and logits.is_cuda and "cuda" in available_backends():
        backend = "cuda" if load("cuda").is_proven(logits.device) else None
    backend = resolve(backend, logits.device)
    if logits.shape[0] == 0:
        return logits.new_empty(0, dtype=working_type(logits))
    targets = readable(targets.long()).contiguous()
    scores = kernels(backend).classifier_scores(readable(logits.detach()).contiguous(), targets)
    if scores.is_cpu and scores.sum().isnan():
        _check_classes(targets, logits.shape[1])
    return scores


def _is_plain(logits: Tensor, targets: Tensor) -> bool:
    """Whether the CPU kernel can read the arguments as they are."""
    if type(logits) is not Tensor or type(targets) is not Tensor:
        return False
    try:
        rows, classes = logits.shape
        return (
            logits.is_cpu
            and targets.is_cpu
            and targets.shape == (rows,)
            and 0 < classes <= MAX_WIDTH
            and logits.dtype in FLOAT_TYPES
            and targets.dtype is torch.int64
            and logits.is_contiguous()
            and targets.is_contiguous()
            and has_memory(logits)
            and has_memory(targets)
        )
    except (ValueError, RuntimeError):  # not a matrix, or not a dense one
        return False


def _check_classes(targets: Tensor, classes: int) -> None:
    wrong = targets[((targets < 0) | (targets >= classes)) & (targets != IGNORED_TARGET)]
    if len(wrong):
        raise IndexError(f"targets holds {int(wrong[0])}, but the classes are 0 to {classes - 1}")
