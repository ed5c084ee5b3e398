"""What only a real GPU shows: streams, graphs, no waiting, determinism, and full sizes.

Without one, `make gpu-check`'s rehearsal runs those that need no stream, on small batches.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import fastmine
from bench.gpu.timing import capture
from fastmine.backends.chunked import fusion
from fastmine.backends.importance import Factor
from fastmine.check import peers
from fastmine.importance.classifier import classifier_scores
from fastmine.ops import first_use
from fastmine.ops.dispatch import load
from python_tests.cases import assert_near, hard_batch

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
KERNELS = [("cuda", "hard"), *(("triton", rule) for rule in peers.RULES)]
KERNELS += [("cuda", "classifier"), ("triton", "classifier")]
KERNELS += [("triton", "swap"), ("triton", "norms")]
KERNELS += [("chunked", rule) for rule in ("supcon", "clip", "arcface", "half arcface", "own cost")]

pytestmark = pytest.mark.skipif(
    "cuda" not in fastmine.available_backends() and not GPU, reason="no GPU"
)
needs_streams = pytest.mark.skipif(not GPU, reason="no GPU")
each_kernel = pytest.mark.parametrize("name,rule", KERNELS)
# Triton takes other paths through large batches.
each_size = pytest.mark.parametrize("rows", [600, 5000] if GPU else [20])
each_backend = pytest.mark.parametrize("name", ["cuda", "triton"])


@pytest.fixture(autouse=True)
def installed(name):
    if name not in fastmine.available_backends():
        pytest.skip(f"{name} is not available")


def batch(rows=600, device=DEVICE):
    rows = rows if GPU else 20
    x = 0.07 * torch.randn(rows, 128, device=device)
    return x.requires_grad_(), torch.randperm(rows, device=device) % max(100, rows // 6) // 5


def step(name, rule, x, labels):
    if rule == "classifier":
        return (classifier_scores(x, labels, backend=name),)
    if rule == "norms":
        sides = [Factor(x.detach().view(len(x), 1, 8, 16), 1)] * 2
        return tuple(load(name).outer_product_norms(*sides, gram) for gram in (False, True))
    if name == "chunked":
        loss = softmax_loss(rule, x, labels)
    elif rule == "swap":
        loss = fastmine.triplet_loss(x, labels, mining="semihard", swap=True, backend=name)
    else:
        loss = peers.fastmine_loss(rule, name)(x, labels)
    return loss.detach(), *torch.autograd.grad(loss, x)


def softmax_loss(rule, x, labels):
    """Its number lies on the device, and changes with the batch as a learnt one would."""
    number, others = 0.1 + x[0, 0].abs(), x.flip(0)
    if rule == "supcon":
        return fastmine.supcon_loss(x, labels, temperature=number, backend="chunked")
    if rule == "clip":
        return fastmine.info_nce_loss(
            x, others, temperature=number, symmetric=True, backend="chunked"
        )
    if rule == "own cost":
        return fastmine.similarity_loss(lambda s, _, t: (s / t).logsumexp(1), x, others, number)
    with torch.autocast(DEVICE, enabled=rule == "half arcface"):
        return fastmine.arcface_loss(x, labels, others, margin=number, backend="chunked")


@pytest.mark.parametrize("name,rule", [pair for pair in KERNELS if pair[0] == "chunked"])
@each_size
def test_the_softmax_losses_are_right_compiled_and_always_deterministic(name, rule, rows):
    x, labels = batch(rows)
    first = step(name, rule, x, labels)
    assert fusion.is_fused(x.device) == GPU
    for _ in range(10 if GPU else 1):
        assert all(map(torch.equal, step(name, rule, x, labels), first))
    expected = step(name, rule, x.detach().double().requires_grad_(), labels)
    for part, right in zip(first, expected, strict=True):
        assert_near(part, right, 5e-3 if rule == "half arcface" else 1e-4)


@needs_streams
@each_backend
def test_a_graph_refuses_a_hinges_margin_that_is_a_tensor(name):
    x, labels = batch()
    step(name, "hard", x, labels)
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(RuntimeError, match="cannot follow"),
    ):
        fastmine.triplet_loss(x.detach() + 1, labels, margin=torch.tensor(0.2), backend=name)


def assert_all_near(results, expected):
    for result, expected_result in zip(results, expected, strict=True):
        assert_near(result, expected_result, 1e-5)


@contextlib.contextmanager
def setting(change, during, after):
    change(during)
    try:
        yield
    finally:
        change(after)


@needs_streams
@each_kernel
@each_size
def test_runs_on_the_current_stream(name, rule, rows):
    source, labels = batch(rows)
    expected = step(name, rule, source, labels)
    x = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # Once before, because a first allocation on a stream may wait for the whole device.
        step(name, rule, x.detach().requires_grad_(), labels)
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the zeros
        results = step(name, rule, x.copy_(source.detach()).requires_grad_(), labels)
    torch.cuda.synchronize()
    assert_all_near(results, expected)


@needs_streams
@each_kernel
@each_size
def test_the_host_never_waits(name, rule, rows):
    x, labels = batch(rows)
    step(name, rule, x, labels)
    torch.cuda.synchronize()
    slept = torch.cuda.Event()
    torch.cuda._sleep(1_000_000_000)
    slept.record()
    with setting(torch.cuda.set_sync_debug_mode, "error", "default"):
        step(name, rule, x, labels)
    assert not slept.query()


@needs_streams
@each_kernel
@each_size
def test_a_graph_replays_on_new_values(name, rule, rows):
    x, labels = batch(rows)
    replay, results = capture(lambda: step(name, rule, x, labels))
    for _ in range(2):
        fresh, fresh_labels = batch(rows)
        x.detach().copy_(fresh.detach())
        labels.copy_(fresh_labels)
        replay()
        assert_all_near(results, step(name, rule, fresh, fresh_labels))


@each_kernel
@each_size
def test_deterministic_when_torch_asks(name, rule, rows):
    x, labels = batch(300 if rule == "swap" else rows)
    with setting(torch.use_deterministic_algorithms, True, False):
        first = step(name, rule, x, labels)
        for _ in range(10 if GPU else 1):
            assert all(map(torch.equal, step(name, rule, x, labels), first))


@needs_streams
@each_backend
def test_the_check_on_first_use_waits_for_the_end_of_a_capture(name, monkeypatch):
    x, labels = batch()
    monkeypatch.setattr(first_use, "_faults", {})
    expected = step(name, "hard", x, labels)
    monkeypatch.setattr(first_use, "UNPROVEN", {(name, "cuda")})
    first_use._faults.clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = fastmine.triplet_loss(x.detach().requires_grad_(), labels, backend=name).detach()
    graph.replay()
    assert_near(loss, expected[0], 1e-5)
    assert not first_use._faults
    step(name, "hard", x, labels)
    assert list(first_use._faults.values()) == [None]


@each_backend
def test_from_a_new_thread(name):
    x, labels = batch()
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(step, name, "hard", x, labels).result()
    assert_all_near(results, step(name, "hard", x, labels))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU at most")
@each_kernel
def test_on_a_device_that_is_not_the_current_one(name, rule):
    x, labels = batch(device="cuda:1")
    results = step(name, rule, x, labels)
    assert torch.cuda.current_device() == 0
    assert_all_near(results, step(name, rule, x.to("cuda:0"), labels.to("cuda:0")))


@needs_streams
@pytest.mark.parametrize("name,rule", [pair for pair in KERNELS if pair[0] == "triton"])
def test_a_new_batch_size_compiles_nothing(name, rule, monkeypatch):
    from triton import knobs

    for rows in (600, 4000):  # batch-hard has other kernels for large batches
        step(name, rule, *batch(rows))
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"]))
    for rows in (601, 640, 1024, 1800, 97, 5000):
        step(name, rule, *batch(rows))
    assert compiled == []


@each_backend
def test_inside_a_compiled_function(name):
    x, labels = batch()
    loss = torch.compile(peers.fastmine_loss("hard", name), fullgraph=True)(x, labels)
    assert_all_near((loss, *torch.autograd.grad(loss, x)), step(name, "hard", x, labels))


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["random", "collapsed", "offset", "clusters", "mixed_clusters"])
@pytest.mark.parametrize("rows,width", [(1800, 128), (4099, 768)])
def test_full_size_picks_under_real_rounding(name, dtype, kind, rows, width):
    x, labels, _ = hard_batch(kind.replace("random", "offset"), rows if GPU else 24, width)
    x = (torch.randn_like(x) if kind == "random" else x).to(DEVICE, dtype)
    labels = labels.to(DEVICE)
    unit, same = F.normalize(x.double()), labels[:, None] == labels
    d = torch.cat([(part[:, None] - unit).square().sum(2) for part in unit.split(16)])
    a, p, n = fastmine.mine_triplets(x, labels, backend=name)
    assert same[a, p].all() and (a != p).all() and not same[a, n].any()
    close = {"rtol": 1e-5, "atol": 1e-20}
    torch.testing.assert_close(d[a, p], d.where(same, 0).amax(1), **close)
    torch.testing.assert_close(d[a, n], d.where(~same, torch.inf).amin(1), **close)


@pytest.mark.parametrize("width", [100, 128])
@each_backend
@each_size
def test_equal_rows_stay_tied_wherever_they_lie(name, rows, width):
    """Small integers cannot show this: they round alike whichever products the compiler fuses."""
    kinds = torch.randint(rows // 4, (rows,), device=DEVICE)
    points = torch.randn(rows // 4, width, dtype=torch.float64, device=DEVICE)
    labels, unit = torch.arange(rows, device=DEVICE) % 5, F.normalize(points)
    d = torch.cat([(part[:, None] - unit).square().sum(2) for part in unit.split(64)])
    d = d[kinds][:, kinds]
    same, other = labels[:, None] == labels, ~torch.eye(rows, dtype=torch.bool, device=DEVICE)
    _, p, n = fastmine.mine_triplets(points[kinds], labels, backend=name)
    assert torch.equal(p, d.where(same & other, -1).argmax(1))
    assert torch.equal(n, d.where(~same, 9).argmin(1))


@each_backend
@pytest.mark.parametrize("rows", [1800, 65536])
def test_full_size_gradient(name, rows):
    x, _ = batch(rows)
    labels = torch.arange(len(x), device=DEVICE) // (8 if GPU else 4)
    leaf = x.detach().double().requires_grad_()
    unit, picks = F.normalize(leaf), []
    with torch.no_grad():
        for part, own in zip(unit.split(1024), labels.split(1024), strict=True):
            similarity, same = part @ unit.T, own[:, None] == labels
            picks.append(
                [similarity.where(same, 2).argmin(1), similarity.where(~same, -2).argmax(1)]
            )
    p, n = map(torch.cat, zip(*picks, strict=True))
    expected = (0.2 + 2 * (unit * (unit[n] - unit[p])).sum(1)).relu().mean()
    loss, grad = step(name, "hard", x, labels)
    assert_near(loss, expected, 1e-5)
    [expected_grad] = torch.autograd.grad(expected, leaf)
    # A near tie may fall either way, and then moves three rows.
    wrong = (grad - expected_grad).norm(dim=1) > 1e-4 * expected_grad.norm(dim=1)
    assert wrong.sum() <= len(x) // 200


@needs_streams
@each_backend
def test_offsets_beyond_32_bits(name):
    if torch.cuda.mem_get_info()[0] < 6e9:
        pytest.skip("needs 6 GB")
    logits = torch.randn(2**16 + 9, 2**15, dtype=torch.bfloat16, device=DEVICE)
    targets = torch.randint(2**15, (len(logits),), device=DEVICE)
    expected = classifier_scores(logits[-9:].cpu(), targets[-9:].cpu(), backend="reference")
    assert_near(classifier_scores(logits, targets, backend=name)[-9:], expected, 1e-6)
