"""Per-sample norms of models that move the samples' rows, or mix them."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastmine import per_sample_grad_norms

from .networks import Wired, length, loss, one_at_a_time, randomised, scripted, trainable

SAMPLES = [2, 5, 6]  # the rows have 5 features


def swap(x):
    """An order that exchanges the last two rows, and so is its own inverse."""
    order = torch.arange(len(x))
    return torch.cat([order[:-2], order[-2:].flip(0)])


def swapping(x):
    return torch.eye(len(x), dtype=x.dtype)[swap(x)]


def assigned(x):
    moved = torch.zeros_like(x)
    moved[swap(x)] = x
    return moved


def in_place(x):
    x = x.clone()
    alias = x.view(x.shape)
    x[-2:].copy_(x[-2:].flip(0))
    return x, alias


def alias_of_filled(x):
    buffer = torch.zeros(x.shape, dtype=x.dtype)
    alias = buffer.view(x.shape)
    buffer.add_(x.detach().flip(0))
    return alias


def with_data_replaced(x):
    x = x.clone()
    x.data = x.data[swap(x)]
    return x


def written_by_numpy(x):
    x = x.clone()
    array = x.detach().numpy()
    array[:] = array[::-1].copy()
    return x


def logged(x):
    x = x.flip(0)
    print(x.tolist(), x.max().item(), x.detach().numpy())
    return x.mul_(2.0) + torch.tensor([0.5] * 5)


class Swapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy()[swap(x).numpy()])

    @staticmethod
    def backward(ctx, grad):
        return grad[swap(grad)]


@torch.library.custom_op("fastmine_tests::reversed_along", mutates_args=())
def reversed_along(x: torch.Tensor, axis: int) -> torch.Tensor:
    return x.flip(axis)


reversed_along.register_autograd(lambda _, grad: (grad.flip(0), None))


# Each is its own inverse.
MOVES = {
    "indexing": lambda x: x[swap(x)],
    "a list": lambda x: x[swap(x).tolist()],
    "an array": lambda x: x[swap(x).numpy()],
    "flip": lambda x: x.flip(0),
    "index_select": lambda x: torch.index_select(x, 0, swap(x)),
    "gather": lambda x: x.gather(0, swap(x)[:, None].expand_as(x)),
    "slices": lambda x: torch.cat([x[-1:], x[1:-1], x[:1]]) if len(x) > 1 else x,
    "stack": lambda x: torch.stack([2 * row for row in x][::-1]),
    "assignment": assigned,
    "transposed": lambda x: x.T.flip(1).T,
    "flattened": lambda x: x.flatten().flip(0).view_as(x),
    "an operator": lambda x: torch.ops.aten.flip(x, [0]),
    "scatter": lambda x: torch.zeros(x.shape).to(x).scatter(0, swap(x)[:, None].expand_as(x), x),
    "masked_scatter": lambda x: torch.zeros_like(x).masked_scatter(x == x, x.flip(0)),
    "a loss": lambda x: F.mse_loss(x, 2 * x, reduction="none").flip(0),
    "logged": logged,
    "in place": lambda x: in_place(x)[0],
    "an alias": lambda x: in_place(x)[1],
    "TorchScript": scripted("x.flip([0])"),
}
MIXTURES = {
    "a permutation matrix": lambda x: swapping(x) @ x,
    "one from the right": lambda x: (x.T @ swapping(x)).T,
    "linear": lambda x: F.linear(x.T, swapping(x)).T,
    "einsum": lambda x: torch.einsum("ij,jk->ik", swapping(x), x),
    "addmm": lambda x: torch.addmm(x, swapping(x), x),
    "sparse": lambda x: torch.sparse.mm(swapping(x).to_sparse(), x),
    "a sum of products": lambda x: (swapping(x)[:, :, None] * x).sum(1),
    "one beside the rows": lambda x: x + (swapping(x)[:, :, None] * x).sum(1),
    "residual": lambda x: x + (x.T @ swapping(x)).T,
    "mixup": lambda x: 0.9 * x + 0.1 * x[swap(x)],
    "where": lambda x: torch.where(x > x.mean(1, True), x, x.roll(1, 0)),
    "half the columns": lambda x: torch.cat([x[:, :2], x[:, 2:].flip(0)], 1),
    "another row": lambda x: x - x[0],
    "cumsum": lambda x: x.cumsum(0),
    "sort": lambda x: x.sort(0).values,
    "fft": lambda x: torch.fft.fft(x, dim=0).real,
    "pad": lambda x: F.pad(x, (0, 0, 1, -1)),
    "pool": lambda x: F.avg_pool1d(x.T, 3, 1, 1).T,
    "reshape": lambda x: x.T.reshape(x.shape),
    "index_add_": lambda x: x.clone().index_add_(0, swap(x), x),
    "an alias of a constant": lambda x: x + alias_of_filled(x),
    "scattered": lambda x: x.masked_scatter(x == x, x.T),
    "softmax": lambda x: x.softmax(0),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "distances": lambda x: torch.cdist(x, x) @ x,
    "a mixture gathered": lambda x: (swapping(x) @ x).gather(1, x.argsort(1)),
    "NumPy": lambda x: x + torch.from_numpy(x.detach().numpy()[::-1].copy()),
    "a mixture in NumPy": lambda x: x + torch.from_numpy((swapping(x) @ x).detach().numpy()),
    "a write by NumPy": written_by_numpy,
    "tolist": lambda x: x + x.new_tensor(x.tolist()[::-1]),
    "integers": lambda x: x + torch.tensor(x.argsort(1).tolist()[::-1]),
    "item": lambda x: x + torch.stack([torch.full([5], row[0].item()) for row in x.flip(0)]),
    "float": lambda x: torch.stack([x[i] + float(x[i - 1, 0].detach()) for i in range(len(x))]),
    "a list of tensors": lambda x: x + torch.tensor([[row[0]] for row in x.detach().flip(0)]),
    "an extension": lambda x: reversed_along(x, 0),
    "a function of its own": Swapped.apply,
}


def around(change, *, early=False):
    def wiring(m, x):
        return change(m.b(change(x if early else m.a(x).tanh())))

    return randomised(Wired(wiring, a=nn.Linear(5, 5), b=nn.Linear(5, 5)))


@pytest.mark.parametrize("samples", SAMPLES)
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("move", MOVES)
def test_moved_row_still_counts_for_its_sample(move, early, samples):
    model, x = around(MOVES[move], early=early), torch.randn(samples, 5).double()
    torch.testing.assert_close(per_sample_grad_norms(model, x, loss), one_at_a_time(model, [x]))


@pytest.mark.parametrize("samples", SAMPLES)
@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("mixture", MIXTURES)
def test_layer_that_is_given_a_mixture_is_named(mixture, early, samples):
    model = around(MIXTURES[mixture], early=early)
    with pytest.raises(ValueError, match=r"layer 'b'.*sample"):
        per_sample_grad_norms(model, torch.randn(samples, 5).double(), loss)


def test_error_names_the_function_that_mixed():
    with pytest.raises(ValueError, match=r"through mm \(.*test_norms_rows.py, line \d+\). Move"):
        per_sample_grad_norms(around(lambda x: swapping(x) @ x), torch.randn(4, 5).double(), loss)


def test_rows_that_are_not_moved_back_keep_their_samples():
    layer, x = nn.Linear(5, 2), torch.randn(4, 5)
    for move in (lambda x: x[swap(x)], with_data_replaced):
        found = per_sample_grad_norms(Wired(lambda m, x, f=move: m.a(f(x)), a=layer), x, loss)
        torch.testing.assert_close(found, one_at_a_time(layer, [x]))


def filled_step_by_step(m, x):
    steps = x.new_zeros(x.shape)
    for time in range(x.shape[1]):
        steps[:, time] += m.a(x[:, time])
    return m.norm(steps)


def filled_sample_by_sample(m, x):
    means = torch.zeros(len(x), 4, dtype=x.dtype)
    for number, row in enumerate(m.norm(x)):
        means[number] = row.mean(0)
    return m.a(means)


def sorted_by_size(m, x):
    order = x.sum((1, 2)).argsort()
    return m.a(m.norm(x)[order])[order.argsort()]


def routed(m, x):
    tokens = x.flatten(0, 1)
    output, experts = torch.zeros_like(tokens), tokens[:, :2].argmax(1)
    for number, expert in enumerate([m.a, m.norm]):
        (rows,) = torch.where(experts == number)
        output.index_add_(0, rows, expert(tokens[rows]))
    return m.a(output)


def pooled_by_segments(m, x):
    segments = torch.arange(len(x)).repeat_interleave(x.shape[1])
    return m.a(x.new_zeros(len(x), 4).index_add(0, segments, m.norm(x).flatten(0, 1)))


def positions(x):
    return torch.arange(x.shape[1])


# On x of (samples, steps, 4), where the steps may be as many as the samples.
WIRINGS = {
    "sequence first": lambda m, x: m.norm(m.a(x.transpose(0, 1))).transpose(0, 1),
    "steps as rows": lambda m, x: m.a(m.norm(x).view(-1, 4)).view(x.shape),
    "steps as rows, sequence first": lambda m, x: m.a(x.transpose(0, 1).reshape(-1, 4)),
    "steps as images": lambda m, x: m.conv(x.reshape(-1, 1, 2, 2)),
    "two views joined": lambda m, x: m.norm(torch.sub(*m.a(torch.cat([x, x.cos()])).chunk(2))),
    "repeated": lambda m, x: m.a(x.repeat_interleave(2, 0)),
    "chosen steps": lambda m, x: m.norm(m.a(x[x[..., 0] > x[..., 0].amin(1, True)])),
    "chosen tokens": lambda m, x: m.table((x[..., 0] > 0).long()[x[..., 1] >= x[:, :1, 1]]),
    "last step": lambda m, x: m.a(m.norm(x)[torch.arange(len(x)), x[..., 0].argmax(1)]),
    "sorted": sorted_by_size,
    "step by step": filled_step_by_step,
    "sample by sample": filled_sample_by_sample,
    "products within a sample": lambda m, x: m.norm((m.a(x) @ x.mT).softmax(2) @ x),
    "einsum within a sample": lambda m, x: m.a(torch.einsum("btd,bte->bde", m.norm(x), x)),
    "a constant for each sample": lambda m, x: m.a(torch.bmm(x, torch.ones(len(x), 4, 4).to(x))),
    "along the steps": lambda m, x: m.a(F.pad(x.cumsum(1).sort(1).values, (0, 0, 1, 0)).mean(1)),
    "no steps at all": lambda m, x: torch.cat([m.norm(x).flatten(0, 1), m.a(x[x[..., 0] > 99])]),
    "a size that counts the samples": lambda m, x: m.a(
        F.affine_grid(m.norm(x)[:, :2, :3], (len(x), 1, 2, 2), True).flatten(2)
    ),
    "a random function": lambda m, x: m.a(x + 0 * F.gumbel_softmax(x)),
    "experts": routed,
    "torch's own layer norm": lambda m, x: m.a(torch.layer_norm(x, [4])),
    "segments": pooled_by_segments,
    "one sample at a time": lambda m, x: torch.stack([m.scale * m.a(row) for row in x]),
    "a factorisation": lambda m, x: m.a(torch.linalg.cholesky(x.mT @ x + torch.eye(4))),
    "distances to a codebook": lambda m, x: m.a(torch.cdist(m.norm(x), torch.eye(4).to(x))),
    "one-hot": lambda m, x: m.a(torch.zeros_like(x).scatter(2, x.argmax(2, True), 1.0)),
    "padded and flattened": lambda m, x: m.a(F.pad(x, (0, 0, 1, 1)).flatten(0, 1)),
    "transposed in place": lambda m, x: m.a(x.clone().transpose_(0, 1).unsqueeze_(0)),
    "as_strided": lambda m, x: m.a(x.as_strided((x.shape[1], len(x), 4), (4, x.stride(0), 1))),
    "inference mode": lambda m, x: m.a(torch.inference_mode()(F.normalize)(x, dim=2).clone()),
    "expand_as, sequence first": lambda m, x: (h := m.a(x.transpose(0, 1))) * m.scale.expand_as(h),
    "a copy of an expansion": lambda m, x: x * m.scale.expand_as(x).contiguous(),
    "an expansion changed in place": lambda m, x: x * m.scale.expand_as(x).contiguous().mul_(2),
    "a layer on an expansion": lambda m, x: m.a(m.scale.expand(len(x), 2, 4)) @ x.mT,
    "a layer on zeros": lambda m, x: m.norm(x + m.a(torch.zeros_like(x))),
    "repeated positions, sequence first": lambda m, x: (
        x.transpose(0, 1) + m.table(positions(x)[:, None].repeat(1, len(x)))
    ),
    "a class token, sequence first": lambda m, x: m.a(
        torch.cat([m.scale.expand(1, len(x), 4), x.transpose(0, 1)])
    ),
    "a complex filter": lambda m, x: m.a(
        torch.fft.irfft(torch.fft.rfft(x) * torch.view_as_complex(m.table.weight[:3, :2]), 4)
    ),
    "a complex number": lambda m, x: (x * torch.view_as_complex(m.scale[:2])).abs(),
    "a complex parameter": lambda m, x: torch.view_as_real(torch.fft.fft(m.a(x)) * m.filter),
    "through TorchScript": lambda m, x: m.norm(scripted("x.sin()")(m.a(x))),
    "looked up": lambda m, x: m.a(torch.eye(4).to(x)[x.argmax(2)]),
    "positions": lambda m, x: m.a(x + m.table(positions(x))),
    "positions with an axis": lambda m, x: m.a(x + m.table(positions(x)[None])),
    "relative positions": lambda m, x: m.a(
        x[:, None] * m.table((positions(x) - positions(x)[:, None]).abs())
    ),
    "a layer on constants": lambda m, x: x * m.a(torch.eye(x.shape[1], 4).to(x)).tanh(),
    "a scale": lambda m, x: m.a(m.scale * x) / m.temperature,
    "a slice of a table": lambda m, x: m.a(x.clone().add_(m.table.weight[: x.shape[1]])),
    "a scale, sequence first": lambda m, x: m.scale.exp() * m.a(x.transpose(0, 1)),
    "a scale on chosen steps": lambda m, x: m.scale + m.scale.exp() * x[x[..., 0] >= x[:, :1, 0]],
    "a class token": lambda m, x: m.a(torch.cat([m.scale.expand(len(x), 1, -1), x], 1)),
    "repeated tokens": lambda m, x: m.a(torch.cat([m.scale.repeat(len(x), 7, 1), x], 1)),
}


@pytest.mark.parametrize(("samples", "steps"), [(1, 3), (2, 2), (4, 4), (5, 3)])
@pytest.mark.parametrize("wiring", WIRINGS)
def test_norms_follow_the_rows(wiring, samples, steps):
    model = Wired(
        WIRINGS[wiring],
        a=nn.Linear(4, 4),
        norm=nn.LayerNorm(4),
        conv=nn.Conv2d(1, 2, 2),
        table=nn.Embedding(6, 4),
        scale=nn.Parameter(torch.ones(4)),
        temperature=nn.Parameter(torch.tensor(0.7)),
        filter=nn.Parameter(torch.randn(4, dtype=torch.complex128)),
    )
    x = torch.randn(samples, steps, 4).double()
    expected = one_at_a_time(randomised(model), [x])
    torch.testing.assert_close(per_sample_grad_norms(model, x, loss), expected)


def test_list_of_tensors_is_followed():
    model = Wired(lambda m, rows: m.a(nn.utils.rnn.pad_sequence(rows)), a=nn.Linear(4, 2, False))
    rows = [torch.randn(steps, 4) for steps in (3, 1, 2)]
    torch.testing.assert_close(
        per_sample_grad_norms(model, rows, loss), one_at_a_time(model, [rows])
    )


@pytest.mark.parametrize("convert", [torch.from_numpy, torch.tensor])
def test_array_is_followed_if_the_model_converts_it_whole(convert):
    layer, x = nn.Linear(4, 2), torch.randn(4, 4)
    found = per_sample_grad_norms(Wired(lambda m, x: m.a(convert(x)), a=layer), x.numpy(), loss)
    torch.testing.assert_close(found, one_at_a_time(layer, [x]))
    with pytest.raises(ValueError, match="through NumPy"):
        per_sample_grad_norms(Wired(lambda m, x: m.a(convert(x.T)), a=layer), x.numpy(), loss)


def test_table_with_a_row_for_each_sample_counts_each_row_for_its_sample():
    model = Wired(lambda m, x: x.flip(0) * m.table, table=nn.Parameter(torch.randn(4, 4)))
    x = torch.randn(4, 4)
    (grad,) = torch.autograd.grad(loss(model(x)), model.table)
    torch.testing.assert_close(per_sample_grad_norms(model, x, loss), grad.norm(dim=1).flip(0))


def whitened(x):
    rows = x.flatten(0, 1)
    return x @ (rows.T @ rows + torch.eye(4)).inverse()


@pytest.mark.parametrize(
    "change",
    [
        whitened,
        lambda x: x - x.mean(0),
        lambda x: torch.cat([x, x.std(0, keepdim=True).expand_as(x)], 1),
    ],
)
def test_share_under_a_statistic_of_the_batch_is_that_of_the_samples_own_weights(change):
    model = Wired(lambda m, x: m.b(change(m.a(x).tanh())), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    model, x = model.double(), torch.randn(4, 4, 4).double()
    copies = [copy.deepcopy(model) for _ in x]
    hidden = change(torch.stack([own.a(row) for own, row in zip(copies, x, strict=True)]).tanh())
    sum(loss(own.b(row)) for own, row in zip(copies, hidden, strict=True)).backward()
    expected = torch.stack([length(weight.grad for weight in own.parameters()) for own in copies])
    torch.testing.assert_close(per_sample_grad_norms(model, x, loss), expected)


def test_statistic_of_the_batch_acts_as_in_batch_normalisation():
    def by_hand(x):
        return (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt()

    layers, x = {"a": nn.Linear(5, 5, False), "b": nn.Linear(5, 2)}, torch.randn(6, 5).double()
    found, expected = (
        per_sample_grad_norms(Wired(lambda m, x, f=f: m.b(f(m.a(x))), **layers).double(), x, loss)
        for f in (by_hand, lambda x: F.batch_norm(x, None, None, training=True))
    )
    torch.testing.assert_close(found, expected)


def test_mixing_after_the_last_layer_is_part_of_the_loss():
    layer, x = nn.Linear(5, 3), torch.randn(4, 5)
    found = per_sample_grad_norms(Wired(lambda m, x: (y := m.a(x)) @ y.T, a=layer), x, loss)
    torch.testing.assert_close(found, per_sample_grad_norms(layer, x, lambda y: loss(y @ y.T)))


def written_over(x, axis, order):
    y = x.clone()
    y[(slice(None),) * axis + (order,)] = x.sin()
    return y


def added_through_a_view(x, axis, order):
    y = x.clone()
    y.select(axis, 0).add_(x.select(axis, 1))
    return y


# Each keeps the shape of a cube, so that no length tells the samples' axis from the others.
ON_A_CUBE = [
    lambda x, axis, order: x.movedim(axis, 0),
    lambda x, axis, order: x.transpose(axis, 2).reshape(-1).view(x.shape),
    lambda x, axis, order: x.index_select(axis, order),
    lambda x, axis, order: x.roll(1, axis),
    lambda x, axis, order: x.flatten(1).roll(axis).view_as(x),
    lambda x, axis, order: torch.cat(x.split(1, axis)[::-1], axis),
    lambda x, axis, order: torch.stack(x.unbind(axis), int(order[0]) % 3),
    lambda x, axis, order: x.narrow(axis, 1, 1).expand_as(x),
    lambda x, axis, order: x * x.select(axis, 0),
    lambda x, axis, order: x + x.transpose(axis, 1),
    lambda x, axis, order: x.cumsum(axis),
    lambda x, axis, order: x @ torch.ones(x.shape[1:]).triu().to(x),
    lambda x, axis, order: x @ x.mT,
    lambda x, axis, order: torch.tensordot(x, torch.eye(len(x)).to(x)[order], ([axis], [0])),
    lambda x, axis, order: F.scaled_dot_product_attention(x, x, x),
    lambda x, axis, order: x.gather(axis, order.expand_as(x)),
    lambda x, axis, order: torch.zeros_like(x).index_add(axis, order, x),
    lambda x, axis, order: F.pad(x.movedim(axis, 2), (1, -1), "circular"),
    lambda x, axis, order: x.repeat(2, 2, 2)[1 : len(x) + 1, : len(x), -len(x) :],
    lambda x, axis, order: x.softmax(axis),
    lambda x, axis, order: F.avg_pool1d(x.movedim(axis, 2), 3, 1, 1),
    written_over,
    added_through_a_view,
]


def test_drawn_wirings_are_right_or_refused():
    assert sum(map(is_handled_rightly, range(400))) > 130


def is_handled_rightly(seed):
    draw = random.Random(seed)
    side = draw.choice([2, 3, 4, 5])
    steps = [
        (step, draw.randrange(3), torch.tensor(draw.sample(range(side), side)))
        for step in draw.choices(ON_A_CUBE, k=draw.randint(1, 3))
    ]

    def rearranged(x):
        for step, *arguments in steps:
            x = step(x, *arguments)
        return x

    layer, x = nn.Linear(side, 2).double(), torch.randn(side, side, side).double()
    slopes = torch.autograd.functional.jacobian(rearranged, x, vectorize=True)
    depends = slopes.ne(0).flatten(4).any(4).any(2)  # for each row of the layer's input, and sample
    try:
        found = per_sample_grad_norms(Wired(lambda m, x: m.a(rearranged(x)), a=layer), x, loss)
    except ValueError:
        return False
    assert depends.sum(2).eq(1).all()
    shares = (loss(layer(rearranged(x))[owned]) for owned in depends.unbind(2))
    expected = [length(torch.autograd.grad(share, trainable(layer))) for share in shares]
    torch.testing.assert_close(found, torch.stack(expected))
    return True
