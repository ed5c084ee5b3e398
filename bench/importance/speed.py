"""Times the importance functions against what they replace.

    python -m bench.importance.speed [norms] [scores] [classifier] [keep]

The calls of a row take turns, so that a change in the machine's speed reaches them all alike.
Figures are medians.
"""

import argparse
import copy
import functools
import statistics
import time
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import fastmine
from bench.memory import peak_megabytes
from bench.peers import RULES, compiled
from fastmine.models import SiameseMLP, SmallCNN


def milliseconds(calls, seconds):
    """Each call gets about `seconds`, in five turns."""
    times = {name: [] for name in calls}
    for _ in range(5):
        for name, call in calls.items():
            started = time.perf_counter()
            call()  # warms the caches, and is kept only if it used up the turn
            marks = [time.perf_counter()]
            while marks[-1] - started < seconds / 5:
                call()
                marks.append(time.perf_counter())
            times[name] += torch.tensor(marks, dtype=torch.float64).diff().tolist()
            times[name] += [] if marks[1:] else [marks[0] - started]
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def show(title, figures, note=""):
    cells = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
    print(f"{title}: {cells}. {note}", flush=True)


def norm_calls(model, x, with_vmap):
    from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping

    def loss(output):
        return (output - 1).square().sum()

    def step(network):
        network.zero_grad(set_to_none=True)
        loss(network(x)).backward()

    def lengths(grads):
        return torch.stack([grad.flatten(1).norm(dim=1) for grad in grads]).norm(dim=0)

    ghost = GradSampleModuleFastGradientClipping(copy.deepcopy(model), loss_reduction="sum")
    hooked = GradSampleModule(copy.deepcopy(model), loss_reduction="sum")
    plain = copy.deepcopy(model)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    one = torch.func.grad(lambda w, row: loss(torch.func.functional_call(model, w, row[None])))

    def opacus_ghost():
        step(ghost)
        return ghost.get_norm_sample()

    def opacus_hooks():
        step(hooked)
        return lengths(weight.grad_sample for weight in hooked.parameters())

    calls = {"fastmine": lambda: fastmine.per_sample_grad_norms(model, x, loss)}
    calls |= {"Opacus ghost": opacus_ghost, "Opacus hooks": opacus_hooks}
    if with_vmap:
        calls["vmap"] = lambda: lengths(torch.vmap(one, (None, 0))(weights, x).values())
    for call in calls.values():
        torch.testing.assert_close(call(), calls["fastmine"](), rtol=1e-3, atol=0)

    def released(call):
        def run():
            call()
            for network in (ghost, hooked, plain):
                network.zero_grad(set_to_none=True)

        return run

    return calls | {"step": lambda: step(plain)}, released


def norms():
    warnings.filterwarnings("ignore", "Full backward hook")
    layers = [nn.Conv2d(3, 48, 5, 2, 2), nn.ReLU(), nn.Conv2d(48, 96, 3, 2, 1), nn.ReLU()]
    strided = nn.Sequential(*layers, nn.Conv2d(96, 200, 3, 2, 1), nn.Flatten(), nn.Linear(7200, 64))
    cases = {
        "siamese MLP, 64": (SiameseMLP(), (64, 784)),
        "siamese MLP, 256": (SiameseMLP(), (256, 784)),
        "small CNN, 64": (SmallCNN(), (64, 1, 28, 28)),
        "strided CNN, 50×3×48×48": (strided, (50, 3, 48, 48)),
        "sequence MLP, 32×100×256": (
            nn.Sequential(nn.Linear(256, 768), nn.GELU(), nn.Linear(768, 256), nn.LayerNorm(256)),
            (32, 100, 256),
        ),
    }
    for title, (model, shape) in cases.items():
        calls, released = norm_calls(model, torch.randn(shape), shape[0] <= 64)
        if shape[0] > 64:  # its per-sample gradients would take 2 GB
            del calls["Opacus hooks"]
        times = milliseconds(calls, 0.4)
        ours, peer = times["fastmine"], min(list(times.values())[1:-1])
        show(f"{title}, ms", times, f"{peer / ours:.2f}x; {ours / times['step']:.2f} steps")
        released(lambda: None)()
        show(f"{title}, MB", {name: peak_megabytes(released(call)) for name, call in calls.items()})


def score_calls(rule, x, labels):
    pairs = rule == "contrastive"
    module = fastmine.ContrastiveLoss() if pairs else fastmine.TripletLoss(mining=rule)
    options = {"loss": rule} if pairs else {"mining": rule}

    def step():
        return torch.autograd.grad(module(x, labels), x)

    return {
        "loss": step,
        "importance_scores": lambda: fastmine.importance_scores(x, labels, **options),
        "norm pass": functools.partial(torch.linalg.vector_norm, x.detach(), dim=1),
    }


def scores():
    """The kernels always make the scores, so their cost is bounded by that of a separate pass."""
    for rows, per_label in ((256, 4), (1800, 40)):
        x, labels = torch.randn(rows, 128, requires_grad=True), torch.arange(rows) // per_label
        for rule in RULES:
            times = milliseconds(score_calls(rule, x, labels), 0.15)
            show(f"{rule}, {rows}×128, ms", times, f"{times['norm pass'] / times['loss']:.1%}")


def classifier_by_hand(logits, targets):
    own = torch.arange(logits.shape[1]) == targets[:, None]
    return (F.softmax(logits, 1) - own.float()).norm(dim=1)


def classifier():
    for shape in ((192, 10), (640, 100), (512, 1000), (256, 32_000)):
        batch = torch.randn(shape), torch.randint(shape[1], shape[:1])
        functions = {"fastmine": fastmine.classifier_scores, "by hand": classifier_by_hand}
        functions["compiled"] = compiled(classifier_by_hand)
        calls = {name: functools.partial(call, *batch) for name, call in functions.items()}
        for call in calls.values():
            torch.testing.assert_close(call(), calls["fastmine"]())
        times = milliseconds(calls, 0.15)
        peer = min(times["by hand"], times["compiled"])
        show(f"classifier {shape}, ms", times, f"{peer / times['fastmine']:.2f}x")


def keep():
    model, x, labels = SmallCNN(), torch.rand(1800, 1, 28, 28), torch.arange(1800) // 40
    model.to(memory_format=torch.channels_last)
    loss_fn = functools.partial(fastmine.triplet_loss, labels=labels, mining="semihard")
    cached = functools.partial(fastmine.cached_backward, model, x, loss_fn, chunk_size=64)
    calls = {"ordinary": lambda: loss_fn(model(x)).backward(), "keep=1": cached}
    calls["keep=0.25"] = functools.partial(cached, keep=0.25)
    times = milliseconds(calls, 1)
    show("small CNN, 1800, ms", times, f"{times['keep=1'] / times['keep=0.25']:.2f}x")
    show("small CNN, 1800, MB", {name: peak_megabytes(call) for name, call in calls.items()})


def main():
    parts = {part.__name__: part for part in (norms, scores, classifier, keep)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}")
    torch.manual_seed(0)
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
