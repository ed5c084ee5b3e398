"""The softmax losses among torch's machinery, and their errors."""

import pytest
import torch
import torch.nn.functional as F

import fastmine
from fastmine.modules import LOSSES
from python_tests import softmax_brute_force
from python_tests.cases import assert_near
from python_tests.softmax_cases import (
    CLASSIFIERS,
    KEYED,
    NUMBERS,
    SOFTMAX_LOSSES,
    arguments_for,
    value_and_gradients,
)

EVERY_LOSS = pytest.mark.parametrize("name", SOFTMAX_LOSSES)
X, Y, W = torch.arange(24.0).view(6, 4), torch.arange(6) // 2, torch.eye(4)


def call_of(name):
    arguments = arguments_for(name, torch.randn(10, 5), torch.arange(10) % 3, torch.randn(12, 5))
    return getattr(fastmine, f"{name}_loss"), arguments


def assert_same(found, expected, tolerance=1e-5):
    for part, expected_part in zip([found[0], *found[1]], [expected[0], *expected[1]], strict=True):
        assert_near(part, expected_part, tolerance)


def test_info_nce_is_cross_entropy_both_ways():
    q, k = torch.randn(9, 4), torch.randn(9, 4)
    logits, own = F.normalize(q) @ F.normalize(k).T / 0.05, torch.arange(9)
    ways = F.cross_entropy(logits, own), F.cross_entropy(logits.T, own)
    assert_near(fastmine.info_nce_loss(q, k), ways[0], 1e-5)
    assert_near(fastmine.info_nce_loss(q, k, symmetric=True), sum(ways) / 2, 1e-5)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@EVERY_LOSS
def test_learnt_numbers_compile_whole_and_once(name, reduction):
    (function, arguments), graphs = call_of(name), []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=counting)
    for factor in (1, 0.7):
        options = {k: torch.tensor(v * factor) for k, v in NUMBERS[name][0].items()}
        options["reduction"] = reduction
        assert_same(*(value_and_gradients(f, arguments, options) for f in (compiled, function)))
    assert len(graphs) == 1


@EVERY_LOSS
def test_autocast_changes_nothing(name):
    function, arguments = call_of(name)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        found = value_and_gradients(function, arguments, {})
    assert_same(found, value_and_gradients(function, arguments, {}), 0)


@pytest.mark.filterwarnings("ignore:fastmine copies")
@EVERY_LOSS
def test_a_device_without_kernels(lazy, name):
    function, arguments = call_of(name)
    options = {k: torch.tensor(v) for k, v in NUMBERS[name][0].items()}
    found = value_and_gradients(function, [x.to(lazy) for x in arguments], options)
    assert found[1][0].device == lazy
    assert_same(found, value_and_gradients(function, arguments, options))


@pytest.mark.parametrize("name", [*KEYED, *CLASSIFIERS])
def test_modules_and_scores_with_keys_or_a_weight(name):
    _, (x, *others) = call_of(name)
    if name in KEYED:
        module, named = LOSSES[name](), {"keys": others[0]}
    else:
        *_, (option, value) = NUMBERS[name][0].items()
        module = LOSSES[name](12, 5, **{option: torch.nn.Parameter(torch.tensor(value))})
        assert list(module.state_dict()) == [option, "weight"]
        others[1], named = module.weight, {"labels": others[0], "weight": module.weight}
    loss = module(x.requires_grad_(), others[0])
    expected = getattr(softmax_brute_force, f"{name}_loss")(x, *others)
    assert_near(loss, expected, 1e-5)
    norms = torch.autograd.grad(expected, x)[0].norm(dim=1)
    assert_near(module.scores, norms, 1e-4)
    assert_near(fastmine.importance_scores(x, loss=name, **named), norms, 1e-4)


def test_an_empty_batch_costs_nothing():
    weight = W.clone().requires_grad_()
    loss = fastmine.arcface_loss(X[:0], Y[:0], weight) + fastmine.supcon_loss(X[:0], Y[:0])
    assert loss == 0 and not torch.autograd.grad(loss, weight)[0].any()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fastmine.supcon_loss(X, Y, temperature=0), ValueError, "temperature must be pos"),
        (lambda: fastmine.info_nce_loss(X, X, temperature=-X[0, 1]), ValueError, "temperature"),
        (lambda: fastmine.circle_loss(X, Y, gamma=torch.nan), ValueError, "gamma must be positive"),
        (lambda: fastmine.info_nce_loss(X, X[:5]), ValueError, "each query needs its own key"),
        (lambda: fastmine.info_nce_loss(X, None), TypeError, "keys must be a torch.Tensor"),
        (lambda: fastmine.arcface_loss(X, Y + 2, W), IndexError, "labels holds 4, outside 0 to 3"),
        (lambda: fastmine.cosface_loss(X, Y - 1, W), IndexError, "labels holds -1"),
        (lambda: fastmine.cosface_loss(X, Y, W[:0]), IndexError, "labels holds 2"),
        (lambda: fastmine.cosface_loss(X, F.one_hot(Y), W), ValueError, "labels must be 1-d"),
        (lambda: fastmine.arcface_loss(X, Y, W[:, :3]), ValueError, "weight has 3 columns"),
        (lambda: fastmine.arcface_loss(X, Y, W, margin=28.6), ValueError, "must be in radians"),
        (lambda: fastmine.SupConLoss(tau=1), TypeError, "no option 'tau'; it takes temperature"),
        (lambda: fastmine.importance_scores(X, Y, loss="arcface"), TypeError, "weight must be"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_compiled_graph_checks_a_learnt_temperature():
    torch.compiler.reset()
    compiled = torch.compile(fastmine.supcon_loss, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="temperature must be positive"):
        compiled(X, Y, temperature=torch.tensor(-0.1))
