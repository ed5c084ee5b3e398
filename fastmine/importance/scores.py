"""Importance scores from the fused loss pass."""

import inspect
from typing import Any

from torch import Tensor

from .. import modules
from ..arguments.batches import Labels
from ..arguments.values import check_choice
from ..ops.loss import inspect_loss

_OPTION_NAMES = {
    name: inspect.signature(kind.parse).parameters for name, kind in modules.LOSSES.items()
}


def importance_scores(
    embeddings: Tensor, labels: Labels | None = None, *, loss: str = "triplet", **arguments: Any
) -> Tensor:
    """‖∂L/∂embeddingᵢ‖ for each row, with no graph and no backward pass.

    L is `triplet_loss`, or the function that `loss` names, such as "supcon" for `supcon_loss`, and
    `arguments` are that function's. Pass `keys` and `weight` by name. With `reduction="none"`, L is
    the sum.
    """
    check_choice("loss", loss, modules.LOSSES)
    kind = modules.LOSSES[loss]
    options = kind.parse(**{n: arguments.pop(n) for n in _OPTION_NAMES[loss] if n in arguments})
    if issubclass(kind, modules.KeyedLoss):
        if labels is not None:
            raise TypeError(f"the {loss} loss has no labels; pass its keys as keys=")
        names = "keys", "targets", "key_ids", "ref_embeddings"
        bound = options.bind_keys(embeddings, *[arguments.pop(name, None) for name in names])
    elif issubclass(kind, modules.ClassifierLoss):
        bound = options.bind_classes(embeddings, labels, arguments.pop("weight", None))
    else:
        listed = {"triplet": "triplets", "contrastive": "pairs"}.get(loss, "")
        names = listed, "ref_embeddings", "ref_labels", "self_indices"
        bound = options.bind(embeddings, labels, *[arguments.pop(name, None) for name in names])
    if arguments:
        raise TypeError(f"the {loss} loss has no option {min(arguments)!r}")
    scores = inspect_loss(*bound, scores=True)[1].scores
    assert scores is not None
    return scores
