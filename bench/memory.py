"""The memory that a call needs, as Linux counts it."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

_LIBC = ctypes.CDLL(None)
# One heap for all threads (M_ARENA_MAX), since malloc_trim cannot shrink the top of any other.
_LIBC.mallopt(-8, 1)


def _kilobytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def peak_megabytes(call: Callable[[], object]) -> float:
    """How far the process's resident memory rises during the call."""
    _LIBC.malloc_trim(0)  # freed memory would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark; see proc(5)
    before = _kilobytes("VmRSS")
    call()
    return max(0, _kilobytes("VmHWM") - before) * 1024 / 1e6
