"""The softmax losses on every back end, against brute force, in value and gradient."""

import math

import pytest
import torch

import fastmine
from fastmine.modules import LOSSES
from python_tests import brute_force, softmax_brute_force
from python_tests.cases import LAYOUTS, REDUCTIONS, assert_near, labels_for
from python_tests.softmax_cases import (
    CLASSIFIERS,
    KEYED,
    LABELLED,
    NUMBERS,
    SOFTMAX_LOSSES,
    arguments_for,
    assert_softmax_matches,
    value_and_gradients,
)

EVERY_LOSS = pytest.mark.parametrize("name", SOFTMAX_LOSSES)
DTYPES = (torch.float32, torch.float64, torch.float32, torch.float16, torch.bfloat16)


@pytest.fixture
def backend(softmax_backend):
    return softmax_backend


def pick(*choices):
    return choices[torch.randint(len(choices), ())]


def draw_call(name, most_rows):
    rows, width, dtype = int(torch.randint(1, most_rows, ())), pick(3, 16, 37, 130), pick(*DTYPES)

    def points(count):
        kept = torch.rand(count, 1) > 0.05  # some rows are zero
        return (torch.randn(count, width) * kept / width**0.5).to(dtype)

    options = {"reduction": pick(*REDUCTIONS)}
    for option, value in NUMBERS[name][0].items():
        options[option] = pick(value, torch.tensor(value, dtype=torch.float64))
    if name in CLASSIFIERS:
        classes = int(torch.randint(1, 2 * most_rows, ()))
        weight = points(classes)
        if name != "proxy_anchor" and pick(False, True):
            options["label_smoothing"] = pick(0.0, 0.1)
            weight = pick(weight, points(3 * classes).view(classes, 3, width))
            for margin in {"arcface": ["margin", "cosine_margin"], "cosface": ["margin"]}[name]:
                options[margin] = pick(0.2, torch.rand(rows, dtype=torch.float64) - 0.3)
        return (points(rows), torch.randint(classes, (rows,)), weight), options
    options["normalize"] = pick(True, False)
    if name in KEYED:
        keys = rows + pick(0, 1, rows)
        variants = {"key_ids": torch.randint(keys, (keys,)), "ref_embeddings": points(pick(0, 9))}
        variants["targets"] = torch.randint(keys, (rows,))
        if name == "info_nce":
            options["symmetric"] = pick(False, True)
            variants["label_smoothing"] = 0.2
            if dtype.itemsize > 2:  # in half precision some key lies within rounding of the limit
                variants["ignore_above"] = 0.1
        options |= {option: value for option, value in variants.items() if pick(0, 0, 1)}
        return (points(rows), points(keys)), options
    layout = pick(*LAYOUTS)
    if pick(False, True):
        refs = int(torch.randint(1, most_rows, ()))
        options |= {"ref_embeddings": points(refs), "ref_labels": labels_for(layout, refs)}
        if pick(False, True):
            options["self_indices"] = torch.randint(-1, refs, (rows,))
    return (points(rows), labels_for(layout, rows)), options


@EVERY_LOSS
def test_drawn_calls(backend, name):
    for seed in range(8 if backend.slow else 60):
        torch.manual_seed(seed)
        arguments, options = draw_call(name, 18 if backend.slow else 130)
        assert_softmax_matches(backend, name, arguments, options, floor=1e-3)


def hard_call(name, kind, rows, width):
    labels, noise = torch.randperm(rows) // 4, torch.randn(2 * rows + 5, width)
    if kind.startswith("collapsed"):
        points = torch.randn(width) + float(kind.split()[1]) * noise
    elif kind == "tight classes":
        centres = torch.randn(rows + 5, width)
        own = centres[torch.arange(rows) if name in KEYED else labels]
        points = torch.cat([own, centres]) + 1e-2 * noise
    else:
        points = noise
    return arguments_for(name, points[:rows], labels, points[rows:])


@pytest.mark.parametrize("kind", ["healthy", "collapsed 1e-3", "collapsed 1e-5", "tight classes"])
@EVERY_LOSS
def test_the_promise_at_a_temperature_of_0_004(backend, name, kind):
    arguments = hard_call(name, kind, 20 if backend.slow else 150, 128)
    options = NUMBERS[name][1] | ({"symmetric": True} if name == "info_nce" else {})
    # Far-apart classes leave a loss below the smallest float32.
    assert_softmax_matches(backend, name, arguments, options, floor=1e-30)


@pytest.mark.parametrize("name", ["info_nce", "supcon"])
def test_a_learnt_temperature_and_dot_products_on_a_collapsed_batch(backend, name):
    arguments = hard_call(name, "collapsed 1e-3", 20 if backend.slow else 150, 16)
    arguments = [x / 4 if x.is_floating_point() else x for x in arguments]
    for normalize in (True, False):
        options = {"temperature": torch.tensor(0.004), "normalize": normalize}
        assert_softmax_matches(backend, name, arguments, options)


@pytest.mark.parametrize("size", [1e-30, 1e30, 0])
@EVERY_LOSS
def test_a_cosine_ignores_the_size_of_the_rows(backend, name, size):
    arguments = [x * size if x.is_floating_point() else x for x in hard_call(name, "", 9, 5)]
    assert_softmax_matches(backend, name, arguments, {})


@pytest.mark.parametrize("sign", [1, -1], ids=["on", "opposite"])
def test_arcface_is_finite_on_a_class_direction(backend, sign):
    weight, labels = torch.randn(7, 5), torch.arange(6)
    x = sign * weight[labels] * torch.tensor([1, 1, 2, 3, 0.1, 1e-3])[:, None]
    value, gradients = value_and_gradients(
        lambda *a: backend(fastmine.arcface_loss, *a), (x, labels, weight), {}
    )
    s = softmax_brute_force.similarities(x, weight, True)
    s[labels, labels] = math.cos(0.5) if sign > 0 else -1 - 0.5 * math.sin(0.5)
    assert_near(value, torch.nn.functional.cross_entropy(64 * s, labels), 1e-4)
    assert all(gradient.isfinite().all() for gradient in gradients)


@EVERY_LOSS
def test_a_non_finite_row_gives_nan(backend, name):
    arguments = hard_call(name, "", 9, 5)
    arguments[0][3, 1] = math.inf
    function = getattr(fastmine, f"{name}_loss")
    value, gradients = value_and_gradients(lambda *a: backend(function, *a), arguments, {})
    assert value.isnan() and all(gradient.isnan().all() for gradient in gradients)


@pytest.mark.parametrize("name", [name for name in SOFTMAX_LOSSES if name != "circle"])
def test_gradcheck(backend, name):
    """Circle's weights count as constants, so its gradient is no derivative of its value."""
    x, *others = (a.double() if a.is_floating_point() else a for a in hard_call(name, "", 8, 3))
    numbers = {k: torch.tensor(v, dtype=torch.float64) for k, v in NUMBERS[name][0].items()}
    leaves = [t.requires_grad_() for t in (x, *others, *numbers.values()) if t.is_floating_point()]
    function = getattr(fastmine, f"{name}_loss")
    # gradcheck perturbs the leaves in place.
    assert torch.autograd.gradcheck(
        lambda *_: backend(function, x, *others, **numbers),
        leaves,
        fast_mode=True,
        nondet_tol=0 if backend.device == "cpu" else 1e-12,
    )


@pytest.mark.parametrize("name", LABELLED)
def test_stats_and_scores(backend, name):
    x, labels = torch.randn(21, 5, requires_grad=True), labels_for("uneven", 21)
    labels[:9] = torch.tensor([99, 98, 98, 97, 97, 96, 96, 95, 95])
    x.detach()[2:5:2] = x.detach()[1:5:2] * 2 + 0.01
    module = LOSSES[name](backend=backend.name)
    backend(lambda *tensors, backend: module(*tensors), x, labels).backward()
    assert_near(module.scores, x.grad.norm(dim=1), 1e-5)
    assert_near(backend(fastmine.importance_scores, x, labels, loss=name), module.scores, 1e-5)

    d, (p, n) = 1 - softmax_brute_force.similarities(x, x, True), brute_force.relations(labels)
    kept = p.any(1) | (name == "multi_similarity")
    terms = p.sum() if name == "ntxent" else kept.sum()
    means = d[p].mean(), d[n & kept[:, None]].mean()
    accuracy = (d.where(p, 0).sum(1) < d.where(n, 9).amin(1))[p.sum(1) == 1].double().mean()
    expected = terms, terms, (~kept).sum(), *means, d.mean().sqrt(), accuracy
    assert module.stats == pytest.approx([value.item() for value in expected], rel=1e-5)
