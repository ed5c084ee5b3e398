"""What is measured: each step is a row, and each input a column, of the printed tables."""

import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import pytorch_metric_learning.losses
import pytorch_metric_learning.miners
import sentence_transformers.sentence_transformer.losses
import torch
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.reducers import ThresholdReducer
from pytorch_metric_learning.utils.loss_and_miner_utils import get_all_pairs_indices
from torch import Tensor

from bench.data import batch
from fastmine.compat import pml
from fastmine.compat import sentence_transformers as fused_sentence_losses

DROP_IN = SimpleNamespace(losses=pml.losses, miners=pml.miners, text=fused_sentence_losses)
LIBRARY = SimpleNamespace(
    losses=pytorch_metric_learning.losses,
    miners=pytorch_metric_learning.miners,
    text=sentence_transformers.sentence_transformer.losses,
)
SLOTS, IDENTITIES = 4096, 1000  # in a memory
Call = Callable[[], object]


class Input(NamedTuple):
    rows: int
    width: int
    per_label: int
    kind: str = "random"  # one of bench.data's, or "drawn labels", which leaves some rows alone
    threads: int = 2

    @property
    def name(self) -> str:
        notes = [self.kind] * (self.kind != "random") + ["one thread"] * (self.threads == 1)
        return ", ".join([f"{self.rows:,}×{self.width} /{self.per_label}", *notes])

    def make(self) -> tuple[Tensor, Tensor]:
        drawn = self.kind == "drawn labels"
        rows, labels = batch(*self[:3], "random" if drawn else self.kind)
        if drawn:
            labels = torch.randint(self.rows // self.per_label, (self.rows,))
        return rows.requires_grad_(), labels


class Step(NamedTuple):
    build: Callable[[SimpleNamespace, Tensor, Tensor], Call]
    is_linear: bool = True  # in the drop-in's memory
    # The library's bytes for each positive pair with each negative pair, if it compares them all.
    join_bytes: int = 0
    joins_triplets: bool = False  # whether both kinds of pair come once for each triplet

    def fits(self, source: Input) -> bool:
        """Whether the library's join takes less than a gigabyte."""
        positives = source.rows * (source.per_label - 1)
        others = source.rows - source.per_label
        joined = (
            (positives * others) ** 2 if self.joins_triplets else positives * source.rows * others
        )
        return self.join_bytes * joined < 1e9


def _training(loss: Callable[[Tensor], Tensor], rows: Tensor) -> Call:
    def call() -> None:
        rows.grad = None
        loss(rows).backward()

    return call


def _miner(library: SimpleNamespace, name: str | None) -> Callable[..., tuple] | None:
    return name and getattr(library.miners, f"{name}Miner")()


def loss(name: str, miner: str | None = None, **options: object) -> Callable[..., Call]:
    def build(library: SimpleNamespace, rows: Tensor, labels: Tensor) -> Call:
        criterion, mine = getattr(library.losses, name)(**options), _miner(library, miner)
        return _training(lambda x: criterion(x, labels, mine and mine(x, labels)), rows)

    return build


def on_every_pair(library: SimpleNamespace, rows: Tensor, labels: Tensor) -> Call:
    criterion, pairs = library.losses.ContrastiveLoss(), get_all_pairs_indices(labels)
    return _training(lambda x: criterion(x, labels, pairs), rows)


def reading(miner: str) -> Callable[..., Call]:
    def build(library: SimpleNamespace, rows: Tensor, labels: Tensor) -> Call:
        mine = _miner(library, miner)
        return lambda: tuple(mine(rows, labels))

    return build


def memory(name: str, miner: str | None = None) -> Callable[..., Call]:
    def build(library: SimpleNamespace, rows: Tensor, labels: Tensor) -> Call:
        slots, width = max(SLOTS, len(rows)), rows.shape[1]
        inner = getattr(library.losses, name)()
        full = library.losses.CrossBatchMemory(inner, width, slots, _miner(library, miner))
        full.add_to_memory(torch.randn(slots, width), torch.randint(IDENTITIES, (slots,)), slots)
        # Each call brings other rows and identities, or the memory would fill with copies.
        turns = itertools.count(0, 37)

        def step(x: Tensor) -> Tensor:
            return full(x + torch.randn_like(x[0]), (labels + next(turns)) % IDENTITIES)

        return _training(step, rows)

    return build


def text(name: str) -> Callable[..., Call]:
    def build(library: SimpleNamespace, rows: Tensor, labels: Tensor) -> Call:
        criterion = getattr(library.text, name)(None)
        return _training(lambda x: criterion.compute_loss_from_embeddings([x], labels), rows)

    return build


def classifier(name: str, classes: int = IDENTITIES) -> Callable[..., Call]:
    def build(library: SimpleNamespace, rows: Tensor, labels: Tensor) -> Call:
        criterion = getattr(library.losses, name)(num_classes=classes, embedding_size=rows.shape[1])

        def step(x: Tensor) -> Tensor:
            criterion.zero_grad()
            return criterion(x, labels)

        return _training(step, rows)

    return build


def ranking(library: SimpleNamespace, rows: Tensor, labels: Tensor) -> Call:
    criterion = library.text.MultipleNegativesRankingLoss(None)
    documents = (rows + torch.randn_like(rows)).detach().requires_grad_()

    def step(x: Tensor) -> Tensor:
        documents.grad = None
        return criterion.compute_loss_from_embeddings([x, documents], labels)

    return _training(step, rows)


_TRIPLET, _CONTRASTIVE = "TripletMarginLoss", "ContrastiveLoss"
_CUT_OFF = {"distance": CosineSimilarity(), "reducer": ThresholdReducer(high=0.3)}
STEPS = {
    "`TripletMarginLoss`": Step(loss(_TRIPLET)),
    "Triplet, cosine, `high=0.3`": Step(loss(_TRIPLET, **_CUT_OFF)),
    "Triplet, 10 per anchor": Step(loss(_TRIPLET, triplets_per_anchor=10)),
    "Triplet + `TripletMarginMiner`": Step(loss(_TRIPLET, "TripletMargin")),
    "Triplet + `BatchHardMiner`": Step(loss(_TRIPLET, "BatchHard")),
    "Triplet + `BatchEasyHardMiner`": Step(loss(_TRIPLET, "BatchEasyHard")),
    "Triplet + `MultiSimilarityMiner`": Step(loss(_TRIPLET, "MultiSimilarity"), join_bytes=1),
    "Triplet, margin 0.2 + `MultiSimilarityMiner`": Step(
        loss(_TRIPLET, "MultiSimilarity", margin=0.2), join_bytes=1
    ),
    "`ContrastiveLoss`": Step(loss(_CONTRASTIVE)),
    "Contrastive + `PairMarginMiner`": Step(loss(_CONTRASTIVE, "PairMargin")),
    "Contrastive + `BatchHardMiner`": Step(loss(_CONTRASTIVE, "BatchHard")),
    "Contrastive + `MultiSimilarityMiner`": Step(loss(_CONTRASTIVE, "MultiSimilarity")),
    "Contrastive + `TripletMarginMiner`": Step(loss(_CONTRASTIVE, "TripletMargin")),
    "Contrastive on a list of every pair": Step(on_every_pair, False),
    "`NTXentLoss`": Step(loss("NTXentLoss"), join_bytes=16),
    "NT-Xent + `TripletMarginMiner`": Step(loss("NTXentLoss", "TripletMargin"), True, 16, True),
    "`SupConLoss`": Step(loss("SupConLoss")),
    "`MultiSimilarityLoss` + its miner": Step(loss("MultiSimilarityLoss", "MultiSimilarity")),
    "`ArcFaceLoss`, 1,000 classes": Step(classifier("ArcFaceLoss")),
    "`SubCenterArcFaceLoss`": Step(classifier("SubCenterArcFaceLoss")),
    "`ProxyAnchorLoss`, 11,318 classes": Step(classifier("ProxyAnchorLoss", 11_318)),
    "`CrossBatchMemory`, contrastive": Step(memory(_CONTRASTIVE)),
    "`CrossBatchMemory`, batch-hard": Step(memory(_TRIPLET, "BatchHard")),
    "`BatchHardMiner`, read": Step(reading("BatchHard")),
    "`BatchEasyHardMiner`, read": Step(reading("BatchEasyHard")),
    "`TripletMarginMiner`, read": Step(reading("TripletMargin"), False),
    "`PairMarginMiner`, read": Step(reading("PairMargin")),
    "`MultiSimilarityMiner`, read": Step(reading("MultiSimilarity"), False),
    "`BatchHardTripletLoss`": Step(text("BatchHardTripletLoss")),
    "`BatchHardSoftMarginTripletLoss`": Step(text("BatchHardSoftMarginTripletLoss")),
    "`BatchSemiHardTripletLoss`": Step(text("BatchSemiHardTripletLoss")),
    "`BatchAllTripletLoss`": Step(text("BatchAllTripletLoss")),
    "`MultipleNegativesRankingLoss`": Step(ranking),
}

USUAL = Input(1800, 128, 40)
INPUTS = [
    Input(8, 16, 2),
    Input(32, 2048, 4),
    Input(64, 384, 2, "drawn labels"),
    Input(150, 33, 75),
    Input(512, 2, 2),
    Input(257, 4095, 4),
    Input(256, 512, 4),
    Input(350, 64, 35, "trained"),
    Input(128, 127, 4, "float64"),
    Input(128, 127, 4, "bfloat16"),
    Input(128, 127, 4, "float16"),
    Input(256, 128, 4, threads=1),
    USUAL,
]
TENFOLD, LARGEST = USUAL._replace(rows=18_000), USUAL._replace(rows=100_000)
UNTRAINED = Input(10_000, 128, 8)  # where a miner keeps nearly every pair
AT_LARGEST = ["Triplet + `BatchHardMiner`", "`ContrastiveLoss`", "`BatchHardTripletLoss`"]
