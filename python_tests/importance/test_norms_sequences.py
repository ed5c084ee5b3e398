"""Per-sample norms of attention and recurrent layers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from fastmine import per_sample_grad_norms

from .networks import Wired, loss, one_at_a_time, randomised

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:LSTM with proj")
WIDTH = 8


def flat(*outputs):
    return torch.cat([output.flatten() for output in outputs])


def causal(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)


def attending(wiring, **options):
    return Wired(wiring, a=nn.MultiheadAttention(WIDTH, 2, batch_first=True, **options))


def encoder(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 12, 0, **options), 2)


def recurrent(layer):
    def wiring(m, x, padding):
        output, state = m.a(x if layer.batch_first else x.transpose(0, 1))
        return flat(m.b(output), *map(m.b, state[:1]), *state)

    width = layer.proj_size or layer.hidden_size
    head = nn.Sequential(Wired(lambda _, x: x[..., -width:]), nn.Linear(width, 2))
    return Wired(wiring, a=layer, b=head)


def packed(m, x, padding):
    lengths = (~padding).sum(1)
    data, state = m.a(pack_padded_sequence(m.first(x), lengths, True, enforce_sorted=False))
    output, _ = pad_packed_sequence(data, True, -1.0, x.shape[1])
    return flat(m.b(output), m.b(state[0].transpose(0, 1).flatten(1)))


def stepped(m, x, padding):
    state = None
    for step in x.unbind(1):
        state = m.a(step, state)
    return state if isinstance(state, torch.Tensor) else flat(*state)


def started(m, x, padding):
    return m.a(x, m.start.expand(-1, len(x), -1))[0]


MODELS = {
    "self-attention": lambda: attending(lambda m, x, _: flat(*m.a(x, x, x))),
    "masks": lambda: attending(
        lambda m, x, pad: flat(*m.a(x, x, x, pad, True, causal(x), False)), bias=False
    ),
    "a mask for each head": lambda: attending(
        lambda m, x, _: m.a(x, x, x, None, False, (x @ x.mT).repeat_interleave(2, 0))[0]
    ),
    "cross-attention": lambda: attending(lambda m, x, pad: m.a(x[:, :2].sin(), x, x, pad)[0]),
    "learned queries": lambda: Wired(
        lambda m, x, _: m.a(m.queries.expand(len(x), -1, -1), x, x)[0],
        a=nn.MultiheadAttention(WIDTH, 2, batch_first=True),
        queries=nn.Parameter(torch.randn(4, WIDTH)),
    ),
    "three sources": lambda: attending(lambda m, x, _: m.a(x, x.sin(), x.cos())[0]),
    "other widths": lambda: attending(
        lambda m, x, _: m.a(x, x[..., :3], x[..., 3:])[0], kdim=3, vdim=5
    ),
    "encoder": lambda: Wired(
        lambda m, x, pad: m.a(x, src_key_padding_mask=pad), a=encoder(batch_first=True)
    ),
    "encoder, sequence first and causal": lambda: Wired(
        lambda m, x, _: m.a(x.transpose(0, 1), causal(x), is_causal=True),
        a=encoder(norm_first=True, activation="gelu"),
    ),
    "encoder, evaluating": lambda: Wired(
        lambda m, x, _: m.a(x), a=encoder(batch_first=True)
    ).eval(),
    "encoder and decoder": lambda: Wired(
        lambda m, x, _: m.a(x, x[:, :2]), a=nn.Transformer(WIDTH, 2, 1, 1, 12, 0, batch_first=True)
    ),
    "LSTM": lambda: recurrent(nn.LSTM(WIDTH, 5, 2, batch_first=True, bidirectional=True)),
    "LSTM, projected": lambda: recurrent(nn.LSTM(WIDTH, 5, 2, bias=False, proj_size=3)),
    "GRU": lambda: recurrent(nn.GRU(WIDTH, 5, 2, bidirectional=True)),
    "RNN": lambda: recurrent(nn.RNN(WIDTH, 5, batch_first=True)),
    "RNN, relu": lambda: recurrent(nn.RNN(WIDTH, 5, nonlinearity="relu", bias=False)),
    "packed": lambda: Wired(
        packed,
        first=nn.Linear(WIDTH, 4),
        a=nn.LSTM(4, 3, bidirectional=True),
        b=nn.Linear(6, 2),
    ),
    "LSTM cell": lambda: Wired(stepped, a=nn.LSTMCell(WIDTH, 3)),
    "GRU cell": lambda: Wired(stepped, a=nn.GRUCell(WIDTH, 3, bias=False)),
    "a learned first state": lambda: Wired(
        started, a=nn.GRU(WIDTH, 7, batch_first=True), start=nn.Parameter(torch.randn(1, 1, 7))
    ),
}


def batch(samples, steps):
    lengths = torch.tensor([2, steps, 1, 3, 3][:samples])
    return torch.randn(samples, steps, WIDTH).double(), torch.arange(steps) >= lengths[:, None]


@pytest.mark.parametrize(("samples", "steps"), [(2, 3), (4, 4), (5, 6)])
@pytest.mark.parametrize("name", MODELS)
def test_norms_equal_autograd(name, samples, steps):
    model, inputs = randomised(MODELS[name]()), batch(samples, steps)
    found = per_sample_grad_norms(model, inputs, loss)
    torch.testing.assert_close(found, one_at_a_time(model, inputs), rtol=1e-9, atol=0)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.TransformerEncoderLayer(32, 2, 48, 0, batch_first=True),
        lambda: Wired(lambda m, x: m.a(x)[0], a=nn.LSTM(32, 17, batch_first=True)),
    ],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_float32_matches_float64(layer, autocast):
    model, x = layer(), torch.randn(3, 19, 32)
    expected = one_at_a_time(copy.deepcopy(model).double(), [x.double()])
    with torch.autocast("cpu", enabled=autocast):
        found = per_sample_grad_norms(model, x, loss)
    torch.testing.assert_close(found, expected.float(), rtol=0.05 if autocast else 1e-4, atol=0)


@pytest.mark.parametrize("layer", [nn.MultiheadAttention, nn.GRU])
def test_dropout_inside_a_layer_is_applied_only_in_training(layer):
    def wiring(m, x):
        return m.a(x)[0] if layer is nn.GRU else m.a(x, x, x, need_weights=False)[0]

    sizes = (WIDTH, 3, 2) if layer is nn.GRU else (WIDTH, 2)
    model, x = Wired(wiring, a=layer(*sizes, dropout=1.0, batch_first=True)), batch(3, 4)[0]
    for training in (True, False):  # dropping everything leaves nothing to chance
        expected = one_at_a_time(randomised(model).train(training), [x])
        torch.testing.assert_close(per_sample_grad_norms(model, x, loss), expected)


REFUSED = {
    "batch_first": lambda: Wired(lambda m, x: m.a(x), a=encoder()),
    r"GRU.*batch_first": lambda: Wired(lambda m, x: m.a(x)[0], a=nn.GRU(WIDTH, 3)),
    "keys or values of its own": lambda: attending(lambda m, x: m.a(x, x, x)[0], add_bias_kv=True),
    "several samples": lambda: attending(lambda m, x: m.a(x, x.flip(0), x)[0]),
    "inside a checkpoint": lambda: attending(
        lambda m, x: checkpoint(m.a, x, x, x, use_reentrant=False)[0]
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_layer_that_cannot_be_handled_is_named(message):
    with pytest.raises(ValueError, match=message):
        per_sample_grad_norms(REFUSED[message](), torch.randn(4, 4, WIDTH), loss)


@pytest.mark.parametrize("nested", [False, True])
def test_frozen_encoder_that_would_zero_its_padding_is_refused(nested):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=nested).requires_grad_(False)
    model = Wired(
        lambda m, x, pad: m.a(m.encoder(x, None, pad)), encoder=encoder, a=nn.Linear(4, 2)
    )
    inputs = torch.randn(5, 3, 4).double(), torch.arange(3) > torch.arange(5)[:, None]
    if nested:
        with pytest.raises(ValueError, match=r"'encoder'.*enable_nested_tensor=False"):
            per_sample_grad_norms(model.double().eval(), inputs, loss)
    else:
        found = per_sample_grad_norms(model.double().eval(), inputs, loss)
        torch.testing.assert_close(found, one_at_a_time(model, inputs))
