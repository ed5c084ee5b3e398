"""Checks on single arguments. Each error names the argument, what it was and what would do."""

import math
import numbers
import sys
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_ROWS = 2**30
MAX_WIDTH = 2**20
FLOAT_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
RANGES = {
    "finite": (-sys.float_info.max, sys.float_info.max, "finite"),
    "not negative": (0.0, sys.float_info.max, "finite and at least 0"),
    "scale": (1e-15, 1e15, "positive, from 1e-15 to 1e15"),
    "share": (0.0, 1.0, "from 0 to 1"),
    "signed angle": (-math.pi, math.pi, "in radians, from −π to π"),
    "angle": (0.0, math.pi, "in radians, from 0 to π"),
}


def check_choice(name: str, value: Any, choices: Collection[str | None]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} is {value!r}; choose from {', '.join(map(repr, choices))}")


def check_flag(name: str, value: Any) -> None:
    if value is not True and value is not False:
        raise TypeError(f"{name} must be True or False, not {value!r}")


def check_number(name: str, value: Any, kind: str = "not negative") -> float:
    if not isinstance(value, float):
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")
        value = float(value)
    low, high, words = RANGES[kind]
    if not low <= value <= high:
        raise ValueError(f"{name} must be {words}, not {value}")
    return value


def as_tensor(name: str, value: Any, device: torch.device) -> Any:
    """A list or NumPy array of labels as a tensor on `device`; anything else as it is."""
    if isinstance(value, Tensor) or not isinstance(value, (list, tuple, np.ndarray)):
        return value
    boxed = (
        isinstance(value, np.ndarray)
        and not torch.compiler.is_compiling()
        and value.dtype.hasobject
    )
    try:
        # The copy has positive strides and may be written to, as torch needs.
        array = np.array(np.asarray(value).tolist() if boxed else value)
        tensor = torch.from_numpy(array)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold integers of at most 64 bits ({error})") from None
    if tensor.is_floating_point():  # multi-hot labels, for a device that may have no float64
        tensor = tensor.float() if tensor.numel() else tensor.long()
    return tensor.to(device)


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def check_tensor(name: str, value: Any, device: torch.device | None = None) -> None:
    """A dense tensor, on `device` if one is given."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device} but the embeddings are on {device}")


def check_rows(name: str, value: Any, device: torch.device | None = None) -> None:
    """A matrix of floats, one sample a row."""
    check_tensor(name, value, device)
    shape = value.shape
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(
            f"{name} must be 2-d with a row per sample and at least one column, "
            f"not of shape {tuple(shape)}"
        )
    if value.dtype not in FLOAT_TYPES:
        raise TypeError(
            f"{name} has dtype {value.dtype}; use float64, float32, float16 or bfloat16"
        )
    if shape[0] > MAX_ROWS or shape[1] > MAX_WIDTH:
        raise ValueError(
            f"{name} has shape {tuple(shape)}; the limits are {MAX_ROWS:,} rows "
            f"and {MAX_WIDTH:,} columns"
        )


def check_indices(name: str, value: Any, device: torch.device) -> None:
    check_tensor(name, value, device)
    dtype = value.dtype
    if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        raise TypeError(f"{name} has dtype {value.dtype}; indices must be integers")
    if value.dim() != 1:
        raise ValueError(f"{name} must be 1-d, not of shape {tuple(value.shape)}")


def check_length(name: str, value: Tensor, rows_name: str, rows: Tensor) -> None:
    if value.shape[0] != rows.shape[0]:
        raise ValueError(f"{name} has {value.shape[0]} rows but {rows_name} has {rows.shape[0]}")
