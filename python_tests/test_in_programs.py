"""The library inside real programs: threads, workers, copies, long runs, interrupts, memory."""

import copy
import inspect
import os
import pickle
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import fastmine
from fastmine.modules import LOSSES
from python_tests.cases import RULES, value_and_gradients
from python_tests.systems import windows_lacks

pytestmark = pytest.mark.threaded
LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run_alone(program):
    """Runs a program in a new interpreter, and returns the words that it prints."""
    command = [sys.executable, "-c", "import torch, fastmine\n" + textwrap.dedent(program)]
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    return subprocess.check_output(command, env=environment, text=True).split()


def test_importing_loads_neither_triton_nor_the_trainers_libraries():
    loaded = run_alone(
        "import sys; fastmine.triplet_loss(torch.eye(2), [0, 1]); print(*sys.modules)"
    )
    assert not {"triton", "matplotlib", "sklearn", "typer", "PIL"} & set(loaded)


def test_calls_from_several_threads_agree():
    x, labels = torch.randn(400, 33), torch.arange(400) % 9

    def gradient(mining):
        return value_and_gradients(fastmine.triplet_loss, x, labels, mining=mining)[1][0]

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(gradient, RULES * 5), map(gradient, RULES * 5)))


@pytest.mark.parametrize("start", [pytest.param("fork", marks=windows_lacks("fork")), "spawn"])
def test_calls_from_data_loader_workers(start):
    x = torch.randn(300, 16)
    expected = fastmine.pairwise_distances(x)  # so that the parent's threads are running
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": start}
    [found] = DataLoader([x], collate_fn=fastmine.pairwise_distances, timeout=120, **options)
    assert torch.equal(found, expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("kind", [fastmine.TripletLoss, fastmine.ContrastiveLoss])
def test_a_used_module_can_be_copied(kind, clone):
    x, labels, module = torch.randn(9, 3, requires_grad=True), torch.arange(9) % 3, kind(margin=3)
    loss = module(x, labels)
    twin = clone(module)
    assert twin.stats == module.stats and twin(x, labels) == loss and not module.state_dict()


def test_modules_that_0_2_0_pickled_still_load():
    stored = Path(__file__).parent / "stored" / "loss-modules-0.2.0.pt"
    triplet, contrastive = torch.load(stored, weights_only=False)
    x, labels = torch.randn(9, 3), torch.arange(9) % 3
    assert triplet(x, labels) == fastmine.triplet_loss(x, labels, mining="all", margin=0.7)
    assert contrastive(x, labels) == fastmine.contrastive_loss(x, labels, margin=3)
    assert contrastive.stats.mined == 36


@pytest.mark.parametrize("release", ["0.3.0", "0.4.0"])
def test_modules_that_a_release_pickled_load_with_their_last_batch(release):
    stored = Path(__file__).parent / "stored" / f"loss-modules-{release}.pt"
    for then in torch.load(stored, weights_only=False):
        module = then["module"]
        np.testing.assert_equal(module.stats[: len(then["stats"])], then["stats"])
        assert module.scores.equal(then["scores"])
        torch.testing.assert_close(module(*then["arguments"]), then["loss"])
        torch.testing.assert_close(module.scores, then["scores"])


def test_a_modules_options_can_follow_a_schedule():
    x, labels, module = torch.randn(9, 3), torch.arange(9) % 3, fastmine.TripletLoss()
    module.margin, module.mining = 0.7, "all"
    assert module(x, labels) == fastmine.triplet_loss(x, labels, margin=0.7, mining="all")


def test_a_memory_bank_may_be_written_to_before_the_backward_pass():
    x, labels, bank = torch.randn(9, 3), torch.arange(9) % 3, torch.randn(9, 3)
    options = {"ref_embeddings": bank, "ref_labels": labels, "reduction": "sum"}
    expected = fastmine.importance_scores(x, labels, **options)
    loss = fastmine.triplet_loss(x.requires_grad_(), labels, **options)
    bank.zero_()
    loss.backward()
    torch.testing.assert_close(x.grad.norm(dim=1), expected)


def test_mining_a_subset_gives_indices_into_the_whole():
    x, labels = torch.randn(200, 5), torch.arange(200) % 4
    triplets = fastmine.mine_triplets(x, labels, subset=50, generator=torch.Generator())
    chosen = triplets[0]
    expected = fastmine.mine_triplets(x[chosen], labels[chosen])
    assert len(chosen) == 50 and chosen.max() >= 50
    assert torch.equal(torch.stack(triplets), chosen[torch.stack(expected)])


def test_progress_rises_to_one(capsys):
    shares = []
    fastmine.nearest_neighbors(torch.randn(3000, 8), k=2, progress=shares.append)
    assert shares == sorted(shares) and shares[-1] == 1
    fastmine.mine_triplets(torch.randn(30, 8), torch.arange(30) % 3, progress=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("mining", ["hard", "semihard"])
@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_stops_a_long_search_near_its_start(mining):
    shares = []

    def interrupt(share):
        shares.append(share)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        x, labels = torch.randn(200_000, 16), torch.arange(200_000) // 2
        fastmine.mine_triplets(x, labels, mining=mining, progress=interrupt)
    assert len(shares) == 1 and shares[0] < 0.5


@LINUX
def test_memory_is_linear_whatever_the_rule():
    growth = run_alone("""
        from bench.memory import peak_megabytes
        def step(loss, rows, classes, **options):
            x = torch.randn(rows, 128, requires_grad=True)
            labels = torch.randint(classes, (rows,))
            print(peak_megabytes(lambda: loss(x, labels, **options).backward()))
        step(fastmine.triplet_loss, 50_000, 5000)
        step(fastmine.triplet_loss, 10_000, 2, mining="window")
        step(fastmine.triplet_loss, 10_000, 500, mining="semihard", swap=True)
        step(fastmine.contrastive_loss, 10_000, 2)
    """)
    assert 25 < float(growth[0]) < 200 and max(map(float, growth[1:])) < 100


@LINUX
def test_memory_stays_flat_over_100_000_calls():
    [growth] = run_alone("""
        from bench.memory import peak_megabytes
        x, labels = torch.randn(16, 8, requires_grad=True), torch.arange(16) // 4
        losses = fastmine.TripletLoss(), fastmine.TripletLoss(mining="all")
        def train(steps):
            for step in range(steps):
                losses[step % 2](x, labels).backward()
        train(1000)
        print(peak_megabytes(lambda: train(100_000)))
    """)
    assert float(growth) < 2


@LINUX
def test_under_a_memory_cap_a_failed_allocation_is_a_python_error():
    outcomes = run_alone("""
        import resource
        x, labels = torch.randn(100_000, 256), torch.arange(100_000) // 4
        fastmine.triplet_loss(x[:500], labels[:500])
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 40_000_000, -1))
        for rows in x, x[:1].expand(2**31, 256), x[:500]:
            try:
                print(bool(fastmine.triplet_loss(rows, labels[: len(rows)], mining="all") > 0))
            except (MemoryError, ValueError) as error:
                print(type(error).__name__)
    """)
    assert outcomes == ["MemoryError", "ValueError", "True"]


def test_the_first_use_may_be_inside_a_compiled_function():
    [same] = run_alone("""
        def loss(x):
            return fastmine.triplet_loss(x, torch.arange(8) % 2)
        x = torch.randn(8, 3)
        print(torch.compile(loss, fullgraph=True, backend="eager")(x).equal(loss(x)))
    """)
    assert same == "True"


def test_flushing_subnormals_changes_nothing():
    torch.set_flush_denormal(True)
    try:
        anchors, _, _ = fastmine.mine_triplets(
            torch.ones(9, 2), torch.arange(9) % 3, mining="window"
        )
    finally:
        torch.set_flush_denormal(False)
    assert len(anchors) == 0


@pytest.mark.parametrize("name", LOSSES)
def test_every_signature_has_the_same_defaults(name):
    defaults = getattr(fastmine, f"{name}_loss").__kwdefaults__
    for other in (LOSSES[name].parse, *[fastmine.mine_triplets] * (name == "triplet")):
        own = {name: p.default for name, p in inspect.signature(other).parameters.items()}
        shared = own.keys() & defaults.keys()
        assert "backend" in shared
        assert {name: own[name] for name in shared} == {name: defaults[name] for name in shared}
