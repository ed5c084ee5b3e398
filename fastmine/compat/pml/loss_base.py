"""What the fused losses share: the call's arguments, the choice of path, and the way back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from pytorch_metric_learning import reducers
from pytorch_metric_learning.losses import BaseMetricLossFunction
from pytorch_metric_learning.utils import common_functions
from pytorch_metric_learning.utils.loss_and_miner_utils import convert_to_pairs
from torch import Tensor

from ...arguments.batches import unlabelled_batch
from ...backends.protocol import Batch
from ...torch_private import has_forward_hooks
from ..paths import FUSED, Path, ReportsPath, Unfusable, keep_nan
from . import records
from .batches import batch_from_labels, geometry_of
from .indices_tuple import index_columns
from .lazy_tuple import MinedTuple
from .selections import EVERY_PAIR, Pairs, Selection
from .strip_sums import Strip
from .strips import Mined
from .terms import Term

Miner = Callable[[Strip], Mined]


def strip_miner(selection: Selection, batch: Batch) -> Miner:
    """Mines a loss's strips, on the loss's own distances if those are the miner's too."""
    shared = selection.obstacle(batch) is None

    def mine(strip: Strip) -> Mined:
        mined = selection.mine(strip.anchors, strip.d.detach() if shared else None)
        return mined._replace(negatives=mined.negatives.to(strip.d.dtype))

    return mine


class FusedLoss(ReportsPath, BaseMetricLossFunction):
    """A subclass says how to apply a selection's rule, and how to score lists and strips."""

    _term_names: tuple[str, ...]

    def _has_rule_for(self, selection: Selection) -> bool:
        raise NotImplementedError

    def _apply_rule(self, batch: Batch, selection: Selection, terms: list[Term]) -> Tensor:
        raise NotImplementedError

    def _score_listed(self, batch: Batch, columns: Sequence[Tensor], terms: list[Term]) -> Tensor:
        raise NotImplementedError

    def _score_strips(self, batch: Batch, mine: Miner, terms: list[Term]) -> Tensor:
        raise NotImplementedError

    def _short_list(self, selection: Selection) -> Sequence[Tensor] | None:
        """The indices for `_score_listed`, or None to score strips instead."""
        return selection.short_list()

    def _drawn_indices(self, labels: Tensor, ref_labels: Tensor | None, terms: list[Term]) -> Any:
        """What stands in for a missing `indices_tuple`; None for everything."""
        return None

    def _simplified(self, selection: Selection, batch: Batch, terms: list[Term]) -> Selection:
        """A selection that gives the same loss and has a rule, if one is known."""
        return selection

    def _reducer_of(self, name: str) -> Any:
        reducer = self.reducer
        if type(reducer) is reducers.MultipleReducers and not has_forward_hooks(reducer):
            named = reducer.reducers  # a ModuleDict, which has no `get`
            return named[name] if name in named else reducer.default_reducer  # noqa: SIM401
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
        distance = self.distance
        geometry = geometry_of(distance)
        terms = [Term(self._reducer_of(name)) for name in self._term_names]
        common_functions.check_shapes(rows, labels)
        common_functions.labels_or_indices_tuple_required(labels, indices)
        if labels is not None:
            labels = common_functions.to_device(labels, rows)
        refs, ref_labels = common_functions.set_ref_emb(rows, labels, refs, ref_labels)
        if indices is None:
            indices = self._drawn_indices(labels, ref_labels, terms)

        path = FUSED
        if indices is None:
            batch = batch_from_labels(rows, labels, refs, ref_labels, geometry)
            loss = self._apply_rule(batch, Pairs(batch, EVERY_PAIR), terms)
        else:
            others = None if refs is rows else refs
            batch = unlabelled_batch(("embeddings", "ref_emb"), rows, others, None, *geometry)
            loss, path = self._on_indices(batch, indices, terms)
        self._took(path)
        records.record_norms(distance, rows, refs)
        return self._with_penalties(loss, {}, rows, labels)

    def _with_penalties(
        self, loss: Tensor, penalties: dict[str, Any], rows: Tensor, labels: Any
    ) -> Tensor:
        self.add_embedding_regularization_to_loss_dict(penalties, rows)
        for name, penalty in penalties.items():
            loss = loss + self._reducer_of(name)({name: penalty}, rows, labels)
        return loss

    def _on_indices(self, batch: Batch, indices: Any, terms: list[Term]) -> tuple[Tensor, Path]:
        obstacle: str | None = "they did not come straight from a fused miner"
        columns: Sequence[Tensor] | None = None
        if isinstance(indices, MinedTuple):
            selection = self._simplified(indices.selection, batch, terms)
            obstacle = "this miner and this loss have no joint kernel"
            if self._has_rule_for(selection) and not (obstacle := selection.obstacle(batch)):
                ruled = selection.batch._replace(rows=batch.rows, refs=batch.refs)
                return self._apply_rule(ruled, selection, terms), FUSED
            selection = indices.selection
            if selection.fits(batch) and (columns := self._short_list(selection)) is None:
                loss = self._score_strips(batch, strip_miner(selection, batch), terms)
                return loss, Path(True, f"in strips of the matrix: {obstacle}")
        if columns is None:
            columns = index_columns(indices, batch)
        loss = self._score_listed(batch, columns, terms)
        return loss, Path(True, f"on listed indices: {obstacle}")


class FusedPairLoss(FusedLoss):
    """For the library's subclasses of `GenericPairLoss`."""

    def compute_loss(
        self, embeddings: Tensor, labels: Any, indices_tuple: Any, ref_emb: Any, ref_labels: Any
    ) -> dict[str, Any]:
        """The original's unreduced terms, but a single pair on each side still counts."""
        common_functions.labels_or_indices_tuple_required(labels, indices_tuple)
        pairs = convert_to_pairs(indices_tuple, labels, ref_labels)
        if not any(map(len, pairs)):
            return self.zero_losses()
        return self.loss_method(self.distance(embeddings, ref_emb), pairs)
