"""What can be counted of the chunked back end without a GPU, and its precision on tensor cores."""

import contextlib
import functools
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastmine
from fastmine.backends import chunked, reference
from fastmine.backends.chunked import fusion, points, products, softmax, stripes
from fastmine.backends.chunked.bits import leading_bits
from fastmine.backends.protocol import Batch, Job, Request, SoftmaxRule
from fastmine.ops import dispatch, evaluate, first_use, loss, probes
from python_tests import softmax_brute_force, tensor_cores
from python_tests.softmax_cases import (
    KEYED,
    NUMBERS,
    SOFTMAX_LOSSES,
    arguments_for,
    value_and_gradients,
)

EVERY_LOSS = pytest.mark.parametrize("name", SOFTMAX_LOSSES)
aten = torch.ops.aten


class Counter(TorchDispatchMode):
    """Sees every operator, and follows the bytes that their results keep alive."""

    def __init__(self):
        super().__init__()
        self.calls, self.live, self.peak = [], {}, 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        inputs = [x for x in tree_leaves(arguments) if torch.is_tensor(x)]
        outputs = [x for x in tree_leaves(result) if torch.is_tensor(x)]
        forms = [[(x.shape, x.stride(), x.dtype) for x in side] for side in (inputs, outputs)]
        self.calls.append((operator.overloadpacket, options or {}, *forms))
        for storage in (x.untyped_storage() for x in outputs):
            if id(storage) not in self.live and all(
                x.untyped_storage() is not storage for x in inputs
            ):
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.fixture
def counted(monkeypatch):
    """Runs a loss and its backward pass on the meta device, where reading a value is an error."""
    monkeypatch.setattr(loss, "is_traced", lambda: False)  # so that the counter sees inside

    def run(name, rows, refs, width, dtype=torch.bfloat16, weight_type=None, **options):
        with torch.device("meta"):
            x = torch.empty(rows, width, dtype=dtype, requires_grad=True)
            others = torch.empty(refs, width, dtype=weight_type or dtype, requires_grad=True)
            arguments = arguments_for(name, x, torch.zeros(rows, dtype=torch.int64), others)
        with Counter() as counter:
            getattr(fastmine, f"{name}_loss")(*arguments, **options).backward()
        return counter

    return run


def matrix_products(counter):
    return [call[2] for call in counter.calls if call[0] in (aten.mm, aten.bmm, aten.addmm_)]


def multiply_adds(counter):
    return sum(left[0].numel() * right[0][-1] for *_, left, right in matrix_products(counter))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@EVERY_LOSS
def test_no_value_is_read_on_the_host(name, reduction):
    with torch.device("meta"):
        x, others = torch.empty(2, 40, 12).requires_grad_()
        numbers = {option: torch.empty((), requires_grad=True) for option in NUMBERS[name][0]}
        arguments = arguments_for(name, x, torch.arange(40), others)
    value = getattr(fastmine, f"{name}_loss")(*arguments, **numbers, reduction=reduction)
    assert all(g.is_meta for g in torch.autograd.grad(value.sum(), [x, *numbers.values()]))


def test_nor_is_any_with_every_option_or_a_cost_of_ones_own():
    with torch.device("meta"):
        x, places, module = (
            torch.empty(40, 12, requires_grad=True),
            torch.arange(40),
            fastmine.InfoNCELoss(learn=True, symmetric=True, ignore_above=0.1, label_smoothing=0.1),
        )
        total = module(x, x, targets=places, key_ids=places, ref_embeddings=x)
        total += fastmine.arcface_loss(x, places, x.view(20, 2, 12), margin=x[:, 0])
        total += fastmine.supcon_loss(x, torch.empty(40, 70) > 0)
    total += fastmine.similarity_loss(lambda s, rows, w: (s * w).sum(1), x, x, x[:, 0])
    total.backward()
    assert x.grad.is_meta and module.log_scale.grad.is_meta


@pytest.mark.parametrize(
    "name,options,count",
    [
        *((name, {}, 3) for name in SOFTMAX_LOSSES),
        ("info_nce", {"symmetric": True}, 4),
        ("info_nce", {"label_smoothing": 0.1, "ignore_above": 0.1}, 3),
    ],
)
def test_half_precision_takes_three_products_that_suit_tensor_cores(
    counted, monkeypatch, name, options, count
):
    monkeypatch.setattr(stripes, "GPU_BYTES", 2**32)
    counter = counted(name, 8300, 8300, 250, **options)
    assert multiply_adds(counter) / (8300 * 8300 * 256) == pytest.approx(count, rel=0.005)
    for shape, strides, dtype in (side for sides in matrix_products(counter) for side in sides):
        assert dtype is torch.float16 and min(shape[-2:]) >= 256
        assert all(stride == 1 or stride % 8 == 0 for stride in strides)
    assert max(left[0][-1] for left, _ in matrix_products(counter)) <= 8192
    for operator, _, _, outputs in counter.calls:
        assert operator not in (aten.index_add_, aten.scatter_add_, aten.scatter_reduce_)  # atomics
        assert all(shape.numel() <= 8 for shape, _, dtype in outputs if dtype is torch.float64)


def test_precision_follows_what_the_caller_asked_of_torch(counted):
    def count(**options):
        return round(multiply_adds(counted("cosface", 512, 512, 64, **options)) / (512 * 512 * 64))

    assert count(dtype=torch.float32) == 9
    assert count(dtype=torch.bfloat16, weight_type=torch.float32) == 3
    torch.set_float32_matmul_precision("high")
    try:
        assert count(dtype=torch.float32) == 3
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.fixture
def three_stripes(monkeypatch):
    """The others only repeat the third's allocations, and the meta device is slow."""
    every = stripes.Stripes.__iter__
    monkeypatch.setattr(stripes.Stripes, "__iter__", lambda self: itertools.islice(every(self), 3))


@pytest.mark.usefixtures("three_stripes")
def test_info_nce_on_262_144_rows_needs_under_4_gb_beyond_its_gradients(counted):
    gradients = 2 * 262_144 * 1024 * 2
    assert counted("info_nce", 262_144, 262_144, 1024).peak - gradients < 4e9


@pytest.mark.usefixtures("three_stripes")
@pytest.mark.parametrize("rows", [512, 4096])
def test_arcface_needs_at_most_one_and_a_half_weights_beyond_its_gradient(counted, rows):
    peak = counted("arcface", rows, 10**6, 512, weight_type=torch.float32).peak
    assert peak / (10**6 * 512 * 4) - 1 <= 1.5


@pytest.mark.parametrize("name", ["info_nce", "arcface"])  # CosFace has InfoNCE's graph
def test_the_compiled_pass_moves_10_bytes_a_pair(name, monkeypatch):
    passes = pytest.importorskip("python_tests.gpu.generated_passes")
    pytest.importorskip("triton")
    # The passes over single rows are left as they are, which saves most of the time.
    for module, function in [
        (stripes, f)
        for f in ("_stripe", "_operand", "_weighted_points", "_row_gradient", "_ref_gradient")
    ] + [(softmax, "lengths"), (softmax, "_totals"), (points, "_frame_from")]:
        monkeypatch.setattr(module, function, getattr(module, function).__wrapped__)
    arguments = arguments_for(name, torch.randn(500, 16), torch.arange(500), torch.randn(4000, 16))
    call = functools.partial(getattr(fastmine, f"{name}_loss"), backend="chunked")
    with passes.generated_sources() as sources, torch.autocast("cpu"):
        found = value_and_gradients(call, arguments, {})
    [source] = sources
    assert passes.traffic(source, 500 * 4000) == [10]
    assert "tl.atomic" not in source and "while " not in source and "*fp64" not in source
    assert largest_error(found, oracle(name, arguments, {})) < 5e-3


def test_a_pass_that_cannot_be_compiled_runs_as_it_is(monkeypatch):
    def without_compiler(function, **options):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(fusion, "can_compile", lambda device: True)
    monkeypatch.setattr(fusion, "_failed", set())
    monkeypatch.setattr(torch, "compile", without_compiler)
    doubled = fusion.fused(lambda x: 2 * x)
    with pytest.warns(UserWarning, match="cannot compile for cpu.*no C compiler"):
        assert doubled(torch.ones(())) == 2
    assert not fusion.is_fused(torch.device("cpu"))


def oracle(name, arguments, options):
    formula = getattr(softmax_brute_force, f"{name}_loss")
    return value_and_gradients(formula, arguments, options, torch.float64)


def largest_error(found, expected):
    pairs = zip((found[0], *found[1]), (expected[0], *expected[1]), strict=True)
    return max((x - y).norm() / y.norm().clamp(min=1e-30) for x, y in pairs)


def draw(name, kind, rows=64, width=128):
    labels, noise = torch.randperm(rows) // 4, torch.randn(2 * rows + 5, width)
    centres = torch.randn(rows + 5, width)
    own = torch.cat([centres[torch.arange(rows) if name in KEYED else labels], centres])
    drawn = {
        "spread": noise,
        "narrow": centres[0] + 0.3 * noise,
        "collapsed": centres[0] + 1e-3 * noise,
        "trained": own + 0.15 * noise,
        "tight": own + 1e-2 * noise,
        "mixed clusters": centres[torch.randint(6, (len(noise),))] + 1e-2 * noise,
    }[kind]
    return arguments_for(name, drawn[:rows], labels, drawn[rows:])


def at_scale(name, scale):
    option = {"multi_similarity": "beta", "circle": "gamma", "proxy_anchor": "alpha"}
    if "temperature" in NUMBERS[name][0]:
        return {"temperature": 1 / scale}
    return {option.get(name, "scale"): scale}


KINDS = ["spread", "narrow", "collapsed", "trained", "tight", "mixed clusters"]


@pytest.mark.parametrize("kind", KINDS)
@EVERY_LOSS
def test_the_promises_under_truncating_sums(name, kind, monkeypatch):
    def plain_torch(x, y, normalize):
        """With TF32 or float16, whose operands have 11 bits. Bfloat16 is eight times worse."""
        return Rounded.apply(F.normalize(x), F.normalize(y))

    call = functools.partial(getattr(fastmine, f"{name}_loss"), backend="chunked")
    for scale in (20.0, 100.0):
        arguments, options = draw(name, kind), at_scale(name, scale)
        expected = oracle(name, arguments, options)
        with tensor_cores.emulated():
            assert largest_error(value_and_gradients(call, arguments, options), expected) < 1e-4
            with torch.autocast("cpu"):
                error = largest_error(value_and_gradients(call, arguments, options), expected)
        with monkeypatch.context() as patch:
            patch.setattr(softmax_brute_force, "similarities", plain_torch)
            assert error <= 1.5 * largest_error(oracle(name, arguments, options), expected)
        # These two gradients cancel on tight classes, as docs/api.md says.
        assert error < 5e-3 or (kind == "tight" and name in ("supcon", "multi_similarity"))


class Rounded(torch.autograd.Function):
    """x @ y.T, where each product rounds its operands to 11 bits and nothing else is rounded."""

    @staticmethod
    def forward(ctx, x, y):
        x, y = leading_bits(x, 11), leading_bits(y, 11)
        ctx.save_for_backward(x, y)
        return x @ y.T

    @staticmethod
    def backward(ctx, weights):
        (x, y), weights = ctx.saved_tensors, leading_bits(weights.contiguous(), 11)
        return weights @ y, weights.T @ x


@pytest.mark.parametrize("autocast,tolerance", [(False, 1e-4), (True, 5e-3)])
@EVERY_LOSS
def test_many_stripes_blocks_and_parts_of_a_sum(name, autocast, tolerance, monkeypatch):
    monkeypatch.setattr(products, "LONGEST_SUM", dict.fromkeys(products.LONGEST_SUM, 24))
    monkeypatch.setattr(stripes, "CPU_BLOCK", 200)
    arguments = draw(name, "narrow", rows=61, width=11)
    options = {option: torch.tensor(value) for option, value in NUMBERS[name][0].items()}
    options |= {"reduction": "none"} | ({"symmetric": True} if name == "info_nce" else {})
    call = functools.partial(getattr(fastmine, f"{name}_loss"), backend="chunked")
    with tensor_cores.emulated(), torch.autocast("cpu", enabled=autocast):
        found = value_and_gradients(call, arguments, options)
    assert largest_error(found, oracle(name, arguments, options)) < tolerance


def test_a_wrong_number_or_label_on_a_gpu_gives_nan(lazy):
    x, labels = torch.randn(6, 4).to(lazy), torch.arange(6).to(lazy)
    assert fastmine.info_nce_loss(x, x, temperature=torch.tensor(-0.1).to(lazy)).isnan()
    assert fastmine.cosface_loss(x, labels + 1, x).isnan()
    with pytest.raises(ValueError, match="margin is a tensor whose value is out of range"):
        fastmine.triplet_loss(x, labels, margin=torch.tensor(-0.1).to(lazy), backend="cpu")


def test_a_graph_never_freezes_a_number_that_the_host_reads(monkeypatch):
    monkeypatch.setattr(evaluate, "is_capturing", lambda device: True)
    x, labels, number = torch.randn(6, 4), torch.arange(6) // 2, torch.tensor(0.1)
    with pytest.raises(RuntimeError, match=r"cannot follow changes.* its margin.*pass a number"):
        fastmine.triplet_loss(x, labels, margin=number)
    with pytest.raises(RuntimeError, match=r"its scale.*put it on the GPU"):
        fastmine.supcon_loss(x.to("meta"), labels.to("meta"), temperature=number)
    fastmine.supcon_loss(x.to("meta"), labels.to("meta"), temperature=number.to("meta"))


@pytest.mark.parametrize("device", ["cuda", "xpu", "mps"])
def test_it_is_the_default_on_every_gpu_and_is_checked_on_first_use(device, monkeypatch):
    kinds, rows = [], torch.empty(9, 64, device="meta")
    monkeypatch.setattr(first_use, "_faults", {})
    monkeypatch.setattr(first_use, "_apart_from_the_caller", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(first_use, "disagreement", lambda kind, *_: kinds.append(kind))
    monkeypatch.setattr(products, "has_half_products", lambda device: True)
    batch = Batch(rows, labels=rows[:, 0].long(), metric="dot", low_precision=True)
    job = Job("softmax_sums", torch.device(device), batch, SoftmaxRule("mean"))
    choice = dispatch.choose(None, job)
    assert choice.is_chunked and choice.device.type == device
    probed = probes.Probe(kinds[0]._replace(refs=True), torch.device("meta")).batch()
    assert stripes.stripe_height(probed.rows, probed.refs, "half", 6) < len(probed.rows)
    assert products.blocks(len(probed.refs), "half") > 1


@pytest.mark.parametrize("low_precision", [False, True])
@pytest.mark.parametrize("width", [32, 128])
@pytest.mark.parametrize(
    "options",
    [{"ignore_above": 0.1}, {"sub_centers": 3}, {"smoothing": 0.1, "both_ways": True}],
    ids=str,
)
def test_rounding_does_not_fail_the_check_on_first_use(options, width, low_precision):
    rows = torch.empty(9, width)
    batch = Batch(
        rows, rows, torch.arange(9), metric="dot", normalize=True, low_precision=low_precision
    )
    job = Job(
        "softmax_sums", rows.device, batch, SoftmaxRule(**options), request=Request(True, True)
    )
    with tensor_cores.emulated():
        kind = probes.kind_of(job)
        assert probes.disagreement(kind._replace(copies=1), chunked, rows.device, reference) is None
