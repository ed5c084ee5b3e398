import copy
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from fastmine import cached_backward, per_sample_grad_norms, triplet_loss

LABELS = torch.arange(40) // 4


class Centre(nn.Module):
    """Mixes rows without being one of torch's batch normalisation layers."""

    def forward(self, x):
        return x - x.mean(0)


class Reverse(nn.Module):
    def forward(self, x):
        return x.flip(0)


MIDDLES = {
    "plain": nn.Identity,
    "dropout": nn.Dropout,
    "batch norm": lambda: nn.BatchNorm1d(8),
    "untracked batch norm": lambda: nn.BatchNorm1d(8, track_running_stats=False).eval(),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "mixing": Centre,
    "reordering": Reverse,
}


def network(middle="plain"):
    return nn.Sequential(nn.Linear(5, 8), MIDDLES[middle](), nn.Tanh(), nn.Linear(8, 4)).double()


@pytest.fixture
def x():
    return torch.randn(40, 5, dtype=torch.float64)


def whole_loss(rows):
    return triplet_loss(rows, LABELS, mining="semihard")


def sparse_loss(rows):
    """Rows 3 to 10 and 30 to 37 have a gradient."""
    used = torch.cat([torch.arange(3, 11), torch.arange(30, 38)])
    return triplet_loss(rows[used], LABELS[used], mining="all", soft=True)


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def rows_with_a_graph(model):
    sizes = []
    model.register_forward_hook(lambda _, __, y: sizes.append(len(y)) if y.requires_grad else None)
    return sizes


@pytest.mark.parametrize("chunk_size", [1, 7, 40, 1000])
def test_gradient_is_the_ordinary_one_and_is_added(x, chunk_size):
    model = network()
    expected = whole_loss(model(x))
    expected.backward()
    once = gradient(model)
    loss = cached_backward(model, x, whole_loss, chunk_size=chunk_size)
    assert not loss.requires_grad
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradient(model), 2 * once, rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("middle", MIDDLES)
@pytest.mark.parametrize("loss_fn", [whole_loss, sparse_loss])
def test_gradient_and_state_are_those_of_the_chunked_forward(x, middle, loss_fn):
    model = network(middle)
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    loss_fn(torch.cat([twin(chunk) for chunk in x.split(6)])).backward()
    next_number = torch.rand(())
    torch.manual_seed(1)
    cached_backward(model, x, loss_fn, chunk_size=6)
    torch.testing.assert_close(gradient(model), gradient(twin), rtol=1e-10, atol=1e-13)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert torch.rand(()) == next_number


@pytest.mark.parametrize("middle", MIDDLES)
def test_rows_without_a_gradient_are_skipped_singly_or_by_whole_chunks(x, middle):
    sizes = rows_with_a_graph(model := network(middle))
    cached_backward(model, x, sparse_loss, chunk_size=6)
    assert sizes == ([6, 6, 4] if middle == "plain" else [6, 6, 6, 4])


class Peak(nn.Module):
    """Divides by the largest value so far, so its buffer moves in some chunks only."""

    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.tensor(5.0))

    def forward(self, x):
        self.peak.copy_(self.peak.maximum(x.max()))
        return x / self.peak.clone()


@pytest.mark.parametrize("peak", [5.00000001, 9.0])
def test_buffer_that_first_moves_in_a_later_chunk_is_replayed(x, peak):
    model, x[20, 0] = nn.Sequential(Peak(), network("batch norm"), nn.Dropout()).double(), peak
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    whole_loss(torch.cat([twin(chunk) for chunk in x.split(6)])).backward()
    torch.manual_seed(1)
    cached_backward(model, x, whole_loss, chunk_size=6)
    torch.testing.assert_close(gradient(model), gradient(twin), rtol=1e-11, atol=1e-13)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_nothing_mined_leaves_zeros(x):
    model = network()
    cached_backward(model, x, lambda rows: triplet_loss(rows, torch.arange(40)), chunk_size=8)
    assert gradient(model).eq(0).all()


@pytest.mark.parametrize("keep", [1.0, 0.25])
def test_nan_reaches_the_parameters(x, keep):
    model = network()
    loss = cached_backward(model, x, lambda rows: rows[5, 0] * torch.nan, chunk_size=8, keep=keep)
    assert loss.isnan()
    assert gradient(model).isnan().any()


@pytest.mark.parametrize(("middle", "most"), [("plain", 10), ("batch norm", 8)])
def test_keep_limits_the_rows(x, middle, most):
    sizes = rows_with_a_graph(model := network(middle))
    cached_backward(model, x, whole_loss, chunk_size=8, keep=0.25, labels=LABELS)
    assert most - 2 <= sum(sizes) <= most


def test_generator_decides_the_draw(x):
    def drawn(seed):
        generator = torch.Generator().manual_seed(seed)
        model.zero_grad()
        cached_backward(model, x, whole_loss, chunk_size=8, keep=0.25, generator=generator)
        return gradient(model)

    model = network()
    assert torch.equal(drawn(1), drawn(1))
    assert not torch.equal(drawn(1), drawn(2))


def test_inputs_are_read_a_chunk_at_a_time(x):
    class Lazy:
        def __len__(self):
            return len(x)

        def __getitem__(self, rows):
            assert len(rows) <= 7
            return x[rows]

    model = network()
    whole_loss(model(x)).backward()
    expected = gradient(model)
    for inputs in (Lazy(), (x,), {"input": Lazy()}):
        model.zero_grad()
        cached_backward(model, inputs, whole_loss, chunk_size=7)
        torch.testing.assert_close(gradient(model), expected)


def test_parameters_of_the_loss_get_their_gradient(x):
    model, scale = network(), torch.ones((), requires_grad=True)
    loss = cached_backward(model, x, lambda rows: scale * whole_loss(rows), chunk_size=8)
    assert scale.grad.item() == pytest.approx(loss.item())


def test_autocast(x):
    model, x = network().float(), x.float()
    with torch.autocast("cpu"):
        loss = sparse_loss(model(x))
    loss.backward()
    expected = gradient(model)
    model.zero_grad()
    with torch.autocast("cpu"):
        cached_backward(model, x, sparse_loss, chunk_size=8)
    assert (gradient(model) - expected).norm() < 0.05 * expected.norm()


def test_randomness_that_cannot_be_replayed_is_an_error(x):
    model, random = network(), np.random.default_rng(0)
    model.register_forward_hook(lambda _, __, y: y + random.normal())
    with pytest.raises(RuntimeError, match="other embeddings the second time"):
        cached_backward(model, x, whole_loss, chunk_size=8)


def _one_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    # The ranks back-propagate different numbers of chunks, and at times one has no gradient.
    losses = [whole_loss, sparse_loss, lambda rows: 0 * rows.sum()]
    for middle in ("plain", "batch norm"):
        torch.manual_seed(0)
        model, inputs = network(middle), torch.randn(2, 40, 5).double()
        twin, parallel = copy.deepcopy(model), nn.parallel.DistributedDataParallel(model)
        for step in range(3):
            per_sample_grad_norms(parallel, inputs[rank], whole_loss)
            cached_backward(parallel, inputs[rank], losses[(step + rank) % 3], chunk_size=8)
            for other in range(2):
                rows = torch.cat([twin(chunk) for chunk in inputs[other].split(8)])
                (losses[(step + other) % 3](rows) / 2).backward()
            torch.testing.assert_close(gradient(model), gradient(twin))
    dist.destroy_process_group()


def test_distributed_ranks_get_the_mean_gradient(tmp_path, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)  # the ranks import this file
    torch.multiprocessing.spawn(_one_rank, (tmp_path / "store",), nprocs=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chunk_size": 0}, "chunk_size must be at least 1"),
        ({"keep": 0}, "keep must be above 0 and at most 1"),
        ({"keep": 25}, "keep must be above 0 and at most 1"),
        ({"draw": "best"}, "choose from 'importance', 'uniform'"),
        ({"labels": LABELS[1:]}, "labels has 39 rows but inputs has 40"),
        ({"loss_fn": torch.sin}, "one element"),
        ({"model": nn.Sequential(network(), nn.Flatten(0))}, r"shape \(32,\) for 8 rows"),
    ],
)
def test_bad_argument_is_named(x, changes, message):
    arguments = {"model": network(), "inputs": x, "loss_fn": whole_loss, "chunk_size": 8}
    with pytest.raises(ValueError, match=message):
        cached_backward(**arguments | changes)


class OwnAutocast(nn.Sequential):
    """Like a matrix library, it takes another path, and so rounds otherwise, for one size."""

    def forward(self, x):
        with torch.autocast("cpu", enabled=len(x) == 6):
            return super().forward(x).float()


def test_regrouped_rows_may_round_otherwise(x):
    model, x = OwnAutocast(*network().float()), x.float()
    twin = copy.deepcopy(model)
    cached_backward(model, x, sparse_loss, chunk_size=10)  # its 16 rows come back as 10 and 6
    sparse_loss(twin(x)).backward()
    assert (gradient(model) - gradient(twin)).norm() < 0.05 * gradient(twin).norm()


def test_no_chunks_output_is_kept_to_split_the_heap():
    model, outputs, alive = nn.Linear(3, 2), [], []

    def count(module, inputs, output):
        alive.append(sum(earlier() is not None for earlier in outputs))
        outputs.append(weakref.ref(output))

    model.register_forward_hook(count)
    cached_backward(model, torch.randn(40, 3), lambda e: e.square().sum(), chunk_size=2)
    assert len(alive) >= 40 and max(alive) <= 1
