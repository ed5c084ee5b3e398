"""A device without kernels is served through the CPU's, and needs no float64."""

import warnings

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import fastmine
from fastmine.backends.protocol import Job
from fastmine.importance.norms import measure
from fastmine.ops import dispatch
from python_tests.cases import assert_near

pytestmark = pytest.mark.filterwarnings("ignore:fastmine copies")


class NoFloat64(TorchFunctionMode):
    """Sees every tensor that Python code makes, except in a backward pass."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device.type == "lazy":
                assert tensor.dtype is not torch.float64, function
        return result


def came_from_float64(tensors):
    """A lazy tensor remembers the operations that made it, those of a backward pass too."""
    return "Double" in torch._C._lazy._get_tensors_text([x.detach() + 1 for x in tensors])


def with_stats(x, labels):
    module = fastmine.TripletLoss(mining="all")
    loss = module(x, labels)
    return loss, module.scores, x.new_tensor(module.stats[:-1])


def with_margin(x, labels):
    return fastmine.triplet_loss(x, labels, margin=x[0, 0].abs(), mining="window", reduction="none")


def with_drop_ins(x, labels):
    pytest.importorskip("pytorch_metric_learning")
    from fastmine.compat.pml import losses, miners

    loss, labels = losses.TripletMarginLoss(), labels.float()
    value = loss(x, labels, miners.TripletMarginMiner()(x, labels))
    assert loss.last_path.fused
    return value, losses.ContrastiveLoss()(x, labels)


CALLS = {
    "hard": fastmine.triplet_loss,
    "half": lambda x, labels: fastmine.triplet_loss(x.half(), labels),
    "tiny": lambda x, labels: fastmine.triplet_loss(x * x.new_tensor(1e-30), labels),
    "list": lambda x, labels: fastmine.contrastive_loss(x, labels.tolist(), cosine=True),
    "bank": lambda x, y: fastmine.contrastive_loss(x[:5], y[:5], ref_embeddings=x, ref_labels=y),
    "listed": lambda x, labels: fastmine.contrastive_loss(x, labels, pairs=(labels, labels + 2)),
    "multi_hot": lambda x, _: fastmine.triplet_loss(x, x > 0.5),
    "array": lambda x, _: fastmine.triplet_loss(x, np.eye(3).repeat(4, 0)),
    "empty": lambda x, labels: fastmine.triplet_loss(x[:0], labels[:0]) + x.sum(),
    "reference": lambda x, labels: fastmine.triplet_loss(x, labels, backend="reference"),
    "margin": with_margin,
    "stats": with_stats,
    "distances": lambda x, _: fastmine.pairwise_distances(x, x[:4] + 1, squared=False),
    "neighbours": lambda x, _: fastmine.nearest_neighbors(x, k=2),
    "picks": fastmine.mine_triplets,
    "listing": lambda x, labels: fastmine.mine_triplets(x, labels, mining="semihard"),
    "scores": fastmine.importance_scores,
    "classifier": fastmine.classifier_scores,
    "drop_ins": with_drop_ins,
}


def results_and_gradient(call, x, labels):
    results = tree_leaves(call(x.requires_grad_(), labels))
    if differentiable := [result.sum() for result in results if result.requires_grad]:
        results += torch.autograd.grad(sum(differentiable), x)
    return results


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_results_are_the_cpus_and_lie_on_the_callers_device(lazy, call):
    x, labels = torch.randn(12, 5), torch.arange(12) % 3
    with NoFloat64():
        found = results_and_gradient(call, x.to(lazy), labels.to(lazy))
    assert not came_from_float64([part for part in found if part.is_floating_point()])
    for part, expected in zip(found, results_and_gradient(call, x, labels), strict=True):
        assert (part.device, part.dtype) == (lazy, expected.dtype)
        assert_near(part, expected, 1e-6)


def test_both_checks_notice_float64(lazy):
    assert came_from_float64([torch.ones(2, device=lazy).double().exp().float()])
    with NoFloat64(), pytest.raises(AssertionError):
        torch.ones(2, device=lazy).double()


def test_per_sample_norms_refuse_a_device_that_hides_writes(lazy):
    model, x = torch.nn.Linear(5, 4).to(lazy), torch.randn(6, 5).to(lazy)
    with pytest.raises(ValueError, match="cannot follow the samples on the lazy device"):
        fastmine.per_sample_grad_norms(model, x, torch.sum)


def test_per_sample_norms(lazy, monkeypatch):
    monkeypatch.setattr(measure, "UNTRACKED_DEVICES", ())  # this model writes to nothing
    model, x = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.Linear(4, 3)), torch.randn(6, 5)
    expected = fastmine.per_sample_grad_norms(model, x, lambda y: y.square().sum())
    with NoFloat64():
        found = fastmine.per_sample_grad_norms(
            model.to(lazy), x.to(lazy), lambda y: y.square().sum()
        )
    assert found.device == lazy
    assert_near(found, expected, 1e-5)


def test_it_is_said_once_and_not_if_the_cpu_was_chosen(lazy):
    x, labels = torch.randn(6, 2, device=lazy), [0, 1] * 3
    dispatch._say_once.cache_clear()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        fastmine.triplet_loss(x, labels, backend="cpu")
        assert not said
        fastmine.triplet_loss(x, labels), fastmine.nearest_neighbors(x)
    [warning] = said
    assert "from lazy to the CPU and back" in str(warning.message)


def test_a_gpu_whose_back_ends_all_refuse_is_served_by_the_cpu(monkeypatch):
    monkeypatch.setattr(dispatch, "refusal", lambda name, job: f"{name} has no compiler")
    with pytest.warns(UserWarning, match="triton has no compiler"):
        backend, device = dispatch.choose(None, Job("distances", torch.device("cuda", 0)))
    assert backend is dispatch.load("cpu") and device.type == "cpu"
