"""The primitives against the reference's, with the settings that only the drop-in layers use."""

import functools
import math

import pytest
import torch

from fastmine.backends.protocol import Batch, PairRule, Pick, TripletRule
from fastmine.ops import search
from fastmine.ops.evaluate import evaluate
from fastmine.ops.objective import Objective
from python_tests.cases import assert_near, labels_for

INF = math.inf
PICKS = {
    "hardest": (Pick(True), Pick(False)),
    "easiest": (Pick(False), Pick(True)),
    "semihard_negative": (Pick(False), Pick(False, semihard=True)),
    "semihard_positive": (Pick(True, semihard=True), Pick(False, low=1.0)),
    "ranges": (Pick(True, 1.0, 2.0), Pick(False, 1.0, 3.0)),
}

RULES = {
    **{
        name: TripletRule(margin=1.0, positive=positive, negative=negative)
        for name, (positive, negative) in PICKS.items()
    },
    "semihard": TripletRule("semihard", margin=1.0, swap=True),
    "violating": TripletRule("band", margin=1.0, high=1.0),
    "wrong_order": TripletRule("band", margin=1.0, high=0.0),
    "wide_window": TripletRule("band", margin=1.0, low=0.0, high=2.0),
    "easy": TripletRule("band", margin=2.0, low=1.0),
    "beyond_margin": TripletRule("band", margin=0.0, low=1.0),
    "soft_swap": TripletRule("band", margin=0.0, soft=True, swap=True, low=-1.0, high=2.0),
    "two_margins": PairRule(positive_margin=1.0, margin=2.0, power=1, weight=1.0),
    "mined_pairs": PairRule(-1.0, margin=3.0, positives_beyond=1.0, negatives_within=2.0),
    "positives_only": PairRule(power=1, weight=1.0, negatives_within=-INF),
    "negatives_only": PairRule(power=1, weight=1.0, positives_beyond=INF),
}

pytestmark = [
    pytest.mark.pairwise,
    pytest.mark.parametrize("metric", ["squared", "euclidean", "dot"]),
    pytest.mark.parametrize("form", ["alone", "bank", "multi_hot"]),
]


def beyond_cuda(name, metric, form):
    return name != "hardest" or metric == "dot" or form != "alone"


def grid_batch(backend, metric, form):
    """Small integers, on which every back end must break every tie in the same way."""
    torch.manual_seed(0)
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


def evaluated(batch, name, backend):
    objective = Objective(RULES[name], "mean", backend)
    return evaluate(batch, objective, objective.request(True, batch.refs is not None, slopes=True))


@functools.cache
def expected_loss(backend, name, metric, form):
    """The instruction sets are equal as back ends, and so share this."""
    return evaluated(grid_batch(backend, metric, form)[0], name, "reference")


@pytest.mark.parametrize("name", RULES)
def test_loss(kernels, name, metric, form):
    _, moved = grid_batch(kernels, metric, form)
    result = kernels(
        lambda backend: evaluated(moved, name, backend), beyond_cuda=beyond_cuda(name, metric, form)
    )
    expected = expected_loss(kernels, name, metric, form)
    assert result.counts.tolist() == expected.counts.tolist()
    assert result.sums.tolist() == pytest.approx(expected.sums.tolist(), rel=1e-5, abs=1e-4)
    assert_near(result.loss, expected.loss, 1e-5, 1e-7)
    for field in ("grad", "ref_grad", "slopes", "grad_norms"):
        part, expected_part = getattr(result, field), getattr(expected, field)
        assert (part is None) == (expected_part is None)
        if part is not None:
            assert_near(part / result.divisor, expected_part / expected.divisor, 1e-5, 1e-7)


@pytest.mark.parametrize("name", PICKS)
def test_extremes(kernels, name, metric, form):
    batch, moved = grid_batch(kernels, metric, form)
    found = kernels(
        lambda backend: search.extremes(moved, *PICKS[name], backend),
        beyond_cuda=beyond_cuda(name, metric, form),
    )
    assert torch.equal(found.cpu(), search.extremes(batch, *PICKS[name], "reference"))


@pytest.mark.parametrize("name", ["semihard", "wrong_order", "easy"])
def test_listing(kernels, name, metric, form):
    batch, moved = grid_batch(kernels, metric, form)
    found = kernels(
        lambda backend: search.triplets(moved, RULES[name], 10**7, backend), beyond_cuda=True
    )
    assert torch.equal(found.cpu(), search.triplets(batch, RULES[name], 10**7, "reference"))
