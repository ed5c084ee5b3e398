"""CosFace, the additive cosine margin (Wang et al., 2018)."""

from torch import Tensor

from ..arguments.batches import Labels
from ..arguments.options import Options, parse_options, parse_similarity
from ..backends.protocol import SoftmaxRule
from ..ops.learnable import learnable
from ..ops.loss import fused_loss


def cosface_options(
    margin: float | Tensor = 0.35,
    scale: float | Tensor = 64,
    reduction: str = "mean",
    backend: str | None = None,
) -> Options:
    offset = learnable("margin", margin)
    rule = SoftmaxRule("pairs", learnable("scale", scale, "scale"), positive_offset=offset)
    return parse_options(rule, parse_similarity(True), reduction, backend)


def cosface_loss(
    embeddings: Tensor,
    labels: Labels,
    weight: Tensor,
    *,
    margin: float | Tensor = 0.35,
    scale: float | Tensor = 64,
    reduction: str = "mean",
    backend: str | None = None,
) -> Tensor:
    """Cross-entropy over scale·cos θ, in which the true class's cos θ becomes cos θ − margin.

    θ is the angle to a row of `weight`, which is C×D, and `labels` are class numbers below C.
    """
    options = cosface_options(margin, scale, reduction, backend)
    return fused_loss(*options.bind_classes(embeddings, labels, weight))[0]
