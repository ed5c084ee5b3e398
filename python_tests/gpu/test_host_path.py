"""The host's side of a call, and the probes of it: options, and kernels that divide."""

import math

import pytest
import torch

import fastmine
from fastmine.backends import cpu, reference
from fastmine.backends.protocol import (
    Batch,
    Count,
    Job,
    PairRule,
    Request,
    TripletRule,
)
from fastmine.losses.triplet import triplet_options
from fastmine.ops import dispatch, probes
from fastmine.ops.evaluate import evaluate
from fastmine.ops.objective import Objective
from python_tests.cases import assert_near
from python_tests.gpu.shim.plugin import shimmed

CPU = torch.device("cpu")
ROWS, LABELS = torch.arange(24.0).sin().view(8, 3), torch.arange(8) % 2


def test_1_is_not_a_flag_nor_true_a_number():
    with pytest.raises(TypeError, match="squared must be True or False"):
        triplet_options("hard", 0.2, 1)
    triplet_options("hard", 1)
    with pytest.raises(TypeError, match="margin must be a number"):
        triplet_options("hard", True)
    with pytest.raises(ValueError, match="mining is"):
        triplet_options(["hard"])


def test_a_margin_that_is_changed_in_place_is_read_and_checked_again():
    margin = torch.tensor(0.5, dtype=torch.float16)
    for value in (0.5, 1.5):
        loss = fastmine.triplet_loss(ROWS, LABELS, margin=margin.fill_(value))
        assert loss == fastmine.triplet_loss(ROWS, LABELS, margin=value)
    with pytest.raises(ValueError, match="margin must be finite"):
        fastmine.triplet_loss(ROWS, LABELS, margin=margin.fill_(math.nan))


def test_a_back_end_that_took_one_call_still_refuses_another():
    with shimmed():
        fastmine.triplet_loss(ROWS, LABELS, backend="cuda")
        with pytest.raises(ValueError, match="does not do swap"):
            fastmine.triplet_loss(ROWS, LABELS, swap=True, backend="cuda")


@pytest.mark.parametrize("reduction", ["mean", "mean_active", "sum"])
@pytest.mark.parametrize("rule", [TripletRule(margin=0.01), PairRule()], ids=type)
def test_a_kernel_that_divides_agrees_with_the_reference(kernels, rule, reduction):
    rows = (
        torch.randn(21, 5)
        + 4 * torch.randn(7, 5).repeat(3, 1) * (torch.arange(21) % 7 > 2)[:, None]
    )
    batch = Batch(rows, labels=torch.arange(21) % 7, metric="euclidean", normalize=True)
    wanted = Objective(rule, reduction).request(rows=True, slopes=True)
    found = kernels(
        lambda backend: evaluate(
            Batch(*kernels.to(batch)), Objective(rule, reduction, backend), wanted
        ),
        beyond_cuda=not isinstance(rule, TripletRule),
    )
    expected = evaluate(batch, Objective(rule, reduction, "reference"), wanted)
    assert 0 < expected.counts[Count.ACTIVE] < expected.counts[Count.MINED]
    assert_near(found.loss, expected.loss, 1e-5)
    for name in ("grad", "grad_norms", "slopes"):
        parts = (getattr(made, name) / made.divisor for made in (found, expected))
        assert_near(*parts, 1e-4)


def test_the_probe_notices_a_wrong_mean():
    class WrongMean:
        def hinge_sums(self, batch, rule, request: Request):
            result = cpu.hinge_sums(batch, rule, request)
            return result._replace(loss=result.sums[0].float())

    kind = probes.Kind(
        "hinge_sums",
        rule=TripletRule(margin=0.9),
        label_axes=1,
        request=Request(mean_over=Count.MINED),
    )
    assert "'loss' is wrong" in probes.disagreement(kind, WrongMean(), CPU, cpu)


@pytest.mark.parametrize("k,beyond", [(33, None), (5, 0.5), (33, 0.5)])
def test_a_search_with_other_options_gets_its_own_probe(monkeypatch, kernels, k, beyond):
    kinds, rows = [], torch.randn(40, 3)
    monkeypatch.setattr(dispatch, "_fault", lambda _, job: kinds.append(probes.kind_of(job)))
    kernels(fastmine.nearest_neighbors, rows, k=k, beyond=beyond)
    kind = kinds[0]
    assert (kind.many_neighbours, kind.beyond) == (k > 32, beyond is not None)
    backend, device = dispatch.choose(kernels.name, Job("nearest", torch.device(kernels.device)))
    assert probes.disagreement(kind, backend, device, reference) is None

    class WithoutOptions:
        def nearest(self, batch, k, progress):
            return cpu.nearest(batch._replace(beyond=None), min(k, 32), progress)

    assert "is wrong" in probes.disagreement(kind, WithoutOptions(), CPU, cpu)


def test_the_probes_know_where_tritons_search_changes():
    search = pytest.importorskip("fastmine.backends.triton.search")
    assert search.MOST_NEIGHBOURS.value == probes.FEW_NEIGHBOURS
