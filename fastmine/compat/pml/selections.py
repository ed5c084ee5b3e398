"""What a miner chose, held as a rule on a batch until somebody needs the indices."""

import functools
import math
import sys
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ...backends.protocol import (
    FARTHEST,
    NEAREST,
    Batch,
    LossSums,
    PairRule,
    Pick,
    Rule,
    TripletRule,
)
from ...ops import search
from ...ops.cosine import has_zero_row
from ...ops.loss import inspect_loss
from ...ops.objective import Objective
from ...stats import Stats, read_stats
from ...torch_private import outside_func_transforms
from .batches import is_similarity
from .listing import Bounds, Columns, bounded_pairs, every_pair, few_triplets

Limits = tuple[float, float]  # PairRule's positives_beyond and negatives_within
EVERY_PAIR: Limits = (-math.inf, math.inf)
EVERY_TRIPLET = TripletRule("band")

# The miners' names for the lengths of their results, and the column that has each length.
_COUNTS = {"num_triplets": 0, "num_pos_pairs": 0, "num_neg_pairs": 2}


def stats_of(batch: Batch, rule: Rule) -> Stats:
    return read_stats(inspect_loss(batch, Objective(rule))[1])


def one_side(rule: PairRule, limits: Limits, positives: bool) -> PairRule:
    """The rule within the limits for one kind of pair, with the other kind switched off."""
    beyond, within = (limits[0], -math.inf) if positives else (math.inf, limits[1])
    return rule._replace(positives_beyond=beyond, negatives_within=within)


def _fixed(limits: Limits, nearest: Tensor, farthest: Tensor) -> tuple[Tensor, Tensor]:
    return torch.zeros_like(nearest) + limits[0], torch.zeros_like(nearest) + limits[1]


def _near_the_hardest(slack: float, nearest: Tensor, farthest: Tensor) -> tuple[Tensor, Tensor]:
    return nearest - slack, farthest + slack


def _same_values(kept: Tensor | None, given: Tensor | None) -> bool:
    if kept is None or given is None or kept is given:
        return kept is given
    return kept.device == given.device and torch.equal(kept, given)


class Selection(ABC):
    """The batch is a copy, so the indices stay those of the moment of mining."""

    width = 3  # (a, p, n), or 4 for (a1, p, a2, n)
    triplet_rule: TripletRule | None = None  # under which a loss kernel mines the same triplets
    pair_limits: Limits | None = None  # likewise for pairs
    bounds: Bounds | None = None  # under which a strip of distances gives the same pairs

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.expanded: Columns | None = None
        self.totals: dict[str, LossSums] = {}  # those that a loss left behind, by name in _COUNTS

    @abstractmethod
    def _list(self) -> Columns: ...

    @torch.compiler.disable
    def columns(self) -> Columns:
        if self.expanded is None:
            # The modes that are on at the first reading must not leave their mark on the indices.
            with torch.inference_mode(False), outside_func_transforms():
                self.expanded = self._list()
        return self.expanded

    def trusted_columns(self, batch: Batch) -> Columns | None:
        """The columns, if they need no checks: nobody has had them, and they fit these rows."""
        kept = self.batch
        sizes = [(b.rows.shape[0], b.references.shape[0], b.rows.device) for b in (kept, batch)]
        return self.columns() if self.expanded is None and sizes[0] == sizes[1] else None

    def holds_every_violation(self, batch: Batch, margin: float) -> bool:
        """Whether the pairs are sure to make every triplet with g < margin in `batch`'s metric."""
        return False

    @torch.compiler.disable
    def count(self, name: str) -> int:
        """One of _COUNTS, found without listing wherever a kernel can count."""
        if name in self.totals:
            return read_stats(self.totals[name]).mined
        if self.expanded is None and self.width == 3 and self.triplet_rule is not None:
            return stats_of(self.batch, self.triplet_rule).mined
        if self.expanded is None and self.pair_limits is not None:
            rule = one_side(PairRule(), self.pair_limits, name == "num_pos_pairs")
            return stats_of(self.batch, rule).mined
        return len(self.columns()[_COUNTS[name]])

    def obstacle(self, batch: Batch) -> str | None:
        """Why a loss on these rows cannot simply apply the rule itself."""
        kept = self.batch
        if self.expanded is not None:
            return "the miner's result had been read, so it may have been edited"
        if (kept.metric, kept.normalize) != (batch.metric, batch.normalize):
            return "the miner and the loss use different distances"
        if not (_same_values(kept.rows, batch.rows) and _same_values(kept.refs, batch.refs)):
            return "the miner saw other embeddings than the loss"
        return None


class Band(Selection):
    """The triplets with low < g ≤ high."""

    def __init__(self, batch: Batch, low: float, high: float) -> None:
        super().__init__(batch)
        self.triplet_rule = TripletRule("band", low=low, high=high)

    def _list(self) -> Columns:
        batch, rule = self.batch, self.triplet_rule
        assert rule is not None
        return few_triplets(batch, rule) or search.triplets(batch, rule, sys.maxsize).unbind()


class Pairs(Selection):
    """The positives beyond one distance and the negatives within another."""

    width = 4

    def __init__(self, batch: Batch, limits: Limits) -> None:
        super().__init__(batch)
        self.pair_limits = limits
        if limits == EVERY_PAIR:
            self.triplet_rule = EVERY_TRIPLET
        else:
            self.bounds = functools.partial(_fixed, limits)

    def _list(self) -> Columns:
        if self.bounds is None:
            return *every_pair(self.batch, True), *every_pair(self.batch, False)
        return bounded_pairs(self.batch, self.bounds)


class Overlap(Selection):
    """The pairs that come within `slack` of their anchor's hardest pair of the other kind."""

    width = 4

    def __init__(self, batch: Batch, slack: float) -> None:
        super().__init__(batch)
        self.slack = slack
        self.bounds: Bounds = functools.partial(_near_the_hardest, slack)

    def _list(self) -> Columns:
        # NPairsLoss takes a label's first positive pair, so their order is the library's.
        return bounded_pairs(self.batch, self.bounds, sort_positives=True)

    def holds_every_violation(self, batch: Batch, margin: float) -> bool:
        # Both pairs of a triplet with g < slack are mined, as each is that near to the other.
        kept = self.batch
        if self.expanded is not None or kept.normalize != batch.normalize:
            return False
        if kept.metric == batch.metric:
            return margin <= self.slack
        # Among unit rows, cosines differ by at most twice what Euclidean distances do.
        return (
            is_similarity(kept)
            and (batch.metric, batch.normalize) == ("euclidean", True)
            and 0 < 2 * margin <= self.slack
            and not (has_zero_row(kept.rows) or has_zero_row(kept.references))
        )


class Picks(Selection):
    """One positive and one negative per anchor. A side without a `Pick` keeps all of its pairs."""

    def __init__(self, batch: Batch, picks: tuple[Pick | None, Pick | None], width: int) -> None:
        super().__init__(batch)
        self.picks, self.width = picks, width
        if picks == (FARTHEST, NEAREST):
            self.triplet_rule = TripletRule("extremes")
        elif picks == (None, None):
            self.triplet_rule, self.pair_limits = EVERY_TRIPLET, EVERY_PAIR

    def _list(self) -> Columns:
        positive, negative = self.picks
        if not (positive or negative):
            return Pairs(self.batch, EVERY_PAIR).columns()
        p, n = search.extremes(self.batch, positive or FARTHEST, negative or NEAREST)
        complete = (p if positive else n) >= 0
        if positive and negative:
            complete &= n >= 0
        (a,) = torch.where(complete)
        p, n = p[a], n[a]
        if self.width == 3:
            return a, p, n
        return (
            *((a, p) if positive else every_pair(self.batch, True)),
            *((a, n) if negative else every_pair(self.batch, False)),
        )
