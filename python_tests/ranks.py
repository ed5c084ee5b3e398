"""Runs a test module's `function(rank)` on both ranks of a new process group."""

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
    command = [sys.executable, "-m", __name__, function.__module__, function.__name__]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, check=True, timeout=180)


def leave_group():
    # A DistributedDataParallel that outlives its group ends the group's threads while it holds
    # the GIL, and now and then one of them is waiting for that.
    gc.collect()
    dist.destroy_process_group()


def _rank(rank, function, store):
    dist.init_process_group(
        "gloo", f"file://{store}", timeout=timedelta(seconds=120), rank=rank, world_size=2
    )
    function(rank)
    leave_group()


if __name__ == "__main__":
    # Importing takes longer than the tests do, so the ranks are forked after it.
    gc.disable()
    importlib.import_module("torch._dynamo")
    function = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    gc.freeze()
    gc.enable()
    with tempfile.TemporaryDirectory() as folder:
        arguments = function, f"{folder}/store"
        start = "spawn" if sys.platform == "win32" else "fork"
        torch.multiprocessing.start_processes(_rank, arguments, nprocs=2, start_method=start)
