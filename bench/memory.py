"""The memory that a call needs, as Linux counts it."""

import ctypes
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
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


def peak_private_megabytes(call: Callable[[], object]) -> float:
    """The same without the pages of mapped files. Linux keeps no such peak, so it is sampled."""
    ctypes.CDLL(None).malloc_trim(0)
    samples = [_kilobytes("RssAnon")]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(call)
        while wait([running], timeout=0.002).not_done:
            samples.append(_kilobytes("RssAnon"))
        running.result()
    return (max(samples) - samples[0]) * 1024 / 1e6
