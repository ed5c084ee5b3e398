"""Holds a loss across ranks against the same loss in one process."""

import contextlib
import itertools
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from fastmine.distributed import ShardedClassifierLoss

ROWS = 19
# Each rank's number of rows: nearly even, and with ranks that have one row or none.
SIZES = {
    1: [[19]],
    2: [[9, 10], [0, 19], [1, 18]],
    3: [[7, 6, 6], [18, 0, 1]],
    4: [[5, 5, 5, 4], [0, 12, 1, 6]],
}


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def own(sizes):
    return slice(sum(sizes[: rank()]), sum(sizes[: rank() + 1]))


def with_sizes(cases):
    """The splits take turns, so that a case meets others on another number of ranks."""
    splits = itertools.islice(itertools.cycle(SIZES[ranks()]), ranks(), None)
    return zip(cases, splits, strict=False)


def leaf(x):
    return x.detach().clone().requires_grad_()


def whole(x, group=None):
    """Every rank's rows."""
    if ranks() == 1:
        return x.detach()
    dist.all_gather_object(parts := [None] * dist.get_world_size(group), x.detach(), group)
    return torch.cat(parts)


def weights_of(model):
    heads = [m.weight for m in model.modules() if isinstance(m, ShardedClassifierLoss)]
    return [whole(x) if any(x is h for h in heads) else x.detach() for x in model.parameters()]


def mean_over_ranks(x):
    x = x.clone()
    dist.all_reduce(x)
    return x / ranks()


def compare(shared, found, alone, expected, rows, sides, tolerance=1e-9):
    """`sides` lists (this rank's tensor, the whole one, this rank's slice of that)."""
    case = f"{alone} on {ranks()} ranks, rows {rows}"

    def check(ours, theirs):
        assert_close(ours, theirs, rtol=tolerance, atol=tolerance, msg=lambda m: f"{case}: {m}")

    check(found, expected[rows] if found.dim() else expected)
    assert shared.stats == pytest.approx(alone.stats, tolerance, tolerance, nan_ok=True), (
        case,
        shared.stats,
        alone.stats,
    )
    weights = torch.arange(expected.numel()).cos().view(expected.shape).to(expected.dtype)
    (expected * weights).sum().backward()
    is_split = found.dim() and rows != slice(None)
    (found * (weights[rows] * ranks() if is_split else weights)).sum().backward()
    for ours, theirs, part in sides:
        check(ours.grad / ranks(), theirs.grad[part])
    theirs = dict(alone.named_parameters())
    for name, ours in shared.named_parameters():
        grad = mean_over_ranks(ours.grad) if name.startswith("loss.") else ours.grad
        part = shared.classes if name == "weight" else ...
        check(grad, theirs.pop(name.removeprefix("loss.")).grad[part])
    assert not theirs


class Step(nn.Module):
    """A network and its loss, which may have parameters of its own."""

    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.network, self.loss = nn.Linear(5, 4).double(), loss

    def forward(self, inputs, others):
        keys = others.is_floating_point()
        return self.loss(self.network(inputs), self.network(others) if keys else others)


def train(model, optimizer, inputs, others, steps=4, max_norm=None):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(model(inputs, others))
        losses[-1].backward()
        if max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    return torch.stack(losses).detach()


def compare_training(shared, alone, inputs, others, wrap=DistributedDataParallel, max_norm=None):
    rows, found = own(SIZES[ranks()][0]), []
    for model, part in ((wrap(Step(shared)), rows), (Step(alone), slice(None))):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, foreach=True)
        losses = train(model, optimizer, inputs[part], others[part], max_norm=max_norm)
        found.append([losses, *weights_of(model)])
    assert_close(*found)
    assert losses[-1] < losses[0]


@contextlib.contextmanager
def traffic():
    """Counts each kind of exchange, and the bytes of the tensors that it is given."""
    calls, sent = Counter(), Counter()

    def counted(kind, function):
        def call(*arguments, **named):
            calls[kind] += 1
            sent[kind] += sum(x.nbytes for x in arguments if isinstance(x, torch.Tensor))
            return function(*arguments, **named)

        return call

    with contextlib.ExitStack() as stack:
        for kind in ("all_gather", "reduce_scatter", "all_to_all", "all_reduce", "broadcast"):
            for name in (name for name in dir(dist) if name.startswith(kind)):
                stack.enter_context(
                    mock.patch.object(dist, name, counted(kind, getattr(dist, name)))
                )
        yield calls, sent
