"""Importance scores from the fused loss pass."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ..checks import check_choice
from ..ops.loss import evaluate
from ..options import contrastive_options, triplet_options

_LOSSES: dict[str, Any] = {"triplet": triplet_options, "contrastive": contrastive_options}
_OPTION_NAMES = {name: set(inspect.signature(parse).parameters) for name, parse in _LOSSES.items()}


def importance_scores(
    embeddings: Tensor,
    labels: Tensor | None = None,
    *,
    loss: str = "triplet",
    ref_embeddings: Tensor | None = None,
    ref_labels: Tensor | None = None,
    self_indices: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """‖∂L/∂embeddingᵢ‖ for each row, with no graph and no backward pass.

    L is `triplet_loss`, or `contrastive_loss` if `loss="contrastive"`, and `options` are that
    function's. With `reduction="none"`, L is the sum.
    """
    check_choice("loss", loss, _LOSSES)
    listed = options.pop("triplets" if loss == "triplet" else "pairs", None)
    if unknown := options.keys() - _OPTION_NAMES[loss]:
        raise TypeError(f"the {loss} loss has no option {min(unknown)!r}")
    parsed = _LOSSES[loss](**options)
    batch, objective = parsed.bind(
        embeddings, labels, listed, ref_embeddings, ref_labels, self_indices
    )
    with torch.no_grad():
        scores = evaluate(batch, objective, grad=True).grad_norms
    assert scores is not None
    return scores
