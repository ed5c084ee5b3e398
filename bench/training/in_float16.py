"""Runs a script with the chunked back end's one float16 product emulated, as on tensor cores.

python -m bench.training.in_float16 examples/omniglot.py DATA --backend chunked
"""

import runpy
import sys
from pathlib import Path

import torch

from python_tests import tensor_cores

if __name__ == "__main__":
    # Unlike autocast, this asks for low precision without changing a network on the CPU.
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    with tensor_cores.emulated():
        runpy.run_path(sys.argv[0], run_name="__main__")
