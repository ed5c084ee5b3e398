"""The multi-similarity loss (Wang et al., 2019)."""

from torch import Tensor

from ..arguments.batches import Labels
from ..arguments.learnable import learnable
from ..arguments.options import Options, parse_options, parse_similarity
from ..backends.protocol import SoftmaxRule
from ..ops.loss import fused_loss


def multi_similarity_options(
    alpha: float | Tensor = 2,
    beta: float | Tensor = 50,
    base: float | Tensor = 0.5,
    normalize: bool = True,
    reduction: str = "mean",
    backend: str | None = None,
) -> Options:
    offset = learnable("base", base, "finite")
    rule = SoftmaxRule(
        "separate",
        scale=learnable("beta", beta, "scale"),
        positive_scale=learnable("alpha", alpha, "scale"),
        positive_offset=offset,
        negative_offset=offset,
    )
    return parse_options(rule, parse_similarity(normalize), reduction, backend)


def multi_similarity_loss(
    embeddings: Tensor,
    labels: Labels,
    *,
    alpha: float | Tensor = 2,
    beta: float | Tensor = 50,
    base: float | Tensor = 0.5,
    normalize: bool = True,
    reduction: str = "mean",
    ref_embeddings: Tensor | None = None,
    ref_labels: Labels | None = None,
    self_indices: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Each anchor costs log(1 + Σₚ e^(−α(s − base))) ÷ α + log(1 + Σₙ e^(β(s − base))) ÷ β.

    s is the cosine, or the dot product if `normalize` is off. The other arguments are those of
    `triplet_loss`.
    """
    options = multi_similarity_options(alpha, beta, base, normalize, reduction, backend)
    bound = options.bind(embeddings, labels, None, ref_embeddings, ref_labels, self_indices)
    return fused_loss(*bound)[0]
