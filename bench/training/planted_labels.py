"""Plants 40 wrong labels, trains with no options, and counts how many each ranking finds.

    python -m bench.training.planted_labels omniglot.npz

DATA is cut to its first 50 identities, and its images must be of one size.
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import fastmine
from fastmine.app.allocator import reuse_freed_memory
from fastmine.app.data.decoding import decode
from fastmine.app.data.sources import read_data
from fastmine.app.inference.suspects import suspect_labels
from fastmine.app.training.run import train
from fastmine.train import load_run

PLANTED, IDENTITIES = 40, 50


def rankings(embeddings, labels):
    classes = torch.from_numpy(labels)
    neighbours = classes[fastmine.nearest_neighbors(embeddings, k=10)[1]]
    scores = {"Neighbours with another label, of ten": (neighbours != classes[:, None]).sum(1)}
    for margin in (0.2, 0.7):
        found = fastmine.importance_scores(embeddings, classes, mining="all", margin=margin)
        scores[f"Importance scores, margin {margin}"] = found
    orders = {name: x.argsort(descending=True, stable=True).tolist() for name, x in scores.items()}
    suspects = suspect_labels(embeddings, labels, np.arange(len(labels)))
    return {"suspect_labels.csv": list(suspects)} | orders


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/planted"))
    args = parser.parse_args()
    reuse_freed_memory()
    data, random = read_data(args.data), np.random.default_rng(0)
    data = data[data.labels < IDENTITIES]
    images, labels = np.stack([decode(image) for image in data.images]), data.labels.copy()
    wrong, count = random.choice(len(labels), PLANTED, replace=False), labels.max() + 1
    labels[wrong] = (labels[wrong] + random.integers(1, count, PLANTED)) % count
    args.out.mkdir(parents=True, exist_ok=True)
    np.savez(planted := args.out / f"{args.data.stem}.npz", images=images, labels=labels)
    train(planted, run := args.out / args.data.stem, {}, resume=True)
    for name, rows in rankings(load_run(run).embed(images), labels).items():
        hits = np.isin(rows, wrong)
        print(f"{name}: {hits[:PLANTED].sum()} in its first 40, {hits.sum()} in all {len(rows):,}")


if __name__ == "__main__":
    main()
