import copy
import gc
import itertools
import random
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastmine
from fastmine import cached_backward, triplet_loss

from .networks import Wired

LABELS = torch.arange(40) // 4


class Centre(nn.Module):
    """Mixes rows without being one of torch's batch normalisation layers."""

    def forward(self, x):
        return x - x.mean(0)


class Reverse(nn.Module):
    def forward(self, x):
        return x.flip(0)


class GatedAttention(nn.Module):
    """Attends across the batch, which no output shows while the gate is 0."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.gate * ((x @ x.T).softmax(1) @ x)


class LayerDrop(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.layers, self.draw = nn.ModuleList(nn.Linear(8, 8) for _ in range(2)), draw

    def forward(self, x):
        return x + 1e-5 * self.layers[self.draw() < 0.5](x)


def seed():
    torch.manual_seed(1), random.seed(1), np.random.seed(1)


def next_numbers():
    return torch.rand(()).item(), random.random(), np.random.rand()


MIDDLES = {
    "plain": nn.Identity,
    "dropout": nn.Dropout,
    "batch norm": lambda: nn.BatchNorm1d(8),
    "untracked batch norm": lambda: nn.BatchNorm1d(8, track_running_stats=False).eval(),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "mixing": Centre,
    "reordering": Reverse,
    "gated attention": GatedAttention,
    "Python's random": lambda: LayerDrop(lambda: random.random()),
    "NumPy's random": lambda: LayerDrop(lambda: np.random.rand()),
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


def rows_back_propagated(model):
    sizes = []

    def watch(module, inputs, output):
        output.register_hook(lambda grad: sizes.append(len(grad)))

    model.register_forward_hook(watch)
    return sizes


def chunked_backward(model, x, loss_fn, size):
    loss_fn(torch.cat([model(chunk) for chunk in x.split(size)])).backward()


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
    seed()
    loss_fn(torch.cat([twin(chunk) for chunk in x.split(6)])).backward()
    expected = next_numbers()
    seed()
    cached_backward(model, x, loss_fn, chunk_size=6)
    torch.testing.assert_close(gradient(model), gradient(twin), rtol=1e-10, atol=1e-13)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert next_numbers() == expected


@pytest.mark.parametrize("middle", ["plain", "dropout", "untracked batch norm", "spectral norm"])
def test_keep_that_covers_every_row_with_a_gradient_is_exact(x, middle):
    model = network(middle)
    twin, sizes = copy.deepcopy(model), rows_back_propagated(model)
    seed()
    chunked_backward(twin, x, sparse_loss, 6)
    seed()
    cached_backward(model, x, sparse_loss, chunk_size=6, keep=0.6)
    assert sorted(sizes) == ([4, 6, 6] if middle == "plain" else [4, 6, 6, 6])
    torch.testing.assert_close(gradient(model), gradient(twin), rtol=1e-10, atol=1e-13)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_keep_is_refused_where_rows_change_places(x):
    model = nn.Sequential(nn.Linear(5, 8, bias=False), Reverse()).double()
    with pytest.raises(ValueError, match="pass keep=1"):
        cached_backward(model, x, whole_loss, chunk_size=4, keep=0.25)
    assert model[0].weight.grad is None


@pytest.mark.parametrize("strength", [1, 1e-9])
def test_keep_draws_whole_chunks_where_rows_mix_however_weakly(x, strength):
    model = network("gated attention")
    model[1].gate.data.fill_(strength)
    twin = copy.deepcopy(model)
    chunked_backward(twin, x, sparse_loss, 6)
    cached_backward(model, x, sparse_loss, chunk_size=6, keep=0.6)
    torch.testing.assert_close(gradient(model), gradient(twin), rtol=1e-10, atol=1e-13)


STORES = {
    "overwritten": lambda kept, y: kept.update(value=y),
    "detached": lambda kept, y: kept.update(value=y.detach().mean(0)),
    "every chunk's": lambda kept, y: kept.update(value=torch.cat([kept.get("value", y[:0]), y])),
    "the first chunk's": lambda kept, y: kept.update(value=kept.get("value", y.mean())),
    "added in place": lambda kept, y: kept.update(value=kept.get("value", y.sum()).add_(y.sum())),
}


@pytest.mark.parametrize("on_module", [False, True])
@pytest.mark.parametrize("store", STORES)
def test_loss_that_uses_a_stored_tensor_is_refused(x, store, on_module):
    twin = copy.deepcopy(model := network())
    kept = vars(model) if on_module else {}
    model[0].register_forward_hook(lambda *call: STORES[store](kept, call[2]))
    with pytest.raises(ValueError, match="that the model or a hook stored"):
        cached_backward(model, x, lambda y: whole_loss(y) + kept["value"].sum(), chunk_size=8)
    assert model[0].weight.grad is None and gc.isenabled()

    cached_backward(model, x, whole_loss, chunk_size=8)  # storing it does no harm
    whole_loss(twin(x)).backward()
    torch.testing.assert_close(gradient(model), gradient(twin))


WRITES = {
    "copied": lambda centre, y: centre.copy_(y.detach().mean(0)),
    "averaged through data": lambda centre, y: centre.data.lerp_(y.detach().mean(0), 0.1),
    "given new data": lambda centre, y: setattr(centre, "data", y.detach().mean(0)),
}


@pytest.mark.parametrize("hold", [setattr, nn.Module.register_buffer])
@pytest.mark.parametrize("write", WRITES)
def test_so_is_one_that_the_model_writes_in_place(x, write, hold):
    def wiring(m, x):
        WRITES[write](m.centre, y := m.body(x))
        return y

    model = Wired(wiring, body=network())
    for name in ("centre", "constant"):
        hold(model, name, torch.ones(4, dtype=torch.float64))
    with pytest.raises(ValueError, match="that the model or a hook stored"):
        cached_backward(model, x, lambda y: (y - model.centre).square().sum(), chunk_size=8)
    cached_backward(model, x, lambda y: (y - model.constant).square().sum(), chunk_size=8)


@pytest.mark.parametrize("middle", ["batch norm", "spectral norm"])
def test_loss_may_run_the_model_on_other_rows(x, middle):
    twin = copy.deepcopy(model := network(middle))
    cached_backward(model, x, lambda y: (y @ model(x[:6]).T).sin().sum(), chunk_size=8)
    chunked_backward(twin, x, lambda y: (y @ twin(x[:6]).T).sin().sum(), 8)
    torch.testing.assert_close(gradient(model), gradient(twin))


def test_compiled_loss_beside_a_stored_tensor(x):
    twin, kept = copy.deepcopy(model := network()), []
    model[0].register_forward_hook(lambda *call: kept.append(call[2]))
    loss_fn = torch.compile(lambda y: (y @ y.T).logsumexp(1).sum(), backend="eager", fullgraph=True)
    cached_backward(model, x, loss_fn, chunk_size=8)
    loss_fn(twin(x)).backward()
    torch.testing.assert_close(gradient(model), gradient(twin))


def test_weight_that_is_cached_from_one_run_to_the_next_is_refused(x):
    model = nn.utils.parametrizations.weight_norm(nn.Linear(5, 4).double())
    with nn.utils.parametrize.cached(), pytest.raises(RuntimeError, match="compute it anew"):
        cached_backward(model, x, whole_loss, chunk_size=8)


def test_parameters_are_never_replaced(x):
    model, seen = network(), []
    model.register_forward_hook(lambda *_: seen.extend(model.parameters()))
    cached_backward(model, x, whole_loss, chunk_size=8)
    assert set(map(id, seen)) == set(map(id, model.parameters()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_clamping_hooks_and_weight_decay_give_the_plain_steps(x, reentrant):
    def train(step):
        torch.manual_seed(0)
        body, outside = network(), torch.ones(4, dtype=torch.float64, requires_grad=True)
        model = Wired(
            lambda m, x: checkpoint(m.body, x.requires_grad_(), use_reentrant=reentrant) * outside,
            body=body,
        )
        weights = [*model.parameters(), outside]
        for weight in weights:
            weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        optimizer = torch.optim.SGD(weights, lr=0.5)
        for _ in range(3):  # the gradients pile up
            # A reentrant checkpoint has a backward pass of its own, so it cannot share a weight.
            decayed = weights[-1:] if reentrant else weights
            step(
                model, lambda y, d=decayed: whole_loss(y) + 0.01 * sum(w.square().sum() for w in d)
            )
            optimizer.step()
        return weights

    torch.testing.assert_close(
        train(lambda model, loss_fn: cached_backward(model, x, loss_fn, chunk_size=8)),
        train(lambda model, loss_fn: loss_fn(model(x.clone())).backward()),
    )


@pytest.mark.parametrize("keep", [1.0, 0.9])
def test_hooks_on_parameters_and_inputs_see_the_whole_gradient_once(x, keep):
    twin, calls = copy.deepcopy(model := network()), []
    for net in (model, twin):
        net[0].weight.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    model[0].bias.register_post_accumulate_grad_hook(calls.append)
    ours, theirs = (x.clone().requires_grad_() for _ in range(2))
    sparse_loss(twin(theirs.sin())).backward()
    cached_backward(model, ours.sin(), sparse_loss, chunk_size=6, keep=keep)
    torch.testing.assert_close((gradient(model), ours.grad), (gradient(twin), theirs.grad))
    assert len(calls) == 1


@pytest.mark.parametrize("keep", [1.0, 0.9])
def test_transformer_with_padding_in_eval_mode(keep):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    twin = copy.deepcopy(model := nn.TransformerEncoder(layer, 1).double().eval())
    padding = torch.arange(3) > torch.arange(40)[:, None] % 3
    inputs = {"src": torch.randn(40, 3, 4).double(), "src_key_padding_mask": padding}
    sparse_loss(twin(**inputs).mean(1)).backward()
    cached_backward(model, inputs, lambda y: sparse_loss(y.mean(1)), chunk_size=16, keep=keep)
    torch.testing.assert_close(gradient(model), gradient(twin))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = network(), network()

    def forward(self, queries, documents):
        q, d = self.left(torch.as_tensor(queries["x"])), self.right(documents["x"])
        return {"sides": [q, d], "task": queries["task"], "mean": q.mean(), "other": object()}


@pytest.mark.parametrize("keep", [1.0, 0.9])
def test_nested_inputs_and_outputs(x, keep):
    def loss_fn(output):
        assert output["task"] == "search"
        return sparse_loss(torch.cat(output["sides"], 1))

    twin = copy.deepcopy(model := Towers())
    inputs = {"x": x.numpy(), "task": "search"}, {"x": x.flip(1)}
    loss_fn(twin(*inputs)).backward()
    cached_backward(model, inputs, loss_fn, chunk_size=13, keep=keep)  # the last has one row
    torch.testing.assert_close(gradient(model), gradient(twin))


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda y: y["sides"][0].sum() + y["mean"], r"output\['mean'\] differs between chunks"),
        (lambda y: 0.1 * y["mean"], "one row per sample"),
        (lambda y: 1 / y["mean"], "one row per sample"),
        (
            lambda y: fastmine.info_nce_loss(*y["sides"], temperature=y["mean"]),
            "one row per sample",
        ),
        (lambda y: y["other"].keys, "is of type object"),
    ],
)
def test_output_without_rows_is_refused_when_it_is_used(x, loss_fn, message):
    with pytest.raises(ValueError, match=message):
        cached_backward(Towers(), ({"x": x, "task": ""}, {"x": x}), loss_fn, chunk_size=8)


def test_tied_sparse_unused_and_renormalised_weights_end_as_in_a_plain_pass():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.unused = nn.Embedding(9, 4, sparse=True), nn.Linear(1, 1)
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
            self.second.weight = self.first.weight

        def forward(self, ids):
            self.first.bias.data = self.first.bias.data.sign()
            return self.second(self.first(self.table(ids)).tanh())

    twin, ids = copy.deepcopy(model := Model().double()), torch.arange(40) % 9
    weights = list(model.parameters())
    sparse_loss(twin(ids)).backward()
    cached_backward(model, ids, sparse_loss, chunk_size=16)
    for weight, same, expected in zip(weights, model.parameters(), twin.parameters(), strict=True):
        assert weight is same and torch.equal(weight, expected)
        grads = [w.grad if w.grad is None else w.grad.to_dense() for w in (weight, expected)]
        torch.testing.assert_close(*grads)


def test_compiled_model_whose_last_chunk_is_shorter(x):
    twin = copy.deepcopy(model := network())
    whole_loss(twin(x)).backward()
    cached_backward(torch.compile(model, backend="aot_eager"), x, whole_loss, chunk_size=16)
    torch.testing.assert_close(gradient(model), gradient(twin))


def test_call_inside_a_compiled_step(x):
    twin = copy.deepcopy(model := network())
    torch.compile(lambda: cached_backward(model, x, whole_loss, chunk_size=8), backend="eager")()
    whole_loss(twin(x)).backward()
    torch.testing.assert_close(gradient(model), gradient(twin))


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
    seed()
    whole_loss(torch.cat([twin(chunk) for chunk in x.split(6)])).backward()
    seed()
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
    sizes = rows_back_propagated(model := network(middle))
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


def test_randomness_that_cannot_be_replayed_is_an_error(x):
    model = nn.Sequential(nn.Linear(5, 8), LayerDrop(random.Random(0).random))
    with pytest.raises(RuntimeError, match="other results the second time"):
        cached_backward(model, x.float(), whole_loss, chunk_size=4)


def test_so_is_randomness_that_only_an_output_without_a_gradient_shows(x):
    def masked(m, x):
        mask = torch.rand(x.shape, generator=outside) < 0.5
        return m.head(x * mask), mask

    model, outside = Wired(masked, head=nn.Linear(5, 5).double()), torch.Generator()
    nn.init.zeros_(model.head.weight)
    with pytest.raises(RuntimeError, match="other results the second time"):
        cached_backward(model, x, lambda y: (y[0] - x)[~y[1]].square().sum(), chunk_size=8)


def docs_block(holding):
    page = (Path(__file__).parents[2] / "docs" / "importance.md").read_text(encoding="utf-8")
    return next(part for part in page.split("```") if holding in part).removeprefix("py")


def test_the_docs_towers_and_the_libraries_own_models_on_a_small_bert(tmp_path):
    from sentence_transformers import SentenceTransformer
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(64))]
    BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    BertModel(BertConfig(vocab_size=69, num_hidden_layers=1, **sizes)).save_pretrained(tmp_path)
    code, names = docs_block("class TwoTowers"), {}
    exec(code.replace('"sentence-transformers/all-MiniLM-L6-v2"', repr(str(tmp_path))), names)
    towers, batch = names["towers"], names["batch"]
    assert towers.encoder.embeddings.word_embeddings.weight.grad[5:].any(1).all()

    sentences = SentenceTransformer(str(tmp_path), device="cpu")
    features = sentences.preprocess(names["questions"])
    for model, inputs, plain, loss_fn in (
        (towers, batch, lambda: towers(*batch), names["info_nce"]),
        (towers.encoder, batch[0], lambda: towers.encoder(**batch[0]), lambda y: y.pooler_output),
        (sentences, features, lambda: sentences({**features}), lambda y: y["sentence_embedding"]),
    ):
        model.double().eval().zero_grad()
        weights = list(model.parameters())
        expected = torch.autograd.grad(loss_fn(plain()).exp().sum(), weights, allow_unused=True)
        cached_backward(model, inputs, lambda y, f=loss_fn: f(y).exp().sum(), chunk_size=21)
        torch.testing.assert_close([weight.grad for weight in weights], expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chunk_size": 0}, "chunk_size must be at least 1"),
        ({"group_size": 0}, "group_size must be at least 1"),
        ({"inputs": (torch.ones(8), torch.ones(24))}, "pass group_size=3"),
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
    cached_backward(
        model, x, sparse_loss, chunk_size=10, keep=0.5
    )  # its 16 rows come back as 10 and 6
    sparse_loss(twin(x)).backward()
    assert (gradient(model) - gradient(twin)).norm() < 0.05 * gradient(twin).norm()


@pytest.mark.parametrize("used", [0, 1])
def test_activations_of_one_chunk_are_alive_at_a_time(used):
    class Deep(nn.Linear):
        def forward(self, x):
            shallow = super().forward(x)
            hidden = shallow.tanh()
            activations.append(weakref.ref(hidden.untyped_storage()))
            alive.append(sum(earlier() is not None for earlier in activations))
            self.logged = hidden.sum()
            return shallow, hidden.sin()

    activations, alive = [], []
    cached_backward(Deep(3, 2), torch.randn(40, 3), lambda y: y[used].square().sum(), chunk_size=2)
    assert len(alive) == 41 and max(alive) == 1


class Stateful(nn.Module):
    """Its outputs show nothing of its generator or its counter, but its gradients do."""

    def __init__(self):
        super().__init__()
        self.gate, self.layer = nn.Parameter(torch.zeros(())), nn.Linear(8, 8)
        self.generator, self.calls = torch.Generator(), 0

    def forward(self, x):
        self.calls += 1
        y = self.layer(x)
        noise = torch.rand(x.shape, generator=self.generator)
        return y.detach() + (y - y.detach()) * self.calls + self.gate * noise


class Force(nn.Module):
    """Differentiates as it runs."""

    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh())

    def forward(self, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(self.energy(x).square().sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("kind", [Stateful, Force])
def test_a_modules_own_state_is_rewound(kind):
    x, ours = torch.randn(40, 8), kind()
    plain = copy.deepcopy(ours)
    seed()
    triplet_loss(torch.cat([plain(rows) for rows in x.split(8)]), LABELS).backward()
    seed()
    cached_backward(ours, x, lambda rows: triplet_loss(rows, LABELS), chunk_size=8)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (ours, plain)))
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    assert getattr(ours, "calls", 5) == 5


def clip(m, images, texts):
    return m.left(images), m.right(texts), m.scale.exp(), m.right[0].weight


@pytest.mark.parametrize("keep", [1.0, 0.9])
@pytest.mark.parametrize("chunk_size", [1, 2, 8, 13])
def test_outputs_that_all_samples_share_learn(x, chunk_size, keep):
    def loss_fn(output):
        images, texts, scale, table = output  # the table has 8 rows
        loss = fastmine.info_nce_loss(images[5:25], texts[5:25], temperature=1 / scale)
        return loss + table.sin().sum()

    model = Wired(clip, left=network(), right=network())
    model.scale = nn.Parameter(torch.tensor(2.0).double())
    twin, inputs = copy.deepcopy(model), (x, x.flip(1))
    for _ in range(3):
        loss_fn(twin(*inputs)).backward()
        cached_backward(model, inputs, loss_fn, chunk_size=chunk_size, keep=keep)
        torch.testing.assert_close(gradient(model), gradient(twin))
        for net in (model, twin):
            torch.optim.SGD(net.parameters(), lr=0.1).step()
    assert abs(model.scale - 2) > 0.01


@pytest.mark.parametrize("keep", [1.0, 0.9])
@pytest.mark.parametrize("form", ["flat", "list", "reshaped"])
@pytest.mark.parametrize("chunk_size", [3, 10])
def test_queries_with_several_passages_each(x, form, chunk_size, keep):
    def wiring(m, queries, passages):
        passages = torch.stack(list(passages)).view(-1, 5)
        return m.net(queries), m.net(passages)

    def loss_fn(output):
        return F.cross_entropy(output[0][:5] @ output[1][:15].T, 3 * torch.arange(5))

    twin = copy.deepcopy(model := Wired(wiring, net=network()))
    passages = {"flat": x[10:], "list": list(x[10:]), "reshaped": x[10:].view(10, 3, 5)}[form]
    loss_fn(twin(x[:10], passages)).backward()
    options = {"chunk_size": chunk_size, "group_size": 3, "keep": keep}
    cached_backward(model, (x[:10], passages), loss_fn, **options)
    torch.testing.assert_close(gradient(model), gradient(twin))


MISPLACED = {
    "similarities": lambda y: y @ y.T,
    "time first": lambda y: y.expand(8, *y.shape),
    "a sum for each feature": lambda y: y.sum(0),
    "two views": lambda y: torch.cat([y, -y]),
    "a list of rows": list,
    "a count": lambda y: torch.tensor(len(y)),
    "a number": len,
}


@pytest.mark.parametrize("count", [40, 37])
@pytest.mark.parametrize("kind", MISPLACED)
def test_output_whose_first_axis_is_not_alone_the_samples_is_refused(kind, count):
    model = Wired(lambda m, x: MISPLACED[kind](m.layer(x)), layer=nn.Linear(8, 8))
    with pytest.raises(ValueError, match="the chunks cannot be joined"):
        cached_backward(
            model,
            torch.randn(count, 8),
            lambda y: torch.stack(y if isinstance(y, list) else [y]).sum(),
            chunk_size=8,
        )


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(4, 2, 8, dropout=0, **options)


def last_step(output):
    return (output[0] if isinstance(output, tuple) else output)[-1].sin().sum()


@pytest.mark.parametrize("steps", [48, 50])
@pytest.mark.parametrize("make", [lambda: nn.GRU(4, 6), lambda: nn.LSTM(4, 6), encoder_layer])
def test_time_first_layer_is_refused_unless_the_model_transposes(make, steps):
    x, layer = torch.randn(steps, 16, 4).double(), make().double()
    compiled = torch.compile(layer, backend="eager")
    for model, inputs in ((layer, x), (layer, x[:, 0]), (compiled, x)):
        with pytest.raises(ValueError, match="takes that axis for time"):
            cached_backward(model, inputs, last_step, chunk_size=16)

    def wiring(m, x):
        output = m.layer(x.transpose(0, 1))
        return (output[0] if isinstance(output, tuple) else output).transpose(0, 1)

    twin = copy.deepcopy(model := Wired(wiring, layer=layer))
    twin(x).sin().sum().backward()
    cached_backward(model, x, lambda y: y.sin().sum(), chunk_size=16)
    torch.testing.assert_close(gradient(model), gradient(twin))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 6).double()

    def forward(self, x):
        return self.gru(x)[0]


@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
def test_so_is_a_loop_over_a_cell_and_a_scripted_layer():
    def steps(m, x):
        states = itertools.accumulate(x, lambda state, row: m.cell(row, state))
        return torch.stack(list(states))

    x, cell = torch.randn(48, 16, 4).double(), nn.GRUCell(4, 4).double()
    traced = torch.jit.trace(Recurrent(), x, check_trace=False)
    for model in (Wired(steps, cell=cell), torch.jit.script(Recurrent()), traced):
        with pytest.raises(ValueError, match="for time"):
            cached_backward(model, x, last_step, chunk_size=16)

    for wiring in (
        lambda m, x: steps(m, x.transpose(0, 1))[-1],
        lambda m, x: torch.stack([steps(m, sample[:3])[-1] for sample in x]),
    ):
        twin = copy.deepcopy(model := Wired(wiring, cell=copy.deepcopy(cell)))
        twin(x[:8]).sin().sum().backward()
        cached_backward(model, x[:8], lambda y: y.sin().sum(), chunk_size=4)
        torch.testing.assert_close(gradient(model), gradient(twin))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_packed_sequences_and_a_frozen_encoders_fast_path_are_not_taken_for_time_first():
    def wiring(m, x, lengths):
        x = m.encoder(x, src_key_padding_mask=torch.arange(5) >= lengths[:, None])
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return m.gru(packed)[1][0]

    encoder = nn.TransformerEncoder(encoder_layer(batch_first=True), 1).requires_grad_(False)
    twin = copy.deepcopy(model := Wired(wiring, encoder=encoder.eval(), gru=nn.GRU(4, 4)))
    inputs = torch.randn(40, 5, 4), torch.arange(40) % 5 + 1
    sparse_loss(twin(*inputs)).backward()
    cached_backward(model, inputs, sparse_loss, chunk_size=8)
    torch.testing.assert_close(gradient(model.gru), gradient(twin.gru))


def test_positions_that_a_model_returns_as_targets_are_refused():
    class WithTargets(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x), torch.arange(len(x))

    model, x = WithTargets(3, 12), torch.randn(12, 3)
    with pytest.raises(ValueError, match="counts from 0 in each chunk"):
        cached_backward(model, x, lambda out: torch.nn.functional.cross_entropy(*out), chunk_size=4)
    assert cached_backward(model, x, lambda out: out[0].sum(), chunk_size=4).isfinite()
