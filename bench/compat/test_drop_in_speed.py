"""The same training step through each library and through its stand-in: forward and backward.

    pytest bench/compat --benchmark-columns=median --benchmark-group-by=param:case,param:size

Both run with their default options. `-k "not all_triplets"` skips the cases that take 8 GB.
"""

import itertools
import time
from types import SimpleNamespace

import pytest
import pytorch_metric_learning.losses
import pytorch_metric_learning.miners
import sentence_transformers.sentence_transformer.losses
import torch

from fastmine.compat import pml
from fastmine.compat import sentence_transformers as fused_sentence_losses

LIBRARIES = {
    "fastmine": SimpleNamespace(losses=pml.losses, miners=pml.miners, text=fused_sentence_losses),
    "original": SimpleNamespace(
        losses=pytorch_metric_learning.losses,
        miners=pytorch_metric_learning.miners,
        text=sentence_transformers.sentence_transformer.losses,
    ),
}
WIDTH, SLOTS = 128, 16_384
PER_LABEL = {64: 4, 1800: 40}
SECONDS = 0.5  # for each measurement, unless a single call takes longer


def metric_learning(loss, miner=None):
    def build(library):
        criterion = getattr(library.losses, loss)()
        if miner is None:
            return criterion
        mining = getattr(library.miners, miner)()
        return lambda rows, labels: criterion(rows, labels, mining(rows, labels))

    return build


def memory(loss, miner=None):
    def build(library):
        mining = miner and getattr(library.miners, miner)()
        full = library.losses.CrossBatchMemory(
            getattr(library.losses, loss)(), WIDTH, SLOTS, mining
        )
        # Earlier batches held other identities too: 1,000 in all.
        full.add_to_memory(torch.randn(SLOTS, WIDTH), torch.randint(1000, (SLOTS,)), SLOTS)
        return full

    return build


def text(loss):
    def build(library):
        criterion = getattr(library.text, loss)(None)
        return lambda rows, labels: criterion.compute_loss_from_embeddings([rows], labels)

    return build


CASES = {
    "batch_hard_miner": metric_learning("TripletMarginLoss", "BatchHardMiner"),
    "all_triplets": metric_learning("TripletMarginLoss"),
    "all_triplets_margin_miner": metric_learning("TripletMarginLoss", "TripletMarginMiner"),
    "easy_hard_miner": metric_learning("TripletMarginLoss", "BatchEasyHardMiner"),
    "contrastive": metric_learning("ContrastiveLoss"),
    "contrastive_pair_miner": metric_learning("ContrastiveLoss", "PairMarginMiner"),
    "contrastive_other_miner": metric_learning("ContrastiveLoss", "MultiSimilarityMiner"),
    "memory_contrastive": memory("ContrastiveLoss"),
    "memory_batch_hard": memory("TripletMarginLoss", "BatchHardMiner"),
    "text_hard": text("BatchHardTripletLoss"),
    "text_soft": text("BatchHardSoftMarginTripletLoss"),
    "text_semihard": text("BatchSemiHardTripletLoss"),
    "text_all": text("BatchAllTripletLoss"),
}


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("size", PER_LABEL)
@pytest.mark.parametrize("case", CASES)
def test_step(benchmark, case, size, library):
    torch.manual_seed(0)
    loss = CASES[case](LIBRARIES[library])
    # Enough different batches that a memory never holds two copies of one row.
    count = SLOTS // size + 1 if case.startswith("memory") else 1
    identities = torch.arange(size) // PER_LABEL[size]
    batches = itertools.cycle(
        [
            (torch.randn(size, WIDTH, requires_grad=True), torch.randperm(1000)[identities])
            for _ in range(count)
        ]
    )

    def step():
        rows, labels = next(batches)
        rows.grad = None
        loss(rows, labels).backward()

    def timed():
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    warm = timed()
    rounds = 1 if warm > 2 else max(3, int(SECONDS / timed()))
    benchmark.pedantic(step, rounds=rounds)
