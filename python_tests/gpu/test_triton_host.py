"""What the host does at full size, with the kernels left out: memory, launches, and compiling."""

import itertools
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

import fastmine
from fastmine.backends.importance import Factor
from fastmine.backends.protocol import Batch, PairRule, Pick, Request, TripletRule
from python_tests.cases import RULES
from python_tests.gpu.triton_cases import DEVICE

pytest.importorskip("triton")
from fastmine.backends import triton as backend
from fastmine.backends.triton import availability, launch
from fastmine.backends.triton.importance import outer_products
from tools.gpu_compile.report import Row
from tools.gpu_compile.triton_kernels import computes_in_float64

ROOT = Path(__file__).parents[2]


def peak_bytes(function):
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.fixture
def launches(monkeypatch):
    """Collects each launch's tile, in place of running it."""
    seen = []
    monkeypatch.setattr(launch.Kernel, "launch", lambda kernel, *_: seen.append(kernel.tile))
    monkeypatch.setattr(launch, "PROGRAMS", 512)
    monkeypatch.setattr(launch, "INTERPRETED_TILE", {})
    return seen


@pytest.mark.parametrize("rule", [*RULES, "contrastive"])
def test_forward_and_backward_of_65536_rows_take_under_200_mb(launches, rule):
    """No allocation depends on the labels, `soft` or `swap`, or on what a kernel computes."""
    x = torch.zeros(65_536, 128, device=DEVICE, requires_grad=True)
    labels = torch.arange(len(x), device=DEVICE) % 2
    loss = fastmine.contrastive_loss if rule == "contrastive" else fastmine.triplet_loss
    options = {"normalize": True} | ({} if rule == "contrastive" else {"mining": rule})
    peak = peak_bytes(lambda: loss(x, labels, backend="triton", **options).backward())
    print(f"{rule}: {peak / 1e6:.0f} MB")
    assert 16 * math.prod(x.shape) <= peak < 200e6


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*arguments, **options or {})


@pytest.mark.parametrize(
    "rule,expected",
    [
        (TripletRule(), 4),
        (TripletRule(positive=Pick(False), negative=Pick(False, semihard=True)), 5),
        (PairRule(), 3),
        (TripletRule("semihard", soft=True, swap=True), 3),
        (TripletRule("band"), 3),
        (TripletRule("band", soft=True, swap=True, low=0.0, high=0.2), 3),
    ],
)
def test_a_loss_takes_few_launches_and_no_other_work(launches, rule, expected):
    sizes, dtypes = (64, 2048, 65_536), (torch.float32, torch.bfloat16)
    for rows, dtype, bank in itertools.product(sizes, dtypes, (False, True)):
        x, labels = torch.empty(rows, 128, dtype=dtype), torch.arange(rows)
        batch = Batch(x, x, labels, labels) if bank else Batch(x, labels=labels, normalize=True)
        launches.clear()
        with Operations() as operations:
            backend.hinge_sums(batch, rule, Request(True, bank, bank))
        assert len(launches) == expected
        assert operations.names <= {"empty", "empty_like", "new_empty"}


def test_an_unknown_rule_is_an_error(launches):
    batch = Batch(torch.zeros(2, 2), labels=torch.arange(2))
    with pytest.raises(ValueError, match="unknown rule"):
        backend.hinge_sums(batch, TripletRule("easy"), Request())


def test_an_old_gpu_and_another_device_are_refused(monkeypatch):
    """The assembler would refuse the kernels' atomics before Volta."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    refusal = availability._device_refusal.__wrapped__
    assert "compute capability 7" in refusal(torch.device("cuda", 0))
    assert "not on cpu" in refusal(torch.device("cpu"))


NO_COMPILER = """
import contextlib, os, sys, torch
os.environ |= {"CC": "/no/such/cc", "TRITON_CACHE_DIR": sys.argv[1], "TRITON_LIBCUDA_PATH": "/"}
torch.cuda.is_available, torch.version.cuda = lambda: True, "12.8"
torch.cuda.get_device_capability = lambda _: (8, 0)
torch.cuda.device = lambda _: contextlib.nullcontext()
from fastmine.backends import protocol, triton
cause = triton.refusal(protocol.Job("distances", torch.device("cuda", 0)))
assert "Triton cannot start (FileNotFoundError" in cause, cause
assert "/no/such/cc" in cause or sys.platform == "win32", cause  # whose error names no file
"""


def test_triton_refuses_without_a_c_compiler(tmp_path):
    done = run_without_interpreter("-c", NO_COMPILER, str(tmp_path))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("architecture,side", [(90, 64), (100, 32), (103, 32), (120, 64)])
def test_norms_keep_out_of_tensor_memory(monkeypatch, launches, architecture, side):
    monkeypatch.setattr(outer_products, "architecture", lambda: architecture)
    factor = Factor(torch.zeros(1, 1, 70, 70, device=DEVICE), 1)
    outer_products.outer_product_norms(factor, factor, gram=False)
    assert [tile["SIDE"] for tile in launches] == [side]


def run_without_interpreter(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


SIGNATURES = """
import triton
from tools.gpu_compile import triton_kernels
from tools.gpu_compile.launches import backend

def signatures(rows):
    seen, backend.ROWS = set(), rows
    # A true result stops Triton before it compiles.
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **_: not seen.add((fn.name, str(key)))
    backend.launch()
    return seen

triton.runtime.driver.set_active(triton_kernels.OfflineDriver(90))
first = signatures(48)
assert len(first) > 20
for rows in (1, 33, 131):
    assert signatures(rows) == first, rows
assert "search.hardest" in triton_kernels.uncovered([])
from fastmine.backends.triton import listed, pairs
kernels = pairs.WIDE, listed.listed_pairs
assert [triton_kernels.multiplies(kernel.function) for kernel in kernels] == [True, False]
"""


def test_a_new_batch_size_needs_no_new_kernel():
    done = run_without_interpreter("-c", SIGNATURES)
    assert done.returncode == 0, done.stderr


RELAUNCHES = """
import torch, triton, triton.language as tl
from fastmine.backends.triton.launch import Count, Real, kernel
from tools.gpu_compile.triton_kernels import IdleDriver

@kernel(SIZE=16, num_warps=1)
def fill(targets, count: Count, value: Real, TWICE: tl.constexpr, SIZE: tl.constexpr):
    tl.store(targets[0] + tl.arange(0, SIZE), value * (1 + TWICE), tl.arange(0, SIZE) < count)

seen, x = [], torch.zeros(32)
triton.runtime.driver.set_active(IdleDriver(80, lambda *arguments: seen.append(arguments)))
for count, target, twice in [(1, x, 0), (16, x, 0), (3, x[1:], 0), (3, x.half(), 0), (3, x, 1)]:
    pair = target, None
    for _ in range(2):
        fill.launch(7, pair, count, 0.5, twice)
    # The launcher gets the same from Triton's own path and from the short one.
    fill.function[(7,)](pair, count, 0.5, twice, enable_fp_fusion=True, **fill.tile)
    assert seen[-1][:6] == seen[-2][:6] and seen[-1][9:] == seen[-2][9:]
    assert seen[-2][6:9] == (None, None, None)  # no hooks
assert len({arguments[4] for arguments in seen}) == len(fill._compiled) == 4
triton.knobs.runtime.launch_enter_hook.add(print)
fill.launch(7, pair, count, 0.5, twice)
assert seen[-1][7].calls == [print]
"""


def test_a_later_launch_is_the_one_that_triton_would_make(tmp_path):
    script = tmp_path / "relaunches.py"  # Triton reads a kernel's source from its file
    script.write_text(RELAUNCHES)
    done = run_without_interpreter("-c", f"import runpy; runpy.run_path({str(script)!r})")
    assert done.returncode == 0, done.stderr


def test_gpu_compile_sees_float64_arithmetic_but_not_a_rounded_argument():
    rounded = ".param .f64 margin, ld.param.f64 %rd1, [margin]; cvt.rn.f32.f64 %r1, %rd1;"
    assert not computes_in_float64(rounded)
    for instruction in ("fma.rn.f64", "cvt.f64.f32", "atom.global.gpu.relaxed.add.f64"):
        assert computes_in_float64(f"{rounded} {instruction} %rd2, %rd1;")


def test_gpu_compile_faults_a_spill_or_too_much_shared_memory():
    fine = Row("kernel", "Triton", 90, 255, 0, 99 * 1024, "")
    assert fine.faults() == []
    assert fine._replace(spilled=8).faults() == ["spills"]
    assert fine._replace(spilled=8, architecture=120).faults() == []
    assert fine._replace(float64="misplaced").faults() == ["float64"]
    for change in ({"shared": fine.shared + 1}, {"architecture": 75}):
        assert fine._replace(**change).faults() == ["too much shared memory"]
