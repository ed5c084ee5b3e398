"""The importance score of a classifier's sample."""

import math

from torch import Tensor

from ..arguments.batches import Labels
from ..arguments.options import check_backend
from ..arguments.values import as_tensor, check_indices, check_length, check_rows
from ..backends.importance import IGNORED_TARGET
from ..backends.protocol import Job, working_type
from ..ops.dispatch import choose
from ..ops.memory import plain


def classifier_scores(logits: Tensor, targets: Labels, *, backend: str | None = None) -> Tensor:
    """‖softmax(logits) − one-hot(targets)‖ for each row: the length of cross-entropy's gradient.

    A target of −100 is ignored, as in torch, and scores 0. Any other that is not a class is an
    error on the CPU, and scores NaN on a GPU, where a check would stall the queue. A logit of −∞
    masks its class.
    """
    check_backend(backend)
    check_rows("logits", logits)
    home = logits.device
    classes = as_tensor("targets", targets, home)
    check_indices("targets", classes, getattr(classes, "device", home))
    if classes.device != home:
        raise ValueError(f"targets is on {classes.device} but logits is on {home}")
    check_length("targets", classes, "logits", logits)
    kernels, device = choose(backend, Job("classifier_scores", home, dtype=logits.dtype))
    if logits.shape[0] == 0:
        return logits.new_empty(0, dtype=working_type(logits))
    classes = plain(classes.to(device).long())
    scores = kernels.classifier_scores(plain(logits.detach().to(device)), classes)
    if scores.is_cpu and math.isnan(scores.sum()):
        _check_classes(classes, logits.shape[1])
    return scores.to(home)


def _check_classes(targets: Tensor, classes: int) -> None:
    wrong = targets[((targets < 0) | (targets >= classes)) & (targets != IGNORED_TARGET)]
    if len(wrong):
        raise IndexError(f"targets holds {int(wrong[0])}, but the classes are 0 to {classes - 1}")
