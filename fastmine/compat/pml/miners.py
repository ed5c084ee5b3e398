"""pytorch-metric-learning's miners. Five are fused, and the other names pass through."""

import math
from typing import TYPE_CHECKING, Any

import torch
from pytorch_metric_learning import miners as original
from torch import Tensor

from ...arguments.values import check_choice
from ...backends.protocol import Batch, Pick
from ..passthrough import pass_through
from ..paths import FUSED, Path, ReportsPath, Unfusable, plain_number
from . import records
from .batches import batch_from_labels, geometry_of, is_similarity, limit_of
from .lazy_tuple import MinedTuple
from .selections import Band, Overlap, Pairs, Picks, Selection

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


__all__ = [
    "BatchEasyHardMiner",
    "BatchHardMiner",
    "MultiSimilarityMiner",
    "PairMarginMiner",
    "TripletMarginMiner",
]


class _Count:
    """An attribute such as `num_triplets`, which is counted when it is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, miner: Any, owner: type | None = None) -> Any:
        if miner is None:
            return self
        if self.name not in vars(miner):
            raise AttributeError(self.name)
        if isinstance(value := vars(miner)[self.name], Selection):
            value = vars(miner)[self.name] = value.count(self.name)
        return value

    def __set__(self, miner: Any, value: int) -> None:
        vars(miner)[self.name] = value


class FusedMiner(ReportsPath, original.BaseMiner):
    """Answers with a `MinedTuple`, and leaves the search to whoever uses it."""

    num_triplets, num_pos_pairs, num_neg_pairs = _Count(), _Count(), _Count()

    def _select(self, batch: Batch) -> Selection:
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """With plain counts, so that no copy of the last batch is stored."""
        counts = [name for name, value in vars(self).items() if isinstance(value, Selection)]
        return super().__getstate__() | {name: getattr(self, name) for name in counts}

    def select(
        self,
        rows: Tensor,
        labels: Tensor,
        refs: Tensor,
        ref_labels: Tensor | None,
        own_rows: Tensor | None = None,
        copy_refs: bool = True,
    ) -> MinedTuple:
        """Mines on the kernels, without each anchor's row in `own_rows`, or raises `Unfusable`."""
        self._require_fusable(rows, refs)
        distance = self.distance
        geometry = geometry_of(distance)
        batch = batch_from_labels(rows, labels, refs, ref_labels, geometry, own_rows)
        if copy_refs and batch.refs is not None and batch.ref_labels is not None:
            batch = batch._replace(refs=refs.detach().clone(), ref_labels=batch.ref_labels.clone())
        assert batch.labels is not None
        kept = batch._replace(rows=rows.detach().clone(), labels=batch.labels.clone())
        selection = self._select(kept)
        records.record_norms(distance, rows, refs)
        self._took(FUSED)
        return MinedTuple(selection)

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        ref_emb: Tensor | None = None,
        ref_labels: Tensor | None = None,
    ) -> Any:
        run = self._forward_for_compiled_code if torch.compiler.is_compiling() else super().forward
        return run(embeddings, labels, ref_emb, ref_labels)

    @torch.compiler.disable
    def _forward_for_compiled_code(self, *arguments: Any) -> Any:
        return super().forward(*arguments)

    def mine(
        self, embeddings: Tensor, labels: Tensor, ref_emb: Tensor, ref_labels: Tensor | None
    ) -> tuple[Tensor, ...]:
        try:
            return self.select(embeddings, labels, ref_emb, ref_labels)
        except Unfusable as reason:
            self._took(Path(False, str(reason)))
        return super().mine(embeddings, labels, ref_emb, ref_labels)

    def output_assertion(self, output: tuple[Tensor, ...]) -> None:
        if not isinstance(output, MinedTuple):
            super().output_assertion(output)
        elif len(output) == 3:
            self.__dict__["num_triplets"] = output.selection
        else:
            self.__dict__.update(num_pos_pairs=output.selection, num_neg_pairs=output.selection)


class TripletMarginMiner(FusedMiner, original.TripletMarginMiner):
    """The triplets on one side of a margin."""

    _bypassed = ("set_stats",)

    def __init__(self, margin: float = 0.2, type_of_triplets: str = "all", **kwargs: Any) -> None:
        self._band(type_of_triplets, 0.0)
        super().__init__(margin, type_of_triplets, **kwargs)

    @staticmethod
    def _band(kind: str, margin: float) -> tuple[float, float]:
        bands = {
            "all": (-math.inf, margin),
            "hard": (-math.inf, min(margin, 0.0)),
            "semihard": (0.0, margin),
            "easy": (margin, math.inf),
        }
        check_choice("type_of_triplets", kind, bands)
        return bands[kind]

    def _select(self, batch: Batch) -> Selection:
        band = self._band(self.type_of_triplets, plain_number("margin", self.margin))
        if self.collect_stats:
            records.record_triplet_means(self, batch)
        return Band(batch, *band)


class PairMarginMiner(FusedMiner, original.PairMarginMiner):
    """The positives beyond one margin and the negatives within another."""

    _bypassed = ("set_stats",)

    def _select(self, batch: Batch) -> Selection:
        beyond = limit_of(batch, plain_number("pos_margin", self.pos_margin), upwards=True)
        within = limit_of(batch, plain_number("neg_margin", self.neg_margin), upwards=False)
        if self.collect_stats:
            records.record_pair_means(self, batch)
        return Pairs(batch, (beyond, within))


class MultiSimilarityMiner(FusedMiner, original.MultiSimilarityMiner):
    """The pairs within `epsilon` of their anchor's hardest pair of the other kind."""

    def select(
        self, rows: Tensor, labels: Tensor, refs: Tensor, ref_labels: Any, *rest: Any, **more: Any
    ) -> MinedTuple:
        if (refs is rows) != (ref_labels is None or ref_labels is labels):
            raise Unfusable("the references share only their rows or only their labels")
        return super().select(rows, labels, refs, ref_labels, *rest, **more)

    def _select(self, batch: Batch) -> Selection:
        return Overlap(batch, plain_number("epsilon", self.epsilon))


class BatchEasyHardMiner(FusedMiner, original.BatchEasyHardMiner):
    """Each anchor's easiest, hardest or semi-hard positive and negative."""

    _bypassed = (
        "get_positives",
        "get_negatives",
        "get_mine_function",
        "get_max_per_row",
        "get_min_per_row",
        "get_x_per_row",
    )
    _width = 4

    def _pick(self, batch: Batch, strategy: str, allowed: Any, positive: bool) -> Pick | None:
        check_choice("a strategy", strategy, self.all_batch_mining_strategies)
        if strategy == self.ALL:
            return None
        low, high = -math.inf, math.inf
        if allowed is not None:
            low, high = float(allowed[0]), float(allowed[1])
            if is_similarity(batch):
                low, high = high, low
            low, high = limit_of(batch, low, upwards=False), limit_of(batch, high, upwards=True)
        return Pick((strategy != self.EASY) == positive, low, high, strategy == self.SEMIHARD)

    def _select(self, batch: Batch) -> Selection:
        positive = self._pick(batch, self.pos_strategy, self.allowed_pos_range, True)
        negative = self._pick(batch, self.neg_strategy, self.allowed_neg_range, False)
        selection = Picks(batch, (positive, negative), self._width)
        if self.collect_stats:
            records.record_picks(self, selection)
        return selection


class BatchHardMiner(BatchEasyHardMiner, original.BatchHardMiner):
    """Each anchor's farthest positive and nearest negative."""

    _width = 3


pass_through(original, globals())
