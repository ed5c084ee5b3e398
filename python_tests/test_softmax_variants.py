"""The options of InfoNCE and the classifiers, on cases that torch's own functions can state."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

import fastmine
from python_tests import softmax_brute_force
from python_tests.cases import assert_near
from python_tests.softmax_cases import value_and_gradients

Q, K, BANK = torch.arange(92.0).square().sin().view(23, 4).split([6, 12, 5])
TARGETS, IDS, LABELS = torch.arange(6) * 2, torch.arange(12) % 5, torch.arange(6) % 4
VARIANTS = {
    "info_nce": (
        (Q, K),
        {"targets": TARGETS, "key_ids": IDS, "ref_embeddings": BANK, "ignore_above": 0.3}
        | {"label_smoothing": 0.1, "symmetric": True, "temperature": torch.tensor(0.2)},
    ),
    "sigmoid": ((Q, K), {"targets": TARGETS, "key_ids": IDS, "bias": torch.tensor(-2.0)}),
    "arcface": (
        (Q, LABELS, K.view(4, 3, 4)),
        {"margin": Q[:, 0] / 3, "cosine_margin": Q[:, 1] / 3, "label_smoothing": 0.1, "scale": 8},
    ),
    "cosface": ((Q, LABELS, K.view(4, 3, 4)), {"margin": Q[:, 0] / 3, "scale": 8}),
}


def cosines(x, y):
    return F.normalize(x) @ F.normalize(y).T


def test_targets_smoothing_and_a_queue_are_torchs_cross_entropy():
    options = {"targets": TARGETS.tolist(), "ref_embeddings": BANK, "label_smoothing": 0.2}
    expected = F.cross_entropy(20 * cosines(Q, torch.cat([K, BANK])), TARGETS, label_smoothing=0.2)
    assert_near(fastmine.info_nce_loss(Q, K, **options), expected, 1e-5)


def test_a_query_whose_negatives_are_all_ignored_still_counts_in_the_mean():
    s = cosines(Q, K)
    ignored = s > s.diagonal()[:, None] - 0.5
    assert ignored.all(1).any() and not ignored.all()
    logits = 20 * s.masked_fill(ignored.fill_diagonal_(False), -math.inf)
    expected = F.cross_entropy(logits.double(), torch.arange(6))
    assert_near(fastmine.info_nce_loss(Q, K, ignore_above=-0.5), expected, 1e-4)


def test_key_ids_may_cover_the_queue():
    ids = torch.arange(17) % 7
    found = fastmine.info_nce_loss(Q, K, key_ids=ids, ref_embeddings=BANK)
    assert_near(found, fastmine.info_nce_loss(Q, torch.cat([K, BANK]), key_ids=ids), 1e-6)


def test_one_query_of_a_symmetric_loss_costs_half_its_first_direction(softmax_backend):
    found = softmax_backend(fastmine.info_nce_loss, Q[:1], K, symmetric=True)
    assert_near(found, F.cross_entropy(20 * cosines(Q[:1], K), torch.tensor([0])) / 2, 1e-4)


@pytest.mark.parametrize("name", VARIANTS)
def test_gradcheck(name):
    arguments, options = copy.deepcopy(VARIANTS[name])
    named = dict(enumerate(arguments)) | options
    floats = [key for key, x in named.items() if torch.is_tensor(x) and x.is_floating_point()]

    def loss(*leaves):
        given = named | dict(zip(floats, leaves, strict=True))
        positional = [given.pop(place) for place in range(len(arguments))]
        return getattr(fastmine, f"{name}_loss")(*positional, **given, reduction="none")

    assert torch.autograd.gradcheck(
        loss, [named[k].double().requires_grad_() for k in floats], fast_mode=True
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("name", VARIANTS)
def test_it_compiles_whole_under_autocast(name, reduction):
    (arguments, options), function = VARIANTS[name], getattr(fastmine, f"{name}_loss")
    options = options | {"reduction": reduction}
    torch.compiler.reset()
    with torch.autocast("cpu"):
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        value, gradients = value_and_gradients(compiled, arguments, options)
    oracle = getattr(softmax_brute_force, f"{name}_loss")
    expected, expected_gradients = value_and_gradients(oracle, arguments, options, torch.float64)
    for part, right in zip((value, *gradients), (expected, *expected_gradients), strict=True):
        assert_near(part, right, 1e-4)


@pytest.mark.parametrize("name", VARIANTS)
def test_scores(name):
    (x, *others), options = VARIANTS[name]
    oracle = getattr(softmax_brute_force, f"{name}_loss")
    x = x.clone().requires_grad_()
    expected = torch.autograd.grad(oracle(x, *others, **options), x)[0].norm(dim=1)
    named = {"keys": others[0]} if len(others) == 1 else {"labels": others[0], "weight": others[1]}
    assert_near(fastmine.importance_scores(x, loss=name, **named, **options), expected, 1e-4)


@pytest.mark.parametrize("centres,smoothing", [(1, 0.0), (3, 0.1)])
def test_accuracy_is_taken_before_the_margin(softmax_backend, centres, smoothing):
    options = {"sub_centers": centres, "label_smoothing": smoothing}
    module = fastmine.ArcFaceLoss(9, 4, margin=1.0, backend=softmax_backend.name, **options)
    labels, weight = torch.arange(60) % 9, module.weight.detach().view(9, centres, 4).clone()
    x = weight[labels, -1] + 0.3 * torch.randn(60, 4)
    module.to(softmax_backend.device)(*softmax_backend.to((x, labels)))
    nearest = cosines(x, weight.flatten(0, 1)).argmax(1) // centres
    assert 0 < module.stats.accuracy == (nearest == labels).double().mean() < 1


def test_a_margin_may_be_given_for_one_call():
    module, margins = fastmine.CosFaceLoss(4, 4), torch.rand(6)
    expected = fastmine.cosface_loss(Q, LABELS, module.weight, margin=margins)
    assert module(Q, LABELS, margin=margins) == expected and module.margin == 0.35
    one = fastmine.cosface_loss(Q, LABELS, module.weight, margin=torch.tensor([0.35]))
    assert_near(one, module(Q, LABELS), 1e-6)


@pytest.mark.parametrize("name", ["info_nce", "sigmoid"])
def test_a_module_learns_its_scale_as_the_formula_does(name):
    module = fastmine.modules.LOSSES[name](learn=True)
    own = {key: p.detach().double().requires_grad_() for key, p in module.named_parameters()}
    start = {key: p.item() for key, p in own.items()}
    optimizer = torch.optim.Adam([*module.parameters(), *own.values()], 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        scale = own["log_scale"].exp()
        options = (
            {"scale": scale, "bias": own["bias"]} if "bias" in own else {"temperature": 1 / scale}
        )
        expected = getattr(softmax_brute_force, f"{name}_loss")(Q, K, **options)
        (module(Q, K) + expected).backward()
        optimizer.step()
    for key, parameter in copy.deepcopy(module).named_parameters():
        assert_near(parameter, own[key], 1e-5)
        assert abs(parameter.item() - start[key]) > 0.1


def test_a_learnt_scale_is_capped_at_100_and_compiles_whole():
    module = fastmine.InfoNCELoss(learn=True)
    module.load_state_dict({"log_scale": torch.tensor(6.0)})
    torch.compiler.reset()
    loss = torch.compile(module, fullgraph=True, backend="aot_eager")(Q, K)
    assert_near(loss, fastmine.info_nce_loss(Q, K, temperature=0.01), 1e-5)
    assert module.temperature.item() == pytest.approx(0.01)
    with pytest.raises(AttributeError, match="temperature is learnt"):
        module.temperature = 0.1


def test_a_capped_scale_can_come_down_but_not_rise():
    module = fastmine.InfoNCELoss(learn=True)
    module.load_state_dict({"log_scale": torch.tensor(4.7)})
    assert torch.autograd.grad(module(Q, K), module.log_scale)[0] > 0
    close = Q[0] + 0.1 * Q  # every query is right, but only just
    assert torch.autograd.grad(module(close, close), module.log_scale)[0] == 0


def test_a_keys_other_queries_are_no_negatives_of_it(softmax_backend):
    keys, targets = torch.eye(4), torch.tensor([0, 0, 1, 1])
    assert (
        softmax_backend(
            fastmine.info_nce_loss, keys[targets], keys, targets=targets, symmetric=True
        )
        < 1e-8
    )


@pytest.mark.parametrize(
    "call,error,message",
    [
        (lambda: fastmine.info_nce_loss(Q, K, targets=TARGETS + 2), IndexError, "targets holds 12"),
        (
            lambda: fastmine.sigmoid_loss(Q, K, targets=TARGETS + 2, ref_embeddings=BANK),
            IndexError,
            "targets holds 12, outside 0 to 11",
        ),
        (lambda: fastmine.info_nce_loss(Q, K, targets=IDS), ValueError, "targets has 12 rows"),
        (lambda: fastmine.info_nce_loss(Q, K, key_ids=TARGETS), ValueError, "key_ids has 6 rows"),
        (lambda: fastmine.info_nce_loss(Q, K, label_smoothing=2), ValueError, "from 0 to 1"),
        (
            lambda: fastmine.info_nce_loss(Q, K, ref_embeddings=K.T),
            ValueError,
            "ref_embeddings has",
        ),
        (lambda: fastmine.arcface_loss(Q, LABELS, K, margin=K[:, 0]), ValueError, "margin has 12"),
        (lambda: fastmine.arcface_loss(Q, LABELS, K, margin=9 * Q[:, 0]), ValueError, "radians"),
        (lambda: fastmine.cosface_loss(Q, LABELS, K.view(3, 4, 4)), IndexError, "outside 0 to 2"),
        (lambda: fastmine.proxy_anchor_loss(Q, LABELS, K[:3]), IndexError, "labels holds 3"),
        (lambda: fastmine.InfoNCELoss(learn=True, temperature=0.004), ValueError, "0.01 or more"),
        (lambda: fastmine.ProxyAnchorLoss(4, 4, sub_centers=2), TypeError, "sub_centers"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
