"""ArcFace, the additive angular margin (Deng et al., 2019)."""

from torch import Tensor

from ..arguments.batches import Labels
from ..arguments.learnable import learnable
from ..arguments.options import Options, parse_options, parse_similarity
from ..arguments.values import check_number
from ..backends.protocol import SoftmaxRule
from ..ops.loss import fused_loss


def arcface_options(
    margin: float | Tensor = 0.5,
    scale: float | Tensor = 64,
    cosine_margin: float | Tensor = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    backend: str | None = None,
) -> Options:
    rule = SoftmaxRule(
        "pairs",
        scale=learnable("scale", scale, "scale"),
        positive_offset=learnable("cosine_margin", cosine_margin, row_kind="finite"),
        angular=True,
        angle=learnable("margin", margin, "angle", row_kind="signed angle"),
        smoothing=check_number("label_smoothing", label_smoothing, "share"),
    )
    return parse_options(rule, parse_similarity(True), reduction, backend)


def arcface_loss(
    embeddings: Tensor,
    labels: Labels,
    weight: Tensor,
    *,
    margin: float | Tensor = 0.5,
    scale: float | Tensor = 64,
    cosine_margin: float | Tensor = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    backend: str | None = None,
) -> Tensor:
    """Cross-entropy over scale·cos θ, in which the true class's cos θ becomes cos(θ + margin).

    `margin` is in radians. Where θ + margin would pass π, it becomes cos θ − margin·sin margin.
    `cosine_margin` is then taken off, as in insightface's combined margin. Either margin may be a
    tensor with a value for each row, which may be negative, as in AdaFace.

    θ is the angle to a row of `weight`, which is C×D, and `labels` are class numbers below C. A
    C×K×D weight has K sub-centres for each class, of which the nearest counts.
    """
    options = arcface_options(margin, scale, cosine_margin, label_smoothing, reduction, backend)
    return fused_loss(*options.bind_classes(embeddings, labels, weight))[0]
