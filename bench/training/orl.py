"""ORL faces with ten people held out: NN2's layers, trained, beside raw pixels and untrained.

    python -m bench.training.orl orl_faces --out runs/orl

It continues the run in --out if there is one.
"""

import argparse
import json
import logging
from pathlib import Path

from fastmine.train import metrics
from fastmine.train.dataset import hold_out
from fastmine.train.ranks import Ranks
from fastmine.train.recipe import Recipe
from fastmine.train.run import Settings, train
from fastmine.train.sources import read_data
from fastmine.train.summary import table
from fastmine.train.trainer import Trainer

RECIPE = {
    "model": "nn2",
    "image_size": 48,
    "holdout": 10,
    "steps": 200,
    "batch_size": 100,
    "per_identity": 5,
    "batch_norm": True,
    "augment": True,
    "flip": True,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/orl"))
    parser.add_argument("--recipe", type=json.loads, default={}, help="changes to it, as JSON")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    settings = Settings(resume=True, checkpoint_seconds=20)
    _, trained = train(args.data, args.out, RECIPE | args.recipe, settings)

    recipe, data = Recipe(**trained["recipe"]), read_data(args.data)
    held, _ = hold_out(data.labels, recipe.holdout, recipe.seed)
    embeddings = Trainer(recipe, data[~held], Ranks()).model.embed(data[held])
    untrained, _ = metrics.score(embeddings, data[held].labels)
    print(table({"trained": trained, "raw pixels": trained["raw_pixels"], "untrained": untrained}))


if __name__ == "__main__":
    main()
