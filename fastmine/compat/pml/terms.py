"""Reads the library's reducers as the kernels' reductions."""

import math
from typing import Any, NoReturn

from pytorch_metric_learning import reducers
from torch import Tensor

from ...backends.protocol import Batch, Count, HingeRule, LossSums, PairRule
from ...ops.loss import fused_loss
from ...ops.objective import Objective, Reduction
from ...stats import read_stats
from ...torch_private import has_forward_hooks
from ..paths import Unfusable, plain_number

_PLAIN: dict[type, Reduction] = {reducers.MeanReducer: "mean", reducers.SumReducer: "sum"}
_THRESHOLDS = (reducers.AvgNonZeroReducer, reducers.ThresholdReducer)


class Term:
    """One of a loss's named parts. Its reducer takes only the costs between `low` and `high`."""

    reduction: Reduction
    low, high = 0.0, math.inf

    def __init__(self, reducer: Any) -> None:
        self.reducer, kind = reducer, type(reducer)
        if kind in _PLAIN:
            self.reduction = _PLAIN[kind]
        elif kind in _THRESHOLDS:
            low = -1.0 if reducer.low is None else plain_number("low", reducer.low)
            self.reduction, self.low = ("mean", 0.0) if low < 0 else ("mean_active", low)
            if reducer.high is not None:
                self.high = plain_number("high", reducer.high)
            if self.high <= self.low or (reducer.collect_stats and self.is_bounded):
                self.refuse()
        else:
            raise Unfusable(f"the reducer {kind.__name__} has no kernel")
        if has_forward_hooks(reducer):
            raise Unfusable("the reducer has a forward hook")

    @property
    def is_bounded(self) -> bool:
        return self.low > 0 or self.high < math.inf

    @property
    def ignores_zeros(self) -> bool:
        """Whether more pairs or triplets that cost nothing would change nothing."""
        return self.reduction != "mean" and not self.reducer.collect_stats

    def refuse(self) -> NoReturn:
        name, low, high = type(self.reducer).__name__, self.reducer.low, self.reducer.high
        raise Unfusable(f"{name}(low={low}, high={high}) has no kernel for this step")

    def compute(self, batch: Batch, rule: HingeRule) -> tuple[Tensor, LossSums]:
        if self.is_bounded:
            rule = self._bounded(batch, rule)
        loss, report = fused_loss(batch, Objective(rule, self.reduction))
        if self.reducer.collect_stats:
            stats = read_stats(report)
            self.record(stats.mined, stats.active)
        if self.low:
            loss = loss + report.counts[Count.ACTIVE].sign().to(loss) * self.low
        return loss, report

    def _bounded(self, batch: Batch, rule: HingeRule) -> HingeRule:
        """A margin less by `low` leaves the costs above it, less `low`. `high` cuts a band."""
        if isinstance(rule, PairRule):
            if self.high < math.inf:
                self.refuse()
            return rule._replace(
                positive_margin=rule.positive_margin + self.low,
                margin=rule.margin - self.low,
            )
        is_band = rule.mining == "band" and batch.listed is None and not rule.swap
        if rule.soft or (self.high < math.inf and not is_band):
            self.refuse()
        return rule._replace(
            margin=rule.margin - self.low, low=max(rule.low, rule.margin - self.high)
        )

    def reduce(self, total: Tensor, size: int, active: int) -> Tensor:
        """From the sum of `size` costs, of which `active` are above 0."""
        if self.reducer.collect_stats:
            self.record(size, active)
        if self.reduction == "sum":
            return total
        return total / max(size if self.reduction == "mean" else active, 1)

    def record(self, mined: int, active: int) -> None:
        self.reducer.losses_size = max(mined, 1)  # no terms count as one zero
        if isinstance(self.reducer, reducers.ThresholdReducer):
            passed = mined if self.reduction == "mean" else active
            self.reducer.num_past_filter = self.reducer.num_above_low = passed
