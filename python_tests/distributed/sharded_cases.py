"""`ShardedClassifierLoss`. Every rank runs each `check_` function, as does a lone process."""

import contextlib
import copy
import io
import itertools
import re
import runpy
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import get_total_norm
from torch.testing import assert_close

from fastmine import ArcFaceLoss, CosFaceLoss, arcface_loss
from fastmine.distributed import ShardedClassifierLoss, shard_sums
from python_tests import tensor_cores

from .comparing import (
    ROWS,
    SIZES,
    Step,
    compare,
    compare_training,
    leaf,
    own,
    rank,
    ranks,
    traffic,
    train,
    whole,
    with_sizes,
)
from .global_batch_cases import LABELS, X, learnt


def both(kind, classes, width=5, dtype=torch.float64, sample=1.0, **options):
    shared = ShardedClassifierLoss(kind, classes, width, sample=sample, **copy.deepcopy(options))
    alone = kind(classes, width, **options).to(dtype)
    shared.to(dtype).weight.data.copy_(alone.weight[shared.classes])
    return shared, alone


def compare_head(shared, alone, x, labels, sizes, tolerance=1e-9):
    rows = own(sizes)
    ours, theirs = leaf(x[rows]), leaf(x)
    found, expected = shared(ours, labels[rows]), alone(theirs, labels)
    compare(shared, found, alone, expected, rows, [(ours, theirs, rows)], tolerance)


def check_every_option_with_uneven_shards():
    variants = [
        {"margin": learnt(0.3), "scale": learnt(9.0)},
        {"scale": learnt(0.01), "reduction": "none"},
        {"scale": learnt(9.0), "backend": "chunked"},
        {"sub_centers": 3, "reduction": "none"},
        {"label_smoothing": 0.2, "reduction": "sum"},
        {"sub_centers": 2, "label_smoothing": 0.1, "scale": learnt(30.0)},
    ]
    # Five classes leave the last of four ranks with none, and the third with one.
    counts = itertools.cycle([13, 5, 2, 29, 1])
    cases = list(itertools.product((ArcFaceLoss, CosFaceLoss), variants))
    for (kind, options), sizes in with_sizes(cases):
        classes = next(counts)
        shared, alone = both(kind, classes, **copy.deepcopy(options))
        labels = torch.randint(classes, (ROWS,))
        x = X / 4 + alone.weight.detach()[labels].view(ROWS, -1, 5)[:, 0]
        with mock.patch.multiple(shard_sums, CPU_BLOCK=6, _TARGET_NUMBERS=40):
            compare_head(shared, alone, x * (torch.arange(ROWS) != 3)[:, None], labels, sizes)


def check_a_margin_for_each_row():
    for kind, sizes in with_sizes([ArcFaceLoss, CosFaceLoss]):
        (shared, alone), rows = both(kind, 7), own(sizes)
        ours, theirs = leaf(X[rows, 0] / 9), leaf(X[:, 0] / 9)
        found, expected = (
            shared(X[rows], LABELS[rows], margin=ours),
            alone(X, LABELS, margin=theirs),
        )
        compare(shared, found, alone, expected, rows, [(ours, theirs, rows)])


def check_single_precision_on_spread_and_collapsed_rows():
    rows, labels = own(SIZES[ranks()][0]), torch.randint(50, (ROWS,))
    schemes = [(tensor_cores.emulated, False, 1e-4), (tensor_cores.emulated, True, 1e-2)]
    for noise, (products, is_half, tolerance) in itertools.product(
        (1.0, 1e-3), [(contextlib.nullcontext, False, 1e-4), *schemes]
    ):
        backend = "chunked" if products is tensor_cores.emulated else None
        head = ShardedClassifierLoss(ArcFaceLoss, 50, 12, sub_centers=1 + is_half, backend=backend)
        x = torch.randn(ROWS, 12) * noise + (noise < 1)
        head.weight.detach().mul_(noise).add_(noise < 1)
        ours, theirs, weight = leaf(x[rows]), leaf(x.double()), leaf(whole(head.weight).double())
        with products():
            with torch.autocast("cpu", enabled=is_half):
                found = head(ours, labels[rows])
            found.backward()
        expected = arcface_loss(theirs, labels, weight)
        expected.backward()
        assert found.dtype is torch.float32
        for a, b in (
            (found, expected),
            (ours.grad / ranks(), theirs.grad[rows]),
            (whole(head.weight.grad), weight.grad),
        ):
            assert (a - b).norm() < tolerance * b.norm(), (
                noise,
                is_half,
                (a - b).norm() / b.norm(),
            )


def check_a_nan_on_one_rank_reaches_all():
    head, rows = ShardedClassifierLoss(CosFaceLoss, 9, 5), own(SIZES[ranks()][0])
    x = leaf(X.index_fill(0, torch.tensor(ROWS - 1), torch.nan)[rows].bfloat16())
    (loss := head(x, LABELS[rows])).backward()
    assert loss.isnan() and x.grad.isnan().all() and whole(head.weight.grad).isnan().all()


def check_a_step_with_no_rows_costs_nothing():
    head = ShardedClassifierLoss(ArcFaceLoss, 9, 5, sample=0.5)
    (loss := head(leaf(X[:0]), LABELS[:0])).backward()
    assert loss == 0 and not whole(head.weight.grad).any() and head.stats.mined == 0


def check_sampling_is_the_loss_over_the_drawn_classes():
    shared, alone = both(ArcFaceLoss, 240, sample=0.1, scale=4, label_smoothing=0.1)
    rows, draws = own(SIZES[ranks()][0]), []
    # The second batch has more of the first rank's classes than that would draw.
    for labels in (LABELS * 40, LABELS * 40, torch.arange(ROWS)):
        shared.zero_grad()
        ours, theirs = leaf(X[rows]), leaf(X)
        (found := shared(ours, labels[rows])).backward()
        grad = whole(shared.weight.grad)
        draws.append(grad.any(1))
        for used, has in zip(
            draws[-1].chunk(ranks()), torch.arange(240).chunk(ranks()), strict=True
        ):
            assert used.sum() == max(24 // ranks(), torch.isin(has, labels).sum())
        weight, places = leaf(alone.weight[draws[-1]]), draws[-1].cumsum(0)[labels] - 1
        expected = arcface_loss(theirs, places, weight, scale=4, label_smoothing=0.1)
        expected.backward()
        assert_close(
            [found, ours.grad / ranks(), grad[draws[-1]]],
            [expected, theirs.grad[rows], weight.grad],
        )
    assert not draws[0].equal(draws[1])
    assert_close(shared.eval()(X[rows], LABELS[rows]), alone(X, LABELS))


def check_ranks_seeded_alike_get_different_rows():
    torch.manual_seed(0)
    head = ShardedClassifierLoss(ArcFaceLoss, 12, 64)
    weight = whole(head.weight.detach())
    assert len(weight.unique(dim=0)) == 12 and weight.norm(dim=1).mean() == pytest.approx(1, 0.2)
    assert type(head.weight) is torch.nn.Parameter and len(head.weight) == len(head.classes)
    assert head.classes == range(12 // ranks() * rank(), 12 // ranks() * (rank() + 1))


def check_a_schedule_and_the_compiler():
    shared, alone = both(CosFaceLoss, 7)
    shared.margin = alone.margin = 0.1
    shared.compile(backend="eager")
    compare_head(shared, alone, X, LABELS, SIZES[ranks()][0])


def on_ranks_training_beside_and_inside_ddp():
    def beside(step):
        step.network = DistributedDataParallel(step.network)
        return step

    for wrap, classes in ((beside, 7), (DistributedDataParallel, 7), (DistributedDataParallel, 12)):
        shared, alone = both(ArcFaceLoss, classes, 4, scale=learnt(8.0))
        compare_training(shared, alone, X, LABELS, wrap)
    with pytest.raises(TypeError, match="wrap only the network"):
        DistributedDataParallel(shared)


def on_ranks_clipping_takes_the_norm_of_all_classes():
    shared, alone = both(ArcFaceLoss, 5, 4, scale=8)
    compare_training(shared, alone, X, LABELS % 5, max_norm=0.5)
    shared.zero_grad(), alone.zero_grad()
    rows = own(SIZES[ranks()][0])
    for _ in range(2):
        shared(X[rows, :4], LABELS[rows] % 5).backward()
        alone(X[:, :4], LABELS % 5).backward()
    assert_close(*(get_total_norm(x.weight.grad, torch.inf) for x in (shared, alone)))
    assert_close(copy.deepcopy(shared.weight.grad), alone.weight.grad[shared.classes])
    assert_close(shared.weight.grad.detach_().norm(), alone.weight.grad[shared.classes].norm())


def on_ranks_tools_that_would_mix_the_shards_are_refused():
    if ranks() > 2:
        return  # these imports are slow
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with pytest.raises(TypeError, match="outside FSDP"):
        fully_shard(Step(ShardedClassifierLoss(ArcFaceLoss, 12, 4).double()))
    head = copy.deepcopy(ShardedClassifierLoss(ArcFaceLoss, 12, 5).double())
    head(X, LABELS).backward()
    with pytest.raises(TypeError, match="copy one rank's classes"):
        ZeroRedundancyOptimizer(head.parameters(), torch.optim.SGD, lr=0.1).step()
    (optimizer := torch.optim.Adafactor(head.parameters())).step()
    with pytest.raises(RuntimeError, match="'row_var' differs between ranks"):
        optimizer.state_dict()


def on_ranks_an_optimiser_loads_only_its_own_ranks_state():
    head = ShardedClassifierLoss(ArcFaceLoss, 12, 5).double()
    head(X, LABELS).backward()
    first, second, third = (torch.optim.Adam(head.parameters()) for _ in range(3))
    first.step()
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    first.step(), second.step()
    assert_close(first.state[head.weight], second.state[head.weight])
    dist.broadcast_object_list(saved := [file.getvalue()])
    third.load_state_dict(torch.load(io.BytesIO(saved[0])))
    with pytest.raises(RuntimeError, match="holds part 1/") if rank() else contextlib.nullcontext():
        third.step()


def on_ranks_traffic_does_not_grow_with_the_classes():
    found = []
    for classes in (8, 800):
        head = ShardedClassifierLoss(ArcFaceLoss, classes, 5).double()
        with traffic() as counts:
            head(leaf(X), LABELS).backward()
        found.append(counts)
    assert found[0] == found[1]
    assert counts[0] == {"all_gather": 4, "all_to_all": 2, "reduce_scatter": 1}


def on_ranks_a_group_of_some_ranks():
    group = dist.new_group([0, ranks() - 1])
    if rank() in (0, ranks() - 1):
        head, rows = (
            ShardedClassifierLoss(CosFaceLoss, 7, 5, group=group),
            slice(bool(rank()), None, 2),
        )
        alone = CosFaceLoss(7, 5)
        alone.weight.data.copy_(whole(head.weight, group))
        assert_close(head(X[rows], LABELS[rows]), alone(X, LABELS))
        if ranks() > 2:
            with pytest.raises(ValueError, match="copies would drift apart"):
                DistributedDataParallel(Step(head))


def on_ranks_a_whole_weight_loads_and_another_ranks_part_does_not():
    head, alone = ShardedClassifierLoss(ArcFaceLoss, 12, 5), ArcFaceLoss(12, 5)
    head.load_state_dict(alone.state_dict())
    assert whole(head.weight.detach()).equal(alone.weight)
    torch.save(head.state_dict(), file := io.BytesIO())
    dist.broadcast_object_list(saved := [file.getvalue()])
    refused = pytest.raises(RuntimeError, match="holds part 1/")
    with refused if rank() else contextlib.nullcontext():
        head.load_state_dict(torch.load(io.BytesIO(saved[0])))


def resume(path, stage):
    """Loads what the last stage saved from another number of ranks, trains on, and saves."""
    rows, is_alone = own(SIZES[ranks()][0]), ranks() == 1
    step = Step(ShardedClassifierLoss(ArcFaceLoss, 6, 4, sub_centers=2, scale=8).double())
    model = step if is_alone else DistributedDataParallel(step)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if stage:
        dcp.load(found := state(), checkpoint_id=path / str(stage - 1), no_dist=is_alone)
        set_state_dict(
            model, optimizer, model_state_dict=found["model"], optim_state_dict=found["optimizer"]
        )
    else:
        alone = Step(ArcFaceLoss(6, 4, sub_centers=2, scale=8).double())
        alone.loss.weight.data.copy_(whole(step.loss.weight.detach()))
        curve = train(alone, torch.optim.Adam(alone.parameters(), lr=0.05), X, LABELS, 8)
        torch.save(curve, path / f"curve{rank()}.pt")
    losses = train(model, optimizer, X[rows], LABELS[rows], 2)
    dcp.save(state(), checkpoint_id=path / str(stage), no_dist=is_alone)
    assert_close(losses, torch.load(path / "curve0.pt")[2 * stage :][:2])


def run_the_example(folder):
    data = folder / f"omniglot{rank()}.npz"
    blocks = 255 * torch.randint(2, (5, 7, 7)).numpy().repeat(2, 0)
    np.savez(data, train_images=blocks.repeat(4, 1).repeat(4, 2), train_labels=np.arange(10) // 2)
    with (
        mock.patch.multiple(
            dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
        ),
        mock.patch("sys.argv", ["", str(data), "--steps=6"]),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        runpy.run_path(Path(__file__).parents[2] / "examples" / "torchrun_omniglot.py")
    if rank() == 0:
        sharded, alone = (
            np.array(re.findall(r"loss ([\d.]+)", out.getvalue()), float).reshape(6, 2).T
        )
        assert sharded == pytest.approx(alone, abs=0.01) and sharded[-1] < sharded[0] - 1, (
            sharded,
            alone,
        )
