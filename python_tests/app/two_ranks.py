"""Run by test_distributed.py under torchrun: compares each rank with a single process."""

import copy
import itertools
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fastmine import ContrastiveLoss, TripletLoss, distributed
from fastmine.app.ranks import CPU, process_group
from fastmine.modules import LOSSES


class Step(torch.nn.Module):
    """A network and its loss, which may have parameters of its own."""

    def __init__(self, width, loss):
        super().__init__()
        self.network, self.loss = torch.nn.Linear(width, 4).double(), loss

    def forward(self, inputs, others):
        keys = others.is_floating_point()
        return self.loss(self.network(inputs), self.network(others) if keys else others)


def compare(loss, inputs, labels, cut):
    """Rank 1 also gets any `labels` past the last input, which are InfoNCE's further keys."""
    alone = Step(inputs.shape[1], copy.deepcopy(loss))
    shared = copy.deepcopy(alone)
    criterion = shared.loss = distributed.GlobalBatchLoss(shared.loss)
    shared = DistributedDataParallel(shared)
    expected = alone(inputs, labels)
    expected.sum().backward()
    stats, rows = alone.loss.stats, slice(cut, None) if dist.get_rank() else slice(cut)
    found = shared(inputs[rows], labels[rows])
    (found.sum() * 2 if found.dim() else found).backward()

    case = f"{loss}, cut at {cut}"
    torch.testing.assert_close(found, expected[rows] if found.dim() else expected, msg=case)
    assert criterion.stats == pytest.approx(stats, nan_ok=True), (case, criterion.stats, stats)
    for ours, theirs in zip(shared.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, msg=case)


def gloo_threads():
    return sum("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))


group = ExitStack()
group.enter_context(process_group(CPU))
torch.manual_seed(0)
inputs, plain = torch.randn(19, 5).double(), torch.randint(4, (19,)) + 2**62
multi_hot = torch.rand(19, 4) < 0.3
for reduction, (labels, cut) in itertools.product(
    ("mean", "mean_active", "sum", "none"),
    ((plain, 9), (plain, 1), (plain, 0), (multi_hot, 12), (torch.arange(19), 5)),
):
    compare(ContrastiveLoss(margin=2.0, reduction=reduction), inputs, labels, cut)
    for mining in ("hard", "semihard", "window", "all"):
        loss = TripletLoss(mining=mining, margin=0.5, swap=cut == 9, reduction=reduction)
        compare(loss, inputs, labels, cut)
    for name in ("ntxent", "supcon", "multi_similarity", "circle"):
        compare(LOSSES[name](reduction=reduction), inputs, labels, cut)

keys, learnt = torch.randn(23, 5).double(), torch.nn.Parameter(torch.tensor(0.3).double())
for reduction, cut in itertools.product(("mean", "sum", "none"), (9, 0)):
    for symmetric in (False, True):
        loss = LOSSES["info_nce"](temperature=learnt, symmetric=symmetric, reduction=reduction)
        compare(loss, inputs, keys, cut)
    for name in ("arcface", "cosface"):
        loss = LOSSES[name](6, 4, margin=learnt, reduction=reduction).double()
        compare(loss, inputs, plain - 2**62, cut)

line, pairs = torch.tensor([0, 1, 0.4, 1.3, 1.7, 5]).double()[:, None], torch.arange(6) // 2
options = {"squared": False, "normalize": False, "margin": 1.0}
compare(TripletLoss(**options), line, pairs, 3)
mine = slice(3 * dist.get_rank(), 3 * dist.get_rank() + 3)
# The six anchors cost 1.6, 1.7, 1.5, 1.6, 3.9 and 0.6.
assert distributed.triplet_loss(line[mine], pairs[mine], **options) == pytest.approx(10.9 / 6)
line[5] = torch.nan
assert distributed.contrastive_loss(line[mine], pairs[mine]).isnan()
with pytest.raises(ValueError, match=r"embedding width, but have \[2, 3\]"):
    distributed.triplet_loss(torch.ones(3, 2 + dist.get_rank()), pairs[mine])

# An optimiser imports more of torch, which must not get hold of the group.
torch.optim.Adam([learnt]).step()

# Threads that outlive their group abort the process at exit, now and then.
if torch.__version__ >= "2.13":  # 2.10 gives them no names
    assert gloo_threads() or not Path("/proc/self/task").exists()
group.close()
assert not gloo_threads()
