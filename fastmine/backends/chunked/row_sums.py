"""What a pass over a stripe finds for each of its rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from .stripes import Pairs, Weights


class RowSums(NamedTuple):
    """All are floats, so that a stripe's travel as one tensor."""

    costs: Tensor
    terms: Tensor  # 0 for an anchor that is left out
    positives: Tensor
    negatives: Tensor
    to_positives: Tensor  # Σ (1 − s)
    to_negatives: Tensor
    hits: Tensor  # whether it has a lone positive, which is nearer than every negative
    # ∂cost by each of `SLOPES`
    scale: Tensor
    positive_scale: Tensor
    positive_offset: Tensor
    negative_offset: Tensor
    angle: Tensor

    def stacked(self) -> Tensor:
        return torch.stack([part.to(self.costs.dtype) for part in self])


class Found(NamedTuple):
    sums: Tensor  # `RowSums`, stacked
    weights: Weights | None = None
    pairs: Pairs | None = None
    direction: Tensor | None = None  # `targets.Direction`, stacked


def unstacked(x: Tensor) -> list[Tensor]:
    """Like `unbind`, whose results lazy devices put on the CPU."""
    return [x[i] for i in range(len(x))]
