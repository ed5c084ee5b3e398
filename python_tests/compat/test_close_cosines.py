"""Cosines of nearly parallel rows, which dot products blur, and of 0, which 1 − cos blurs."""

import pytest
import torch
from pytorch_metric_learning import losses as their_losses
from pytorch_metric_learning import miners as their_miners
from pytorch_metric_learning.distances import CosineSimilarity
from sentence_transformers.sentence_transformer import losses as their_text_losses

import fastmine
from fastmine.compat import sentence_transformers as text_losses
from fastmine.compat.pml import losses, miners
from python_tests.cases import assert_near

from .comparing import assert_same, random_batch, value_and_gradients

NOISE, LABELS = random_batch(96, 32, 8, dtype=torch.float32)
ROWS = 1 + 1e-4 * NOISE


def assert_as_in_float64(ours, theirs, tolerance):
    found, expected = value_and_gradients(ours, ROWS), value_and_gradients(theirs, ROWS.double())
    for part, wanted in zip(found, expected, strict=True):
        assert_near(part, wanted, tolerance)


def mined_loss(loss_library, miner_library, name, miner_name):
    loss = getattr(loss_library, name)(distance=CosineSimilarity())
    miner = getattr(miner_library, miner_name)(distance=CosineSimilarity())
    return lambda rows: loss(rows, LABELS, miner(rows, LABELS))


def test_the_hardest_picks_are_those_of_float64():
    found = miners.BatchHardMiner(distance=CosineSimilarity())(ROWS, LABELS)
    expected = their_miners.BatchHardMiner(distance=CosineSimilarity())(ROWS.double(), LABELS)
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize(
    ("name", "miner"),
    [
        ("TripletMarginLoss", "BatchHardMiner"),
        ("ContrastiveLoss", "PairMarginMiner"),
        ("MultiSimilarityLoss", "MultiSimilarityMiner"),
        ("SupConLoss", "MultiSimilarityMiner"),
        ("NTXentLoss", "BatchHardMiner"),
    ],
)
def test_a_mined_loss_keeps_the_promise(name, miner):
    ours = mined_loss(losses, miners, name, miner)
    assert_as_in_float64(ours, mined_loss(their_losses, their_miners, name, miner), 1e-4)


def test_the_batch_hard_text_loss_keeps_the_promise():
    def loss(library):
        cosine = library.BatchHardTripletLossDistanceFunction.cosine_distance
        built = library.BatchHardTripletLoss(None, cosine, 0.1)
        return lambda rows: built.compute_loss_from_embeddings([rows], LABELS)

    assert_as_in_float64(loss(text_losses), loss(their_text_losses), 1e-4)


@pytest.mark.parametrize("name", ["NTXentLoss", "MultiSimilarityLoss"])
def test_two_zero_rows_have_a_similarity_of_zero_in_a_mined_softmax_loss(name):
    rows = NOISE.double().index_fill(0, torch.arange(4), 0)
    pairs = their_miners.BatchHardMiner()(NOISE, LABELS)
    pairs[1][0], pairs[2][0] = 1, 2
    values = (getattr(library, name)()(rows, LABELS, pairs) for library in (losses, their_losses))
    torch.testing.assert_close(*values)


def with_a_zero_row():
    return (1 + 1e-3 * NOISE).index_fill(0, torch.tensor(5), 0)


def tight_relu_classes():
    return (random_batch(8, 32, 1, seed=3)[0].float()[LABELS] + 1e-4 * NOISE).relu()


@pytest.mark.parametrize("rows", [with_a_zero_row(), tight_relu_classes()])
def test_no_row_decides_how_the_others_are_measured(rows):
    found = miners.BatchHardMiner(distance=CosineSimilarity())(rows, LABELS)
    assert all(map(torch.equal, found, fastmine.mine_triplets(rows, LABELS, cosine=True)))

    def ours(x):
        return fastmine.triplet_loss(x, LABELS, mining="hard", cosine=True, margin=2)

    loss = losses.TripletMarginLoss(2, distance=CosineSimilarity())
    assert_same(lambda x: loss(x, LABELS, found), ours, rows)
    cosine = text_losses.BatchHardTripletLossDistanceFunction.cosine_distance
    text = text_losses.BatchHardTripletLoss(None, cosine, 2)
    assert_same(lambda x: text.compute_loss_from_embeddings([x], LABELS), ours, rows)


def test_a_few_close_rows_give_the_triplets_of_float64():
    found, expected = (
        library.TripletMarginMiner(0.2, "semihard", distance=CosineSimilarity())(x, LABELS[:20])
        for library, x in ((miners, ROWS[:20]), (their_miners, ROWS[:20].double()))
    )
    torch.testing.assert_close(tuple(found), expected)


SPARSE = (NOISE - 1).relu() + torch.eye(32).repeat(3, 1)
each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@each_type
@pytest.mark.parametrize(
    ("miner", "options"),
    [
        (None, ()),
        ("MultiSimilarityMiner", ()),
        ("PairMarginMiner", (0, 0)),
        ("PairMarginMiner", (0.5, 0)),
        ("BatchEasyHardMiner", ("all", "all")),
    ],
)
def test_sparse_rows_keep_their_cosines_of_zero(dtype, miner, options):
    def contrastive(loss_library, miner_library):
        loss = loss_library.ContrastiveLoss(1, 0, distance=CosineSimilarity())
        mining = miner and getattr(miner_library, miner)(*options, distance=CosineSimilarity())
        return lambda x: loss(x, LABELS, mining and mining(x, LABELS))

    ours, theirs = contrastive(losses, miners), contrastive(their_losses, their_miners)
    assert_same(ours, theirs, SPARSE.to(dtype), tolerance=1e-5)


@each_type
def test_sparse_rows_tie_at_a_cosine_of_zero(dtype):
    def semihard(loss_library, miner_library):
        loss = loss_library.TripletMarginLoss(0.2, distance=CosineSimilarity())
        miner = miner_library.TripletMarginMiner(0.2, "semihard", distance=CosineSimilarity())
        return lambda x: loss(x, LABELS, miner(x, LABELS))

    ours, theirs = semihard(losses, miners), semihard(their_losses, their_miners)
    assert_same(ours, theirs, SPARSE.to(dtype), tolerance=1e-5)


def test_close_rows_with_a_column_of_zeros_get_the_picks_of_float64():
    rows = ROWS.index_fill(1, torch.tensor([0]), 0)
    found = miners.BatchHardMiner(distance=CosineSimilarity())(rows, LABELS)
    expected = their_miners.BatchHardMiner(distance=CosineSimilarity())(rows.double(), LABELS)
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("labels", [LABELS, torch.arange(96), LABELS * 0])
@pytest.mark.parametrize("name", ["PairMarginMiner", "TripletMarginMiner"])
def test_the_recorded_means_are_cosines_even_with_one_kind_of_pair(name, labels):
    def means(library):
        miner = getattr(library, name)(distance=CosineSimilarity(), collect_stats=True)
        miner(NOISE.double(), labels)
        return miner.pos_pair_dist, miner.neg_pair_dist

    assert means(miners) == pytest.approx(means(their_miners), nan_ok=True)
