"""pytorch-metric-learning with fused `losses` and `miners`. Its other modules pass through."""

import importlib
import importlib.util
from typing import Any

from ...extras import require

_original = require("pytorch_metric_learning", "pml")

from . import losses, miners  # noqa: E402

__all__ = ["losses", "miners"]


def __getattr__(name: str) -> Any:
    module = f"{_original.__name__}.{name}"
    if not hasattr(_original, name) and importlib.util.find_spec(module):
        importlib.import_module(module)
    return getattr(_original, name)
