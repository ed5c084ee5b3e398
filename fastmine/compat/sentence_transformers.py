"""sentence-transformers' four batch triplet losses, fused. Its other losses pass through."""

import functools
import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..backends.protocol import TOTALS, Batch, Metric, PairRule, TripletRule
from ..extras import require
from ..inputs import labelled_batch
from ..ops.loss import Objective, fused_loss
from .passthrough import pass_through
from .paths import FUSED, Path, ReportsPath, Unfusable, label_bits, plain_number

if TYPE_CHECKING:
    from sentence_transformers.sentence_transformer import losses as original

    def __getattr__(name: str) -> Any: ...
else:
    original = require("sentence_transformers.sentence_transformer.losses", "sentence-transformers")

__all__ = [
    "BatchAllTripletLoss",
    "BatchHardSoftMarginTripletLoss",
    "BatchHardTripletLoss",
    "BatchSemiHardTripletLoss",
]

_DISTANCES = original.BatchHardTripletLossDistanceFunction
_MINED, _LEFT_OUT = TOTALS.index("mined"), TOTALS.index("left_out")


def _metric(distance: Any) -> Metric:
    if distance is _DISTANCES.euclidean_distance:
        return "euclidean"
    if distance is _DISTANCES.cosine_distance:
        return "dot"  # 1 − cosine, less the 1, which cancels in a triplet
    if isinstance(distance, functools.partial) and distance.func is _DISTANCES.euclidean_distance:
        return "squared" if distance.keywords.get("squared") else "euclidean"
    raise Unfusable(f"distance_metric {getattr(distance, '__name__', distance)} has no kernel")


def _batch_hard(batch: Batch, margin: float, soft: bool = False) -> Tensor:
    """The mean over all rows, those without a positive or a negative included."""
    rule = TripletRule("hard", margin, soft)
    loss, totals, _ = fused_loss(batch, Objective(rule))
    left_out = int(totals.tolist()[_LEFT_OUT])
    if not left_out:
        return loss
    rows, labels = batch.rows, batch.labels
    assert labels is not None
    _, classes, sizes = labels.unique(return_inverse=True, return_counts=True)
    if len(sizes) == 1:  # the original then takes g = 0 for every row
        return loss + (math.log(2) if soft else max(margin, 0))
    # Among references that include it, a lone row is its own positive, at distance 0.
    lone = (sizes[classes] == 1).nonzero()[:, 0]
    alone = batch._replace(
        rows=rows.index_select(0, lone), labels=labels[lone], refs=rows, ref_labels=labels
    )
    return torch.lerp(loss, fused_loss(alone, Objective(rule)).loss, left_out / len(rows))


def _batch_soft(batch: Batch, margin: float) -> Tensor:
    return _batch_hard(batch, margin, soft=True)


def _batch_semihard(batch: Batch, margin: float) -> Tensor:
    loss, totals, _ = fused_loss(batch, Objective(TripletRule("semihard", margin)))
    if totals.tolist()[_MINED]:
        return loss
    # With no negative at all, the original takes d(a, n) = 0.
    zero = -1.0 if batch.metric == "dot" else 0.0
    pull = PairRule(zero - margin, power=1, weight=1.0, negatives_within=-math.inf)
    return fused_loss(batch, Objective(pull)).loss


def _batch_all(batch: Batch, margin: float) -> Tensor:
    return fused_loss(batch, Objective(TripletRule("band", margin), "mean_active")).loss


class _FusedBatchLoss(ReportsPath):
    """Holds the model as `model`, the only name under which the trainer swaps in its wrapper.

    Under the original's name alone, a distributed run never averages its gradients.
    """

    distance_metric: Any
    model: Any

    @property
    def sentence_embedder(self) -> Any:
        return self.model

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__("model" if name == "sentence_embedder" else name, value)

    def _loss(self, fused: Any, unfused: Any, margin: Any, labels: Tensor, rows: Tensor) -> Tensor:
        try:
            self._require_fusable(rows)
            if labels.numel() != len(rows):
                raise Unfusable("there is not one label per row")
            metric, margin = _metric(self.distance_metric), plain_number("margin", margin)
        except Unfusable as reason:
            self._took(Path(False, str(reason)))
            return unfused(labels, rows)
        self._took(FUSED)
        if labels.dim() != 1:
            labels = labels.reshape(-1)
        if labels.is_floating_point():
            labels = label_bits(labels)
        return fused(
            labelled_batch(rows, labels, None, None, None, metric, metric == "dot"), margin
        )


class BatchHardTripletLoss(_FusedBatchLoss, original.BatchHardTripletLoss):
    """Each row's farthest positive against its nearest negative."""

    def batch_hard_triplet_loss(self, labels: Tensor, embeddings: Tensor) -> Tensor:
        unfused = super().batch_hard_triplet_loss
        return self._loss(_batch_hard, unfused, self.triplet_margin, labels, embeddings)


class BatchHardSoftMarginTripletLoss(BatchHardTripletLoss, original.BatchHardSoftMarginTripletLoss):
    """Batch-hard with softplus in place of the hinge, and no margin."""

    def batch_hard_triplet_soft_margin_loss(self, labels: Tensor, embeddings: Tensor) -> Tensor:
        unfused = super().batch_hard_triplet_soft_margin_loss
        return self._loss(_batch_soft, unfused, 0.0, labels, embeddings)


class BatchSemiHardTripletLoss(_FusedBatchLoss, original.BatchSemiHardTripletLoss):
    """Each positive pair against the nearest negative beyond it, else the farthest."""

    def batch_semi_hard_triplet_loss(self, labels: Tensor, embeddings: Tensor) -> Tensor:
        unfused = super().batch_semi_hard_triplet_loss
        return self._loss(_batch_semihard, unfused, self.margin, labels, embeddings)


class BatchAllTripletLoss(_FusedBatchLoss, original.BatchAllTripletLoss):
    """The mean over every triplet that costs something."""

    def batch_all_triplet_loss(self, labels: Tensor, embeddings: Tensor) -> Tensor:
        unfused = super().batch_all_triplet_loss
        return self._loss(_batch_all, unfused, self.triplet_margin, labels, embeddings)


pass_through(original, globals())
