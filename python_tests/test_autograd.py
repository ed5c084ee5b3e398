"""The losses among torch's machinery."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import fastmine
from python_tests.cases import RULES, assert_near
from python_tests.systems import HAS_COMPILER


def pairwise_distances(x, _labels, **options):
    return fastmine.pairwise_distances(x, **options)


OPERATIONS = {
    "hard": fastmine.triplet_loss,
    "per_anchor": functools.partial(fastmine.triplet_loss, reduction="none"),
    "contrastive": fastmine.contrastive_loss,
    "distances": pairwise_distances,
}
EVERY_OPERATION = pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)


def batch(dtype=torch.float32):
    return torch.randn(8, 3, dtype=dtype, requires_grad=True), torch.arange(8) % 3


def gradient(value, x, **options):
    return torch.autograd.grad(value.sum(), x, **options)[0]


@pytest.mark.parametrize(
    "options",
    [{}, {"squared": False, "normalize": False, "reduction": "none", "soft": True}],
    ids=["default", "other"],
)
@pytest.mark.parametrize("mining", RULES)
def test_triplet_gradcheck(backend, mining, options):
    x, labels = batch(torch.float64)
    assert torch.autograd.gradcheck(
        lambda x: backend(fastmine.triplet_loss, x, labels, mining=mining, margin=1, **options),
        x,
        fast_mode=backend.slow,
        nondet_tol=0 if backend.device == "cpu" else 1e-12,
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, **o: fastmine.pairwise_distances(x, y, **o),
        lambda x, y, **o: fastmine.pairwise_distances(x, y, squared=False, **o),
        lambda x, y, **o: fastmine.contrastive_loss(
            x, x[:, 0] > 0, ref_embeddings=y, ref_labels=y[:, 0] > 0, margin=3, **o
        ),
    ],
    ids=["squared", "euclidean", "contrastive"],
)
def test_gradcheck_with_references(backend, function):
    assert torch.autograd.gradcheck(
        lambda x, y: backend(function, x, y[:5]),
        (batch(torch.float64)[0], batch(torch.float64)[0]),
        fast_mode=backend.slow,
        nondet_tol=0 if backend.device == "cpu" else 1e-12,
    )


@pytest.mark.parametrize("wanted", [0, 1], ids=["rows", "references"])
def test_only_one_side_may_need_a_gradient(backend, wanted):
    (x, labels), (y, _) = batch(), batch()

    def loss(x, y):
        options = {"mining": "all", "ref_embeddings": y, "ref_labels": labels}
        return backend(fastmine.triplet_loss, x, labels, **options)

    sides = [side if index == wanted else side.detach() for index, side in enumerate((x, y))]
    assert_near(gradient(loss(*sides), sides[wanted]), gradient(loss(x, y), sides[wanted]), 1e-6)


@EVERY_OPERATION
def test_second_derivatives_raise(backend, operation):
    x, labels = batch()
    first = gradient(backend(operation, x, labels), x, create_graph=True)
    assert_near(first, gradient(backend(operation, x, labels), x), 1e-6)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        (first.square().sum() + x.sum()).backward()


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
@EVERY_OPERATION
def test_second_derivatives_raise_when_compiled(operation, compiler):
    x, labels = batch()
    torch.compiler.reset()
    value = torch.compile(operation, fullgraph=True, backend=compiler)(x, labels)
    with pytest.raises(RuntimeError, match=r"first derivatives only|double backward|create_graph"):
        (gradient(value, x, create_graph=True).square().sum() + x.sum()).backward()


@EVERY_OPERATION
def test_forward_mode_is_refused_rather_than_zero(operation):
    x, labels = batch()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        operation(forward_ad.make_dual(x.detach(), torch.ones_like(x)), labels)


@pytest.mark.parametrize("wanted", [0, 1], ids=["x", "y"])
def test_distances_may_need_only_one_gradient(backend, wanted):
    both = batch()[0], batch()[0]
    one = [side if index == wanted else side.detach() for index, side in enumerate(both)]
    found, expected = (
        gradient(backend(fastmine.pairwise_distances, *s), both[wanted]) for s in (one, both)
    )
    assert_near(found, expected, 1e-6)


@EVERY_OPERATION
def test_backward_twice_and_scaled(backend, operation):
    x, labels = batch()
    value = backend(operation, x, labels)
    value.sum().backward(retain_graph=True)
    once = x.grad.clone()
    (3 * value).sum().backward()
    assert once.any()
    assert_near(x.grad, 4 * once, 1e-6)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@EVERY_OPERATION
def test_without_a_graph(backend, operation, mode):
    x, labels = batch()
    with mode():
        value = backend(operation, x, labels)
    assert not value.requires_grad
    assert_near(value, backend(operation, x, labels), 1e-6)


@EVERY_OPERATION
def test_autocast_changes_nothing(backend, operation):
    x, labels = batch()
    with torch.autocast(backend.device, dtype=torch.bfloat16):
        value = backend(operation, x, labels)
    assert_near(gradient(value, x), gradient(backend(operation, x, labels), x), 1e-6)


def test_a_loss_scale_rescues_gradients_too_small_for_float16(backend):
    x, labels = (torch.randn(64, 8) * 1e4).half().requires_grad_(), torch.arange(64) % 8
    wide = x.detach().double().requires_grad_()
    expected = gradient(2**15 * fastmine.triplet_loss(wide, labels, backend="reference"), wide)
    assert_near(gradient(2**15 * backend(fastmine.triplet_loss, x, labels), x), expected, 1e-3)


@EVERY_OPERATION
def test_compiles_whole(backend, operation):
    x, labels = batch()
    expected = backend(operation, x, labels)
    torch.compiler.reset()
    value = backend(torch.compile(operation, fullgraph=True, backend="aot_eager"), x, labels)
    assert_near(value, expected, 1e-6)
    assert_near(gradient(value, x), gradient(expected, x), 1e-6)


def test_a_compiled_module_keeps_its_stats_as_the_batch_size_changes():
    module, eager = fastmine.TripletLoss(mining="semihard"), fastmine.TripletLoss(mining="semihard")
    torch.compiler.reset()
    options = {"fullgraph": True, "backend": "inductor" if HAS_COMPILER else "aot_eager"}
    compiled = torch.compile(lambda x, labels: module(x.tanh(), labels), **options)
    for rows in (8, 12, 20):
        x, labels = torch.randn(rows, 4, requires_grad=True), torch.arange(rows) % 3
        assert_near(gradient(compiled(x, labels), x), gradient(eager(x.tanh(), labels), x), 1e-5)
        assert module.stats == pytest.approx(eager.stats, rel=1e-5, nan_ok=True)
        assert_near(module.scores, eager.scores, 1e-5)


@EVERY_OPERATION
def test_autograds_lazy_zeros_give_a_zero_gradient(backend, operation):
    x, labels = batch()
    assert not gradient(backend(operation, x, labels).sgn(), x).any()


TRACERS = {"make_fx": lambda function, x: make_fx(function)(x), "jit": torch.jit.trace}
EVERY_TRACER = pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("needs_gradient", [True, False], ids=["gradient", "constant"])
@EVERY_TRACER
@EVERY_OPERATION
def test_a_traced_graph_works_on_new_rows(operation, trace, needs_gradient):
    (x, labels), (other, _) = batch(), batch()
    traced = trace(lambda x: operation(x, labels), x.requires_grad_(needs_gradient))
    assert torch.equal(traced(other), operation(other, labels))
    if needs_gradient:
        assert_near(gradient(traced(other), other), gradient(operation(other, labels), other), 1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "function",
    [
        fastmine.mine_triplets,
        fastmine.importance_scores,
        fastmine.classifier_scores,
        lambda x, _: fastmine.nearest_neighbors(x),
    ],
    ids=["mining", "scores", "classifier", "neighbours"],
)
@EVERY_TRACER
def test_what_cannot_be_traced_says_so(trace, function):
    x, labels = batch()
    with pytest.raises(RuntimeError, match="outside the traced function"):
        trace(lambda x: function(x, labels), x.detach())
