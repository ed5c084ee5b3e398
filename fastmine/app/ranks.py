"""This process's place among those that `torchrun` started, and its device."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

# This is imported before any process group exists. Imported later, as torch may do, it would keep
# the group in its default arguments, and the group's threads could abort the process at exit.
import torch.distributed.nn
from torch import Tensor

T = TypeVar("T")
CPU = torch.device("cpu")
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))


@dataclass(frozen=True)
class Ranks:
    device: torch.device = CPU
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that reads and writes the run's folder."""
        return self.rank == 0

    def share(self, rows: np.ndarray) -> np.ndarray:
        return np.array_split(rows, self.size)[self.rank]

    def from_main(self, work: Callable[[], T]) -> T:
        """What `work` returns or raises on rank 0, on every rank."""
        if self.size == 1:
            return work()
        outcome: dict[str, Any] = {}
        if self.is_main:
            try:
                outcome["result"] = work()
            except (ValueError, OSError) as error:
                outcome["error"] = error
        message = [outcome]
        dist.broadcast_object_list(message)
        (outcome,) = message
        if "error" in outcome:
            raise outcome["error"]
        return outcome["result"]

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def average(self, tensors: Iterable[Tensor]) -> None:
        """Replaces each tensor by its mean over the ranks, with one exchange for them all."""
        if self.size == 1:
            return
        tensors = list(tensors)
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        dist.all_reduce(flat)
        parts = flat.div_(self.size).split([tensor.numel() for tensor in tensors])
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.copy_(part.view(tensor.shape))


def pick_device(name: str | None) -> torch.device:
    """The device named, else a GPU of any make if there is one. Under torchrun, the rank's own."""
    found = torch.accelerator.current_accelerator(check_available=True) or CPU
    # No process group carries the tensors of an Apple GPU.
    found = CPU if found.type == "mps" and WORLD_SIZE > 1 else found
    try:
        device = torch.device(name or found)
        if device.type in ("cuda", "xpu") and device.index is None:
            device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"--device {name or found} cannot be used: {reason}") from error
    return device


@contextmanager
def process_group(device: torch.device) -> Iterator[Ranks]:
    """Joins torchrun's process group, if there is one."""
    if device.type in ("cuda", "xpu"):
        torch.accelerator.set_device_index(device)
    if WORLD_SIZE == 1:
        yield Ranks(device)
        return
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield Ranks(device, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
