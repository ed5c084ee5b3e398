"""The importance kernels in plain torch: the oracle, and what serves other devices."""

import torch
from torch import Tensor

from .importance import IGNORED_TARGET, Factor
from .protocol import working_type


def outer_product_norms(inputs: Factor, grads: Factor, gram: bool) -> Tensor:
    def one_sample(factor: Factor, sample: int) -> Tensor:
        return factor._replace(view=factor.view[sample, None]).matrices()

    samples = range(len(inputs.view))
    return torch.stack(
        [(one_sample(grads, i).mT @ one_sample(inputs, i)).square().sum() for i in samples]
    )


def classifier_scores(logits: Tensor, targets: Tensor) -> Tensor:
    own = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    others = logits.softmax(1, dtype=working_type(logits)) * ~own
    # The others add up to 1 − p, without the cancellation.
    scores = torch.hypot(others.sum(1), others.norm(dim=1))
    return scores.masked_fill(~own.any(1), torch.nan).masked_fill(targets == IGNORED_TARGET, 0)
