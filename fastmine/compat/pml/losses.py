"""pytorch-metric-learning's losses. Ten and the memory are fused; the others pass through."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from pytorch_metric_learning import losses as original
from pytorch_metric_learning.utils import common_functions
from pytorch_metric_learning.utils.loss_and_miner_utils import convert_to_pairs, convert_to_triplets
from torch import Tensor

from ...backends.protocol import Batch, PairRule, TripletRule
from ..passthrough import pass_through
from ..paths import plain_number
from .batches import limit_of
from .classifier_losses import ArcFaceLoss, CosFaceLoss, ProxyAnchorLoss, SubCenterArcFaceLoss
from .draws import draw_triplets
from .indices_tuple import join_on_anchors, joined_length, with_listed, with_pairs
from .loss_base import FusedLoss, FusedPairLoss, Miner
from .memory import CrossBatchMemory
from .selections import EVERY_PAIR, EVERY_TRIPLET, Band, Limits, Pairs, Selection, one_side
from .softmax_losses import CircleLoss, MultiSimilarityLoss, NTXentLoss, SupConLoss
from .strip_hinges import contrastive_costs, triplet_costs
from .strip_sums import Costs, Strip, sum_over_strips
from .terms import Term

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


__all__ = [
    "ArcFaceLoss",
    "CircleLoss",
    "ContrastiveLoss",
    "CosFaceLoss",
    "CrossBatchMemory",
    "MultiSimilarityLoss",
    "NTXentLoss",
    "ProxyAnchorLoss",
    "SubCenterArcFaceLoss",
    "SupConLoss",
    "TripletMarginLoss",
]


class TripletMarginLoss(FusedLoss, original.TripletMarginLoss):
    """The hinge on every triplet, or on those of `indices_tuple`."""

    _bypassed = ("compute_loss",)
    _term_names = ("loss",)

    def _rule(self, mining: TripletRule) -> TripletRule:
        margin, soft = plain_number("margin", self.margin), bool(self.smooth_loss)
        return mining._replace(margin=margin, soft=soft, swap=bool(self.swap))

    def _has_rule_for(self, selection: Selection) -> bool:
        return selection.triplet_rule is not None

    def _apply_rule(self, batch: Batch, selection: Selection, terms: list[Term]) -> Tensor:
        assert selection.triplet_rule is not None
        loss, totals = terms[0].compute(batch, self._rule(selection.triplet_rule))
        if terms[0].high == math.inf:
            selection.totals["num_triplets"] = totals
        return loss

    def _simplified(self, selection: Selection, batch: Batch, terms: list[Term]) -> Selection:
        if selection.triplet_rule or self.swap or self.smooth_loss or not terms[0].ignores_zeros:
            return selection
        if not selection.holds_every_violation(batch, plain_number("margin", self.margin)):
            return selection
        return Pairs(selection.batch._replace(metric=batch.metric), EVERY_PAIR)

    def _score_listed(self, batch: Batch, columns: Any, terms: list[Term]) -> Tensor:
        rule = self._rule(EVERY_TRIPLET)
        if isinstance(columns, Tensor):
            return terms[0].compute(batch._replace(listed=columns), rule)[0]
        triplets = columns if len(columns) == 3 else join_on_anchors(columns, len(batch.rows))
        return terms[0].compute(with_listed(batch, *triplets), rule)[0]

    def _short_list(self, selection: Selection) -> Any:
        if isinstance(selection, Band):
            return selection.short_triplets()
        columns = selection.short_list()
        if columns is None or len(columns) == 3 or columns[0] is columns[2]:
            return columns
        length = joined_length(columns, len(selection.batch.rows))
        return columns if length <= selection.short_length() else None

    def _score_strips(self, batch: Batch, mine: Miner, terms: list[Term]) -> Tensor:
        (term,), rule = terms, self._rule(EVERY_TRIPLET)
        if term.high < math.inf or (term.low and rule.soft):
            term.refuse()

        def score(strip: Strip, rule: TripletRule) -> Iterator[Costs]:
            return triplet_costs(strip, mine(strip), rule, term.low)

        return sum_over_strips(batch, rule, score).reduced(terms, batch)

    def _drawn_indices(self, labels: Tensor, ref_labels: Tensor | None, terms: list[Term]) -> Any:
        if self.triplets_per_anchor == "all":
            return None
        # A way back to the original is taken now, or it would draw a second time.
        plain_number("margin", self.margin)
        if terms[0].is_bounded:
            terms[0].refuse()
        return draw_triplets(labels, ref_labels, self.triplets_per_anchor)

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


class ContrastiveLoss(FusedPairLoss, original.ContrastiveLoss):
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

    def _rule(self, batch: Batch) -> PairRule:
        positive = limit_of(batch, plain_number("pos_margin", self.pos_margin), upwards=True)
        negative = limit_of(batch, plain_number("neg_margin", self.neg_margin), upwards=False)
        return PairRule(positive_margin=positive, margin=negative, power=1, weight=1.0)

    def _rules(self, batch: Batch, limits: Limits) -> list[PairRule]:
        rule = self._rule(batch)
        return [one_side(rule, limits, positives) for positives in (True, False)]

    def _has_rule_for(self, selection: Selection) -> bool:
        return selection.pair_limits is not None

    def _apply_rule(self, batch: Batch, selection: Selection, terms: list[Term]) -> Tensor:
        assert selection.pair_limits is not None
        rules = self._rules(batch, selection.pair_limits)
        positive, selection.totals["num_pos_pairs"] = terms[0].compute(batch, rules[0])
        negative, selection.totals["num_neg_pairs"] = terms[1].compute(batch, rules[1])
        return positive + negative

    def _score_listed(self, batch: Batch, columns: Sequence[Tensor], terms: list[Term]) -> Tensor:
        rules = self._rules(batch, EVERY_PAIR)
        a1, p, a2, n = convert_to_pairs(columns, None)
        positive, _ = terms[0].compute(with_pairs(batch, a1, p, True), rules[0])
        negative, _ = terms[1].compute(with_pairs(batch, a2, n, False), rules[1])
        return positive + negative

    def _score_strips(self, batch: Batch, mine: Miner, terms: list[Term]) -> Tensor:
        for term in terms:
            if term.high < math.inf:
                term.refuse()

        def score(strip: Strip, rule: PairRule) -> Iterator[Costs]:
            return contrastive_costs(strip, mine(strip), rule, [term.low for term in terms])

        return sum_over_strips(batch, self._rule(batch), score, len(terms)).reduced(terms, batch)


pass_through(original, globals())
