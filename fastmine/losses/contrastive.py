"""The contrastive loss of Hadsell, Chopra and LeCun (2006)."""

from torch import Tensor

from ..arguments.batches import Labels, Listed
from ..arguments.learnable import learnable
from ..arguments.options import Options, parse_distance, parse_options
from ..backends.protocol import PairRule
from ..ops.loss import fused_loss


def contrastive_options(
    margin: float | Tensor = 1.0,
    normalize: bool = False,
    cosine: bool = False,
    reduction: str = "mean",
    backend: str | None = None,
) -> Options:
    rule = PairRule(margin=learnable("margin", margin), power=2, weight=0.5)
    return parse_options(rule, parse_distance(False, normalize, cosine), reduction, backend)


def contrastive_loss(
    embeddings: Tensor,
    labels: Labels | None = None,
    *,
    margin: float | Tensor = 1.0,
    normalize: bool = False,
    cosine: bool = False,
    reduction: str = "mean",
    pairs: Listed | None = None,
    ref_embeddings: Tensor | None = None,
    ref_labels: Labels | None = None,
    self_indices: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Hadsell's loss: ½d² for a similar pair, and ½max(0, margin − d)² for any other.

    It covers every unordered pair of rows, or every (row, reference) pair, or `pairs`:
    (first, second), which the labels sort, or (first, second, similar). d is the Euclidean
    distance, or 1 − cos. With reduction "none", an unordered pair gives half its cost to each of
    its rows. The other arguments are those of `triplet_loss`.
    """
    options = contrastive_options(margin, normalize, cosine, reduction, backend)
    bound = options.bind(embeddings, labels, pairs, ref_embeddings, ref_labels, self_indices)
    return fused_loss(*bound)[0]
