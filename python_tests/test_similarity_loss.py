"""`similarity_loss` against the same cost on the whole matrix, and what it refuses."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fastmine import similarity_loss
from fastmine.backends.chunked import stripes
from python_tests import tensor_cores
from python_tests.cases import assert_near
from python_tests.softmax_brute_force import similarities
from python_tests.softmax_cases import value_and_gradients

Q, K = torch.arange(40.0).sin().view(10, 4), torch.arange(48.0).cos().view(12, 4)


@pytest.fixture(autouse=True)
def short_stripes(monkeypatch):
    monkeypatch.setattr(stripes, "_TALLEST", 8)


def cross_entropy(s, rows, scale=20.0):
    return F.cross_entropy(scale * s, rows, reduction="none")


def distil(s, rows, teacher, scale):
    return F.cross_entropy(scale * s, (5 * teacher[rows] @ teacher.T).softmax(1), reduction="none")


def whole(cost, queries, keys, *tensors, normalize=True, reduction="mean"):
    costs = cost(similarities(queries, keys, normalize), torch.arange(len(queries)), *tensors)
    return costs if reduction == "none" else getattr(costs, reduction)()


def assert_as_whole(cost, arguments, options, tolerance):
    found = value_and_gradients(functools.partial(similarity_loss, cost), arguments, options)
    right = value_and_gradients(functools.partial(whole, cost), arguments, options, torch.float64)
    for part, expected in zip((found[0], *found[1]), (right[0], *right[1]), strict=True):
        assert_near(part, expected, tolerance)


@pytest.mark.parametrize("products", [contextlib.nullcontext, tensor_cores.emulated])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("dtype,tolerance", [("float64", 1e-9), ("float32", 1e-4), ("half", 5e-3)])
def test_values_and_every_gradient(products, reduction, normalize, dtype, tolerance):
    queries, keys = (torch.randn(2, 29, 11) / 3 + 0.5).to(getattr(torch, dtype))
    queries[3] = 0
    tensors = torch.randn(29, 5, dtype=torch.float64) / 2, torch.tensor(7.0, dtype=torch.float64)
    with products():
        options = {"normalize": normalize, "reduction": reduction}
        assert_as_whole(distil, (queries, keys, *tensors), options, tolerance)


def test_it_trains_as_the_whole_matrix_does():
    def trained(loss):
        torch.manual_seed(0)
        model, scale = torch.nn.Linear(4, 6), torch.tensor(2.0, requires_grad=True)
        optimizer = torch.optim.SGD([*model.parameters(), scale], 0.1, momentum=0.9)
        for _ in range(5):
            optimizer.zero_grad()
            x = model(Q)
            checkpoint(
                loss, cross_entropy, x, x.roll(1, 0), scale.exp(), use_reentrant=False
            ).backward()
            optimizer.step()
        return torch.cat([model.weight.flatten(), scale[None]])

    assert_near(trained(similarity_loss), trained(whole), 1e-4)


def test_a_random_cost_draws_the_same_in_the_backward_pass():
    def cost(s, rows):
        return F.dropout(s, 0.5).sum(1)

    keys = K.clone().requires_grad_()
    costs = similarity_loss(cost, Q, keys, normalize=False, reduction="none")
    state = torch.get_rng_state()
    costs.sum().backward()
    assert_near((keys.grad * K).sum(), costs.sum(), 1e-5)  # the costs are linear in the keys
    assert torch.get_rng_state().equal(state)


def test_a_cost_may_write_to_s_or_drop_a_rare_row():
    def decoupled(s, rows):
        s[torch.arange(len(s)), rows] = -9
        return s.mul_(5).logsumexp(1)

    assert_as_whole(decoupled, (Q, K), {}, 1e-4)
    for _ in range(20):
        assert similarity_loss(lambda s, _: s[:, 0] * (torch.rand(len(s)) > 0.05), Q, K).isfinite()


def test_on_a_gpu_a_refusal_spoils_every_gradient(lazy):
    def cost(s, rows, scale):
        return (scale * s).sum(1) / len(s)

    arguments = [x.to(lazy) for x in (Q, K, torch.ones(()))]
    value, gradients = value_and_gradients(functools.partial(similarity_loss, cost), arguments, {})
    assert value.isnan() and all(gradient.cpu().isnan().all() for gradient in gradients)


def test_a_compiled_cost_and_a_compiled_caller():
    torch.compiler.reset()
    compiled = functools.partial(torch.compile, backend="aot_eager")
    assert_as_whole(compiled(cross_entropy), (Q, K), {}, 1e-4)
    caller = compiled(lambda q, k: similarity_loss(cross_entropy, q * 2, k))
    assert_near(caller(Q, K), whole(cross_entropy, Q, K), 1e-5)


def test_no_rows_cost_nothing_and_a_non_finite_one_gives_nan():
    value, gradients = value_and_gradients(
        functools.partial(similarity_loss, cross_entropy), (Q[:0], K), {}
    )
    assert value == 0 and not gradients[1].any()
    spoilt = K.index_fill(0, torch.tensor(11), torch.inf)
    first = functools.partial(similarity_loss, lambda s, rows: s[:, 0])
    value, gradients = value_and_gradients(first, (Q, spoilt), {})
    assert value.isnan() and all(gradient.isnan().all() for gradient in gradients)


def test_a_tensor_from_elsewhere_that_needs_a_gradient_is_named():
    log_scale, head = torch.zeros((), requires_grad=True), torch.nn.Linear(12, 1)
    scale = log_scale.exp()
    for cost, name in [
        (lambda s, rows: cross_entropy(s, rows, scale), "`scale`"),
        (functools.partial(cross_entropy, scale=log_scale), "`scale`"),
        (lambda s, rows: head(s)[:, 0], "`head.weight`"),
    ]:
        with pytest.raises(ValueError, match=f"cost uses {name}, which requires a gradient"):
            similarity_loss(cost, Q, K)
        with torch.no_grad():
            assert similarity_loss(cost, Q, K).isfinite()


def test_what_a_cost_reads_must_not_change_before_it_is_called_again():
    scale = torch.tensor(20.0)
    cost = functools.partial(cross_entropy, scale=scale)
    costs = similarity_loss(cost, Q.clone().requires_grad_(), K, reduction="none")
    scale.fill_(10)
    with pytest.raises(ValueError, match="gave other values"):
        costs.sum().backward()


@pytest.mark.parametrize(
    "cost,error,message",
    [
        (lambda s, rows: F.cross_entropy(s, rows), ValueError, r"returned shape \(\) for s"),
        (lambda s, rows: s.sum(1, keepdim=True), ValueError, "one cost for each row"),
        (lambda s, rows: s.argmax(1), TypeError, "a tensor of floats, not torch.int64"),
        (lambda s, rows: 0.5, TypeError, "a tensor of floats, not float"),
        (lambda s, rows: cross_entropy(s, torch.arange(len(s))), ValueError, "its place in s"),
        (lambda s, rows: s.softmax(0)[:, 0], ValueError, "the other rows"),
        (lambda s, rows: cross_entropy(s, (torch.arange(10) // 4)[: len(s)]), ValueError, "place"),
        (lambda s, rows: cross_entropy(s, rows) / len(s), ValueError, "the other rows"),
        (
            lambda s, rows: s.exp().div_(2).sum(1),
            RuntimeError,
            "in place, which its gradient needs",
        ),
        ("info_nce", TypeError, "cost must be a function"),
    ],
)
def test_a_wrong_cost_is_refused(cost, error, message):
    with pytest.raises(error, match=message):
        similarity_loss(cost, Q.clone().requires_grad_(), K)
