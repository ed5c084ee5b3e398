"""Runs a test module's `function(rank)` on each rank of a new process group."""

import gc
import importlib
import os
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def on_two_ranks(function):
    in_new_process(__name__, function.__module__, function.__name__)


def in_new_process(module, *arguments):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, check=True, timeout=600)


def leave_group():
    # A DistributedDataParallel that outlives its group ends the group's threads while it holds
    # the GIL, and now and then one of them is waiting for that.
    gc.collect()
    dist.destroy_process_group()


def _rank(rank, function, store, ranks):
    dist.init_process_group(
        "gloo", f"file://{store}", timeout=timedelta(seconds=120), rank=rank, world_size=ranks
    )
    function(rank)
    leave_group()


def fork_ranks(function, ranks, folder, join=True):
    """Importing takes longer than the tests do, so the ranks are forked after it."""
    gc.freeze()
    arguments = function, Path(folder) / "store", ranks
    start = "spawn" if sys.platform == "win32" else "fork"
    return torch.multiprocessing.start_processes(_rank, arguments, ranks, join, start_method=start)


if __name__ == "__main__":
    gc.disable()
    importlib.import_module("torch._dynamo")
    function = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    gc.enable()
    with tempfile.TemporaryDirectory() as folder:
        fork_ranks(function, 2, folder)
