"""Per-sample norms of models whose rows cannot be followed, and are confirmed by shuffling."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastmine import per_sample_grad_norms

from .networks import Wired, length, loss, randomised, scripted, trainable

hidden = scripted("x.sin()")


def routed(x):
    output, experts = torch.zeros_like(x), x[:, 0, :2].argmax(1)
    for expert in range(2):
        (rows,) = torch.where(experts == expert)
        output.index_add_(0, rows, (expert + 1) * x[rows])
    return output


def pooled_by_segments(x):
    segments = torch.arange(len(x)).repeat_interleave(x.shape[1])
    return x.new_zeros(len(x), 4).index_add(0, segments, x.flatten(0, 1))


def convolved_with_itself(x):
    kernels = x[..., :1].reshape(-1, 1, 1)
    return F.conv1d(x.reshape(1, -1, 4), kernels, groups=len(kernels)).view_as(x)


def whitened(x):
    rows = x.flatten(0, 1)
    return x @ (rows.T @ rows + torch.eye(4)).inverse()


# On x of (samples, steps, 4).
OF_ONE_SAMPLE = {
    "experts": routed,
    "segments": pooled_by_segments,
    "a kernel for each sample": convolved_with_itself,
    "a factorisation": lambda x: torch.linalg.cholesky(x.mT @ x + torch.eye(4)),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x[x > 0].sin()),
    "samples as channels": lambda x: F.instance_norm(x.reshape(1, -1, 4)).view_as(x),
    "dropout": lambda x: hidden(F.dropout(x)),
    "dropout, sequence first": lambda x: hidden(F.dropout(x.transpose(0, 1)).transpose(0, 1)),
    "attention dropout": lambda x: hidden(F.scaled_dot_product_attention(x, x, x, None, 0.3)),
    "the same by name": lambda x: hidden(F.scaled_dot_product_attention(x, x, x, dropout_p=0.3)),
    "stochastic depth": lambda x: hidden(x + x * x.new_empty(len(x), 1, 1).bernoulli_(0.5)),
    "noise": lambda x: hidden(torch.distributions.Normal(x, 1).rsample() + torch.randn(4)),
    "a latent": lambda x: torch.randn(len(x), 4, dtype=x.dtype),
    "a time step": lambda x: torch.eye(4).to(x)[torch.randint(4, (len(x),))],
}
OF_THE_BATCH = {
    "centring": lambda x: hidden(x - x.mean(0)),
    "a repeated deviation": lambda x: x + x.std(0, keepdim=True).repeat(len(x), 1, 1),
    "whitening": whitened,
    "softmax": lambda x: x.softmax(0),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[:, 0]] * 3),
}


def around(change):
    wiring = lambda m, x: m.b(change(m.a(x).tanh()))  # noqa: E731
    return randomised(Wired(wiring, a=nn.Linear(4, 4), b=nn.Linear(4, 2)))


def with_copies_of_the_weights(model, change, x):
    """The definition of a share: each sample has weights of its own."""
    copies = [[w.detach().clone().requires_grad_() for w in trainable(model)] for _ in x]

    def layer(rows, part):
        return torch.stack(
            [F.linear(row, *own[part]) for row, own in zip(rows, copies, strict=True)]
        )

    total = loss(layer(change(layer(x, slice(2)).tanh()), slice(2, 4)))
    grads = (
        torch.autograd.grad(total, own, retain_graph=True, allow_unused=True) for own in copies
    )
    return torch.stack(list(map(length, grads)))


def check(change, samples, steps):
    model, x = around(change), torch.randn(samples, steps, 4).double()
    torch.manual_seed(1)
    found = per_sample_grad_norms(model, x, loss)
    torch.manual_seed(1)
    torch.testing.assert_close(found, with_copies_of_the_weights(model, change, x))


@pytest.mark.parametrize(("samples", "steps"), [(2, 2), (3, 3), (4, 4), (6, 3)])
@pytest.mark.parametrize("name", OF_ONE_SAMPLE)
def test_rows_that_stay_apart_are_confirmed(name, samples, steps):
    check(OF_ONE_SAMPLE[name], samples, steps)


@pytest.mark.parametrize(("samples", "steps"), [(3, 3), (4, 4), (6, 3)])
@pytest.mark.parametrize("name", OF_THE_BATCH)
def test_samples_may_interact_if_their_order_does_not_matter(name, samples, steps):
    check(OF_THE_BATCH[name], samples, steps)


def test_model_may_be_tied_to_its_batch_size():
    check(lambda x: hidden(x).view(5, 3, 4), 5, 3)


@pytest.mark.parametrize("samples", [4, 6])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: 0.7 * x + 0.3 * x[torch.randperm(len(x))],
        lambda x: 0.7 * x + 0.3 * x[torch.rand(len(x)).argsort()],
        lambda x: 0.7 * x + 0.3 * x[torch.randint(len(x), (len(x),))],
        lambda x: hidden(F.dropout(x.roll(1, 0)) + torch.randn_like(x)),
        lambda x: hidden(x.transpose(0, 1) - x.mean()),
        lambda x: torch.rand(len(x), len(x)).to(x) @ x[:, 0],
    ],
)
def test_chance_and_statistics_hide_no_moved_row(change, samples):
    with pytest.raises(ValueError, match=r"layer 'b'.*samples"):
        per_sample_grad_norms(around(change), torch.randn(samples, samples, 4).double(), loss)


def test_random_table_as_long_as_the_batch_is_not_taken_for_it():
    model = Wired(lambda m, x: x @ m.a(torch.randn(4, 3)).T, a=nn.Linear(3, 3))
    with pytest.raises(ValueError, match="does not follow the samples"):
        per_sample_grad_norms(model, torch.randn(4, 3), loss)


def test_checking_a_guess_does_not_change_the_inputs_again():
    model, x = (
        Wired(lambda m, x: m.b(hidden(m.a(x.mul_(2)))), a=nn.Linear(4, 4), b=nn.Linear(4, 2)),
        torch.randn(3, 4),
    )
    expected = 2 * x
    per_sample_grad_norms(model, x, loss)
    torch.testing.assert_close(x, expected)


def test_checking_a_guess_leaves_no_trace():
    tower = nn.Sequential(nn.Linear(5, 6), nn.Dropout(), nn.BatchNorm1d(6))
    model = Wired(lambda m, x: m.b(scripted("x.sin()")(m.a(x))), a=tower, b=nn.Linear(6, 2))
    x = torch.randn(4, 5)
    torch.manual_seed(0)
    per_sample_grad_norms(model, x, loss)
    next_number = torch.rand(())
    assert tower[2].running_mean.eq(0).all()
    assert all(layer.training for layer in model.modules())
    torch.manual_seed(0)
    model(x)
    assert torch.rand(()) == next_number
