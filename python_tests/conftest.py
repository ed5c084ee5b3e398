"""One suite runs against every back end; `-k cpu`, `-k triton` and so on pick one."""

import contextlib
import functools
import gc
import importlib
import os
import re
import signal
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import fastmine
from fastmine.app.allocator import reuse_freed_memory
from fastmine.backends.chunked import fusion
from fastmine.backends.cpu import instruction_sets
from python_tests import pairwise, tensor_cores
from python_tests.gpu.triton_cases import emulate_matrix_products, speed_up_interpreter

if not torch.cuda.is_available() and "triton" in fastmine.available_backends():
    emulate_matrix_products()
    speed_up_interpreter()

# The oracles make large temporary tensors, and imports and Triton's interpreter many small objects.
reuse_freed_memory()
gc.set_threshold(50_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Of a test marked `pairwise`, Triton's interpreter runs every pair of parameters' values."""
    if torch.cuda.is_available():
        return
    tests = {}
    for item in items:
        if item.get_closest_marker("pairwise"):
            parameters = item.callspec.params
            if parameters.get("backend", parameters.get("kernels")) == "triton":
                tests.setdefault(item.function, {})[item] = parameters
    spare = {item for cases in tests.values() for item in cases.keys() - pairwise.cover(cases)}
    config.hook.pytest_deselected(items=[item for item in items if item in spare])
    items[:] = [item for item in items if item not in spare]


@dataclass(frozen=True)
class BackendUnderTest:
    name: str
    device: str
    has_tensor_cores: bool = False

    @property
    def slow(self):
        """The reference and Triton's interpreter get small cases, and few of them."""
        return self.name == "reference" or (self.name == "triton" and self.device == "cpu")

    def to(self, value):
        """Moves the tensors in a value to this back end's device."""
        if isinstance(value, dict):
            return {key: self.to(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(self.to, value))
        return value.to(self.device) if isinstance(value, torch.Tensor) else value

    def __call__(self, function, *arguments, beyond_cuda=False, **options):
        """Calls a public function on this back end.

        Where CUDA is known to lack the call, it must refuse, and the test is then skipped. For a
        call whose function and options do not show that, the test says so with `beyond_cuda`.
        """
        call = functools.partial(function, *self.to(arguments), **self.to(options))
        if self.name == "cuda" and (beyond_cuda or cuda_lacks(function, arguments, options)):
            with pytest.raises(ValueError, match="backend='cuda' cannot serve") as refusal:
                call(backend=self.name)
            pytest.skip(str(refusal.value))
        return call(backend=self.name)


def cuda_lacks(function, arguments, options):
    """What docs/api.md says that the CUDA back end does not do."""
    absent = "contrastive_loss nearest_neighbors pairwise_distances per_sample_grad_norms"
    labels = arguments[1] if len(arguments) > 1 else None
    return (
        getattr(function, "__name__", "") in absent.split()
        or options.get("mining", "hard") != "hard"
        or options.get("loss", "triplet") != "triplet"
        or options.get("swap")
        or any(options.get(name) is not None for name in ("triplets", "ref_embeddings"))
        or getattr(labels, "ndim", 1) == 2
    )


def backend_names(softmax=False):
    lacking = ("cuda", "triton") if softmax else ("chunked",)
    names = [name for name in fastmine.available_backends() if name not in ("cpu", *lacking)]
    if softmax:  # on a GPU, or with its tensor cores emulated
        names.append("chunked-gpu")
    if os.environ.get("FASTMINE_TEST_LAZY") == "1":  # set by gpu/second_device.py
        names.append("lazy")
    return [f"cpu-{name}" for name in instruction_sets.supported()] + names


@pytest.fixture(scope="session")
def lazy():
    """Torch's lazy device stands in for any that has no kernels, such as Apple's GPUs."""
    importlib.import_module("torch._lazy.ts_backend").init()
    return torch.device("lazy", 0)


def under_test(request):
    if request.param == "lazy":
        yield BackendUnderTest("cpu", str(request.getfixturevalue("lazy")))
        return
    if request.param == "chunked-gpu":
        # Hundreds of small calls would each compile a pass. gpu/test_device.py runs them compiled.
        uncompiled = mock.patch.object(fusion, "can_compile", lambda device: False)
        with uncompiled if torch.cuda.is_available() else tensor_cores.emulated():
            yield BackendUnderTest("chunked", "cuda" if torch.cuda.is_available() else "cpu", True)
        return
    name, _, instruction_set = request.param.partition("-")
    on_gpu = name in ("cuda", "triton") and torch.cuda.is_available()
    with instruction_sets.forced(instruction_set) if instruction_set else contextlib.nullcontext():
        yield BackendUnderTest(name, "cuda" if on_gpu else "cpu")


@pytest.fixture(params=backend_names())
def backend(request):
    yield from under_test(request)


@pytest.fixture(params=backend_names(softmax=True))
def softmax_backend(request):
    yield from under_test(request)


@pytest.fixture(params=[name for name in backend_names() if name != "reference"])
def kernels(request):
    """For a test whose oracle is the reference."""
    yield from under_test(request)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def threads(request):
    """Tests marked `threaded`, and those of the fastest instruction set, have several."""
    fastest = instruction_sets.supported()[-1] in re.findall(r"\w+", request.node.name)
    needs_more = torch.get_num_threads() == 1 and (
        fastest or request.node.get_closest_marker("threaded")
    )
    if needs_more:
        torch.set_num_threads(2)
    yield
    if needs_more:
        torch.set_num_threads(1)


@pytest.fixture
def interruptible():
    """SIGINT raises KeyboardInterrupt, also in a background job, which starts out ignoring it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
