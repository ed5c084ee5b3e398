"""What is measured: each case is a row of a table in docs/performance.md."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import fastmine
from bench import peers
from bench.data import batch

Call = Callable[[], object]
OURS, MATMUL = "fastmine", "matmul"
EAGER, COMPILED, PML, ST = "by hand", "compiled", "PML", "ST"


@dataclass(frozen=True)
class Case:
    table: str
    name: str
    contenders: dict[str, Callable[[], Call]]  # each makes its input, and returns the timed call
    threads: int | None = None


def _step(
    function: Callable[..., Tensor], x: Tensor, *others: Tensor, compile: bool = False
) -> Call:
    """Forward and backward."""
    x.requires_grad_()
    function = peers.compiled(function) if compile else function

    def call() -> None:
        x.grad = None
        function(x, *others).backward()

    if compile:
        call()
    return call


def _matmul(x: Tensor, y: Tensor | None = None) -> Call:
    """The float32 product alone; in strips, where the whole would not fit."""
    x, y = x.float(), (x if y is None else y).float()
    out = torch.zeros(min(len(x), 2**28 // len(y)), len(y))
    strips = [(rows, y.T, out[: len(rows)]) for rows in x.split(len(out))]
    return lambda: [torch.mm(rows, columns, out=part) for rows, columns, part in strips]


def loss(
    table: str,
    rule: str,
    shape: tuple[int, int, int],
    rivals: tuple[str, ...] = (EAGER, COMPILED),
    kind: str = "random",
    threads: int | None = None,
    **options: bool,
) -> Case:
    def build(contender: str) -> Call:
        x, labels = batch(*shape, kind)
        if contender == MATMUL:
            return _matmul(x)
        function = {
            OURS: lambda: functools.partial(peers.fastmine_loss(rule), **options),
            EAGER: lambda: peers.by_hand(rule, labels),
            COMPILED: lambda: peers.by_hand(rule, labels),
            PML: lambda: peers.metric_learning(rule),
            ST: lambda: peers.sentence_transformers(rule),
        }[contender]()
        return _step(function, x, labels, compile=contender == COMPILED)

    notes = [*options, *[kind] * (kind != "random"), *["one thread"] * (threads == 1)]
    name = ", ".join([f"{rule} {shape[0]}×{shape[1]}", f"{shape[2]} per label", *notes])
    contenders = {name: functools.partial(build, name) for name in (OURS, MATMUL, *rivals)}
    return Case(table, name, contenders, threads)


def bank(anchors: int, references: int) -> Case:
    def build(contender: str) -> Call:
        rows, owners = batch(references, 128, 16)
        x, labels = torch.randn(anchors, 128), owners[:anchors]
        if contender == MATMUL:
            return _matmul(x, rows)
        if contender == OURS:
            options = {"ref_embeddings": rows, "ref_labels": owners}
            return _step(functools.partial(fastmine.triplet_loss, **options), x, labels)
        function = peers.hard_against_bank_by_hand
        return _step(function, x, labels, rows, owners, compile=contender == COMPILED)

    contenders = {name: functools.partial(build, name) for name in (OURS, MATMUL, EAGER, COMPILED)}
    return Case("search", f"hard loss, {anchors} anchors against {references}×128", contenders)


def search(name: str, shape: tuple[int, int, int], **calls: Callable[..., object]) -> Case:
    def build(contender: str) -> Call:
        x, labels = batch(*shape)
        return _matmul(x) if contender == MATMUL else lambda: calls[contender](x, labels)

    contenders = {key.replace("_", " "): functools.partial(build, key) for key in (*calls, MATMUL)}
    return Case("search", f"{name} {shape[0]}×{shape[1]}", contenders)


def neighbours(rows: int, width: int, k: int) -> Case:
    return search(
        f"{k} nearest,",
        (rows, width, 1),
        fastmine=lambda x, _: fastmine.nearest_neighbors(x, k=k),
        by_hand=lambda x, _: peers.chunked_top_k(x, k),
        Faiss=lambda x, _: peers.faiss_top_k(x, k),
    )


def mining(rows: int, width: int, per_label: int) -> Case:
    shape = rows, width, per_label
    return search(
        "hard mining", shape, fastmine=fastmine.mine_triplets, by_hand=peers.chunked_mining
    )


def distances(rows: int, width: int) -> Case:
    def build(function: Callable[[Tensor], Tensor] | None) -> Call:
        x, upstream = batch(rows, width, 1)[0], torch.randn(rows, rows)
        if function is None:
            return _matmul(x)
        return lambda: torch.autograd.grad(function(x.requires_grad_()), x, upstream)

    functions = {
        OURS: functools.partial(fastmine.pairwise_distances, squared=False),
        MATMUL: None,
        "cdist": lambda x: torch.cdist(x, x),
    }
    contenders = {name: functools.partial(build, f) for name, f in functions.items()}
    return Case("distances", f"distances {rows}×{width}", contenders)


FACENET = (1800, 128, 40)
_BY_HAND = (EAGER, COMPILED)
_LIBRARIES = {"semihard": (ST,), "window": (PML,), "all": (PML,), "contrastive": (PML,)}
_HARD_SHAPES = [(64, 400, 6), (256, 128, 4), FACENET, (2048, 768, 4), (8192, 128, 8)]
_SWEEP_SHAPES = [(8, 16, 2), (32, 2048, 4), (96, 128, 4), (200, 33, 100), (700, 4096, 4)]
_SWEEP_SHAPES += [(2001, 2, 3), (1800, 16, 40), (3000, 47, 2), (2500, 255, 1250)]
_KINDS = ["tight classes", "two tight clusters", "equal rows", "float64", "float16", "bfloat16"]

# The multiply-adds in some cases' matrix products, for the table of limits.
PRODUCTS = {
    "hard 1800×128, 40 per label": ("int16", 1800**2 * 128 / 2),
    "hard 2048×768, 4 per label": ("int16", 2048**2 * 768 / 2),
    "hard 50000×128, 8 per label": ("int16", 50_000**2 * 128 / 2),
    "10 nearest, 50000×128": ("int16", 50_000**2 * 128 / 2),
    "hard loss, 256 anchors against 65536×128": ("int16", 256 * 65_536 * 128),
    "semihard 1800×128, 40 per label": ("float32", 1800**2 * 128),
    "all 1800×128, 40 per label": ("float32", 1800**2 * 128 * 3),
    "contrastive 1800×128, 40 per label": ("float32", 1800**2 * 128),
    "distances 2048×768": ("float32", 2048**2 * 768 * 1.5),
}

CASES = [
    *[loss("hard", "hard", shape, (*_BY_HAND, ST, PML)) for shape in _HARD_SHAPES],
    *[
        loss("rules", rule, shape, (*_BY_HAND, *libraries))
        for rule, libraries in _LIBRARIES.items()
        for shape in [(64, 128, 4), (256, 128, 4), FACENET]
    ],
    *[neighbours(50_000, 128, k) for k in (1, 10)],
    neighbours(2000, 128, 100),
    neighbours(10_000, 768, 10),
    neighbours(20_000, 3, 5),
    mining(20_000, 128, 20),
    bank(256, 65_536),
    *[distances(*shape) for shape in [(64, 400), (256, 128), (1800, 128), (2048, 768), (4000, 7)]],
    *[loss("sweep", "hard", shape) for shape in _SWEEP_SHAPES],
    *[loss("sweep", "hard", FACENET, kind=kind) for kind in _KINDS],
    loss("sweep", "hard", FACENET, threads=1),
    *[loss("sweep", rule, (1797, 64, 180), kind="trained") for rule in peers.RULES],
    *[loss("sweep", rule, (1000, 300, 500)) for rule in _LIBRARIES],
    *[
        loss("sweep", "contrastive", shape)
        for shape in [(8, 16, 2), (1000, 2, 100), (512, 2048, 4)]
    ],
    *[loss("large", "hard", (rows, 128, 8), ()) for rows in (50_000, 100_000)],
    *[loss("large", rule, (20_000, 128, n), ()) for rule in _LIBRARIES for n in (40, 10_000)],
    *[loss("large", "all", FACENET, (), **{option: True}) for option in ("soft", "swap")],
]
