"""20-way one-shot accuracy on Omniglot's unseen alphabets, against training time.

    python -m bench.training.omniglot omniglot.npz --minutes 15

Two arms train the small CNN with one recipe, seed and wall-clock: fastmine's semi-hard loss, and
pytorch-metric-learning's semi-hard miner and loss. The clock stops while accuracy is measured.
The .npz holds train_images, train_labels, test_images and test_labels, in Omniglot's own order.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import fastmine
from fastmine.app.data.sources import read_data
from fastmine.app.ranks import Ranks
from fastmine.app.training.defaults import make_recipe
from fastmine.app.training.trainer import Trainer

RECIPE = {
    "model": "small-cnn",
    "loss": "triplet",
    "warmup": 0.0,
    "decay": 0.3,
    "batch_size": 512,
    "per_identity": 8,
    "optimizer": "adam",
    "learning_rate": 0.003,
    "batch_norm": True,
    "augment": True,
    "mixed_precision": True,
}
ARMS = ("fastmine", "pytorch-metric-learning")
# Characters in each of the twenty evaluation alphabets, from Angelic to ULOG.
ALPHABETS = [20, 26, 26, 26, 26, 26, 45, 45, 41, 26, 47, 40, 30, 45, 46, 28, 23, 25, 42, 26]
WAYS, DRAWINGS, EPISODES = 20, 20, 1000
MEASURED_AT = (0.03, 0.06, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7, 0.85, 1.0)


class PeerLoss(torch.nn.Module):
    def __init__(self, margin):
        from pytorch_metric_learning import distances, losses, miners

        super().__init__()
        squared = distances.LpDistance(power=2)
        self.miner = miners.TripletMarginMiner(margin, "semihard", distance=squared)
        self.loss = losses.TripletMarginLoss(margin, distance=squared)

    def forward(self, embeddings, labels, triplets=None):
        # Like fastmine's, its distances are in float32 whatever the network runs in.
        with torch.autocast("cpu", enabled=False):
            return self.loss(embeddings, labels, self.miner(embeddings, labels))


def one_shot_accuracy(embeddings, groups):
    """In each episode, 20 characters of one group, one drawing each to learn and one to test."""
    random, right = np.random.default_rng(0), 0
    drawings = embeddings.view(-1, DRAWINGS, embeddings.shape[1])
    for episode in range(EPISODES):
        characters = random.choice(groups[episode % len(groups)], WAYS, replace=False)
        shown, asked = random.choice(DRAWINGS, 2, replace=False)
        _, found = fastmine.nearest_neighbors(
            drawings[characters, asked], drawings[characters, shown]
        )
        right += int((found[:, 0] == torch.arange(WAYS)).sum())
    return right / (EPISODES * WAYS)


def run_arm(arm, path, seconds, options):
    train, test = read_data(path, "train"), read_data(path, "test")
    characters = np.arange(sum(ALPHABETS))
    if not np.array_equal(test.labels, characters.repeat(DRAWINGS)):
        raise SystemExit(f"{path} must hold the 659 evaluation characters in order, 20 of each")
    trainer = Trainer(make_recipe(options, train), train, Ranks())
    if arm != "fastmine":
        trainer.criterion = PeerLoss(trainer.recipe.margin)
    batches, spent, steps, curve = trainer.load(range(10**9)), 0.0, 0, []
    for share in MEASURED_AT:
        while spent < share * seconds:
            started = time.perf_counter()
            trainer.step(next(batches), steps, spent / seconds)
            spent += time.perf_counter() - started
            steps += 1
        embeddings = trainer.model.embed(test)
        accuracy = one_shot_accuracy(embeddings, [characters])
        curve.append({"seconds": round(spent, 1), "steps": steps, "accuracy": accuracy})
        print(f"{arm}: {accuracy:.2%} after {spent:.0f} s, {steps} steps", flush=True)
    within = one_shot_accuracy(embeddings, np.split(characters, np.cumsum(ALPHABETS)[:-1]))
    print(f"{arm}: {within:.2%} with all 20 characters from one alphabet")
    return {"recipe": options, "budget": seconds, "curve": curve, "within_alphabet": within}


def compare(results, picture):
    ours, theirs = (results[arm]["curve"] for arm in ARMS)
    goal = theirs[-1]
    reached = next((point for point in ours if point["accuracy"] >= goal["accuracy"]), None)
    when = f"by {reached['seconds']:.0f} s" if reached else "never"
    print(f"The peer's final {goal['accuracy']:.2%} ({goal['seconds']:.0f} s) is reached {when}.")
    figure = Figure(figsize=(7, 3.6), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel="seconds of training", ylabel="20-way one-shot accuracy, %")
    for arm, curve in zip(ARMS, (ours, theirs), strict=True):
        points = np.array([(point["seconds"], 100 * point["accuracy"]) for point in curve])
        axes.plot(*points.T, ".-", label=f"{arm} ({curve[-1]['steps']:,} steps)")
    axes.axhline(100 * goal["accuracy"], color="grey", linestyle=":", linewidth=1)
    axes.set(title="Omniglot, unseen alphabets", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(picture)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=15, help="for each arm")
    parser.add_argument("--arm", choices=ARMS, help="run only this one; the other's result is kept")
    parser.add_argument("--recipe", type=json.loads, default={}, help="changes to it, as JSON")
    parser.add_argument("--out", type=Path, default=Path("runs/omniglot.json"))
    args = parser.parse_args()
    options, seconds = RECIPE | args.recipe, 60 * args.minutes
    kept = json.loads(args.out.read_text()) if args.out.exists() else {}
    results = {k: v for k, v in kept.items() if (v["recipe"], v["budget"]) == (options, seconds)}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for arm in [args.arm] if args.arm else ARMS:
        results[arm] = run_arm(arm, args.data, seconds, options)
        args.out.write_text(json.dumps(results, indent=2) + "\n")
    if len(results) == len(ARMS):
        compare(results, args.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
