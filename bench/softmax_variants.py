"""Times `similarity_loss` and the softmax losses' variants beside the compiled whole-matrix loss.

python -m bench.softmax_variants [WORD ...]   # only the cases whose names hold every word
"""

import functools
import math
import sys

import torch
import torch.nn.functional as F

import fastmine
from bench.memory import peak_megabytes
from bench.timing import keep_freed_memory, milliseconds

ROWS, BATCH, CLASSES = 4096, 256, 11_318


def cosines(x, y):
    return F.normalize(x) @ F.normalize(y).T


def siglip_cost(s, rows):
    z = 10 * s - 10
    return F.softplus(z).sum(1) - z.gather(1, rows[:, None])[:, 0]


def smoothed_cost(s, rows):
    return F.cross_entropy(20 * s, rows, label_smoothing=0.1, reduction="none")


def whole(cost):
    return lambda q, k: cost(cosines(q, k), torch.arange(len(q))).mean()


def info_nce(q, k, targets=None, key_ids=None, ignore_above=None, ref_embeddings=None, **options):
    s = cosines(q, k if ref_embeddings is None else torch.cat([k, ref_embeddings]))
    own = torch.arange(len(q)) if targets is None else targets
    is_other = own[:, None] != torch.arange(s.shape[1])
    if key_ids is not None:
        s = s.masked_fill(is_other & (key_ids[own, None] == key_ids), -math.inf)
    if ignore_above is not None:
        s = s.masked_fill(s > s.gather(1, own[:, None]) + ignore_above, -math.inf)
    ways = (s, s.T) if options.pop("symmetric", False) else (s,)
    return sum(F.cross_entropy(20 * way, own, **options) for way in ways) / len(ways)


def arcface(x, weight, labels, margin=0.5, **options):
    s = cosines(x, weight.flatten(0, -2))
    s = s if weight.dim() == 2 else s.unflatten(1, weight.shape[:2]).amax(2)
    cos, m = s.gather(1, labels[:, None])[:, 0], torch.as_tensor(margin)
    turned = cos * m.cos() - (1 - cos * cos).clamp(min=1e-12).sqrt() * m.sin()
    own = labels[:, None] == torch.arange(len(weight))
    target = turned.where(cos >= -m.cos(), cos - m * m.sin())
    return F.cross_entropy(64 * target[:, None].where(own, s), labels, **options)


def proxy_anchor(x, weight, labels):
    s, own = cosines(x, weight), labels[:, None] == torch.arange(len(weight))
    near = F.softplus((-32 * (s - 0.1)).masked_fill(~own, -1e30).logsumexp(0))
    far = F.softplus((32 * (s + 0.1)).masked_fill(own, -1e30).logsumexp(0))
    return near.sum() / own.any(0).sum() + far.mean()


def cases():
    """For each: its name, the shapes of its two sides, our loss and the hand-written one."""
    partial, labels = functools.partial, torch.randint(CLASSES, (BATCH,))
    for width in (128, 768):
        for name, cost in (("SigLIP", siglip_cost), ("smoothed InfoNCE", smoothed_cost)):
            for how, own in (("plain", cost), ("compiled", torch.compile(cost))):
                ours, shape = partial(fastmine.similarity_loss, own), (ROWS, width)
                yield f"similarity_loss, {name}, {how} cost", shape, shape, ours, whole(cost)
    for width in (128, 512):
        shape, batch, weight = (ROWS, width), (BATCH, width), (CLASSES, width)
        for name, options in {
            "targets": {"targets": torch.randperm(ROWS)},
            "key_ids": {"key_ids": torch.randint(ROWS // 2, (ROWS,))},
            "ignore_above": {"ignore_above": 0.1},
            "smoothing": {"label_smoothing": 0.1},
            "symmetric smoothing": {"label_smoothing": 0.1, "symmetric": True},
            "a queue of 16,384": {"ref_embeddings": torch.randn(16_384, width)},
        }.items():
            sides = [batch if "queue" in name else shape] * 2
            losses = (partial(loss, **options) for loss in (fastmine.info_nce_loss, info_nce))
            yield f"InfoNCE, {name}", *sides, *losses
        yield "sigmoid", shape, shape, fastmine.sigmoid_loss, whole(siglip_cost)
        for name, classes, options in (
            ("smoothing", weight, {"label_smoothing": 0.1}),
            ("a margin for each row", weight, {"margin": torch.rand(BATCH) / 2}),
            ("3 sub-centres", (CLASSES, 3, width), {}),
        ):
            ours = partial(lambda x, w, **o: fastmine.arcface_loss(x, labels, w, **o), **options)
            yield (
                f"ArcFace, {name}",
                batch,
                classes,
                ours,
                partial(arcface, labels=labels, **options),
            )
        ours = partial(lambda x, w: fastmine.proxy_anchor_loss(x, labels, w))
        yield "Proxy Anchor", batch, weight, ours, partial(proxy_anchor, labels=labels)


def step(loss, sides):
    return torch.autograd.grad(loss(*sides), sides)


def main():
    if not sys.argv[1:]:
        sides = [torch.randn(50_000, 128, requires_grad=True) for _ in range(2)]
        large = functools.partial(fastmine.similarity_loss, siglip_cost)
        print(f"similarity_loss, 50,000×128: {peak_megabytes(lambda: step(large, sides)):.0f} MB\n")
    keep_freed_memory()
    print(
        "| Case | fastmine, ms | Compiled, ms | Of its time | MB |\n| --- | --: | --: | --: | --: |"
    )
    for name, *shapes, ours, by_hand in cases():
        name += f", {shapes[0][0]}×{shapes[0][1]}"
        if not all(word in name for word in sys.argv[1:]):
            continue
        torch.compiler.reset()
        sides = [torch.randn(shape, requires_grad=True) for shape in shapes]
        losses = {"ours": ours, "peer": torch.compile(by_hand, dynamic=False)}
        calls = {key: functools.partial(step, loss, sides) for key, loss in losses.items()}
        for found, expected in zip(calls["ours"](), calls["peer"](), strict=True):
            assert (found - expected).norm() <= 2e-3 * expected.norm(), name
        own, peer = milliseconds(calls, 0.7).values()
        memory = peak_megabytes(calls["ours"])
        print(f"| {name} | {own:.1f} | {peer:.1f} | {own / peer:.2f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
