"""What is timed: each section yields its cases, with fastmine's entries before the peers'."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fastmine
from bench import peers, softmax_peers
from bench.gpu import names
from fastmine import classifier_scores, per_sample_grad_norms
from fastmine.check.timing import Step
from fastmine.models import SiameseMLP, SmallCNN


class Entry(NamedTuple):
    case: str
    contender: str
    make: Callable[[], Step]  # allocates only when its turn comes
    capturable: bool = True
    work: int = 0  # B²·D, for the crossover


class Shape(NamedTuple):
    rows: int
    width: int
    per_label: int
    kind: str = "random"
    dtype: torch.dtype = torch.float32
    shuffled: bool = True

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        order = "" if self.shuffled else ", sorted"
        return f"{self.rows}×{self.width} {dtype}, {self.kind}, {self.per_label} a label{order}"

    def draw(self, device: str) -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)
        rows, per_label = (self.rows, self.per_label) if device == "cuda" else (_FEW, 4)
        order = torch.randperm if self.shuffled else torch.arange
        labels = order(rows, device=device) // per_label
        x, centres = torch.randn(2, rows, self.width, device=device)
        if self.kind == "clustered":
            x = centres[labels] + 0.05 * x
        if self.kind == "collapsed":
            x = centres[0] + 1e-4 * x
        return x.to(self.dtype).clone().requires_grad_(), labels


_FEW = 12  # rows in a rehearsal, whose kernels are simulated
_FACENET = Shape(1800, 128, 40)


def _loss_step(shape: Shape, device: str, choose: Callable[[Tensor], peers.Loss]) -> Step:
    x, labels = shape.draw(device)
    loss = choose(labels)
    return lambda: torch.autograd.grad(loss(x, labels), x)


def _losses(rule: str, shape: Shape, device: str, *contenders: str) -> Iterator[Entry]:
    choices: dict[str, Callable[[Tensor], peers.Loss]] = {
        names.CUDA: lambda _: peers.fastmine_loss(rule, "cuda"),
        names.TRITON: lambda _: peers.fastmine_loss(rule, "triton"),
        names.BY_HAND: lambda labels: peers.by_hand(rule, labels),
        names.COMPILED: lambda labels: peers.compiled(peers.by_hand(rule, labels)),
    }
    choices[names.COMPILED_TF32] = choices[names.COMPILED]
    work = shape.rows**2 * shape.width
    for name in contenders:
        if name in choices:
            make = functools.partial(_loss_step, shape, device, choices[name])
            yield Entry(f"{rule}, {shape}", name, make, work=work)
        elif (loss := _LIBRARIES[name](rule)) is not None:
            make = functools.partial(_loss_step, shape, device, lambda _, loss=loss: loss)
            yield Entry(f"{rule}, {shape}", name, make, capturable=False)


_LIBRARIES = {
    names.METRIC_LEARNING: peers.metric_learning,
    names.SENTENCE_TRANSFORMERS: peers.sentence_transformers,
}
_OURS = names.CUDA, names.TRITON


def targets(device: str) -> Iterator[Entry]:
    """The batch-hard targets."""
    huge = Shape(65536, 128, 8, dtype=torch.bfloat16)

    def matmul() -> Step:
        x = huge.draw(device)[0].detach()
        products = x.new_empty(len(x), len(x))
        return lambda: torch.mm(x, x.T, out=products)

    yield from _losses("hard", _FACENET, device, *_OURS)
    yield from _losses("hard", huge, device, names.TRITON)
    yield Entry(f"hard, {huge}", names.MATMUL, matmul)
    rivals = names.COMPILED, names.COMPILED_TF32, names.METRIC_LEARNING
    yield from _losses("hard", _FACENET, device, *rivals)


def dense(device: str) -> Iterator[Entry]:
    """The target for every rule."""
    for rule in peers.RULES:
        ours = _OURS if rule == "hard" else (names.TRITON,)
        yield from _losses(rule, Shape(8192, 128, 8), device, *ours, names.COMPILED_TF32)


def large(device: str) -> Iterator[Entry]:
    """Batches whose distance matrix would fill most GPUs, so there is no peer."""
    for rule in peers.RULES:
        yield from _losses(rule, Shape(65536, 128, 8), device, names.TRITON)


def hard(device: str) -> Iterator[Entry]:
    yield from _losses("hard", _FACENET, device, names.BY_HAND)
    kinds = [_FACENET._replace(kind=kind) for kind in ("clustered", "collapsed")]
    kinds += [_FACENET._replace(shuffled=False), Shape(4096, 128, 512, "clustered")]
    for shape in (*kinds, Shape(256, 128, 4), Shape(2048, 768, 4)):
        yield from _losses("hard", shape, device, *_OURS, names.COMPILED, names.BY_HAND)


def crossover(device: str) -> Iterator[Entry]:
    for width in (128, 768):
        for rows in (64, 512, 1024, 2048, 4096, 8192, 16384):
            yield from _losses("hard", Shape(rows, width, 8), device, *_OURS)


def rules(device: str) -> Iterator[Entry]:
    for contender in (names.TRITON, names.BY_HAND, names.COMPILED):
        for rule in peers.RULES[1:]:
            yield from _losses(rule, _FACENET, device, contender)


def _softmax_step(name: str, shape: Shape, refs: int, contender: str, device: str) -> Step:
    """Bfloat16 means autocast, under which a classifier's weight stays float32."""
    x, labels = shape.draw(device)
    others = []
    if refs:  # trained rows lie near their own key or class
        own = x.detach().float() if name == "info_nce" else x.detach().float()[labels.argsort()]
        other = torch.randn(refs if device == "cuda" else _FEW, shape.width, device=device)
        if shape.kind == "clustered":
            other[: len(own)].mul_(0.3).add_(own)
        others = [other.to(shape.dtype if name == "info_nce" else torch.float32).requires_grad_()]
    arguments = [x, *others] if name == "info_nce" else [x, labels, *others]
    loss: Callable[..., Tensor] = functools.partial(
        getattr(fastmine, f"{name}_loss"), backend="chunked"
    )
    if contender != names.CHUNKED:
        loss = peers.compiled(getattr(softmax_peers, name))

    def step() -> object:
        with torch.autocast(device, torch.bfloat16, shape.dtype is torch.bfloat16, False):
            value = loss(*arguments)
        return torch.autograd.grad(value, [x, *others])

    return step


def _softmax(
    name: str, shape: Shape, refs: int, device: str, has_peer: bool = True
) -> Iterator[Entry]:
    """On random and on trained rows, in both precisions."""
    for dtype, kind in itertools.product((torch.bfloat16, torch.float32), ("random", "clustered")):
        drawn = shape._replace(dtype=dtype, kind=kind)
        case = f"{name}, {drawn}" + f", {refs} references" * bool(refs)
        for contender in (names.CHUNKED, names.COMPILED)[: 1 + has_peer]:
            make = functools.partial(_softmax_step, name, drawn, refs, contender, device)
            yield Entry(case, contender, make, capturable=has_peer)


def softmax(device: str) -> Iterator[Entry]:
    yield from _softmax("info_nce", Shape(32768, 512, 1), 32768, device)
    yield from _softmax("supcon", Shape(16384, 128, 1639), 0, device)


def softmax_large(device: str) -> Iterator[Entry]:
    yield from _softmax("arcface", Shape(512, 512, 1), 1_000_000, device)
    yield from _softmax("info_nce", Shape(262_144, 1024, 1), 262_144, device, has_peer=False)


def libraries(device: str) -> Iterator[Entry]:
    for library in _LIBRARIES:
        for rule in peers.RULES:
            if (rule, library) != ("hard", names.METRIC_LEARNING):  # one of the targets
                yield from _losses(rule, _FACENET, device, library)


def neighbours(device: str) -> Iterator[Entry]:
    shape = Shape(20000, 128, 8)

    def search(find: Callable[[Tensor], object]) -> Step:
        return functools.partial(find, shape.draw(device)[0].detach())

    for k in (1, 10):
        finders = {
            names.TRITON: functools.partial(fastmine.nearest_neighbors, k=k, backend="triton"),
            "matmul and topk": functools.partial(peers.chunked_top_k, k=k, chunk=4096),
        }
        for name, find in finders.items():
            yield Entry(f"{k} nearest, {shape}", name, functools.partial(search, find), False)


def _scores_by_hand(logits: Tensor, targets: Tensor) -> Tensor:
    hot = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return (logits.float().softmax(1) - hot.float()).norm(dim=1)


def scores(device: str) -> Iterator[Entry]:
    def step(shape: Shape, name: str, score: Callable[..., Tensor]) -> Step:
        x, labels = shape.draw(device)
        score = peers.compiled(score) if name == names.COMPILED else score
        return functools.partial(score, x.detach(), labels)

    def entries(case: str, shape: Shape, ours: Callable[..., Tensor]) -> Iterator[Entry]:
        for name, backend in zip(_OURS, ("cuda", "triton"), strict=True):
            score = functools.partial(ours, backend=backend)
            yield Entry(case, name, functools.partial(step, shape, name, score))

    yield from entries(f"batch-hard scores, {_FACENET}", _FACENET, fastmine.importance_scores)
    for shape in (Shape(4096, 1000, 8), Shape(2048, 32768, 1, dtype=torch.bfloat16)):
        case = f"classifier scores, {shape}"
        yield from entries(case, shape, classifier_scores)
        for name in (names.BY_HAND, names.COMPILED):
            yield Entry(case, name, functools.partial(step, shape, name, _scores_by_hand))


def norms(device: str) -> Iterator[Entry]:
    def step(network: Callable[[], torch.nn.Module], name: str) -> Step:
        model = network().to(device)
        images = torch.randn(64 if device == "cuda" else 1, 1, 28, 28, device=device)

        def loss(outputs: Tensor) -> Tensor:
            return F.softplus(outputs).sum()

        def one(weights: dict[str, Tensor], image: Tensor) -> Tensor:
            return loss(torch.func.functional_call(model, weights, image[None]))

        def mapped() -> Tensor:
            weights = {key: weight.detach() for key, weight in model.named_parameters()}
            grads = torch.func.vmap(torch.func.grad(one), (None, 0))(weights, images)
            return sum(grad.flatten(1).square().sum(1) for grad in grads.values()).sqrt()

        return {
            names.TRITON: lambda: per_sample_grad_norms(model, images, loss, backend="triton"),
            "vmap(grad)": mapped,
            names.ORDINARY_STEP: lambda: torch.autograd.grad(
                loss(model(images)), list(model.parameters())
            ),
        }[name]

    for network in (SiameseMLP, SmallCNN):
        for name in (names.TRITON, "vmap(grad)", names.ORDINARY_STEP):
            make = functools.partial(step, network, name)
            yield Entry(f"per-sample norms, {network.__name__}", name, make, False)


SECTIONS = {
    section.__name__: section
    for section in (
        targets,
        dense,
        large,
        hard,
        crossover,
        rules,
        softmax,
        softmax_large,
        scores,
        neighbours,
        norms,
        libraries,
    )
}
