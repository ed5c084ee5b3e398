"""One training step at the paper's resolution and batch of 1,800: its memory, and where time goes.

    python -m bench.training.full_step nn2

The images are JPEG files of smooth random patterns, read from disk.
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fastmine.app.allocator import reuse_freed_memory
from fastmine.app.data.sources import read_data
from fastmine.app.ranks import Ranks
from fastmine.app.runs.recipe import MODELS
from fastmine.app.training.defaults import make_recipe
from fastmine.app.training.trainer import Trainer


def write_images(folder):
    random = np.random.default_rng(0)
    # Five more identities than a batch's 45, for the random negatives.
    for identity in range(50):
        (folder / str(identity)).mkdir()
        face = random.normal(128, 30, (8, 8, 3))
        for number in range(40):
            pixels = random.normal(face, 30).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).resize((250, 250)).save(folder / f"{identity}/{number}.jpg")


class TimedLoss(torch.nn.Module):
    """The loss computes its gradient in the forward pass, so this is nearly all of its time."""

    def __init__(self, loss):
        super().__init__()
        self.loss, self.seconds = loss, 0.0

    def forward(self, *arguments, **options):
        started = time.perf_counter()
        value = self.loss(*arguments, **options)
        self.seconds += time.perf_counter() - started
        return value


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--batch-size", type=int, default=1800)
    parser.add_argument("--reuse-memory", action="store_true", help="as `fastmine train` does")
    args = parser.parse_args()
    if args.reuse_memory:
        reuse_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        write_images(Path(folder))
        data = read_data(Path(folder))
        options = {"model": args.model, "batch_size": args.batch_size}
        # The small networks take FaceNet's recipe too, so that the steps compare.
        unused = "batch_norm", "local_contrast", "augment", "flip", "jitter"
        options |= dict.fromkeys(unused, False) | {"loss": "triplet"}
        options |= {"optimizer": "adagrad", "per_identity": min(40, args.batch_size // 8)}
        trainer = Trainer(make_recipe(options, data), data, Ranks())
        trainer.criterion = loss = TimedLoss(trainer.criterion)
        first = next(trainer.model.parameters())
        before, started = first.detach().clone(), time.perf_counter()
        batch = next(trainer.load(range(1)))
        loading = time.perf_counter() - started
        value = trainer.step(batch, 0, 0.0)
        total = time.perf_counter() - started
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"{args.model}, batch {tuple(batch.pixels.shape)}, loss {value:.4f}")
    print(f"first layer moved by {(first.detach() - before).norm() / before.norm():.2e} of itself")
    print(f"step {total:.1f} s, peak resident memory {peak / 1e9:.2f} GB")
    print(f"loading {loading:.2f} s ({loading / total:.1%})")
    print(f"loss {1e3 * loss.seconds:.1f} ms ({loss.seconds / total:.3%})")


if __name__ == "__main__":
    main()
