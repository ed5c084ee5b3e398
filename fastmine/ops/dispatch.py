"""Chooses the back end for an input."""

import functools
import importlib
import importlib.util
import os
import warnings
from typing import Any

import torch

from ..backends.protocol import Backend, Batch, Rule
from .recording import refuse_recording

_MODULES = {"cpu": "native", "cuda": "cuda", "triton": "triton", "reference": "reference"}
BACKENDS = tuple(_MODULES)


@functools.cache
def load(name: str) -> Any:
    """A back end's module, imported on first use."""
    return importlib.import_module(f"fastmine.backends.{_MODULES[name]}")


@functools.cache
def _absence(name: str) -> str | None:
    """Why a back end cannot run in this process, or None if it can."""
    if name == "triton":
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed (pip install triton)"
        if not ((torch.cuda.is_available() and torch.version.cuda) or _triton_interprets()):
            return "torch sees no NVIDIA GPU"
    if name == "cuda":
        return load("cuda").absence()
    return None


@functools.cache
def _predates_triton(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0)


def _absence_on(name: str, device: torch.device) -> str | None:
    cause = _absence(name)
    if cause is None and name == "triton" and _predates_triton(device):
        return "Triton needs a GPU of compute capability 7.0 or newer"
    return cause


def _triton_interprets() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def available_backends() -> list[str]:
    """Those of "cpu", "cuda", "triton" and "reference" that can run in this process."""
    return [name for name in BACKENDS if _absence(name) is None]


def resolve(name: str | None, device: torch.device) -> str:
    """The back end to use on a device: `name` if it can serve there, else an error."""
    if name is None:
        if device.type == "cpu":
            return "cpu"
        on_gpu = device.type == "cuda"
        cause = _absence_on("triton", device) if on_gpu else "it has no kernels for that device"
        if cause is None:
            return "triton"
        warnings.warn(
            f"fastmine is using its slow reference back end on {device.type}: {cause}. "
            'Pass backend="reference" to accept that, or move the tensors to the CPU.',
            stacklevel=2,
        )
        return "reference"
    if (cause := _absence_on(name, device)) is not None:
        raise RuntimeError(f"backend={name!r} is not available: {cause}")
    served = {"cpu": "cpu", "reference": device.type}.get(name, "cuda")
    if device.type != served and not (name == "triton" and _triton_interprets()):
        raise ValueError(f"backend={name!r} needs tensors on a {served} device, not on {device}")
    return name


def checks_values(backend: Backend, batch: Batch) -> bool:
    """Whether the back end itself will refuse the batch's wrong indices and non-finite rows."""
    return backend is load("cpu") and not batch.is_empty


def choose(name: str | None, batch: Batch, operation: str | Rule) -> Backend:
    """The back end for a loss rule, or for the primitive of that name."""
    refuse_recording()
    if batch.rows.is_cpu and name is None:
        return load("cpu")
    if name is None and _absence("cuda") is None and load("cuda").is_fastest(batch, operation):
        return load("cuda")
    name = resolve(name, batch.rows.device)
    if name == "cuda" and (lack := load("cuda").lack(batch, operation)) is not None:
        raise ValueError(f"backend='cuda' does not do {lack}; use backend='triton' or None")
    return load(name)
