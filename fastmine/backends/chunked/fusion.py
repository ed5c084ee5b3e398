"""Has torch.compile fuse a pass over rows where Triton can run. Elsewhere it runs as written."""

import functools
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from ...torch_private import in_dispatch_mode

P = ParamSpec("P")
Result = TypeVar("Result")
# A pass has a graph for each rule, type and request. Torch's own limit of 8 is for one model.
_MOST_GRAPHS = 256
# Memory is the limit, so a value that is needed twice is computed twice instead of stored.
_RECOMPUTE: dict[str, Any] = dict.fromkeys(
    ("realize_opcount_threshold", "realize_reads_threshold", "realize_acc_reads_threshold"), 1000
)
# Without this, the compiler times several orders of a sum, and keeps the fastest.
_OPTIONS = _RECOMPUTE | {"deterministic": True}
_failed: set[torch.device] = set()


@functools.cache
def can_compile(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu") and importlib.util.find_spec("triton") is not None


def is_fused(device: torch.device) -> bool:
    return can_compile(device) and device not in _failed and not in_dispatch_mode()


def writable(argument: Tensor) -> Tensor:
    """For a pass to work in. A compiled one would store its changes to an argument, but no copy."""
    return argument.clone() if torch.compiler.is_compiling() else argument


def fused(
    function: Callable[Concatenate[Tensor, P], Result],
) -> Callable[Concatenate[Tensor, P], Result]:
    """For a function with no gradient, whose first argument shows the device."""
    compiled = functools.cache(
        lambda: torch.compile(function, dynamic=True, fullgraph=True, options=_OPTIONS)
    )

    @functools.wraps(function)
    def run(first: Tensor, /, *arguments: Any, **named: Any) -> Result:
        if is_fused(first.device):
            try:
                with torch.compiler.config.patch(recompile_limit=_MOST_GRAPHS):  # type: ignore[attr-defined]
                    return compiled()(first, *arguments, **named)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # compilers and drivers raise many types
                _failed.add(first.device)
                warnings.warn(
                    f"fastmine cannot compile for {first.device}, so its softmax losses are slower "
                    f"there, with the same results. {type(error).__name__}: {error}",
                    stacklevel=2,
                )
        return function(first, *arguments, **named)

    return run
