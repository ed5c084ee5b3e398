"""The triplet and contrastive losses, as functions."""

from torch import Tensor

from .inputs import Listed
from .ops.loss import fused_loss
from .options import contrastive_options, triplet_options


def triplet_loss(
    embeddings: Tensor,
    labels: Tensor | None = None,
    *,
    mining: str = "hard",
    margin: float = 0.2,
    squared: bool = True,
    normalize: bool = True,
    soft: bool = False,
    swap: bool = False,
    reduction: str = "mean",
    triplets: Listed | None = None,
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    self_indices: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """FaceNet's loss: with g = d(a,n) − d(a,p), each mined triplet costs max(0, margin − g).

    Args:
        embeddings: B×D floats.
        labels: B integers, or a B×C multi-hot matrix in which sharing a label makes a positive.
        mining: "hard", "semihard", "window" or "all".
        margin: how much farther than the positive a negative must be to cost nothing.
        squared: whether d is the squared Euclidean distance.
        normalize: whether rows are scaled to length 1 first.
        soft: use softplus(margin − g).
        swap: use d(p,n) in place of d(a,n) where it is smaller.
        reduction: "mean", "mean_active", "sum", or "none" for a sum per anchor.
        triplets: (anchors, positives, negatives) to use instead of mining.
        ref_embeddings: M×D rows that supply the positives and negatives.
        ref_labels: their labels.
        self_indices: each anchor's own row among the references, or −1.
        backend: one of `available_backends()`, or None for the fastest.
    """
    options = triplet_options(mining, margin, squared, normalize, soft, swap, reduction, backend)
    bound = options.bind(embeddings, labels, triplets, ref_embeddings, ref_labels, self_indices)
    return fused_loss(*bound).loss


def contrastive_loss(
    embeddings: Tensor,
    labels: Tensor | None = None,
    *,
    margin: float = 1.0,
    normalize: bool = False,
    reduction: str = "mean",
    pairs: Listed | None = None,
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    self_indices: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Hadsell's loss: ½d² for a similar pair, and ½max(0, margin − d)² for any other.

    It covers every unordered pair of rows, or every (row, reference) pair, or `pairs`:
    (first, second), which the labels sort, or (first, second, similar). The other arguments are
    those of `triplet_loss`.
    """
    options = contrastive_options(margin, normalize, reduction, backend)
    bound = options.bind(embeddings, labels, pairs, ref_embeddings, ref_labels, self_indices)
    return fused_loss(*bound).loss
