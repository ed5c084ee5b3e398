"""InfoNCE (van den Oord, Li and Vinyals, 2018), and CLIP's form of it (Radford et al., 2021)."""

from torch import Tensor

from ..arguments.options import Options, parse_options, parse_similarity
from ..arguments.values import check_flag
from ..backends.protocol import SoftmaxRule
from ..ops.learnable import learnable
from ..ops.loss import fused_loss


def info_nce_options(
    temperature: float | Tensor = 0.05,
    symmetric: bool = False,
    normalize: bool = True,
    reduction: str = "mean",
    backend: str | None = None,
) -> Options:
    check_flag("symmetric", symmetric)
    scale = 1 / learnable("temperature", temperature, "scale")
    rule = SoftmaxRule("pairs", scale=scale, both_ways=symmetric)
    return parse_options(rule, parse_similarity(normalize), reduction, backend)


def info_nce_loss(
    queries: Tensor,
    keys: Tensor,
    *,
    temperature: float | Tensor = 0.05,
    symmetric: bool = False,
    normalize: bool = True,
    reduction: str = "mean",
    backend: str | None = None,
) -> Tensor:
    """With z = s ÷ temperature, query i costs LSEⱼ z(i, j) − z(i, i).

    Key i is query i's positive, and all other keys are its negatives; there may be more keys than
    queries. With `symmetric`, it costs the mean of that and of key i's cost among the queries.
    s is the cosine, or the dot product if `normalize` is off.
    """
    options = info_nce_options(temperature, symmetric, normalize, reduction, backend)
    return fused_loss(*options.bind_keys(queries, keys))[0]
