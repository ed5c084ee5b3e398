"""Torch's autocast, on devices that have one and on those that do not."""

import contextlib
from typing import Any

import torch


def is_autocast(device: torch.device) -> bool:
    # The usual devices come first, since torch.compile cannot trace the general question.
    exists = device.type in ("cpu", "cuda", "xpu", "mps") or (
        not torch.compiler.is_compiling() and torch.amp.is_autocast_available(device.type)
    )
    return exists and torch.is_autocast_enabled(device.type)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if is_autocast(device):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
