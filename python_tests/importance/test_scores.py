"""Importance scores against autograd in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor

import fastmine
from fastmine import classifier_scores, importance_scores

LABELS = torch.arange(14) % 4
OPTIONS = [
    *({"mining": rule} for rule in ("hard", "semihard", "window", "all")),
    {"soft": True, "swap": True, "squared": False, "normalize": False, "reduction": "sum"},
    {"mining": "all", "reduction": "none"},
    {"loss": "contrastive", "margin": 3.0},
]


def by_finite_differences(rows, loss="triplet", **options):
    """Reads only loss values, so it shares nothing with the kernels' gradients."""
    function = getattr(fastmine, f"{loss}_loss")
    steps = 1e-6 * torch.eye(rows.numel(), dtype=rows.dtype).view(-1, *rows.shape)
    rises = [
        (function(rows + step, LABELS, **options) - function(rows - step, LABELS, **options)).sum()
        for step in steps
    ]
    return torch.stack(rises).view_as(rows).norm(dim=1) / 2e-6


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_score_is_the_length_of_the_rows_gradient(backend, options):
    rows = torch.randn(14, 3)
    expected = by_finite_differences(rows.double(), **options)
    assert expected.max() > 0
    found = backend(importance_scores, rows, LABELS, **options).cpu()
    torch.testing.assert_close(found, expected.float(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("module", [fastmine.TripletLoss, fastmine.ContrastiveLoss])
def test_module_keeps_the_scores_of_its_last_batch(module):
    criterion, rows = module(margin=3.0), torch.randn(14, 3).double().requires_grad_()
    criterion(rows, LABELS).backward()
    torch.testing.assert_close(criterion.scores, rows.grad.norm(dim=1), rtol=1e-12, atol=0)
    criterion(rows.detach(), LABELS)
    assert criterion.scores is None


def by_autograd(logits, targets):
    rows = [row.double().requires_grad_() for row in logits]
    return torch.stack(
        [
            torch.autograd.grad(F.cross_entropy(row, target), row)[0].norm()
            for row, target in zip(rows, targets, strict=True)
        ]
    )


@pytest.mark.parametrize("classes", [1, 2, 10, 16, 33, 257, 2100])
def test_classifier_score_is_the_length_of_cross_entropys_gradient(backend, classes):
    logits, targets = 3 * torch.randn(classes, 4).T + 50, torch.randint(classes, (4,))
    targets[:2] = torch.tensor([0, classes - 1])
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        found = backend(classifier_scores, logits.to(dtype), targets).cpu()
        assert found.dtype == torch.promote_types(dtype, torch.float32)
        expected = by_autograd(logits.to(dtype), targets).to(found.dtype)
        tolerance = 1e-9 if dtype is torch.float64 else 1e-5
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=0)


def test_confident_rows_score_is_accurate_relative_to_itself(backend):
    found = backend(classifier_scores, torch.tensor([[30.0, 0.0]]), torch.tensor([0]))
    assert found.item() == pytest.approx(2**0.5 * math.exp(-30), rel=1e-5, abs=0)


@pytest.mark.parametrize("classes", [3, 47, 192, 193])
def test_classifier_scores_of_many_rows_match_the_reference(classes):
    logits, targets = 4 * torch.randn(1003, classes), torch.randint(classes, (1003,))
    targets[::7] = -100
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        found = classifier_scores(logits.to(dtype), targets)
        expected = classifier_scores(logits.to(dtype).double(), targets, backend="reference")
        tolerance = 1e-13 if dtype is torch.float64 else 1e-5
        torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=0)
    targets[1001] = classes
    with pytest.raises(IndexError, match=f"targets holds {classes}"):
        classifier_scores(logits, targets)


@pytest.mark.parametrize("classes", [40, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_masked_ignored_and_non_finite_rows(backend, classes, dtype):
    logits = torch.zeros(7, classes, dtype=dtype)
    targets = torch.tensor([classes - 1, 0, -100, 0, 0, 5, 0])
    logits[:2, :-2] = logits[6] = -math.inf
    logits[3, 5], logits[4, 5], logits[5, 5] = math.nan, math.inf, math.nan
    expected = torch.tensor([0.5**0.5, 1.5**0.5, 0, *[math.nan] * 4])
    found = backend(classifier_scores, logits, targets).cpu()
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("target", [-1, 3, 2**40])
def test_target_that_is_no_class_is_refused_or_scores_nan(backend, target):
    arguments = classifier_scores, torch.zeros(2, 3), torch.tensor([0, target])
    if backend.device == "cpu":
        with pytest.raises(IndexError, match=f"targets holds {target}, but the classes are 0 to 2"):
            backend(*arguments)
    else:
        assert backend(*arguments).isnan().tolist() == [False, True]


@pytest.mark.parametrize("start", [0, 1])
def test_lazy_zeros_are_read_as_zeros(start):
    logits = torch._efficientzerotensor(3, 2)[start:]
    targets = torch._efficientzerotensor(3, dtype=torch.int64)[start:]
    assert classifier_scores(logits, targets).tolist() == pytest.approx([0.5**0.5] * (3 - start))


def test_tensor_with_no_memory_is_refused():
    logits, targets = torch.randn(2, 3), torch.tensor([0, 1])
    with pytest.raises(TypeError, match="no memory of its own"):
        classifier_scores(TwoTensor(logits, logits), targets)
    with pytest.raises(TypeError, match="no memory of its own"):
        classifier_scores(logits, TwoTensor(targets, targets))
    with pytest.raises(TypeError, match="no memory of its own"):
        fastmine.per_sample_grad_norms(torch.nn.Linear(3, 2), TwoTensor(logits, logits), torch.sum)


def test_classifier_arguments_are_checked():
    assert classifier_scores(torch.zeros(0, 3), torch.zeros(0).long()).shape == (0,)
    with pytest.raises(ValueError, match="targets has 1 rows but logits has 2"):
        classifier_scores(torch.zeros(2, 3), torch.tensor([0]))
    with pytest.raises(TypeError, match="must be integers"):
        classifier_scores(torch.zeros(2, 3), torch.zeros(2))
