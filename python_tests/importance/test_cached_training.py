"""Several optimiser steps with `cached_backward` end where the plain loop's do."""

import copy
import functools
import itertools
import os
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import fastmine
from fastmine import cached_backward, per_sample_grad_norms
from fastmine.distributed import GlobalBatchLoss
from python_tests.ranks import on_two_ranks

from .test_cached_backward import docs_block, gradient, network, sparse_loss, whole_loss

CHECKPOINTS = [None, "reentrant", "non-reentrant"]


class Clip(nn.Module):
    """Returns its scale and a bare parameter, as open_clip does. Only the loss uses `centre`."""

    def __init__(self, checkpointed=None):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.head = nn.Linear(5, 8), nn.Linear(8, 4)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh())
        self.scale, self.bias, self.centre = (nn.Parameter(torch.ones(n)) for n in (1, 4, 4))
        self.checkpointed = checkpointed

    def forward(self, x):
        x = self.stem(x)
        if self.checkpointed:
            x = checkpoint(self.block, x, use_reentrant=self.checkpointed == "reentrant")
        else:
            x = self.block(x)
        return self.head(x), self.scale.exp(), self.bias


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model.block, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach().clone()


def plain(model, x, loss_fn):
    loss = loss_fn(model(x))
    torch.clear_autocast_cache()  # as at the end of the block
    with torch.autocast("cpu", enabled=False):
        loss.backward()


def train(step, wrap, criterion, checkpointed=None, autocast=False, rank=0):
    """Each step's gradient, and how far the weights have moved."""
    module = Clip(checkpointed)
    start = torch.cat([weight.detach().flatten() for weight in module.parameters()])
    model = wrap(module)
    optimizer = torch.optim.SGD(weights := list(model.parameters()), lr=0.02, momentum=0.9)
    count, found = 24 - 2 * rank, []
    batches = torch.randn(4, count, 5, generator=torch.Generator().manual_seed(rank))

    def loss_fn(output):
        rows, scale, bias = output
        rows = rows.float() * scale + bias
        return criterion(rows, torch.arange(count) % 4) + 0.1 * F.mse_loss(
            rows[0], module.centre.float()
        )

    for x in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            step(model, x, loss_fn)
        found.append(torch.cat([whole(weight.grad).flatten() for weight in weights]))
        optimizer.step()
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    return [*found, torch.cat([whole(weight).flatten() for weight in weights]) - start]


def compare(wrap, criterion, tolerance=None, chunk_size=8, **options):
    tolerance = tolerance or (0.03 if options.get("autocast") else 1e-5)
    ours = train(
        functools.partial(cached_backward, chunk_size=chunk_size), wrap, criterion, **options
    )
    for found, expected in zip(ours, train(plain, wrap, criterion, **options), strict=True):
        assert (found - expected).norm() < tolerance * expected.norm(), (wrap, criterion, options)


def supcon():
    return fastmine.SupConLoss(temperature=0.5)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("checkpointed", CHECKPOINTS)
def test_alone(checkpointed, autocast):
    compare(lambda model: model, supcon(), checkpointed=checkpointed, autocast=autocast)


def _against_the_plain_loop(rank):
    for wrap, criterion, checkpointed, autocast in itertools.product(
        (DistributedDataParallel, sharded),
        (supcon(), GlobalBatchLoss(supcon())),
        CHECKPOINTS,
        (False, True),
    ):
        compare(wrap, criterion, checkpointed=checkpointed, autocast=autocast, rank=rank)
    compare(sharded, supcon(), chunk_size=24, checkpointed="reentrant", autocast=True, rank=rank)
    compare(functools.partial(sharded, reshard_after_forward=False), supcon(), rank=rank)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    compare(functools.partial(sharded, mp_policy=policy), supcon(), tolerance=0.03, rank=rank)

    def clamped(model):
        model.head.weight.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
        return DistributedDataParallel(model, gradient_as_bucket_view=True)

    compare(clamped, supcon(), rank=rank)


def _fsdp_without_sync(rank):
    found, x = [], torch.randn(2, 2, 24, 5)[rank]
    for step in (plain, functools.partial(cached_backward, chunk_size=8)):
        model = sharded(Clip())
        for last in (False, True):
            model.set_requires_gradient_sync(last)
            step(model, x[int(last)], lambda y: (y[0] * y[1]).sin().sum())
        found.append(whole(model.stem.weight.grad))
    torch.testing.assert_close(*found)


def _ranks_that_differ(rank):
    """They have different numbers of chunks, use different layers, and at times get no gradient."""
    losses = [lambda rows: rows[1:].square().sum(), sparse_loss, lambda rows: 0 * rows.sum()]
    for middle, keep, options in (
        ("plain", 1.0, {}),
        ("batch norm", 1.0, {"gradient_as_bucket_view": True}),
        ("Python's random", 1.0, {"find_unused_parameters": True}),
        ("plain", 0.98, {"find_unused_parameters": True}),
    ):
        torch.manual_seed(0)
        model, inputs, sizes = network(middle), torch.randn(2, 40, 5).double(), (8, 40)
        twin, parallel = copy.deepcopy(model), DistributedDataParallel(model, **options)
        for step in range(3):
            if not options:
                per_sample_grad_norms(parallel, inputs[rank], whole_loss)
            random.seed(rank)
            loss_fn = losses[(step + rank) % 3]
            cached_backward(parallel, inputs[rank], loss_fn, chunk_size=sizes[rank], keep=keep)
            for other in range(2):
                random.seed(other)
                rows = torch.cat([twin(chunk) for chunk in inputs[other].split(sizes[other])])
                (losses[(step + other) % 3](rows) / 2).backward()
            torch.testing.assert_close(gradient(model), gradient(twin))


def _accelerate(rank):
    from accelerate import Accelerator

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    twin = copy.deepcopy(model := network())
    parallel, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    batches = torch.randn(2, 2, 40, 5).double()
    names = {"accelerator": accelerator, "model": parallel, "optimizer": optimizer}
    names |= {"loader": batches[rank], "loss_fn": whole_loss, "fastmine": fastmine}
    exec(docs_block("accelerator.accumulate"), names)
    (sum(whole_loss(twin(batch)) for batch in batches.flatten(0, 1)) / 4).backward()
    torch.optim.SGD(twin.parameters(), lr=1).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def _refusals(rank):
    evaluated, hooked = sharded(Clip()), sharded(Clip())
    with torch.no_grad():
        evaluated(torch.ones(1, 5))
    hooked.head.bias.register_post_accumulate_grad_hook(print)
    synchronised = nn.Sequential(nn.Linear(5, 5), nn.SyncBatchNorm(5))
    for model, options, message in (
        (evaluated, {"chunk_size": 8 + 16 * rank}, r"they have \[3, 1\] chunks"),
        (synchronised, {"chunk_size": 8 + 4 * rank}, r"they have \[3, 2\] chunks"),
        (evaluated, {"keep": 0.5}, "keep must be 1"),
        (synchronised, {"keep": 0.5}, "keep must be 1"),
        (hooked, {}, "head.bias has a gradient hook"),
        (DistributedDataParallel(Clip(), static_graph=True), {}, "static_graph=True"),
    ):
        with pytest.raises(ValueError, match=message):
            cached_backward(model, torch.ones(24, 5), sum, **{"chunk_size": 8} | options)
    with pytest.raises(ValueError, match="needs whole parameters"):
        per_sample_grad_norms(evaluated, torch.ones(24, 5), sum)
    older = FullyShardedDataParallel(nn.Linear(5, 5), device_id=torch.device("cpu"))
    with pytest.raises(TypeError, match="use torch's fully_shard"):
        cached_backward(older, torch.ones(24, 5), sum, chunk_size=8)


def _one_rank(rank):
    for part in (_against_the_plain_loop, _fsdp_without_sync, _ranks_that_differ, _refusals):
        part(rank)
    _accelerate(rank)


def test_on_two_ranks():
    on_two_ranks(_one_rank)
