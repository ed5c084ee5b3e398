"""The memory that a call needs, as Linux counts it."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path


def _kilobytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def peak_megabytes(call: Callable[[], object]) -> float:
    """How far the process's resident memory rises during the call.

    Off the main thread this needs MALLOC_ARENA_MAX=1, as malloc_trim spares other heaps' tops.
    """
    ctypes.CDLL(None).malloc_trim(0)  # freed memory would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark; see proc(5)
    before = _kilobytes("VmRSS")
    call()
    return max(0, _kilobytes("VmHWM") - before) * 1024 / 1e6
