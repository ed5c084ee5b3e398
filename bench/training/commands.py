"""Every command from start-up to exit, at a usual size and at ten times that.

    python -m bench.training.commands

The data is synthetic: 16×16 grey PNG files, so that the network hides as little as possible.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

SIZES = (10_000, 100_000)
PER_IDENTITY = 10
SMALL = [
    "--help",
    "train --help",
    "evaluate --help",
    "embed --help",
    "verify --help",
    "reproduce siamese --help",
    "train --no-such-option",
    "train --out demo",
    "train --out demo --resume",
    "verify demo 10000/0/0.png 10000/1/0.png",
]
SCALED = [
    "train {n} --out run{n} --steps 20",
    "embed run{n} {n} --out folder{n}.npz",
    "embed run{n} {n}.csv --out listed{n}.npz",
    "embed run{n} {n}.npz --out arrays{n}.npz",
    "evaluate run{n} {n}.npz",
    "evaluate run{n} {n} --pairs {n}.txt",
]


def write_data(folder, count):
    """`count` images as a folder, a CSV file and an .npz, and LFW's share of pairs for them."""
    random, identities = np.random.default_rng(0), count // PER_IDENTITY
    faces = random.normal(128, 40, (identities, 1, 4, 4)).repeat(4, 2).repeat(4, 3)
    rows = []
    images = np.empty((identities, PER_IDENTITY, 16, 16), np.uint8)
    for identity, face in enumerate(faces):
        (folder / f"{count}/{identity}").mkdir(parents=True)
        images[identity] = random.normal(face, 30, images.shape[1:]).clip(0, 255)
        for number, pixels in enumerate(images[identity]):
            name = f"{count}/{identity}/{number}.png"
            Image.fromarray(pixels).save(folder / name, compress_level=1)
            rows.append(f"{name},{identity}\n")
    (folder / f"{count}.csv").write_text("".join(rows))
    labels = np.arange(count) // PER_IDENTITY
    np.savez(folder / f"{count}.npz", images=images.reshape(-1, 16, 16), labels=labels)
    each = count * 3 // 10
    people = random.integers(identities - 1, size=each)
    pairs = "".join(f"{one} 0 1\n" for one in people)
    pairs += "".join(f"{one} 2 {one + 1} 3\n" for one in people)
    (folder / f"{count}.txt").write_text(f"{each}\n{pairs}")


def measure(folder, *arguments):
    """The seconds and the peak resident megabytes of one Python process."""
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != (2 if "--no-such-option" in arguments else 0):
            log.seek(0)
            raise SystemExit(f"{' '.join(arguments)} failed:\n{log.read()}")
    return f"{seconds:.2f} | {usage.ru_maxrss / (1e6 if sys.platform == 'darwin' else 1e3):,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="*", default=SIZES, help="numbers of images")
    sizes = parser.parse_args().sizes
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for count in {SIZES[0], *sizes}:
            write_data(folder, count)
        print("| Command | Seconds | MB |\n|---|--:|--:|")
        print(f"| `python -c 'import torch'` | {measure(folder, '-c', 'import torch')} |")
        for command in SMALL + [line.format(n=count) for line in SCALED for count in sizes]:
            figures = measure(folder, "-m", "fastmine", *command.split())
            print(f"| `{command}` | {figures} |", flush=True)
        demo = json.loads((folder / "demo/metrics.json").read_text())
    print(f"\nThe demo trains for {demo['seconds']:.2f} s, {demo['overhead_share']:.1%} overhead.")


if __name__ == "__main__":
    main()
