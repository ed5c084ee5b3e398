"""NT-Xent, the loss of SimCLR (Chen et al., 2020), for any number of positives."""

from torch import Tensor

from ..arguments.batches import Labels
from ..arguments.learnable import learnable
from ..arguments.options import Options, parse_options, parse_similarity
from ..backends.protocol import SoftmaxRule
from ..ops.loss import fused_loss


def ntxent_options(
    temperature: float | Tensor = 0.07,
    normalize: bool = True,
    reduction: str = "mean",
    backend: str | None = None,
) -> Options:
    rule = SoftmaxRule("pairs", scale=1 / learnable("temperature", temperature, "scale"))
    return parse_options(rule, parse_similarity(normalize), reduction, backend)


def ntxent_loss(
    embeddings: Tensor,
    labels: Labels,
    *,
    temperature: float | Tensor = 0.07,
    normalize: bool = True,
    reduction: str = "mean",
    ref_embeddings: Tensor | None = None,
    ref_labels: Labels | None = None,
    self_indices: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """With z = s ÷ temperature, each ordered positive pair costs log(e^zₚ + Σₙ e^zₙ) − zₚ.

    s is the cosine, or the dot product if `normalize` is off. The other arguments are those of
    `triplet_loss`.
    """
    options = ntxent_options(temperature, normalize, reduction, backend)
    bound = options.bind(embeddings, labels, None, ref_embeddings, ref_labels, self_indices)
    return fused_loss(*bound)[0]
