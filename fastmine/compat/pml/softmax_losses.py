"""NT-Xent, SupCon, multi-similarity and circle, on the softmax kernel or on a miner's pairs."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from pytorch_metric_learning import losses as original
from pytorch_metric_learning.utils.loss_and_miner_utils import convert_to_pairs
from torch import Tensor

from ...arguments.options import Options
from ...backends.protocol import Batch, SoftmaxRule
from ...losses.circle import circle_options
from ...losses.multi_similarity import multi_similarity_options
from ...losses.ntxent import ntxent_options
from ...losses.supcon import supcon_options
from ...ops.loss import fused_loss
from ...ops.objective import Objective
from ...stats import read_stats
from ...torch_private import has_forward_hooks
from ..paths import Unfusable, parsed, plain_number
from .batches import is_similarity
from .loss_base import FusedPairLoss, Miner, strip_miner
from .selections import EVERY_PAIR, Selection
from .similarities import Reader, StripPairs, listed_similarities, mined_similarities
from .softmax_terms import Similarities, softmax_terms
from .strip_sums import Costs, Strip, sum_over_strips
from .strips import count_marks
from .terms import Term

_FAR = -1e20  # a similarity that adds nothing to a log-sum-exp, and stays finite at any scale


class _FusedSoftmaxLoss(FusedPairLoss):
    """The library has a term for every row, or in NT-Xent for every positive pair, if only a 0."""

    _bypassed = (
        "compute_loss",
        "_compute_loss",
        "mat_based_loss",
        "pair_based_loss",
        "_assert_either_pos_or_neg",
    )
    _term_names = ("loss",)

    def _options(self) -> Options:
        raise NotImplementedError

    def _rule(self, batch: Batch, term: Term) -> Any:
        if not is_similarity(batch):
            raise Unfusable(f"the distance {type(self.distance).__name__} has no softmax kernel")
        if term.is_bounded:
            term.refuse()
        return self._options().objective.rule

    def _has_rule_for(self, selection: Selection) -> bool:
        return selection.pair_limits == EVERY_PAIR

    def _short_list(self, selection: Selection) -> Sequence[Tensor] | None:
        # Such a miner lists from strips, and these losses read a list in strips again.
        if selection.bounds is not None and not selection.batch.is_empty:
            return None
        return selection.short_list()

    def _apply_rule(self, batch: Batch, selection: Selection, terms: list[Term]) -> Tensor:
        (term,), count = terms, batch.rows.shape[0]
        rule = self._rule(batch, term)
        if rule.form == "mean" and _only_some_have_negatives(batch):
            return self._score_strips(batch, strip_miner(selection, batch), terms)
        per_row = rule.form != "pairs"
        over_rows = per_row and term.reduction == "mean"
        objective = Objective(rule, "sum" if over_rows else term.reduction)
        loss, report = fused_loss(batch._replace(metric="dot"), objective)
        if term.reducer.collect_stats:
            mined = read_stats(report).mined
            term.record(count if per_row else mined, mined)
        return loss / max(count, 1) if over_rows else loss

    def _score_listed(self, batch: Batch, columns: Sequence[Tensor], terms: list[Term]) -> Tensor:
        rule = self._rule(batch, terms[0])
        read = listed_similarities(batch, convert_to_pairs(columns, None), _counts_repeats(rule))
        return _score(batch, rule, terms, read)

    def _score_strips(self, batch: Batch, mine: Miner, terms: list[Term]) -> Tensor:
        def read(strip: Strip, rule: SoftmaxRule) -> StripPairs:
            return mined_similarities(strip, mine(strip), rule, _counts_repeats(rule))

        return _score(batch, self._rule(batch, terms[0]), terms, read)


def _counts_repeats(rule: SoftmaxRule) -> bool:
    """All but NT-Xent mark the listed pairs in a mask, where repeats are lost."""
    return rule.form == "pairs"


def _score(batch: Batch, rule: SoftmaxRule, terms: list[Term], read: Reader) -> Tensor:
    any_negative = False

    def score(strip: Strip, rule: SoftmaxRule) -> Iterator[Costs]:
        nonlocal any_negative
        pairs, count = read(strip, rule), strip.batch.rows.shape[0]
        any_negative |= len(pairs.negatives.anchors) > 0
        anchors, costs = softmax_terms(pairs.rule, pairs.positives, pairs.negatives, count)
        if rule.form == "mean" and anchors.shape[0] < count:
            costs = torch.cat([costs, _among_positives(rule, pairs.positives, anchors, count)])
        if pairs.repeats is None:
            size = len(pairs.positives.anchors) if rule.form == "pairs" else count
            yield Costs(costs.sum(), size, len(costs))
        else:  # the pairs come from triplets, so each has a negative and thus a cost
            size = count_marks(pairs.repeats)
            yield Costs((costs * pairs.repeats).sum(), size, size)

    sums = sum_over_strips(batch, rule, score)
    if rule.form == "mean" and not any_negative:  # the library's SupCon then has no terms
        sums = sums._replace(totals=sums.totals * 0, active=[0])
    return sums.reduced(terms, batch)


def _only_some_have_negatives(batch: Batch) -> bool:
    """SupCon then has terms that the kernel leaves out. It takes references of a single label."""
    labels, theirs = batch.labels, batch.ref_labels
    if labels is None or theirs is None or batch.is_empty:
        return False
    return bool((theirs == theirs[0]).all() and (labels != theirs[0]).any())


def _among_positives(
    rule: SoftmaxRule, positives: Similarities, done: Tensor, count: int
) -> Tensor:
    """SupCon's costs for the anchors without a negative. With only one positive, that is 0."""
    (lone,) = torch.where(positives.anchors.bincount(minlength=count).index_fill(0, done, 0) > 1)
    if not len(lone):
        return positives.values.new_empty(0)
    far = Similarities(lone, positives.values.new_full(lone.shape, _FAR))
    return softmax_terms(rule, positives, far, count)[1]


def _at_temperature(parse: Any, temperature: Any) -> Options:
    """A temperature that is not positive is an error, where the original would train on."""
    try:
        return parse(temperature)
    except TypeError as error:
        raise Unfusable(f"for the kernel, {error}") from None


class NTXentLoss(_FusedSoftmaxLoss, original.NTXentLoss):
    """Each positive pair against its anchor's negatives."""

    def _options(self) -> Options:
        return _at_temperature(ntxent_options, self.temperature)


class SupConLoss(_FusedSoftmaxLoss, original.SupConLoss):
    """Each anchor's positives against all of its pairs."""

    def _options(self) -> Options:
        return _at_temperature(supcon_options, self.temperature)


class MultiSimilarityLoss(_FusedSoftmaxLoss, original.MultiSimilarityLoss):
    """A soft maximum over each anchor's positives, and one over its negatives."""

    def _options(self) -> Options:
        return parsed(multi_similarity_options, self.alpha, self.beta, self.base)


class CircleLoss(_FusedSoftmaxLoss, original.CircleLoss):
    """Each anchor's pairs, weighted by how far they are from their optimum."""

    def _options(self) -> Options:
        # The original reads these four numbers, which it takes from `m` only in its constructor.
        m = plain_number("m", self.delta_n)
        if (self.op, self.on, self.delta_p) != (1 + m, -m, 1 - m):
            raise Unfusable("op, on, delta_p and delta_n are not those of one margin")
        soft = self.soft_plus
        if type(soft) is not torch.nn.Softplus or soft.beta != 1 or has_forward_hooks(soft):
            raise Unfusable("soft_plus has been changed")
        return parsed(circle_options, m, self.gamma)
