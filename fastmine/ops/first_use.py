"""Compares a GPU back end with the CPU's, the first time it gets each kind of job on a device."""

import contextlib
import warnings
from collections.abc import Iterator

import torch

from ..backends.protocol import Backend, Job
from ..torch_private import outside_func_transforms
from .probes import Kind, disagreement, kind_of
from .recording import is_capturing

# The back ends that have yet to pass `make gpu-check` on a GPU, each with its type of device.
UNPROVEN = {("cuda", "cuda"), ("triton", "cuda")}
UNPROVEN |= {("chunked", device_type) for device_type in ("cuda", "xpu", "mps")}

_faults: dict[tuple[str, torch.device, Kind], str | None] = {}


def fault(name: str, job: Job, backend: Backend, cpu: Backend) -> str | None:
    """What the named back end got wrong on this kind of job, or None. A new fault is a warning."""
    device = job.device
    if (name, device.type) not in UNPROVEN:
        return None
    key = name, device, kind_of(job)
    if key not in _faults:
        if is_capturing(device):  # the check reads its results, which would end that
            return None
        with _apart_from_the_caller(device):
            _faults[key] = disagreement(key[2], backend, device, cpu)
        if _faults[key] is not None:
            warnings.warn(
                f"fastmine's {name} back end failed a check of {job.primitive} against the CPU on "
                f"{device}: {_faults[key]}. Such calls are served without it, exactly but more "
                "slowly. `python -m fastmine.check` prints a report.",
                stacklevel=2,
            )
    return _faults[key]


@contextlib.contextmanager
def _apart_from_the_caller(device: torch.device) -> Iterator[None]:
    """The caller's modes must neither record the check nor change its result."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(outside_func_transforms())
        stack.enter_context(torch.no_grad())
        for device_type in {"cpu", device.type}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if device.type == "cuda" and (mode := torch.cuda.get_sync_debug_mode()):
            torch.cuda.set_sync_debug_mode(0)
            stack.callback(torch.cuda.set_sync_debug_mode, mode)
        yield
