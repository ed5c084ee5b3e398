import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastmine.metrics import pair_counts, verification
from fastmine.metrics.pairs import draw_pairs


def clusters(identities=12, each=9):
    labels = torch.arange(identities).repeat_interleave(each)
    return torch.randn(identities, 8)[labels] + 0.8 * torch.randn(len(labels), 8), labels


def all_pairs(x, labels):
    i, j = torch.triu_indices(len(x), len(x), 1)
    same = labels[i] == labels[j] if labels.dim() == 1 else (labels[i] & labels[j]).any(1)
    return (x[i].double() - x[j].double()).square().sum(1), same


def check_val(found, distances, same):
    refused = distances[~same].sort().values[int(found["far"] * (~same).sum())]
    assert found["impostor_pairs"] == (~same).sum()
    assert found["val_at_far"] == (distances[same] < refused).double().mean().item()
    assert (distances <= found["far_threshold"]).equal(distances < refused)


KINDS = {
    "plain": lambda x: x,
    "tied": lambda x: x.round(),
    "nearly collapsed": lambda x: 1 + 1e-4 * x,
    "collapsed": lambda x: 0 * x,
    "apart only in float64": lambda x: 1 + 1e-10 * x.double(),
    "squares underflow": lambda x: 1e-25 * x,
    "squares overflow": lambda x: 1e25 * x,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("far", "guess"), [(1e-3, None), (0.05, (0, 1)), (0.05, (2**30 + 2**29,) * 2)]
)
def test_val_in_blocks_equals_val_from_all_distances(monkeypatch, kind, far, guess):
    monkeypatch.setattr(pair_counts, "BLOCK", 40)
    monkeypatch.setattr(pair_counts, "BIN_BITS", 16)
    if guess:
        monkeypatch.setattr(pair_counts, "_likely_range", lambda *_: guess)
    x, labels = clusters()
    x = KINDS[kind](x)
    check_val(verification(x, labels, far=far), *all_pairs(x, labels))


def test_the_threshold_parts_neighbouring_floats():
    # The squares are 2²⁴ − 1 for the genuine pair and 2²⁴ for an impostor; a third row is near.
    x = torch.zeros(4, 5)
    x[1, :4], x[2, 0], x[3, 4] = torch.tensor([4095.0, 90, 9, 3]), -4096, 1e6
    x = torch.cat([x, x[3:] + 1])
    found = verification(x, [0, 0, 1, 2, 3], far=0.12)
    assert found["val_at_far"] == 1
    assert np.float32(found["far_threshold"]) == 2**24 - 1


def test_a_zero_row_is_at_a_cosine_distance_of_1():
    # Each genuine pair is at 0.72, and so nearer than the zero row.
    x, labels = torch.tensor([[1, 0], [0.28, 0.96], [0, 0]]), [0, 0, 1]
    pairs = torch.zeros(40, dtype=torch.int64), torch.tensor([1, 2] * 20)
    assert verification(x, labels, pairs=pairs, cosine=True)["accuracy"] == 1


@pytest.mark.parametrize(("option", "scale"), [("normalize", 1), ("cosine", 0.5)])
def test_thresholds_are_in_the_chosen_distance(option, scale):
    x, labels = clusters()
    found, unit = verification(x.numpy(), labels, far=0.01, **{option: True}), F.normalize(x)
    distances, same = all_pairs(unit, labels)
    check_val(found, scale * distances, same)
    plain = verification(unit, labels)
    assert found["threshold"] == pytest.approx(scale * plain["threshold"], rel=0.01)
    assert found["accuracy"] == pytest.approx(plain["accuracy"], abs=0.003)


def test_val_agrees_with_scikit_learns_roc():
    roc_curve = pytest.importorskip("sklearn.metrics").roc_curve
    x, labels = clusters()
    distances, same = all_pairs(x, labels)
    false, true, _ = roc_curve(same, -distances, drop_intermediate=False)
    assert verification(x, labels, far=0.01)["val_at_far"] == true[false <= 0.01].max()


def test_rows_that_share_any_label_are_genuine():
    labels = torch.rand(80, 70) < 0.03
    x = labels.float() + 0.01 * torch.randn(80, 70)
    check_val(verification(x, labels, far=0.02), *all_pairs(x, labels))
    x, classes = clusters()
    apart = verification(F.one_hot(classes).float(), F.one_hot(classes))
    assert (apart["accuracy"], apart["val_at_far"], apart["pairs"]) == (1, 1, 2 * 12 * 36)


def test_no_figure_for_a_rate_that_the_pairs_cannot_show():
    found = verification(*clusters(5, 4))
    assert (found["val_at_far"], found["far_threshold"], found["impostor_pairs"]) == (
        None,
        None,
        160,
    )


def test_several_rates_give_what_each_gives_alone():
    x, labels = clusters()
    rates = [0.05, 1e-6, 1e-3]
    found, alone = (
        verification(x, labels, far=rates),
        [verification(x, labels, far=r) for r in rates],
    )
    for key in ("far", "val_at_far", "far_threshold"):
        assert found[key] == [figures[key] for figures in alone]
    assert verification(x, labels, far=np.array(rates)) == found


@pytest.mark.parametrize("kind", ["plain", "tied", "collapsed"])
def test_with_listed_pairs_the_rate_is_among_those_pairs(kind):
    x, labels = clusters()
    x = KINDS[kind](x)
    distances, same = all_pairs(x, labels)
    listed = same | (distances <= distances[~same].quantile(0.1))  # hard impostors
    pairs = torch.triu_indices(len(x), len(x), 1)[:, listed].unbind()
    check_val(verification(x, labels, pairs=pairs, far=0.01), distances[listed], same[listed])


def accuracy_of(distances, folds):
    x = torch.tensor([0.0, *distances]).double().sqrt()[:, None]
    return verification(x, [0, 0, 1, 0, 1], pairs=([0] * 4, [1, 2, 3, 4]), folds=folds)


def test_each_fold_is_tested_at_the_other_folds_threshold():
    # Either fold alone is separable, but at a threshold that gets half of the other wrong.
    assert accuracy_of([1, 2, 3, 4], [0, 0, 1, 1])["accuracy"] == 0.5
    separable = accuracy_of([1, 4, 2, 5], None)
    assert (separable["accuracy"], separable["threshold"]) == (1, 3)
    assert accuracy_of([0, 0, 0, 0], [0, 0, 1, 1])["accuracy"] == 0.5
    assert accuracy_of([1, 4, 2, 5], [3, 3, 3, 3])["accuracy"] is None


def test_drawn_pairs_are_distinct_and_balanced():
    labels = np.random.default_rng(0).permutation(np.arange(10).repeat(10))
    rows = draw_pairs(labels)
    assert len(np.unique(rows, axis=0)) == len(rows) == 900
    assert np.sum(labels[rows[:, 0]] == labels[rows[:, 1]]) == 450


def test_takes_embeddings_on_another_device(lazy):
    x, labels = clusters()
    assert verification(x.to(lazy), labels.to(lazy), backend="cpu") == verification(x, labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [0, 1, 2, 3]}, "0 pairs that match"),
        ({"labels": [0, 0, 0, 0]}, "0 that do not"),
        ({"far": 1}, "far is 1 but must be above 0 and below 1"),
        ({"far": [0.1, 0]}, "far is 0 but"),
        ({"far": []}, "far is empty"),
        ({"far": "0.1"}, "far must be a number"),
        ({"pairs": ([0], [4])}, "pairs holds 4, outside 0 to 3"),
        ({"pairs": ([0], [1, 2])}, r"pairs\[1\] has 2 rows"),
        ({"pairs": np.eye(2, dtype=int)}, "pairs must be a tuple"),
        ({"pairs": ([0], [1]), "folds": [0, 1]}, "folds has 2 entries"),
        ({"folds": [0]}, "pairs, which was not given"),
        ({"embeddings": torch.eye(4) / 0}, "row 0 of embeddings holds NaN"),
        ({"embeddings": 1e200 * np.eye(4)}, "overflow float64"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError, IndexError, OverflowError), match=message):
        verification(**{"embeddings": torch.eye(4), "labels": [0, 0, 1, 1]} | options)
