"""Recall@1 on Omniglot's unseen characters against training time, for four kinds of step.

    python -m bench.importance.omniglot omniglot.npz --seconds 24

The arms share the small CNN, its first weights, the batches, semi-hard mining and Adam. The clock
stops while recall is measured. Finished seeds are kept, so they can be run one at a time. The .npz
holds train_images, train_labels, test_images and test_labels.
"""

import argparse
import functools
import json
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import fastmine
from fastmine.models import SmallCNN

BATCH, PER_IDENTITY, CHUNK, RATE, POINTS = 512, 8, 64, 1e-3, 6
ARMS = {
    "ordinary step": None,
    "cached, all rows": {},
    "a quarter, by importance": {"keep": 0.25},
    "a quarter, uniformly": {"keep": 0.25, "draw": "uniform"},
}


@torch.no_grad()
def recall(model, images, labels):
    embeddings = torch.cat([model(chunk) for chunk in images.split(CHUNK)])
    _, nearest = fastmine.nearest_neighbors(embeddings)
    return float((labels[nearest[:, 0]] == labels).float().mean())


def run_arm(options, seed, seconds, train, test):
    """(seconds, steps, recall) at evenly spaced times."""
    torch.manual_seed(seed)
    model = SmallCNN().to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
    sampler = fastmine.IdentitySampler(train[1], BATCH, PER_IDENTITY, random_negatives=0, seed=seed)
    spent, steps, curve = 0.0, 0, []
    for point in range(1, POINTS + 1):
        while spent < seconds * point / POINTS:
            started = time.perf_counter()
            images, labels = (part[sampler.batch(steps)] for part in train)
            loss_fn = functools.partial(fastmine.triplet_loss, labels=labels, mining="semihard")
            optimizer.zero_grad()
            if options is None:
                loss_fn(model(images)).backward()
            else:
                fastmine.cached_backward(model, images, loss_fn, chunk_size=CHUNK, **options)
            optimizer.step()
            spent += time.perf_counter() - started
            steps += 1
        curve.append((spent, steps, recall(model, *test)))
    return curve


def report(runs, picture):
    figure = Figure(figsize=(7, 3.8), dpi=110, layout="constrained")
    panel = figure.add_subplot(xlabel="seconds of training", ylabel="recall@1, unseen characters")
    for arm in ARMS:
        seconds, steps, recalls = np.array([run[arm] for run in runs]).transpose(2, 0, 1)
        panel.plot(seconds.mean(0), recalls.mean(0), ".-", label=arm)
        panel.fill_between(seconds.mean(0), recalls.min(0), recalls.max(0), alpha=0.15)
        cells = [f"{seed.mean():.3f} ({seed.min():.3f}–{seed.max():.3f})" for seed in recalls.T]
        print(f"{arm}, {steps[:, -1].mean():.0f} steps: {', '.join(cells)}")
    panel.set_title(f"Omniglot: mean and range of {len(runs)} seeds")
    panel.legend(frameon=False, loc="lower right")
    figure.savefig(picture)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--seconds", type=float, default=24, help="for each arm and seed")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("runs/importance-omniglot"))
    args = parser.parse_args()
    arrays = {name: torch.from_numpy(array) for name, array in np.load(args.data).items()}
    train, test = (
        (arrays[f"{split}_images"][:, None] / 255, arrays[f"{split}_labels"].long())
        for split in ("train", "test")
    )
    args.out.mkdir(parents=True, exist_ok=True)
    paths = [args.out / f"{args.seconds:g}s-seed-{seed}.json" for seed in range(args.seeds)]
    for seed, path in enumerate(paths):
        if not path.exists():
            run = {arm: run_arm(ARMS[arm], seed, args.seconds, train, test) for arm in ARMS}
            path.write_text(json.dumps(run))
    report([json.loads(path.read_text()) for path in paths], args.out / "recall.png")


if __name__ == "__main__":
    main()
