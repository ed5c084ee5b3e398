"""Times the losses on degenerate batches, against random rows with 8 a label.

python -m bench.corners
"""

import functools

import torch

import fastmine
from bench.data import batch
from bench.peers import compiled, hard_by_hand
from bench.report import figure, rows
from bench.timing import keep_freed_memory, milliseconds

ROWS, WIDTH, SECONDS = 4096, 128, 0.4
LOSSES = {
    "Batch-hard": functools.partial(fastmine.triplet_loss, mining="hard"),
    "Contrastive": fastmine.contrastive_loss,
    "SupCon": fastmine.supcon_loss,
}


def corners():
    """For each loss, its batches by name."""
    noise, labels = batch(ROWS, WIDTH, 8)
    centres, shuffled = torch.randn(ROWS, WIDTH), torch.randperm(ROWS)
    two, ten = shuffled % 2, shuffled % 10
    return {
        "Batch-hard": {
            "10 classes, noise 0.01": (centres[ten] + 0.01 * noise, ten),
            "2 classes, noise 0.01": (centres[two] + 0.01 * noise, two),
            "Two tight clusters": batch(ROWS, WIDTH, 8, "two tight clusters"),
        },
        "Contrastive": {
            f"{copies} near-duplicates of each row": (
                centres[shuffled // copies] + 1e-4 * noise,
                labels,
            )
            for copies in (8, 32, 128)
        },
        "SupCon": {
            "80 multi-hot labels, 1.6 a row": (noise, torch.rand(ROWS, 80) < 0.02),
            "80 multi-hot labels, 3.2 a row": (noise, torch.rand(ROWS, 80) < 0.04),
            "Two collapsed points": (centres[labels % 2] + 1e-4 * noise, labels),
            "2 classes": (noise, two),
        },
    }


def step(loss, x, labels):
    x = x.clone().requires_grad_()
    return lambda: torch.autograd.grad(loss(x, labels), x)


def against_random_rows():
    for name, batches in corners().items():
        batches = {"Random": batch(ROWS, WIDTH, 8)} | batches
        calls = {data: step(LOSSES[name], *arguments) for data, arguments in batches.items()}
        times = milliseconds(calls, SECONDS)
        for data, time in times.items():
            ratio = f"{time / times['Random']:.1f}x"
            yield {"Loss": name, "Data": data, "ms": figure(time), "Against random": ratio}


def against_the_compiled_peer():
    for count in (1800, ROWS):
        arguments = batch(count, WIDTH, 8, "two tight clusters")
        losses = {"fastmine": LOSSES["Batch-hard"], "Compiled": compiled(hard_by_hand)}
        calls = {name: step(loss, *arguments) for name, loss in losses.items()}
        calls["Compiled"]()
        times = milliseconds(calls, SECONDS)
        yield (
            {"Batch-hard on two tight clusters": f"{count:,} × {WIDTH}"}
            | {name: figure(time) for name, time in times.items()}
            | {"Speed-up": f"{times['Compiled'] / times['fastmine']:.1f}x"}
        )


if __name__ == "__main__":
    keep_freed_memory()
    for table in (against_random_rows, against_the_compiled_peer):
        found = list(table())
        print(rows([list(found[0]), *(list(row.values()) for row in found)]) + "\n", flush=True)
