"""The most multiply-adds a second that some threads can do, with the kernels' instructions."""

import ctypes
import functools
import time
from concurrent.futures import ThreadPoolExecutor

from fastmine.backends.cpu import instruction_sets
from tools.sanitize import compile_standalone


@functools.cache
def multiply_adds_per_second(arithmetic: str, threads: int) -> float:
    """`arithmetic` is "float32" or "int16"."""
    target = f"peak_{instruction_sets.chosen()}"
    library = compile_standalone("optimised", [target]) / f"lib{target}.so"
    spin = getattr(ctypes.CDLL(str(library)), f"spin_{arithmetic}")
    spin.argtypes, spin.restype = [ctypes.c_int64], ctypes.c_int64
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            rates.append(
                sum(pool.map(spin, [30_000_000] * threads)) / (time.perf_counter() - start)
            )
    return max(rates)
