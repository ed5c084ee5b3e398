"""Compiles the CUDA C++ kernels with nvcc."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .report import TUNED, Row, inspect

SOURCES = Path(__file__).parents[2] / "csrc"


def _readable(symbol: str) -> str:
    signature = subprocess.check_output(["c++filt", symbol], text=True)
    return re.findall(r"::(\w+(?:<.*>)?)\(", signature)[0]


def rows(name_filter: str) -> Iterator[Row]:
    nvcc = os.environ.get("CUDACXX", "nvcc")
    banner = subprocess.check_output([nvcc, "--version"], text=True)
    toolchain = "nvcc " + re.findall(r"release ([\d.]+)", banner)[0]
    flags = ["-std=c++20", "-O3", "--Werror=all-warnings", f"-I{SOURCES}", "-cubin"]
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernels.cubin"
        for source in sorted(SOURCES.glob("cuda/*.cu")):
            for architecture in TUNED:
                target = f"-arch=sm_{architecture}"
                subprocess.run([nvcc, *flags, target, source, "-o", cubin], check=True)
                for row in inspect(cubin, toolchain, architecture):
                    if name_filter in (name := _readable(row.kernel)):
                        yield row._replace(kernel=name)
