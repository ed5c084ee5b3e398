"""The memory and time of a step across gloo ranks on this machine, forward and backward.

python -m bench.distributed [classes] [clip]
"""

import argparse
import math
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch._dynamo  # part of torch's own memory, as any optimiser imports it
import torch.distributed as dist
import torch.distributed.tensor
import torch.nn.functional as F
from torch import Tensor

import fastmine
from bench.memory import peak_megabytes
from fastmine.distributed import GlobalBatchLoss, ShardedClassifierLoss
from python_tests.ranks import fork_ranks

Step = Callable[[], object]


class SplitCrossEntropy(torch.autograd.Function):
    """Of logits whose columns are spread over the ranks. It works in place, to spare memory."""

    @staticmethod
    def forward(ctx, logits: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        dist.all_reduce(largest := logits.amax(1, keepdim=True), dist.ReduceOp.MAX)
        dist.all_reduce(total := logits.sub_(largest).exp_().sum(1, keepdim=True))
        right = logits.new_zeros(len(logits)).index_put_((rows,), logits.div_(total)[rows, columns])
        dist.all_reduce(right)
        ctx.saved = logits, rows, columns
        return -right.clamp(min=1e-30).log().mean()

    @staticmethod
    def backward(ctx, upstream: Tensor) -> tuple[Tensor, None, None]:
        shares, rows, columns = ctx.__dict__.pop("saved")
        shares[rows, columns] -= 1
        return shares.mul_(upstream / len(shares)), None, None


def gathered(x: Tensor) -> Tensor:
    return torch.cat(torch.distributed.nn.all_gather(x))


def by_hand(classes: int, width: int) -> tuple[Callable, Tensor]:
    """Partial FC's method in plain torch, with no sampling."""
    each = classes // dist.get_world_size()
    weight = torch.randn(each, width).requires_grad_()

    def loss(x: Tensor, labels: Tensor) -> Tensor:
        labels = gathered(labels) - each * dist.get_rank()
        rows = ((labels >= 0) & (labels < each)).nonzero()[:, 0]
        logits = 64 * F.normalize(gathered(x)) @ F.normalize(weight).T
        with torch.no_grad():
            own = logits[rows, labels[rows]] / 64
            logits[rows, labels[rows]] = 64 * (own.acos() + 0.5).cos()
        return SplitCrossEntropy.apply(logits, rows, labels[rows])

    return loss, weight


def head_step(kind: str, classes: int, sample: float, args: argparse.Namespace) -> Step:
    if kind == "plain torch":
        loss, weight = by_hand(classes, args.width)
    else:
        sharded = partial(ShardedClassifierLoss, fastmine.ArcFaceLoss, sample=sample)
        loss = (fastmine.ArcFaceLoss if kind == "ArcFaceLoss" else sharded)(classes, args.width)
        weight = loss.weight
    rows = args.batch // dist.get_world_size()
    x, labels = torch.randn(rows, args.width, requires_grad=True), torch.randint(classes, (rows,))

    def step() -> None:
        weight.grad = None
        loss(x, labels).backward()

    return step


def clip_step(kind: str, rows: int, width: int) -> Step:
    rows //= dist.get_world_size()
    images, texts = (torch.randn(rows, width, requires_grad=True) for _ in range(2))
    criterion = GlobalBatchLoss(fastmine.InfoNCELoss(symmetric=True))

    own = torch.arange(rows) + rows * dist.get_rank()
    one_way = torch.compile(lambda a, b: F.cross_entropy(20 * a @ b.T, own), dynamic=False)

    def local_loss(images: Tensor, texts: Tensor) -> Tensor:
        """As open_clip's with `local_loss` and `gather_with_grad`."""
        u, v = F.normalize(images), F.normalize(texts)
        return (one_way(u, gathered(v)) + one_way(v, gathered(u))) / 2

    loss = local_loss if kind == "compiled torch" else criterion
    return lambda: loss(images, texts).backward()


def measure(name: str, make: Callable[[], Step], small: Callable[[], Step], steps: int, rank: int):
    """Prints the largest rise in a rank's memory, and the median time of the later steps."""
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // dist.get_world_size(), 1))
    torch.manual_seed(rank)
    small()()  # loads the code, which is not the step's memory
    made, seconds = [], []
    megabytes = peak_megabytes(lambda: (made.append(make()), made[0]()))
    for _ in range(steps):
        dist.barrier()
        start = time.perf_counter()
        made[0]()
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    dist.all_reduce(most := torch.tensor(megabytes), dist.ReduceOp.MAX)
    if rank == 0:
        cells = name, dist.get_world_size(), math.ceil(most), f"{statistics.median(seconds):.2f}"
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def run(name: str, ranks: int, make: Callable[[], Step], small: Callable[[], Step], steps: int):
    with tempfile.TemporaryDirectory() as folder:
        fork_ranks(partial(measure, name, make, small, steps), ranks, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", default=["classes", "clip"])
    for name, default in (("classes", 10**6), ("width", 128), ("batch", 512), ("steps", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*all_gather is deprecated")  # its heir is private
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    print("| Loss | Ranks | MB a rank | Seconds |\n|---|--:|--:|--:|")
    if "classes" in args.tables:
        for kind, ranks, sample in (
            ("ArcFaceLoss", 1, 1),
            ("ShardedClassifierLoss", 4, 1),
            ("ShardedClassifierLoss", 4, 0.1),
            ("plain torch", 4, 1),
        ):
            make, small = (partial(head_step, kind, n, sample, args) for n in (args.classes, 1000))
            run(kind + f", sample={sample}" * (sample < 1), ranks, make, small, args.steps)
    if "clip" in args.tables:
        for kind in ("GlobalBatchLoss", "compiled torch"):
            make = small = partial(clip_step, kind, 8192, 512)  # compiled for this size
            run(f"CLIP at 8,192×512, {kind}", 2, make, small, args.steps)


if __name__ == "__main__":
    main()
