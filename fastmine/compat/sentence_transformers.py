"""sentence-transformers' batch triplet and ranking losses, fused. The others pass through.

The library's conventions stay. In the batch-hard losses a row with no positive counts, with
d(a,p) = 0, and a batch of one label costs the margin (soft: ln 2) with no gradient. In the
semi-hard loss such a batch has d(a,n) = 0, which pulls its rows together.

Another distance, a NaN label or a `torch.func` transform runs the library's code, and `last_path`
says so. The deprecated symmetric ranking losses are the library's own: use `doc_to_query` instead.

The batch losses hold the model as `model`, so their `state_dict` keys start with that and not with
`sentence_embedder`. They load either kind.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..arguments.batches import labelled_batch
from ..backends.protocol import Batch, Metric, PairRule, TripletRule
from ..extras import require
from ..ops.loss import fused_loss
from ..ops.objective import Objective
from ..stats import read_stats
from ..torch_private import EditsLoadedState
from .passthrough import pass_through
from .paths import FUSED, Path, ReportsPath, Unfusable, label_bits, plain_number
from .ranking import ranking_loss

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
    "CachedMultipleNegativesRankingLoss",
    "MultipleNegativesRankingLoss",
]

_DISTANCES = original.BatchHardTripletLossDistanceFunction


def _metric(distance: Any) -> Metric:
    if distance is _DISTANCES.euclidean_distance:
        return "euclidean"
    if distance is _DISTANCES.cosine_distance:
        return "cosine"
    if isinstance(distance, functools.partial) and distance.func is _DISTANCES.euclidean_distance:
        return "squared" if distance.keywords.get("squared") else "euclidean"
    raise Unfusable(f"distance_metric {getattr(distance, '__name__', distance)} has no kernel")


def _cost(rule: TripletRule, g: float) -> float:
    return math.log1p(math.exp(rule.margin - g)) if rule.soft else max(rule.margin - g, 0.0)


@torch.compiler.disable  # or each batch's labels would be compiled in
def _batch_hard(batch: Batch, margin: float, soft: bool = False) -> Tensor:
    """The mean over all rows, those without a positive or a negative included."""
    rule = TripletRule("extremes", margin=margin, soft=soft)
    rows, labels = batch.rows, batch.labels
    assert labels is not None
    classes = labels.tolist()
    sizes = Counter(classes)
    if len(sizes) == 1:  # the original then takes g = 0 for every row
        return fused_loss(batch, Objective(rule))[0] + _cost(rule, 0.0)
    if 1 not in sizes.values():
        return fused_loss(batch, Objective(rule))[0]
    # Among references that include it, a lone row is its own positive, at distance 0.
    own = [row if sizes[label] > 1 else -1 for row, label in enumerate(classes)]
    own_rows = torch.tensor(own, device=rows.device)
    both = batch._replace(refs=rows, ref_labels=labels, self_indices=own_rows)
    return fused_loss(both, Objective(rule))[0]


def _batch_soft(batch: Batch, margin: float) -> Tensor:
    return _batch_hard(batch, margin, soft=True)


def _batch_semihard(batch: Batch, margin: float) -> Tensor:
    loss, report = fused_loss(batch, Objective(TripletRule("semihard", margin=margin)))
    if read_stats(report).mined:
        return loss
    # With no negative at all, the original takes d(a, n) = 0.
    positives = PairRule(positive_margin=-margin, power=1, weight=1.0, negatives_within=-math.inf)
    return fused_loss(batch, Objective(positives))[0]


def _batch_all(batch: Batch, margin: float) -> Tensor:
    return fused_loss(batch, Objective(TripletRule("band", margin=margin), "mean_active"))[0]


class _FusedBatchLoss(ReportsPath, EditsLoadedState):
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

    def edit_loaded_state(self, state: dict[str, Any], prefix: str) -> None:
        """Also takes a checkpoint that was saved with the original class."""
        old = f"{prefix}sentence_embedder."
        for key in [key for key in state if key.startswith(old)]:
            state[f"{prefix}model.{key.removeprefix(old)}"] = state.pop(key)

    def compute_loss_from_embeddings(self, embeddings: list[Tensor], labels: Tensor) -> Tensor:
        self._require_one_column(embeddings)
        return super().compute_loss_from_embeddings(embeddings, labels)  # type: ignore[misc]

    def forward(self, sentence_features: Sequence[dict[str, Tensor]], labels: Tensor) -> Tensor:
        self._require_one_column(sentence_features)
        return super().forward(sentence_features, labels)  # type: ignore[misc]

    def _require_one_column(self, columns: Sequence[Any]) -> None:
        """The original reads the first column alone, and would take a pair's 0 or 1 for a class."""
        if len(columns) != 1:
            raise ValueError(
                f"{type(self).__name__} takes one column of texts and one of class labels, but was "
                f"given {len(columns)} columns of texts; remove the others. SetFit makes pairs of "
                "texts for any loss but sentence-transformers' own classes, so give it those"
            )

    def _loss(self, fused: Any, unfused: Any, margin: Any, labels: Tensor, rows: Tensor) -> Tensor:
        try:
            self._require_fusable(rows)
            if labels.numel() != len(rows):
                raise Unfusable("there is not one label per row")
            metric, margin = _metric(self.distance_metric), plain_number("margin", margin)
            classes = label_bits(labels) if labels.is_floating_point() else labels
        except Unfusable as reason:
            self._took(Path(False, str(reason)))
            return unfused(labels, rows)
        self._took(FUSED)
        if classes.dim() != 1:
            classes = classes.reshape(-1)
        return fused(
            labelled_batch(rows, classes, None, None, None, metric, metric == "cosine"),
            margin,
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


class _FusedRankingLoss(ReportsPath):
    def _fused(self, columns: Sequence[Tensor]) -> Tensor | None:
        try:
            self._require_fusable(*columns)
            loss = ranking_loss(self, columns)
        except Unfusable as reason:
            self._took(Path(False, str(reason)))
            return None
        self._took(FUSED)
        return loss


class MultipleNegativesRankingLoss(_FusedRankingLoss, original.MultipleNegativesRankingLoss):
    """Each query's own document against all the others in the batch."""

    def compute_loss_from_embeddings(self, embeddings: list[Tensor], labels: Tensor) -> Tensor:
        loss = self._fused(embeddings)
        return super().compute_loss_from_embeddings(embeddings, labels) if loss is None else loss


class CachedMultipleNegativesRankingLoss(
    _FusedRankingLoss, original.CachedMultipleNegativesRankingLoss
):
    """The same on texts that are embedded in chunks. The loss itself needs no chunks."""

    def calculate_loss(
        self, reps: list[list[Tensor]], labels: Tensor | None = None, *, with_backward: bool = False
    ) -> Tensor:
        loss = self._fused([torch.cat(chunks) for chunks in reps])
        if loss is None:
            return super().calculate_loss(reps, labels, with_backward=with_backward)
        if with_backward:
            loss.backward()
            return loss.detach()
        return loss


pass_through(original, globals())
