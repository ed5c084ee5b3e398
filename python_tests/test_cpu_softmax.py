"""The CPU softmax kernel on batches of many tiles, stripes and groups."""

import signal
import threading
import time

import pytest
import torch
import torch.nn.functional as F

import fastmine
from fastmine.backends import cpu, reference
from fastmine.backends.cpu import instruction_sets
from fastmine.backends.protocol import Batch, Request, SoftmaxRule
from python_tests.cases import assert_near, labels_for
from python_tests.conftest import BackendUnderTest
from python_tests.softmax_cases import (
    LABELLED,
    NUMBERS,
    SOFTMAX_LOSSES,
    arguments_for,
    assert_softmax_matches,
    value_and_gradients,
)
from python_tests.test_in_programs import LINUX, run_alone

ON_CPU = BackendUnderTest("cpu", "cpu")
EVERY_SET = pytest.mark.usefixtures("instruction_set")


@pytest.fixture(params=instruction_sets.supported())
def instruction_set(request):
    with instruction_sets.forced(request.param):
        yield


def learnt(numbers):
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in numbers.items()}


@EVERY_SET
@pytest.mark.parametrize("bank", [False, True], ids=["alone", "bank"])
@pytest.mark.parametrize("layout", ["shuffled", "uneven", "two", "multi_hot"])
def test_labels_across_tiles_and_groups(layout, bank):
    x, labels, options = torch.randn(431, 37), labels_for(layout, 431), {"reduction": "none"}
    if bank:
        own = torch.randint(-1, 431, (203,))
        options |= {"ref_embeddings": x, "ref_labels": labels, "self_indices": own}
        x, labels = x[:203], labels[:203]
    for name in LABELLED:
        assert_softmax_matches(ON_CPU, name, (x, labels), options | learnt(NUMBERS[name][0]))


@EVERY_SET
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_several_stripes_of_anchors(dtype):
    x, others = torch.randn(1601, 19).to(dtype), torch.randn(211, 19).to(dtype)
    labels = torch.randint(211, (1601,))
    assert_softmax_matches(ON_CPU, "arcface", (x, labels, others), learnt(NUMBERS["arcface"][0]))
    bank = {"ref_embeddings": others, "ref_labels": torch.arange(211) % 3}
    assert_softmax_matches(ON_CPU, "supcon", (x, labels % 4), bank)


@EVERY_SET
@pytest.mark.parametrize("width", [5, 300])
def test_both_ways_with_more_keys_than_queries(width):
    options = {"symmetric": True, "reduction": "none"} | learnt({"temperature": 0.01})
    sides = torch.randn(211, width), torch.randn(403, width)
    assert_softmax_matches(ON_CPU, "info_nce", sides, options)


@pytest.mark.parametrize("name", ["supcon", "info_nce"])
def test_a_matrix_too_large_to_keep_is_made_again(name):
    """Doubles take twice the room, so that only they are past the limit here."""
    rows = 5900 if name == "supcon" else 4200
    arguments = arguments_for(
        name, torch.randn(rows, 6), torch.arange(rows) // 4, torch.randn(rows, 6)
    )
    options = {"symmetric": True} if name == "info_nce" else {}
    (value, gradients), (expected, wanted) = (
        value_and_gradients(getattr(fastmine, f"{name}_loss"), arguments, options, dtype)
        for dtype in (torch.float32, torch.float64)
    )
    for found, part in zip((value, *gradients), (expected, *wanted), strict=True):
        assert_near(found, part, 1e-5)


def clustered(kind, name, width):
    """Clusters that either are the classes, or have little to do with them."""
    labels, noise = torch.randperm(200) // 4, torch.randn(405, width)
    centres, size = torch.randn(205, width), float(kind.split()[-1])
    own = torch.arange(200) if name == "info_nce" else labels
    if kind.startswith("two"):
        points = centres[torch.cat([own, torch.arange(205)]) % 2]
    elif kind.startswith("sides"):  # each side has collapsed to its own direction
        points = centres[(torch.arange(405) >= 200).long()]
    else:  # classes that are tight, and near enough to each other to cost something
        points = (0.4 * centres + torch.randn(width))[torch.cat([own, torch.arange(205)])]
    points = points + size * noise
    return arguments_for(name, points[:200], labels, points[200:])


@EVERY_SET
@pytest.mark.parametrize("kind", ["two 1e-1", "two 1e-2", "two 1e-4", "sides 3e-3", "classes 1e-3"])
def test_the_promise_in_clusters(kind):
    for name in SOFTMAX_LOSSES:
        arguments = clustered(kind, name, 256)
        assert_softmax_matches(ON_CPU, name, arguments, NUMBERS[name][1], floor=1e-30)


def assert_gradients_match_float64(batch, rule, weights=None):
    """Returns the type that the kernel settled on."""
    request = Request(grad=True, ref_grad=batch.refs is not None, per_anchor=weights is not None)
    found = cpu.softmax_sums(batch, rule, request._replace(anchor_weights=weights))
    wide = batch._replace(
        rows=batch.rows.double(), refs=None if batch.refs is None else batch.refs.double()
    )
    request = request._replace(anchor_weights=None if weights is None else weights.double())
    expected = cpu.softmax_sums(wide, rule, request)
    assert_near(found.grad, expected.grad, 1e-4)
    if batch.refs is not None:
        assert_near(found.ref_grad, expected.ref_grad, 1e-4)
    return found.grad.dtype


@EVERY_SET
@pytest.mark.parametrize("width", [8, 16, 32, 64])
def test_the_promise_where_equal_rows_round_alike(width):
    """Somewhere among these scales, the gradient is just large enough to be kept in float32."""
    x, labels = torch.randn(2, width).repeat_interleave(200, 0), torch.arange(400)
    batch = Batch(x, x.clone(), labels, metric="dot", normalize=True)
    gap = 1 - float(F.cosine_similarity(x[0], x[-1], dim=0))
    rules = [SoftmaxRule(scale=step / 4 / gap) for step in range(4, 40)]
    types = {assert_gradients_match_float64(batch, rule) for rule in rules}
    assert types == {torch.float32, torch.float64}


@EVERY_SET
@pytest.mark.parametrize("alone", [True, False], ids=["alone", "numbered"])
@pytest.mark.parametrize("noise", [1e-2, 1e-5])
def test_a_large_batch_in_a_few_tight_clusters_stays_in_float32(noise, alone):
    labels = torch.randperm(1100) // 4
    x, keys = torch.randn(3, 21)[labels % 3] + noise * torch.randn(2, 1100, 21)
    x[labels == 0] = torch.randn(4, 21) if noise > 1e-3 else x[labels == 0]  # some strays
    batch = Batch(x, labels=labels, metric="dot", normalize=True)
    if not alone:
        batch = batch._replace(refs=keys, labels=torch.arange(1100))
    assert assert_gradients_match_float64(batch, SoftmaxRule(scale=12.0)) is torch.float32


def test_the_promise_where_anchors_weights_cancel():
    x, others = torch.randn(1, 16) + 1e-5 * torch.randn(200, 16), torch.randn(30, 16)
    batch = Batch(x, others, torch.zeros(200, dtype=torch.int64), metric="dot", normalize=True)
    weights = torch.tensor([1.0, -1.0]).repeat_interleave(100)
    assert_gradients_match_float64(batch, SoftmaxRule(scale=3.0), weights)


@EVERY_SET
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_multi_hot_partners_are_read_in_their_own_type(dtype):
    arguments = torch.randn(150, 77).to(dtype), labels_for("multi_hot", 150)
    assert_softmax_matches(ON_CPU, "supcon", arguments, {})


@EVERY_SET
@pytest.mark.parametrize("noise", [1e-2, 1e-5])
def test_the_promise_for_collapsed_dot_products(noise):
    points = F.normalize(torch.randn(64) + noise * torch.randn(400, 64))
    for name in (*LABELLED, "info_nce"):
        arguments = arguments_for(name, points[:200], torch.arange(200) // 4, points[200:])
        assert_softmax_matches(ON_CPU, name, arguments, NUMBERS[name][1] | {"normalize": False})


@EVERY_SET
@pytest.mark.parametrize("noise", [1e-3, 1e-6, 0])
def test_arcface_near_a_class_direction(noise):
    weight, labels = torch.randn(64) + 0.3 * torch.randn(30, 64), torch.arange(20)
    x = weight[labels] + noise * torch.randn(20, 64)
    batch = Batch(x, weight, labels, metric="dot", normalize=True)
    rule = SoftmaxRule(scale=250.0, angular=True, angle=0.5)
    request = Request(grad=True, ref_grad=True, per_anchor=True, slopes=True)
    found, expected = (side.softmax_sums(batch, rule, request) for side in (cpu, reference))
    for part, wanted in zip(found.tensors().values(), expected.tensors().values(), strict=True):
        if wanted is not None:
            assert_near(part, wanted, 1e-4)


@EVERY_SET
@pytest.mark.parametrize("kind", ["healthy", "collapsed", "tight classes"])
def test_usual_batches_are_not_computed_again_in_float64(kind):
    labels, noise, centres = torch.arange(400) // 8, *torch.randn(2, 400, 128)
    x = {"healthy": noise, "collapsed": centres[0], "tight classes": centres[labels]}[kind]
    batch = Batch(x + 1e-4 * noise, labels=labels, metric="dot", normalize=True)
    for scale in (10.0, 250.0):
        result = cpu.softmax_sums(batch, SoftmaxRule("mean", scale), Request(grad=True))
        assert result.grad.dtype is torch.float32


@EVERY_SET
@pytest.mark.parametrize("spread", [1, 1e-4], ids=["apart", "two tight clusters"])
@pytest.mark.parametrize("layout", ["numbered", "alone", "self-paced"])
def test_hits_are_exact_and_a_copy_of_the_positive_is_a_miss(layout, spread):
    keys = torch.randn(2, 24)[torch.arange(300) % 2] + spread * torch.randn(300, 24)
    keys[250:] = keys[:50]
    queries, labels = keys + 0.7 * spread * torch.randn(300, 24), torch.arange(300)
    batch, partners = Batch(queries, keys, labels, metric="dot", normalize=True), labels
    if layout != "numbered":
        batch = batch._replace(rows=torch.cat([queries, keys]), refs=None, labels=labels.repeat(2))
        partners = torch.arange(600).roll(300)
    sides = F.normalize(batch.rows.double()), F.normalize(batch.references.double())
    distances = torch.cdist(*sides, compute_mode="donot_use_mm_for_euclid_dist")
    if batch.refs is None:
        distances.fill_diagonal_(torch.inf)
    wins = (distances <= distances.gather(1, partners[:, None])).sum(1) == 1
    assert 0 < wins.sum() < len(wins)
    rule = SoftmaxRule("joint", 20.0, negative_offset=-2.0, self_paced=layout == "self-paced")
    assert cpu.softmax_sums(batch, rule, Request(hits=True)).hits.tolist() == [
        len(wins),
        wins.sum(),
    ]


def test_an_unknown_form_is_refused():
    batch = Batch(torch.randn(4, 3), labels=torch.arange(4) // 2, metric="dot")
    with pytest.raises(ValueError, match="unknown form 'sum'"):
        cpu.softmax_sums(batch, SoftmaxRule("sum"), Request())


@EVERY_SET
def test_results_are_bit_identical_for_any_number_of_threads():
    x, others, labels = torch.randn(701, 24), torch.randn(803, 24), labels_for("uneven", 701) + 2

    def results(threads):
        torch.set_num_threads(threads)
        for name in sorted({*SOFTMAX_LOSSES} - {"sigmoid"}):  # which runs on torch's products
            options = learnt(NUMBERS[name][0]) | ({"symmetric": True} if name == "info_nce" else {})
            arguments = arguments_for(name, x, labels, others)
            value, gradients = value_and_gradients(
                getattr(fastmine, f"{name}_loss"), arguments, options
            )
            yield from (value, *gradients)

    before = torch.get_num_threads()
    try:
        alone = list(results(1))
        for threads in (2, 5):
            assert all(map(torch.equal, alone, results(threads)))
    finally:
        torch.set_num_threads(before)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_stops_a_long_call():
    x, labels = torch.randn(300_000, 8), torch.arange(300_000) // 4  # minutes of work
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        fastmine.supcon_loss(x.requires_grad_(), labels)
    assert time.monotonic() - start < 20


@LINUX
def test_neither_the_logits_nor_a_copy_of_the_weight_is_kept_whole():
    growth = run_alone("""
        from bench.memory import peak_megabytes
        def step(x, weight):
            x, labels = x.requires_grad_(), torch.arange(len(x))
            print(peak_megabytes(lambda: fastmine.arcface_loss(x, labels, weight).backward()))
        step(torch.randn(512, 8), torch.randn(200_000, 8, requires_grad=True))
        step(torch.randn(8, 512).half(), torch.randn(100, 512).half().repeat(1000, 1))
    """)
    with_many_logits, with_wide_weight = map(float, growth)
    assert with_many_logits < 200 and with_wide_weight < 50  # 410 and 205 MB would be whole
