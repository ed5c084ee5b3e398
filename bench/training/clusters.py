"""`fastmine cluster` on Omniglot's unseen characters, and on 100,000 made-up embeddings.

    python -m bench.training.clusters omniglot.npz
    python -m bench.training.clusters

The run has no options, and is continued if it is in --out already. Raw pixels, at unit length, go
through the same clustering, and may choose their threshold on the test set itself.
"""

import argparse
import resource
import time
from pathlib import Path

import torch
from sklearn.metrics import adjusted_rand_score
from torch.nn.functional import normalize

from fastmine.app.allocator import reuse_freed_memory
from fastmine.app.data.sources import read_data
from fastmine.app.evaluation.threshold import choose_threshold
from fastmine.app.inference.cluster_threshold import threshold_for_run
from fastmine.app.inference.clustering import cluster
from fastmine.app.training.run import train
from fastmine.train import load_run


def show(name, rows, labels, threshold):
    started = time.process_time()
    found = cluster(rows, threshold)
    print(
        f"{name}, threshold {threshold:.3f}: adjusted Rand index "
        f"{adjusted_rand_score(labels, found):.3f}, {found.max() + 1:,} clusters, "
        f"{time.process_time() - started:.0f} s of CPU",
        flush=True,
    )


def omniglot(path, out):
    reuse_freed_memory()
    train(path, out, {}, resume=True)
    test = read_data(path, "test")
    rows = load_run(out).embed(test)
    show("Model, by default", rows, test.labels, threshold_for_run(out, rows))
    for far in (0.001, 0.003, 0.01):
        show(f"Model, --far {far}", rows, test.labels, choose_threshold(out, far, None).distance)
    pixels = normalize(torch.from_numpy(test.images).flatten(1).float())
    for threshold in (0.6, 0.8, 1.0):
        show("Raw pixels", pixels, test.labels, threshold)


def made_up():
    """Identities of 20 in 16 of 128 dimensions, near enough to form one connected graph."""
    torch.manual_seed(0)
    labels = torch.randperm(100_000) // 20
    rows = torch.randn(5000, 16)[labels] + 0.3 * torch.randn(len(labels), 16)
    show("100,000 rows", normalize(rows @ torch.randn(16, 128)), labels, 0.3)
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--out", type=Path, default=Path("runs/omniglot-default"))
    args = parser.parse_args()
    omniglot(args.data, args.out) if args.data else made_up()
