"""The Proxy Anchor loss (Kim et al., 2020)."""

from torch import Tensor

from ..arguments.batches import Labels
from ..arguments.learnable import learnable
from ..arguments.options import Options, parse_options, parse_similarity
from ..backends.protocol import SoftmaxRule
from ..ops.loss import fused_loss


def proxy_anchor_options(
    margin: float | Tensor = 0.1,
    alpha: float | Tensor = 32,
    reduction: str = "mean",
    backend: str | None = None,
) -> Options:
    m, scale = learnable("margin", margin), learnable("alpha", alpha, "scale")
    rule = SoftmaxRule("proxy", scale, positive_offset=m, negative_offset=-m)
    return parse_options(rule, parse_similarity(True), reduction, backend)


def proxy_anchor_loss(
    embeddings: Tensor,
    labels: Labels,
    weight: Tensor,
    *,
    margin: float | Tensor = 0.1,
    alpha: float | Tensor = 32,
    reduction: str = "mean",
    backend: str | None = None,
) -> Tensor:
    """Each class's proxy, a row of the C×D `weight`, is an anchor, with cosines s to the batch.

    The loss is the mean of log(1 + Σₚ e^(−α(s − margin))) over the classes in the batch, plus the
    mean of log(1 + Σₙ e^(α(s + margin))) over all classes. Reduction "none" gives a cost for each
    class, of which that is the mean.
    """
    options = proxy_anchor_options(margin, alpha, reduction, backend)
    return fused_loss(*options.bind_classes(embeddings, labels, weight))[0]
