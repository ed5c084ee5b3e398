"""The circle loss (Sun et al., 2020)."""

from torch import Tensor

from ..arguments.batches import Labels
from ..arguments.learnable import learnable
from ..arguments.options import Options, parse_options, parse_similarity
from ..backends.protocol import SoftmaxRule
from ..ops.loss import fused_loss


def circle_options(
    margin: float | Tensor = 0.4,
    gamma: float | Tensor = 80,
    normalize: bool = True,
    reduction: str = "mean",
    backend: str | None = None,
) -> Options:
    m, scale = learnable("margin", margin), learnable("gamma", gamma, "scale")
    rule = SoftmaxRule("joint", scale, positive_offset=1 - m, negative_offset=m, self_paced=True)
    return parse_options(rule, parse_similarity(normalize), reduction, backend)


def circle_loss(
    embeddings: Tensor,
    labels: Labels,
    *,
    margin: float | Tensor = 0.4,
    gamma: float | Tensor = 80,
    normalize: bool = True,
    reduction: str = "mean",
    ref_embeddings: Tensor | None = None,
    ref_labels: Labels | None = None,
    self_indices: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Each anchor costs log(1 + Σₙ e^(γαₙ(s − m)) · Σₚ e^(−γαₚ(s − 1 + m))), for the margin m.

    The weights αₚ = max(0, 1 + m − s) and αₙ = max(0, s + m) count as constants, as in the paper.
    So the gradient is not the derivative of the value.

    s is the cosine, or the dot product if `normalize` is off. The other arguments are those of
    `triplet_loss`.
    """
    options = circle_options(margin, gamma, normalize, reduction, backend)
    bound = options.bind(embeddings, labels, None, ref_embeddings, ref_labels, self_indices)
    return fused_loss(*bound)[0]
