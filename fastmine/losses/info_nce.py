"""InfoNCE (van den Oord, Li and Vinyals, 2018), and CLIP's form of it (Radford et al., 2021)."""

from torch import Tensor

from ..arguments.batches import Labels
from ..arguments.learnable import learnable
from ..arguments.options import Options, parse_options, parse_similarity
from ..arguments.values import check_flag, check_number
from ..backends.protocol import SoftmaxRule
from ..ops.loss import fused_loss


def info_nce_options(
    temperature: float | Tensor = 0.05,
    symmetric: bool = False,
    normalize: bool = True,
    ignore_above: float | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    backend: str | None = None,
) -> Options:
    check_flag("symmetric", symmetric)
    rule = SoftmaxRule(
        "pairs",
        scale=1 / learnable("temperature", temperature, "scale"),
        both_ways=symmetric,
        smoothing=check_number("label_smoothing", label_smoothing, "share"),
    )
    if ignore_above is not None:
        rule = rule._replace(ignore_above=check_number("ignore_above", ignore_above, "finite"))
    return parse_options(rule, parse_similarity(normalize), reduction, backend)


def info_nce_loss(
    queries: Tensor,
    keys: Tensor,
    *,
    temperature: float | Tensor = 0.05,
    symmetric: bool = False,
    normalize: bool = True,
    targets: Labels | None = None,
    key_ids: Labels | None = None,
    ignore_above: float | None = None,
    label_smoothing: float = 0.0,
    ref_embeddings: Tensor | None = None,
    reduction: str = "mean",
    backend: str | None = None,
) -> Tensor:
    """With z = s ÷ temperature and the target t, query i costs LSEⱼ z(i, j) − z(i, t).

    s is the cosine, or the dot product if `normalize` is off.

    Args:
        queries: B×D floats.
        keys: M×D floats. All but a query's target are its negatives.
        symmetric: CLIP's form. Query i costs the mean of the above, and of its target's cost among
            the queries, to which the other options apply in the same way. Other queries with
            the same target are ignored there.
        targets: each query's key, as B integers. By default query i has key i.
        key_ids: M integers, such as hashes of the texts. Other keys with the target's id are
            ignored. Ids for `ref_embeddings` may follow those of the keys.
        ignore_above: keys whose s is above the target's s plus this are ignored.
        label_smoothing: as in torch's cross-entropy, over the keys that are not ignored.
        ref_embeddings: further negatives, such as a queue.
    """
    options = info_nce_options(
        temperature, symmetric, normalize, ignore_above, label_smoothing, reduction, backend
    )
    return fused_loss(*options.bind_keys(queries, keys, targets, key_ids, ref_embeddings))[0]
