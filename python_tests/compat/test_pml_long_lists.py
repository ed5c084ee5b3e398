"""Every miner with every loss, where the list would be long and strips take its place."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_metric_learning import losses as their_losses
from pytorch_metric_learning import miners as their_miners
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastmine.compat.pml import listing, losses, miners, selections, strips

from . import test_pml_differential as hinges
from . import test_pml_softmax as softmax
from .comparing import assert_same, batches, random_batch
from .test_pml_differential import FUSED_DISTANCES, FUSED_REDUCERS, MINERS, both, build, step

ABOVE = st.just(("ThresholdReducer", {"low": 0.12}))


@contextlib.contextmanager
def no_short_lists(searching=False):
    """Also makes the strips small. `searching` counts triplets as for large classes."""
    sizes = {"_STRIP_ENTRIES": 1, "_STRIP_ROWS": 9, "_FEW_POSITIVES": 0 if searching else 99}
    with (
        mock.patch.multiple(strips, **sizes),
        mock.patch.multiple(selections, _ENTRIES_PER_ROW=0, _ENTRIES=0),
        mock.patch.object(listing, "_DIRECT_ROWS", 0),
    ):
        yield


def assert_same_counts(ours, theirs):
    for name in ("num_triplets", "num_pos_pairs", "num_neg_pairs"):
        assert getattr(ours, name, None) == getattr(theirs, name, None)


@settings(max_examples=150)
@given(
    batches(least=6),
    hinges.any_loss(swap=True),
    MINERS,
    FUSED_DISTANCES,
    FUSED_REDUCERS | ABOVE,
    st.none() | FUSED_DISTANCES,
    st.booleans(),
)
def test_hinges_match(batch, loss, miner, distance, reducer, miner_distance, searching):
    rows, labels = batch
    ours, theirs = both(loss, miner, distance, reducer, miner_distance)
    with hinges.comparable(), no_short_lists(searching):
        assert_same(step(*ours, labels), step(*theirs, labels), rows)
        assert_same_counts(ours[1], theirs[1])


@settings(max_examples=80)
@given(batches(least=6), softmax.SETUPS, MINERS, FUSED_REDUCERS, FUSED_DISTANCES, st.booleans())
def test_softmax_losses_match(batch, setup, miner, reducer, miner_distance, searching):
    rows, labels = batch[0][:14], batch[1][:14]  # the original's NT-Xent squares the list
    ours, theirs = both(setup[0], miner, setup[1], reducer, miner_distance)
    with softmax.comparable(), no_short_lists(searching):
        assert_same(step(*ours, labels), step(*theirs, labels), rows)
    assert ours[0].last_path.fused


@settings(max_examples=40)
@given(batches(5, 6), batches(5, 6), hinges.any_loss(swap=False), MINERS, FUSED_DISTANCES)
def test_references_match(batch, references, loss, miner, distance):
    (rows, labels), (refs, ref_labels) = batch, references
    sides = both(loss, miner, distance, None, ("LpDistance", {}))
    with hinges.comparable(), no_short_lists():
        assert_same(*(step(*side, labels, ref_labels) for side in sides), rows, 1.1 * refs + 0.1)


@settings(max_examples=25)
@given(batches(least=6), MINERS)
def test_a_classifier_weights_its_rows_alike(batch, miner):
    rows, labels = batch
    ours, theirs = softmax.classifiers("CosFaceLoss", 9, rows.shape[1])
    mining, their_mining = (build(library, miner) for library in (miners, their_miners))
    with no_short_lists():
        assert_same(step(ours, mining, labels), step(theirs, their_mining, labels), rows)


@pytest.mark.parametrize("name", ["ContrastiveLoss", "TripletMarginLoss", "NTXentLoss"])
@pytest.mark.parametrize("miner", ["MultiSimilarityMiner", "TripletMarginMiner"])
def test_a_memory_and_a_miner_with_other_embeddings_match(name, miner):
    rows, labels = random_batch(12, 4, 3)

    def run(loss_library, miner_library):
        loss, mining = getattr(loss_library, name)(), getattr(miner_library, miner)()
        memory = loss_library.CrossBatchMemory(loss, 4, 16, mining)
        return lambda x: memory(x, labels) + loss(x, labels, mining(rows.exp().float(), labels))

    with no_short_lists():
        assert_same(run(losses, miners), run(their_losses, their_miners), rows)


@pytest.mark.parametrize("name", ["ContrastiveLoss", "TripletMarginLoss", "NTXentLoss"])
def test_a_non_finite_row_gives_nan(name):
    rows, labels = random_batch(12, 4, 3)
    mined = miners.TripletMarginMiner()(rows, labels)
    rows[3] = torch.nan
    with no_short_lists():
        assert getattr(losses, name)()(rows, labels, mined).isnan()


class LargestTensor(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.entries = max([self.entries, *sizes])
        return result


LOSSES = {
    "contrastive": losses.ContrastiveLoss,
    "triplet": lambda: losses.TripletMarginLoss(0.2),
    "smooth, swapped": lambda: losses.TripletMarginLoss(0.2, True, True),
    "NT-Xent": losses.NTXentLoss,
    "circle": losses.CircleLoss,
    "ArcFace": lambda: losses.ArcFaceLoss(60, 8),
}
LONG_MINERS = {
    "multi-similarity": miners.MultiSimilarityMiner,
    "triplet margin": miners.TripletMarginMiner,
    "pair margin": lambda: miners.PairMarginMiner(0.2, 1.5),
    "all negatives": lambda: miners.BatchEasyHardMiner("hard", "all"),
}


@pytest.mark.parametrize(("loss", "miner"), list(itertools.product(LOSSES, LONG_MINERS)))
def test_no_tensor_grows_with_the_square_of_the_batch(monkeypatch, loss, miner):
    monkeypatch.setattr(strips, "_STRIP_ENTRIES", 1)
    monkeypatch.setattr(strips, "_STRIP_ROWS", 40)
    monkeypatch.setattr(selections, "_ENTRIES_PER_ROW", 4)
    monkeypatch.setattr(selections, "_ENTRIES", 0)
    rows, labels = random_batch(240, 8, 1, dtype=torch.float32)[0], torch.arange(240) // 4
    run = step(LOSSES[loss](), LONG_MINERS[miner](), labels)
    with LargestTensor() as largest:
        run(rows.requires_grad_()).backward()
    assert rows.grad.any() and largest.entries <= 40 * 240
