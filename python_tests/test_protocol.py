"""The primitives against the reference's, with the settings that only the drop-in layers use."""

import math

import pytest
import torch

from fastmine.backends.protocol import Batch, PairRule, Pick, TripletRule
from fastmine.ops import search
from fastmine.ops.loss import Objective, evaluate
from python_tests.cases import assert_near, labels_for

INF = math.inf
RULES = {
    "hard": TripletRule("hard", 1.0),
    "semihard": TripletRule("semihard", 1.0, swap=True),
    "violating": TripletRule("band", 1.0, high=1.0),
    "wrong_order": TripletRule("band", 1.0, high=0.0),
    "wide_window": TripletRule("band", 1.0, low=0.0, high=2.0),
    "easy": TripletRule("band", 2.0, low=1.0),
    "beyond_margin": TripletRule("band", 0.0, low=1.0),
    "soft_swap": TripletRule("band", 0.0, True, True, -1.0, 2.0),
    "two_margins": PairRule(1.0, 2.0, 1, 1.0),
    "mined_pairs": PairRule(-1.0, 3.0, 2, 0.5, 1.0, 2.0),
    "positives_only": PairRule(0.0, 1.0, 1, 1.0, -INF, -INF),
    "negatives_only": PairRule(0.0, 1.0, 1, 1.0, INF, INF),
}
PICKS = {
    "hardest": (Pick(True), Pick(False)),
    "easiest": (Pick(False), Pick(True)),
    "semihard_negative": (Pick(False), Pick(False, semihard=True)),
    "semihard_positive": (Pick(True, semihard=True), Pick(False, low=1.0)),
    "ranges": (Pick(True, 1.0, 2.0), Pick(False, 1.0, 3.0)),
}

pytestmark = [
    pytest.mark.parametrize("metric", ["squared", "euclidean", "dot"]),
    pytest.mark.parametrize("form", ["alone", "bank", "multi_hot"]),
]


def grid_batch(backend, metric, form):
    """Small integers, on which every back end must break every tie in the same way."""
    rows, layout = 14 if backend.slow else 110, "multi_hot" if form == "multi_hot" else "uneven"
    batch = Batch(torch.randint(-2, 3, (rows, 3)).float(), None, labels_for(layout, rows))
    if form == "bank":
        batch = batch._replace(
            refs=torch.randint(-2, 3, (rows + 9, 3)).float(),
            ref_labels=labels_for(layout, rows + 9),
            self_indices=torch.randint(-1, rows + 9, (rows,)),
        )
    batch = batch._replace(metric=metric)
    return batch, Batch(*backend.to(batch))


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_loss(backend, rule, metric, form):
    batch, moved = grid_batch(backend, metric, form)
    wants = True, form == "bank"
    result = backend(lambda backend: evaluate(moved, Objective(rule, "mean", backend), *wants))
    expected = evaluate(batch, Objective(rule, "mean", "reference"), *wants)
    assert result.totals.tolist() == pytest.approx(expected.totals.tolist(), rel=1e-5, abs=1e-6)
    for part, expected_part in zip(result, expected, strict=True):
        assert (part is None) == (expected_part is None)
        if part is not None:
            assert_near(part, expected_part, 1e-5, 1e-7)


@pytest.mark.parametrize("picks", PICKS.values(), ids=PICKS)
def test_extremes(backend, picks, metric, form):
    if backend.name == "cuda" and picks != PICKS["hardest"]:
        pytest.skip("the CUDA kernel picks only the hardest")
    batch, moved = grid_batch(backend, metric, form)
    found = backend(lambda backend: search.extremes(moved, *picks, backend))
    assert torch.equal(found.cpu(), search.extremes(batch, *picks, "reference"))


@pytest.mark.parametrize("name", ["semihard", "wrong_order", "easy"])
def test_listing(backend, name, metric, form):
    batch, moved = grid_batch(backend, metric, form)
    found = backend(lambda backend: search.triplets(moved, RULES[name], 10**7, backend))
    assert torch.equal(found.cpu(), search.triplets(batch, RULES[name], 10**7, "reference"))
