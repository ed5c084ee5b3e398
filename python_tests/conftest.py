"""One suite runs against every back end; `-k cpu`, `-k triton` and so on pick one."""

import contextlib
import os
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import fastmine
from fastmine.backends import instruction_sets

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@dataclass(frozen=True)
class BackendUnderTest:
    name: str
    device: str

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

    def __call__(self, function, *arguments, **options):
        """Calls a public function on this back end."""
        try:
            return function(*self.to(arguments), **self.to(options), backend=self.name)
        except ValueError as error:
            if str(error).startswith("backend='cuda' does not do"):
                pytest.skip(str(error))
            raise


def backend_names():
    names = [name for name in fastmine.available_backends() if name != "cpu"]
    return [f"cpu-{name}" for name in instruction_sets.supported()] + names


@pytest.fixture(params=backend_names())
def backend(request):
    name, _, instruction_set = request.param.partition("-")
    on_gpu = name in ("cuda", "triton") and torch.cuda.is_available()
    with instruction_sets.forced(instruction_set) if instruction_set else contextlib.nullcontext():
        yield BackendUnderTest(name, "cuda" if on_gpu else "cpu")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
