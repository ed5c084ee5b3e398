"""ORL faces with ten people held out: the default recipe, beside raw pixels and no training.

    python -m bench.training.orl orl_faces
    python -m bench.training.orl orl_faces --model facebook/dinov2-small

Each seed chooses its own ten people. Its run has a folder in --out, and is continued if it is
there already. A pretrained network is also scored frozen, by all of its own features.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fastmine.app.allocator import reuse_freed_memory
from fastmine.app.data.holdout import hold_out
from fastmine.app.data.sources import read_data
from fastmine.app.evaluation import metrics
from fastmine.app.ranks import Ranks
from fastmine.app.runs.recipe import Recipe
from fastmine.app.training.run import train
from fastmine.app.training.trainer import Trainer


def frozen_features(model, data, size):
    chunks = data.chunks(10, replace(model.preprocess, size=tuple(size)))
    with torch.no_grad():
        found = [model.network.features((x - model.mean) / model.deviation) for x in chunks]
    return torch.nn.functional.normalize(torch.cat(found))


def one_split(path, out, options):
    _, trained = train(path, out, options, resume=True)
    recipe, data = Recipe(**trained["recipe"]), read_data(path)
    held, _ = hold_out(data.labels, recipe.holdout, recipe.seed)
    model, unseen = Trainer(recipe, data[~held], Ranks()).model, data[held]
    if recipe.backbone:
        sizes = {"Frozen": recipe.image_size, "Frozen, at its own size": recipe.backbone["size"]}
        others = {name: frozen_features(model, unseen, size) for name, size in sizes.items()}
    else:
        others = {"Untrained": model.embed(unseen)}
    scores = {name: metrics.score(rows, unseen.labels) for name, rows in others.items()}
    return {"Trained": trained, **scores, "Raw pixels": trained["raw_pixels"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", help="by default, the trainer's choice")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--recipe", type=json.loads, default={}, help="further options, as JSON")
    parser.add_argument("--out", type=Path, default=Path("runs/orl"))
    args = parser.parse_args()
    reuse_freed_memory()
    options = {"holdout": 10} | ({"model": args.model} if args.model else {}) | args.recipe
    name, rows = Path(args.model or "default").name, []

    def show(title, figures):
        print(f"| {title} |", *(f"{a:.1%}, {b:.3f} |" for a, b in figures), flush=True)

    for seed in args.seeds:
        columns = one_split(args.data, args.out / f"{name}-{seed}", options | {"seed": seed})
        if not rows:
            print("| Seed: accuracy, MAP@R |", *(f"{title} |" for title in columns))
        rows.append([(found["accuracy"], found["map_at_r"]) for found in columns.values()])
        show(seed, rows[-1])
    show("Mean", np.mean(rows, 0))


if __name__ == "__main__":
    main()
