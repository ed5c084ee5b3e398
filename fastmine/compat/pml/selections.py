"""What a miner chose, held as a rule on a batch until somebody needs the indices."""

import functools
import math
import sys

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
from ...ops.distances import distance_matrix
from ...ops.loss import inspect_loss
from ...ops.objective import Objective
from ...stats import Stats, read_stats
from ...torch_private import outside_func_transforms
from .batches import is_similarity
from .listing import Columns, PairList, every_pair, few_triplets
from .strips import (
    Bounds,
    Mined,
    anchors_of,
    count_marks,
    marked,
    mine_band,
    mine_every_pair,
    mine_within,
    strip_height,
    strips,
)

Limits = tuple[float, float]  # PairRule's positives_beyond and negatives_within
EVERY_PAIR: Limits = (-math.inf, math.inf)
EVERY_TRIPLET = TripletRule("band")

# The miners' names for the lengths of their results, and the column that has each length.
_COUNTS = {"num_triplets": 0, "num_pos_pairs": 0, "num_neg_pairs": 2}
# A short list has this many entries for each anchor and each reference, or else that many in all.
_ENTRIES_PER_ROW, _ENTRIES = 100, 2**21
_TINY_LIST = 2**14  # which is quicker than a strip of any size
_UNCOPIED = 4  # how many times as long a list may be that is never copied
_MANY_STRIPS = 16  # beside which mining one of them twice costs little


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


class Selection:
    """The batch is a copy, so the indices stay those of the moment of mining."""

    width = 3  # (a, p, n), or 4 for (a1, p, a2, n)
    triplet_rule: TripletRule | None = None  # under which a loss kernel mines the same triplets
    pair_limits: Limits | None = None  # likewise for pairs
    bounds: Bounds | None = None  # under which a strip of distances gives the same pairs

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.expanded: Columns | None = None
        self.totals: dict[str, LossSums] = {}  # those that a loss left behind, by name in _COUNTS

    def mine(self, strip: slice, d: Tensor | None = None) -> Mined:
        """What is kept of some anchors' pairs. `d` may hold their distances already."""
        if self.bounds is None:
            return mine_every_pair(self.batch, strip)
        return mine_within(self.batch, strip, self._distances(strip, d), self.bounds)

    def _distances(self, strip: slice, known: Tensor | None = None) -> Tensor:
        return distance_matrix(anchors_of(self.batch, strip), None) if known is None else known

    def _list(self, limit: int) -> Columns | None:
        """Gives up as soon as the anchors so far have more than their share of `limit` entries."""
        batch, length = self.batch, 0
        if batch.is_empty:
            return *every_pair(batch, True), *every_pair(batch, False)
        positives, negatives = PairList(batch.rows.device), PairList(batch.rows.device)
        for strip in strips(batch):
            mined = self.mine(strip) if limit < sys.maxsize else self._mine_for_reading(strip)
            length += len(mined.anchors) + count_marks(mined.negatives)
            if length * len(batch.rows) > limit * strip.stop:
                return None
            if strip == slice(0, len(batch.rows)):
                return mined.anchors, mined.positives, *marked(mined.negatives)
            positives.extend(mined.anchors, mined.positives, strip.start)
            negatives.extend(*marked(mined.negatives), strip.start)
        return *positives.columns(), *negatives.columns()

    def _mine_for_reading(self, strip: slice) -> Mined:
        return self.mine(strip)

    @torch.compiler.disable
    def columns(self) -> Columns:
        if self.expanded is None:
            # The modes that are on at the first reading must not leave their mark on the indices.
            with torch.inference_mode(False), outside_func_transforms():
                self.expanded = self._list(sys.maxsize)
        assert self.expanded is not None
        return self.expanded

    def _room(self) -> int:
        return max(_ENTRIES_PER_ROW * (len(self.batch.rows) + len(self.batch.references)), _ENTRIES)

    def short_length(self) -> int:
        """Strips are quicker than a list that is longer than a third of the matrix."""
        third = len(self.batch.rows) * len(self.batch.references) // 3
        return min(max(third, _TINY_LIST), self._room())

    def short_list(self) -> Columns | None:
        """The indices, unless there are too many."""
        return self._list(self.short_length())

    def fits(self, batch: Batch) -> bool:
        """Whether the rule still stands for the indices, and those are in range for these rows."""
        kept = self.batch
        sizes = [(b.rows.shape[0], b.references.shape[0], b.rows.device) for b in (kept, batch)]
        return self.expanded is None and sizes[0] == sizes[1]

    def holds_every_violation(self, batch: Batch, margin: float) -> bool:
        """Whether the pairs are sure to make every triplet with g < margin in `batch`'s metric."""
        return False

    @torch.compiler.disable
    def count(self, name: str) -> int:
        """One of _COUNTS, found without a long list."""
        if name in self.totals:
            return read_stats(self.totals[name]).mined
        if self.expanded is None and self.width == 3 and self.triplet_rule is not None:
            return stats_of(self.batch, self.triplet_rule).mined
        if self.expanded is None and self.pair_limits is not None:
            rule = one_side(PairRule(), self.pair_limits, name == "num_pos_pairs")
            return stats_of(self.batch, rule).mined
        if columns := self.expanded or self.short_list():
            return len(columns[_COUNTS[name]])
        parts = map(self.mine, strips(self.batch))
        if name == "num_pos_pairs":
            return sum(len(mined.anchors) for mined in parts)
        return sum(count_marks(mined.negatives) for mined in parts)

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

    def mine(self, strip: slice, d: Tensor | None = None) -> Mined:
        rule = self.triplet_rule
        assert rule is not None
        return mine_band(self.batch, strip, self._distances(strip, d), rule.low, rule.high)

    def _list(self, limit: int) -> Columns | None:
        listed = self._triplets(limit)
        return None if listed is None else listed.unbind()

    def short_triplets(self) -> Tensor | None:
        """3×T, which the triplet kernel reads with no copy. So more fit than in a short list."""
        return self._triplets(_UNCOPIED * self._room())

    def _triplets(self, limit: int) -> Tensor | None:
        batch, rule = self.batch, self.triplet_rule
        assert rule is not None
        if limit < sys.maxsize and len(batch.rows) > _MANY_STRIPS * (height := strip_height(batch)):
            # Counting a whole batch that is plainly over the limit would add a quarter to its time.
            first = count_marks(self.mine(slice(0, height)).positive_counts())
            if first * len(batch.rows) > limit * height:
                return None
        if few := few_triplets(batch, rule):
            return torch.stack(few)
        try:
            return search.triplets(batch, rule, limit)
        except ValueError:  # the kernel counts them first
            if limit == sys.maxsize:
                raise
            return None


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


class Overlap(Selection):
    """The pairs that come within `slack` of their anchor's hardest pair of the other kind."""

    width = 4

    def __init__(self, batch: Batch, slack: float) -> None:
        super().__init__(batch)
        self.slack = slack
        self.bounds: Bounds = functools.partial(_near_the_hardest, slack)

    def _mine_for_reading(self, strip: slice) -> Mined:
        # NPairsLoss takes a label's first positive pair, so their order is the library's.
        d = self._distances(strip)
        mined = self.mine(strip, d)
        a, p = mined.anchors, mined.positives
        order = d[a, p].argsort(stable=True, descending=is_similarity(self.batch))
        return mined._replace(positives=p[order[a[order].argsort(stable=True)]])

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

    @functools.cached_property
    def _chosen(self) -> Tensor:
        """2×B: each anchor's picked positive and negative, or −1."""
        positive, negative = self.picks
        with torch.inference_mode(False):
            return search.extremes(self.batch, positive or FARTHEST, negative or NEAREST)

    def mine(self, strip: slice, d: Tensor | None = None) -> Mined:
        """Only where a side keeps all of its pairs, as otherwise the list is short."""
        mined, (positive, negative) = mine_every_pair(self.batch, strip), self.picks
        if not (positive or negative):
            return mined
        chosen = self._chosen[0 if positive else 1, strip]
        (a,) = torch.where(chosen >= 0)
        if positive:
            return mined._replace(anchors=a, positives=chosen[a])
        mined.negatives.zero_()[a, chosen[a]] = 1
        return mined

    def _list(self, limit: int) -> Columns | None:
        if None in self.picks:
            return super()._list(limit)
        p, n = self._chosen
        (a,) = torch.where((p >= 0) & (n >= 0))
        return (a, p[a], n[a]) if self.width == 3 else (a, p[a], a, n[a])
