import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

from fastmine.sampler import IdentitySampler

LABELS = np.random.default_rng(0).permutation(np.arange(200).repeat(60))


def test_default_batch_is_forty_an_identity_plus_random_negatives():
    rows = IdentitySampler(LABELS).batch(0)
    grouped, negatives = LABELS[rows[:1620]], LABELS[rows[1620:]]
    assert len(set(rows)) == 1800
    assert sorted(np.unique(grouped, return_counts=True)[1]) == [20] + [40] * 40
    assert len(set(negatives)) > 80 and not set(negatives) & set(grouped)


def test_plain_data_loader_gets_new_batches_each_pass_and_the_same_for_a_seed():
    def two_passes(seed):
        sampler = IdentitySampler(torch.from_numpy(LABELS), 32, 4, batches=3, seed=seed)
        loader = DataLoader(TensorDataset(torch.arange(len(LABELS))), batch_sampler=sampler)
        assert len(loader) == 3
        return [tuple(rows.tolist()) for _ in range(2) for (rows,) in loader]

    assert len(set(two_passes(1))) == 6
    assert two_passes(1) == two_passes(1) != two_passes(2)


def test_set_epoch_returns_to_a_pass():
    sampler = IdentitySampler(LABELS, 32, 4, batches=2)
    _, second = list(sampler), list(sampler)
    sampler.set_epoch(1)
    assert list(sampler) == second


@pytest.mark.parametrize("each", [2, 4])
def test_every_choice_of_an_identitys_rows_is_equally_likely(each):
    sampler = IdentitySampler([0] * 5 + [1, 2, 3], each + 1, each, random_negatives=1)
    batches = np.stack([sampler.batch(number) for number in range(9000)])
    counts = np.unique(batches, axis=0, return_counts=True)[1]
    assert len(counts) == math.comb(5, each) * 3 and counts.std() < 1.5 * counts.mean() ** 0.5


def test_a_batch_does_not_depend_on_those_asked_for_before():
    used, numbers = IdentitySampler(LABELS, 32, 4), (0, 10**12, 700, 1)
    for number in numbers:
        used.batch(number)[:] = 0
        assert np.array_equal(used.batch(number), IdentitySampler(LABELS, 32, 4).batch(number))


def test_ranks_share_one_batch():
    shares = [IdentitySampler(LABELS, 32, 4, rank=rank, world_size=3).batch(5) for rank in range(3)]
    assert np.array_equal(np.concatenate(shares), IdentitySampler(LABELS, 32, 4).batch(5))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=9), st.integers(2, 6), st.integers(1, 30))
def test_every_batch_has_a_triplet_and_no_row_twice(sizes, each, extra):
    labels = np.array([f"n{i}" for i, size in enumerate([2, *sizes]) for _ in range(size)])
    rows = IdentitySampler(labels, each + extra, each).batch(extra)
    counts = np.unique(labels[rows], return_counts=True)[1]
    assert len(set(rows)) == len(rows) <= each + extra
    assert len(counts) >= 2 and 2 <= counts.max() <= each


@given(st.lists(st.integers(1, 9), min_size=3, max_size=9), st.integers(2, 6), st.integers(2, 4))
def test_an_exact_batch_has_p_identities_of_k_rows_that_repeat_only_if_they_must(
    sizes, each, people
):
    sizes = np.array([2, *sizes])
    labels = np.random.default_rng(0).permutation(np.arange(len(sizes)).repeat(sizes))
    sampler = IdentitySampler(labels, people * each, each, exact=True, batches=5)
    for batch in sampler:
        groups = np.reshape(batch, (people, each))
        assert len(set(labels[groups[:, 0]])) == people
        for rows in groups:
            times = np.bincount(rows, minlength=len(labels))[labels == labels[rows[0]]]
            assert times.sum() == each and times.max() - times.min() <= 1


def test_exact_batches_draw_identities_and_their_rows_evenly():
    labels = np.arange(4).repeat([1, 3, 4, 9])
    drawn = np.concatenate(list(IdentitySampler(labels, 8, 4, exact=True, batches=4000)))
    np.testing.assert_allclose(np.bincount(drawn), 8000 / np.bincount(labels)[labels], rtol=0.1)


@pytest.mark.parametrize(
    ("labels", "options", "words"),
    [
        ([0, 1, 2], {}, "0 with two samples"),
        ([], {}, "0 identities"),
        ([7, 7], {}, "1 identities"),
        ([[0, 1]], {}, "shape"),
        ([0, 0, 1], {"batch_size": 32}, "per_identity is 40"),
        ([0, 0, 1], {"rank": 1}, "rank is 1"),
        ([0, 0, 1], {"exact": True}, "needs 45 identities, but labels has 2"),
        ([0, 0, 1], {"exact": True, "batch_size": 81}, "a multiple of per_identity, 40"),
        ([0, 0, 1], {"exact": True, "random_negatives": 3}, "an exact batch has none"),
    ],
)
def test_impossible_requests_are_named(labels, options, words):
    with pytest.raises(ValueError, match=words):
        IdentitySampler(labels, **options)
