"""A softmax loss after a miner, which is differentiated one strip at a time."""

import weakref

import pytest
import torch
from pytorch_metric_learning import losses as their_losses
from pytorch_metric_learning import miners as their_miners
from torch.utils.checkpoint import checkpoint

from fastmine.compat.pml import losses, miners, strip_sums
from fastmine.compat.pml import strips as strip_sizes

LABELS = torch.arange(24) % 4


@pytest.fixture(autouse=True)
def strips(monkeypatch):
    """A weak reference to each strip's distances. No strip may outlive the next one's start."""
    made, make = [], strip_sums.distance_matrix

    def recorded(*arguments):
        assert all(earlier() is None for earlier in made)
        matrix = make(*arguments)
        made.append(weakref.ref(matrix.untyped_storage()))
        return matrix

    monkeypatch.setattr(strip_sizes, "_STRIP_ENTRIES", 1)
    monkeypatch.setattr(strip_sizes, "_STRIP_ROWS", 5)
    monkeypatch.setattr(strip_sums, "distance_matrix", recorded)
    return made


def random_rows(dtype=torch.float64):
    torch.manual_seed(0)
    return torch.randn(24, 6).to(dtype).requires_grad_()


def mined_loss(rows, name="MultiSimilarityLoss", library=(losses, miners), **options):
    pairs = library[1].MultiSimilarityMiner()(rows, LABELS)
    return getattr(library[0], name)(**options)(rows, LABELS, pairs)


@pytest.mark.parametrize("name", ["MultiSimilarityLoss", "CircleLoss"])
def test_each_strip_is_made_once(strips, name):
    mined_loss(random_rows(), name).backward()
    assert len(strips) == 5


def test_learnt_numbers_get_the_librarys_gradients():
    rows = random_rows()
    numbers = torch.tensor([2.0, 50.0, 0.5], dtype=torch.float64, requires_grad=True)
    options = dict(zip(("alpha", "beta", "base"), numbers, strict=True))
    ours, theirs = (
        torch.autograd.grad(3 * mined_loss(rows, library=library, **options), (rows, numbers))
        for library in ((losses, miners), (their_losses, their_miners))
    )
    torch.testing.assert_close(ours, theirs)


def test_a_callers_checkpoint_runs_only_twice(strips):
    rows = random_rows()
    found = torch.autograd.grad(checkpoint(mined_loss, rows, use_reentrant=False), rows)
    assert len(strips) == 10
    torch.testing.assert_close(found, torch.autograd.grad(mined_loss(rows), rows))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_value_needs_no_gradient(mode):
    rows = random_rows()
    with mode():
        found = mined_loss(rows)
    assert not found.requires_grad and found == mined_loss(rows)


def test_half_precision_is_rounded_after_the_loss_scale():
    half = random_rows(torch.float16)
    full = half.detach().float().requires_grad_()
    for rows in (half, full):
        (1024 * mined_loss(rows)).backward()
    assert half.grad.equal(full.grad.half())


def test_a_second_derivative_is_refused():
    rows = random_rows()
    (gradient,) = torch.autograd.grad(mined_loss(rows), rows, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        gradient.sum().backward()
