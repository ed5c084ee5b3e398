"""A pytest plugin: a worker whose kernel has faulted ends, and xdist starts another.

Otherwise every later test of that worker would fail with the same CUDA error.
"""

import os

import pytest

from bench.gpu.timing import is_gpu_lost


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown() -> None:
    if is_gpu_lost():
        os._exit(1)
