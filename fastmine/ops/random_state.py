"""The state of torch's default generators that code on a device draws from."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .recording import is_capturing


def get_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def set_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


class RandomState(NamedTuple):
    device: torch.device
    on_cpu: Tensor
    on_device: Tensor | None

    @classmethod
    def now(cls, device: torch.device) -> "RandomState":
        is_readable = device.type in ("cuda", "xpu", "mps") and not is_capturing(device)
        return cls(device, torch.get_rng_state(), get_state(device) if is_readable else None)

    def has_advanced(self) -> bool:
        now = self.now(self.device)
        if (
            self.on_device is not None
            and now.on_device is not None
            and not self.on_device.equal(now.on_device)
        ):
            return True
        return not self.on_cpu.equal(now.on_cpu)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        present = self.now(self.device)
        self._restore()
        try:
            yield
        finally:
            present._restore()

    def _restore(self) -> None:
        torch.set_rng_state(self.on_cpu)
        if self.on_device is not None:
            set_state(self.device, self.on_device)
