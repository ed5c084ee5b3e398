"""CosFace, the additive cosine margin (Wang et al., 2018)."""

from torch import Tensor

from ..arguments.batches import Labels
from ..arguments.learnable import learnable
from ..arguments.options import Options, parse_options, parse_similarity
from ..arguments.values import check_number
from ..backends.protocol import SoftmaxRule
from ..ops.loss import fused_loss


def cosface_options(
    margin: float | Tensor = 0.35,
    scale: float | Tensor = 64,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    backend: str | None = None,
) -> Options:
    rule = SoftmaxRule(
        "pairs",
        scale=learnable("scale", scale, "scale"),
        positive_offset=learnable("margin", margin, row_kind="finite"),
        smoothing=check_number("label_smoothing", label_smoothing, "share"),
    )
    return parse_options(rule, parse_similarity(True), reduction, backend)


def cosface_loss(
    embeddings: Tensor,
    labels: Labels,
    weight: Tensor,
    *,
    margin: float | Tensor = 0.35,
    scale: float | Tensor = 64,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    backend: str | None = None,
) -> Tensor:
    """Cross-entropy over scale·cos θ, in which the true class's cos θ becomes cos θ − margin.

    `margin` may be a tensor with a value for each row. The other arguments are `arcface_loss`'s.
    """
    options = cosface_options(margin, scale, label_smoothing, reduction, backend)
    return fused_loss(*options.bind_classes(embeddings, labels, weight))[0]
