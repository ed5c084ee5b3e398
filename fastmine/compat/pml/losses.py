"""pytorch-metric-learning's losses. Two and the memory are fused; the other names pass through."""

from typing import TYPE_CHECKING, Any

import torch
from pytorch_metric_learning import losses as original
from pytorch_metric_learning.utils import common_functions
from pytorch_metric_learning.utils.loss_and_miner_utils import convert_to_pairs, convert_to_triplets
from torch import Tensor

from ...backends.protocol import Batch, PairRule, TripletRule
from ...ops.distances import distance_matrix
from ..passthrough import pass_through
from ..paths import plain_number
from .batches import direction, index_columns, with_listed
from .lazy_tuple import MinedTuple
from .loss_base import FusedLoss, Term, keep_nan
from .memory import CrossBatchMemory
from .selections import EVERY_PAIR, EVERY_TRIPLET, Limits, Selection, one_side

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


__all__ = ["ContrastiveLoss", "CrossBatchMemory", "TripletMarginLoss"]

_LONG_LIST = 2**15  # pairs


def _join_on_anchors(a1: Tensor, p: Tensor, a2: Tensor, n: Tensor) -> tuple[Tensor, ...]:
    """Every positive pair with every negative pair of its anchor, without comparing them all."""
    a2, order = a2.sort(stable=True)
    first = torch.searchsorted(a2, a1)
    sizes = torch.searchsorted(a2, a1, right=True) - first
    pair = torch.repeat_interleave(sizes)
    position = torch.arange(len(pair), device=pair.device) + (first - sizes.cumsum(0) + sizes)[pair]
    return a1[pair], p[pair], n[order][position]


class TripletMarginLoss(FusedLoss, original.TripletMarginLoss):
    """The hinge on every triplet, or on those of `indices_tuple`."""

    _bypassed = ("compute_loss",)
    _term_names = ("loss",)

    def _rule(self, mining: TripletRule) -> TripletRule:
        margin, soft = plain_number("margin", self.margin), bool(self.smooth_loss)
        return TripletRule(mining.mining, margin, soft, bool(self.swap), mining.low, mining.high)

    def _has_rule_for(self, selection: Selection) -> bool:
        return selection.triplet_rule is not None

    def _apply_rule(self, batch: Batch, selection: Selection, terms: list[Term]) -> Tensor:
        assert selection.triplet_rule is not None
        outcome = terms[0].compute(batch, self._rule(selection.triplet_rule))
        selection.tallies["num_triplets"] = outcome.totals
        return outcome.loss

    def _score_listed(self, batch: Batch, indices: Any, terms: list[Term]) -> Tensor:
        rule = self._rule(EVERY_TRIPLET)
        columns = indices.selection.triplets() if isinstance(indices, MinedTuple) else None
        if columns is None:
            columns = tuple(index_columns(indices, batch.rows, batch.references))
        triplets = columns if len(columns) == 3 else _join_on_anchors(*columns)
        return terms[0].compute(with_listed(batch, *triplets), rule).loss

    def _drawn_indices(self, labels: Tensor, ref_labels: Tensor | None) -> Any:
        if self.triplets_per_anchor == "all":
            return None
        plain_number("margin", self.margin)  # a way back to the original must not draw twice
        return convert_to_triplets(None, labels, ref_labels, self.triplets_per_anchor)

    def compute_loss(
        self, embeddings: Tensor, labels: Any, indices_tuple: Any, ref_emb: Any, ref_labels: Any
    ) -> dict[str, Any]:
        """The original's unreduced terms, but with `swap` taking d(p, n) among the references."""
        if not self.swap or ref_emb is None or ref_emb is embeddings:
            return super().compute_loss(embeddings, labels, indices_tuple, ref_emb, ref_labels)
        common_functions.labels_or_indices_tuple_required(labels, indices_tuple)
        a, p, n = convert_to_triplets(indices_tuple, labels, ref_labels, self.triplets_per_anchor)
        both, start = torch.cat([embeddings, ref_emb]), len(embeddings)
        terms = super().compute_loss(both, None, (a, p + start, n + start), both, None)
        if len(a):
            terms["loss"]["indices"] = a, p, n
        return terms


class ContrastiveLoss(FusedLoss, original.ContrastiveLoss):
    """A hinge on the positive pairs and one on the negative pairs, each reduced on its own."""

    _bypassed = (
        "compute_loss",
        "pair_based_loss",
        "_compute_loss",
        "get_per_pair_loss",
        "pos_calc",
        "neg_calc",
    )
    _term_names = ("pos_loss", "neg_loss")

    def _rules(self, batch: Batch, limits: Limits) -> list[PairRule]:
        positive = direction(batch) * plain_number("pos_margin", self.pos_margin)
        negative = direction(batch) * plain_number("neg_margin", self.neg_margin)
        return [
            PairRule(positive, negative, 1, 1.0, *one_side(limits, side)) for side in (True, False)
        ]

    def _has_rule_for(self, selection: Selection) -> bool:
        return selection.pair_limits is not None

    def _apply_rule(self, batch: Batch, selection: Selection, terms: list[Term]) -> Tensor:
        assert selection.pair_limits is not None
        rules = self._rules(batch, selection.pair_limits)
        pull, push = terms[0].compute(batch, rules[0]), terms[1].compute(batch, rules[1])
        selection.tallies.update(num_pos_pairs=pull.totals, num_neg_pairs=push.totals)
        return pull.loss + push.loss

    def _score_listed(self, batch: Batch, indices: Any, terms: list[Term]) -> Tensor:
        rules = self._rules(batch, EVERY_PAIR)
        a1, p, a2, n = convert_to_pairs(index_columns(indices, batch.rows, batch.references), None)
        entries = batch.rows.shape[0] * batch.references.shape[0]
        if a1.shape[0] + a2.shape[0] >= max(_LONG_LIST, entries // 4):
            return self._score_on_matrix(batch, (a1, p, a2, n), terms)
        pull = terms[0].compute(with_listed(batch, a1, p, p.new_ones(()).expand_as(p)), rules[0])
        push = terms[1].compute(with_listed(batch, a2, n, n.new_zeros(()).expand_as(n)), rules[1])
        return pull.loss + push.loss

    def _score_on_matrix(self, batch: Batch, pairs: Any, terms: list[Term]) -> Tensor:
        """A list that outweighs the distance matrix is quicker to look up in it."""
        matrix = distance_matrix(batch, None)
        costs = self.loss_method(matrix if direction(batch) > 0 else -matrix, pairs)
        pull, push = (
            term.reducer({name: costs[name]}, batch.rows, None)
            for name, term in zip(self._term_names, terms, strict=True)
        )
        return keep_nan((pull + push).to(matrix.dtype), batch.rows, batch.refs)

    def compute_loss(
        self, embeddings: Tensor, labels: Any, indices_tuple: Any, ref_emb: Any, ref_labels: Any
    ) -> dict[str, Any]:
        """The original's unreduced terms, but a single pair on each side still counts."""
        common_functions.labels_or_indices_tuple_required(labels, indices_tuple)
        pairs = convert_to_pairs(indices_tuple, labels, ref_labels)
        return self.loss_method(self.distance(embeddings, ref_emb), pairs)


pass_through(original, globals())
