"""Runs the cases on two, three and four ranks, or under torchrun on the ranks that it started."""

import functools
import os
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch._dynamo  # slow, so it comes before the ranks are forked
import torch.distributed as dist

from fastmine import ArcFaceLoss, InfoNCELoss
from fastmine.distributed import GlobalBatchLoss, ShardedClassifierLoss
from python_tests.ranks import fork_ranks, leave_group
from python_tests.systems import WINDOWS

from . import global_batch_cases, sharded_cases
from .comparing import leaf


def run_cases():
    for module in (global_batch_cases, sharded_cases):
        for name, case in vars(module).items():
            if name.startswith(("check_", "on_ranks_")):
                torch.manual_seed(0)
                case()


def one_stage(folder, stage, rank):
    run_cases()
    sharded_cases.resume(folder, stage)
    if stage == 0:
        sharded_cases.run_the_example(folder)


def lose_a_rank(is_sharded, rank):
    """One dies before the loss, or between its two passes. The others must end, with an error."""
    x, labels = leaf(global_batch_cases.X.float()), global_batch_cases.LABELS
    loss = ShardedClassifierLoss(ArcFaceLoss, 6, 5)(x, labels) if is_sharded else None
    dist.barrier()
    if rank == 1:
        os._exit(9)
    if WINDOWS:  # where Gloo notices a lost rank only when its time is up
        dist.group.WORLD.set_timeout(timedelta(seconds=5))
    with pytest.raises(RuntimeError, match="Timed out" if WINDOWS else "by peer|Broken pipe"):
        loss.backward() if is_sharded else GlobalBatchLoss(InfoNCELoss())(x, x)
    os._exit(3)


def under_torchrun():
    dist.init_process_group("gloo")
    run_cases()
    print(f"rank {dist.get_rank()} of {dist.get_world_size()} passed")
    leave_group()


def on_new_ranks(folder):
    for stage, ranks in enumerate((2, 3, 4)):
        fork_ranks(functools.partial(one_stage, folder, stage), ranks, tempfile.mkdtemp(dir=folder))
    for is_sharded in (False, True):
        store = tempfile.mkdtemp(dir=folder)
        started = fork_ranks(functools.partial(lose_a_rank, is_sharded), 3, store, join=False)
        for process in started.processes:
            process.join()
        assert [process.exitcode for process in started.processes] == [3, 9, 3]
    sharded_cases.resume(folder, 3)


warnings.filterwarnings("error", category=FutureWarning, module="fastmine")
if __name__ == "__main__" and "RANK" in os.environ:
    under_torchrun()
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        on_new_ranks(Path(name))
