"""What the fused losses share: the call's arguments, the reducers, and the way back."""

from typing import Any

import torch
from pytorch_metric_learning import reducers
from pytorch_metric_learning.losses import BaseMetricLossFunction
from pytorch_metric_learning.utils import common_functions
from torch import Tensor

from ...backends.protocol import Batch, Reduction, Rule
from ...inputs import unlabelled_batch
from ...ops.loss import Objective, Outcome, fused_loss
from ..paths import FUSED, Path, ReportsPath, Unfusable, has_hooks
from . import records
from .batches import batch_from_labels, geometry_of
from .lazy_tuple import MinedTuple
from .selections import EVERY_PAIR, Pairs, Selection

_PLAIN_REDUCTIONS: dict[type, Reduction] = {
    reducers.MeanReducer: "mean",
    reducers.SumReducer: "sum",
}
_THRESHOLD_REDUCERS = (reducers.AvgNonZeroReducer, reducers.ThresholdReducer)


def _reduction(reducer: Any) -> Reduction:
    kind = type(reducer)
    if kind in _THRESHOLD_REDUCERS:
        if reducer.low == 0 and reducer.high is None:
            return "mean_active"
        raise Unfusable(f"{kind.__name__}(low={reducer.low}, high={reducer.high}) has no kernel")
    if kind not in _PLAIN_REDUCTIONS:
        raise Unfusable(f"the reducer {kind.__name__} has no kernel")
    return _PLAIN_REDUCTIONS[kind]


def keep_nan(loss: Tensor, *sides: Tensor | None) -> Tensor:
    """NaN if any row is not finite. The reducers drop NaN terms, but not their NaN gradients."""
    for rows in sides:
        if rows is not None:
            loss = loss + (rows.detach() * 0).sum().to(loss.dtype)
    return loss


class Term:
    """One of a loss's named parts, with its reducer."""

    def __init__(self, reducer: Any) -> None:
        if isinstance(reducer, torch.nn.Module) and has_hooks(reducer):
            raise Unfusable("the reducer has a forward hook")
        self.reducer, self.reduction = reducer, _reduction(reducer)

    def compute(self, batch: Batch, rule: Rule) -> Outcome:
        outcome = fused_loss(batch, Objective(rule, self.reduction))
        records.record_reduction(self.reducer, outcome.totals)
        return outcome


class FusedLoss(ReportsPath, BaseMetricLossFunction):
    """A subclass says how to apply a selection's rule, and how to score listed indices."""

    _term_names: tuple[str, ...]

    def _has_rule_for(self, selection: Selection) -> bool:
        raise NotImplementedError

    def _apply_rule(self, batch: Batch, selection: Selection, terms: list[Term]) -> Tensor:
        raise NotImplementedError

    def _score_listed(self, batch: Batch, indices: Any, terms: list[Term]) -> Tensor:
        raise NotImplementedError

    def _drawn_indices(self, labels: Tensor, ref_labels: Tensor | None) -> Any:
        """What stands in for a missing `indices_tuple`; None for everything."""
        return None

    def _reducer_of(self, name: str) -> Any:
        # Submodules are read from `_modules`, since nn.Module's own look-up is slow.
        reducer = self._modules.get("reducer") or self.reducer
        if type(reducer) is reducers.MultipleReducers and not has_hooks(reducer):
            named = reducer._modules["reducers"]._modules
            return named.get(name) or reducer.default_reducer
        return reducer

    @torch.compiler.disable
    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor | None = None,
        indices_tuple: Any = None,
        ref_emb: Tensor | None = None,
        ref_labels: Tensor | None = None,
    ) -> Any:
        try:
            return self._fused(embeddings, labels, indices_tuple, ref_emb, ref_labels)
        except Unfusable as reason:
            self._took(Path(False, str(reason)))
        loss = super().forward(embeddings, labels, indices_tuple, ref_emb, ref_labels)
        return keep_nan(loss, embeddings, ref_emb) if isinstance(loss, Tensor) else loss

    def _fused(self, rows: Tensor, labels: Any, indices: Any, refs: Any, ref_labels: Any) -> Tensor:
        self._require_fusable(*((rows,) if refs is None else (rows, refs)))
        distance = self._modules.get("distance") or self.distance
        geometry = geometry_of(distance)
        terms = [Term(self._reducer_of(name)) for name in self._term_names]
        common_functions.check_shapes(rows, labels)
        common_functions.labels_or_indices_tuple_required(labels, indices)
        if labels is not None:
            labels = common_functions.to_device(labels, rows)
        refs, ref_labels = common_functions.set_ref_emb(rows, labels, refs, ref_labels)
        if indices is None:
            indices = self._drawn_indices(labels, ref_labels)

        obstacle: str | None = None
        if indices is None:
            batch = batch_from_labels(rows, labels, refs, ref_labels, geometry)
            loss = self._apply_rule(batch, Pairs(batch, EVERY_PAIR), terms)
        else:
            others = None if refs is rows else refs
            batch = unlabelled_batch(("embeddings", "ref_emb"), rows, others, None, *geometry)
            obstacle = self._obstacle(indices, batch)
            if obstacle is None:
                ruled = Batch(rows, others, *indices.selection.batch[2:])
                loss = self._apply_rule(ruled, indices.selection, terms)
            else:
                loss = self._score_listed(batch, indices, terms)
        self._took(FUSED if obstacle is None else Path(True, f"on listed indices: {obstacle}"))
        records.record_norms(distance, rows, refs)

        penalties: dict[str, Any] = {}
        self.add_embedding_regularization_to_loss_dict(penalties, rows)
        for name, penalty in penalties.items():
            loss = loss + self._reducer_of(name)({name: penalty}, rows, labels)
        return loss

    def _obstacle(self, indices: Any, batch: Batch) -> str | None:
        if not isinstance(indices, MinedTuple):
            return "they did not come straight from a fused miner"
        if not self._has_rule_for(indices.selection):
            return "this miner and this loss have no joint kernel"
        return indices.selection.obstacle(batch)
