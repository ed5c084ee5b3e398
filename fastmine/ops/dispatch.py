"""The table of back ends, which chooses one for every job."""

import functools
import importlib
import warnings
from typing import Any, NamedTuple

import torch

from ..backends.protocol import Backend, Job, sums_type
from . import first_use
from .recording import refuse_recording

BACKENDS = ("cpu", "cuda", "triton", "chunked", "reference")
_CPU = torch.device("cpu")


class Choice(NamedTuple):
    backend: Backend
    device: torch.device  # where it reads its tensors, which need not be where the job's are

    @property
    def is_chunked(self) -> bool:
        return self.backend is load("chunked")


def available_backends() -> list[str]:
    """Those of "cpu", "cuda", "triton", "chunked" and "reference" that can run in this process."""
    return [name for name in BACKENDS if refusal(name, None) is None]


def choose(name: str | None, job: Job) -> Choice:
    """The back end of that name, or an error if it refuses. For None, the first that accepts."""
    refuse_recording()
    if name is None:
        name = "cpu" if job.device == _CPU else _first_to_accept(job)
    elif (cause := refusal(name, None)) is not None:
        raise RuntimeError(f"backend={name!r} is not available: {cause}")
    elif (cause := refusal(name, job._replace(by_name=True))) is not None:
        raise ValueError(f"backend={name!r} cannot serve this call: {cause}")
    elif _fault(name, job) is not None:
        name = "cpu"
    if name == "chunked":
        return Choice(load(name), job.device)
    if job.device.type == "meta":
        raise ValueError("the input is on the meta device, where only the softmax losses can run")
    return Choice(load(name), _CPU if name == "cpu" else float64_device(job.device))


def float64_device(device: torch.device) -> torch.device:
    """Where a job's float64 values may lie."""
    return device if sums_type(device) is torch.float64 else _CPU


@functools.cache
def load(name: str) -> Any:
    """A back end's module, imported on first use."""
    return importlib.import_module(f"fastmine.backends.{name}")


@functools.cache
def _import_failure(name: str) -> str | None:
    try:
        load(name)
    except ImportError as error:
        source = '".[triton]"' if name == "triton" else "."
        return f"it cannot be imported ({error}); in a checkout, run pip install {source}"
    return None


def refusal(name: str, job: Job | None) -> str | None:
    if (failure := _import_failure(name)) is not None:
        return failure
    if job is not None and not hasattr(load(name), job.primitive):
        return load(name).refusal(None) or f"it has no kernel for {job.primitive}"
    return load(name).refusal(job)


def _fault(name: str, job: Job) -> str | None:
    return first_use.fault(name, job, load(name), load("cpu"))


def _first_to_accept(job: Job) -> str:
    names: tuple[str, ...] = ("cuda", "triton") if job.device.type == "cuda" else ()
    if job.primitive == "softmax_sums":
        names = ("chunked",)
    reason = "it has no kernels for that device"
    # The second round takes a back end that is slow at this job, which still beats the CPU.
    for any_speed in (False, True):
        for name in names:
            asked = job._replace(by_name=True) if any_speed else job
            if (cause := refusal(name, asked) or _fault(name, job)) is None:
                return name
            reason = f"its {name} back end cannot run, as {cause}"
    if job.device.type != "meta":
        _say_once(
            f"fastmine copies tensors from {job.device.type} to the CPU and back: {reason}. "
            'The results are exact. Pass backend="cpu" to choose this without a warning.'
        )
    return "cpu"


@functools.cache
def _say_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
