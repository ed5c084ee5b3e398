"""The triplet loss of Schroff, Kalenichenko and Philbin (2015)."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..arguments.batches import Labels, Listed
from ..arguments.learnable import learnable
from ..arguments.options import Options, parse_distance, parse_options
from ..arguments.values import check_choice, check_flag
from ..backends.protocol import TripletRule
from ..ops.loss import fused_loss

# For each choice of `mining`, the fields of its `TripletRule`, given the margin.
MINING_RULES: dict[str, Callable[[Any], dict[str, Any]]] = {
    "hard": lambda margin: {"mining": "extremes"},
    "semihard": lambda margin: {"mining": "semihard"},
    "window": lambda margin: {"mining": "band", "low": 0.0, "high": margin},
    "all": lambda margin: {"mining": "band"},
}


def triplet_options(
    mining: str = "hard",
    margin: float | Tensor = 0.2,
    squared: bool = True,
    normalize: bool = True,
    cosine: bool = False,
    soft: bool = False,
    swap: bool = False,
    reduction: str = "mean",
    backend: str | None = None,
) -> Options:
    check_choice("mining", mining, MINING_RULES)
    check_flag("soft", soft)
    check_flag("swap", swap)
    checked = learnable("margin", margin)
    rule = TripletRule(margin=checked, soft=soft, swap=swap, **MINING_RULES[mining](checked))
    return parse_options(rule, parse_distance(squared, normalize, cosine), reduction, backend)


def triplet_loss(
    embeddings: Tensor,
    labels: Labels | None = None,
    *,
    mining: str = "hard",
    margin: float | Tensor = 0.2,
    squared: bool = True,
    normalize: bool = True,
    cosine: bool = False,
    soft: bool = False,
    swap: bool = False,
    reduction: str = "mean",
    triplets: Listed | None = None,
    ref_embeddings: Tensor | None = None,
    ref_labels: Labels | None = None,
    self_indices: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """FaceNet's loss: with g = d(a,n) − d(a,p), each mined triplet costs max(0, margin − g).

    Args:
        embeddings: B×D floats.
        labels: B integers, or a B×C multi-hot matrix in which sharing a label makes a positive.
        mining: "hard" takes each anchor's farthest positive and nearest negative. "semihard"
            takes, for each positive, the nearest negative with g > 0, or else the farthest.
            "window" takes every triplet with 0 < g ≤ margin, and "all" every triplet.
        margin: how much farther than the positive a negative must be to cost nothing; finite
            and at least 0. A tensor gets a gradient, which is never negative, so a learnt margin
            needs another term to hold it up.
        squared: whether d is the squared Euclidean distance.
        normalize: whether rows are scaled to length 1 first.
        cosine: let d be 1 − cos, whatever `squared` and `normalize` are. A zero row is at 1 from
            every other row, and at 0 from another zero row.
        soft: use softplus(margin − g). Every triplet then counts as active.
        swap: use d(p,n), among the references, in place of d(a,n) where it is smaller. Mining
            is unchanged.
        reduction: "mean", "mean_active" over the triplets that cost something, "sum", or "none"
            for a sum per anchor. "none" runs the kernel again in the backward pass, so only then
            must the references stay unchanged until that pass.
        triplets: (anchors, positives, negatives) to use instead of mining.
        ref_embeddings: M×D rows that supply the positives and negatives. They get a gradient if
            they require one.
        ref_labels: their labels.
        self_indices: each anchor's own row among the references, or −1.
        backend: one of `available_backends()`, or None for the fastest.
    """
    options = triplet_options(
        mining, margin, squared, normalize, cosine, soft, swap, reduction, backend
    )
    bound = options.bind(embeddings, labels, triplets, ref_embeddings, ref_labels, self_indices)
    return fused_loss(*bound)[0]
