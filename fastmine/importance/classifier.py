"""The importance score of a classifier's sample."""

from torch import Tensor

from ..backends.importance import IGNORED_TARGET
from ..backends.protocol import working_type
from ..checks import check_indices, check_length, check_rows
from ..ops.dispatch import available_backends, load, resolve
from ..ops.memory import readable
from ..options import check_backend
from .kernels import kernels


def classifier_scores(logits: Tensor, targets: Tensor, *, backend: str | None = None) -> Tensor:
    """‖softmax(logits) − one-hot(targets)‖ for each row: the length of cross-entropy's gradient.

    A target of −100 is ignored, as in torch, and scores 0. Any other that is not a class is an
    error on the CPU, and scores NaN on a GPU, where a check would stall the queue.
    """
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


def _check_classes(targets: Tensor, classes: int) -> None:
    wrong = targets[((targets < 0) | (targets >= classes)) & (targets != IGNORED_TARGET)]
    if len(wrong):
        raise IndexError(f"targets holds {int(wrong[0])}, but the classes are 0 to {classes - 1}")
