"""What a miner chose, held as a rule on a batch until somebody needs the indices."""

import math
import sys
from abc import ABC, abstractmethod

import torch
from pytorch_metric_learning.utils.loss_and_miner_utils import get_all_pairs_indices
from torch import Tensor

from ...backends.protocol import TOTALS, Batch, PairRule, Pick, Rule, TripletRule
from ...ops import search
from ...ops.distances import distance_matrix
from ...ops.loss import Objective, evaluate
from .batches import original_matrix

Columns = tuple[Tensor, ...]
Limits = tuple[float, float]  # PairRule's positives_beyond and negatives_within
EVERY_PAIR: Limits = (-math.inf, math.inf)
EVERY_TRIPLET = TripletRule("band")

# The miners' names for the lengths of their results, and the column that has each length.
COUNTS = {"num_triplets": 0, "num_pos_pairs": 0, "num_neg_pairs": 2}


def totals_of(batch: Batch, rule: Rule) -> dict[str, float]:
    return read_totals(evaluate(batch, Objective(rule), grad=False).totals)


def read_totals(totals: Tensor) -> dict[str, float]:
    return dict(zip(TOTALS, totals.tolist(), strict=True))


def one_side(limits: Limits, positives: bool) -> Limits:
    """The same limits for one kind of pair, with the other kind switched off."""
    return (limits[0], -math.inf) if positives else (math.inf, limits[1])


def _same_values(kept: Tensor | None, given: Tensor | None) -> bool:
    if kept is None or given is None or kept is given:
        return kept is given
    return kept.device == given.device and torch.equal(kept, given)


class Selection(ABC):
    """The batch is a copy, so the indices stay those of the moment of mining."""

    width = 3  # (a, p, n), or 4 for (a1, p, a2, n)
    triplet_rule: TripletRule | None = None  # under which a loss kernel mines the same triplets
    pair_limits: Limits | None = None  # likewise for pairs

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.expanded: Columns | None = None
        self.tallies: dict[str, Tensor] = {}  # totals that a loss left behind, by name in COUNTS

    @abstractmethod
    def _list(self) -> Columns: ...

    @torch.compiler.disable
    def columns(self) -> Columns:
        if self.expanded is None:
            # The modes that are on at the first reading must not leave their mark on the indices.
            with torch.inference_mode(False), torch._C._DisableFuncTorch():
                self.expanded = self._list()
        return self.expanded

    def triplets(self) -> Columns | None:
        """Unedited (a, p, n), if they come more cheaply than by checking and joining `columns`."""
        return None

    @torch.compiler.disable
    def count(self, name: str) -> int:
        """One of COUNTS, found without listing wherever a kernel can count."""
        if name in self.tallies:
            return int(read_totals(self.tallies[name])["mined"])
        if self.expanded is None and self.width == 3 and self.triplet_rule is not None:
            return int(totals_of(self.batch, self.triplet_rule)["mined"])
        if self.expanded is None and self.pair_limits is not None:
            beyond, within = one_side(self.pair_limits, name == "num_pos_pairs")
            rule = PairRule(positives_beyond=beyond, negatives_within=within)
            return int(totals_of(self.batch, rule)["mined"])
        return len(self.columns()[COUNTS[name]])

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


def _every_pair(batch: Batch) -> Columns:
    a1, p, a2, n = get_all_pairs_indices(batch.labels, batch.ref_labels)
    if batch.self_indices is not None:  # an anchor's own row has its label, so it is a positive
        others = p != batch.self_indices[a1]
        a1, p = a1[others], p[others]
    return a1, p, a2, n


class Band(Selection):
    """The triplets with low < g ≤ high."""

    def __init__(self, batch: Batch, low: float, high: float) -> None:
        super().__init__(batch)
        self.triplet_rule = TripletRule("band", low=low, high=high)

    def _list(self) -> Columns:
        rule, d = self.triplet_rule, original_matrix(self.batch)
        assert rule is not None
        if d is None:
            return tuple(search.triplets(self.batch, rule, sys.maxsize))
        a, p, n = every = search.triplets(self.batch, EVERY_TRIPLET, sys.maxsize)
        g = d[a, n] - d[a, p]
        return tuple(every[:, (rule.low < g) & (g <= rule.high)])


class Pairs(Selection):
    """The positives beyond one distance and the negatives within another."""

    width = 4

    def __init__(self, batch: Batch, limits: Limits) -> None:
        super().__init__(batch)
        self.pair_limits = limits
        if limits == EVERY_PAIR:
            self.triplet_rule = EVERY_TRIPLET

    def _list(self) -> Columns:
        a1, p, a2, n = _every_pair(self.batch)
        if self.pair_limits is None or self.pair_limits == EVERY_PAIR:
            return a1, p, a2, n
        d = distance_matrix(self.batch, None)
        far, near = d[a1, p] > self.pair_limits[0], d[a2, n] < self.pair_limits[1]
        return a1[far], p[far], a2[near], n[near]


class Picks(Selection):
    """One positive and one negative per anchor. A side without a `Pick` keeps all of its pairs."""

    def __init__(self, batch: Batch, picks: tuple[Pick | None, Pick | None], width: int) -> None:
        super().__init__(batch)
        self.picks, self.width = picks, width
        if picks == (search.FARTHEST, search.NEAREST):
            self.triplet_rule = TripletRule("hard")
        elif picks == (None, None):
            self.triplet_rule, self.pair_limits = EVERY_TRIPLET, EVERY_PAIR

    def triplets(self) -> Columns | None:
        if self.expanded is not None or None in self.picks:
            return None
        columns = self.columns()
        return columns[0], columns[1], columns[-1]

    def _list(self) -> Columns:
        positive, negative = self.picks
        found = search.extremes(self.batch, positive or search.FARTHEST, negative or search.NEAREST)
        if positive and negative:
            anchors = (found.amin(0) >= 0).nonzero()[:, 0]
            p, n = (found if len(anchors) == found.shape[1] else found[:, anchors]).unbind()
            return (anchors, p, n) if self.width == 3 else (anchors, p, anchors, n)
        columns = list(_every_pair(self.batch))
        for side, pick in enumerate(self.picks):
            if pick:
                anchors = (found[side] >= 0).nonzero()[:, 0]
                columns[2 * side : 2 * side + 2] = anchors, found[side, anchors]
        return tuple(columns)
