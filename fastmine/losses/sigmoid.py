"""The sigmoid loss of SigLIP (Zhai et al., 2023)."""

from torch import Tensor

from ..arguments.batches import Labels
from ..arguments.learnable import learnable
from ..arguments.options import Options, parse_options, parse_similarity
from ..backends.protocol import SoftmaxRule
from ..ops.loss import fused_loss


def sigmoid_options(
    scale: float | Tensor = 10,
    bias: float | Tensor = -10,
    normalize: bool = True,
    reduction: str = "mean",
    backend: str | None = None,
) -> Options:
    checked = learnable("scale", scale, "scale")
    offset = -learnable("bias", bias, "finite") / checked
    rule = SoftmaxRule("sigmoid", checked, positive_offset=offset, negative_offset=offset)
    return parse_options(rule, parse_similarity(normalize), reduction, backend)


def sigmoid_loss(
    queries: Tensor,
    keys: Tensor,
    *,
    scale: float | Tensor = 10,
    bias: float | Tensor = -10,
    normalize: bool = True,
    targets: Labels | None = None,
    key_ids: Labels | None = None,
    ref_embeddings: Tensor | None = None,
    reduction: str = "mean",
    backend: str | None = None,
) -> Tensor:
    """With z = scale·s + bias, a query costs softplus(−z) for its target, softplus(z) for the rest.

    That is a sum over the keys, and by default a mean over the queries. The other arguments are
    those of `info_nce_loss`.
    """
    options = sigmoid_options(scale, bias, normalize, reduction, backend)
    return fused_loss(*options.bind_keys(queries, keys, targets, key_ids, ref_embeddings))[0]
