"""Everything that decides a run's weights, and the defaults for each model and data set."""

import math
from dataclasses import dataclass, replace
from typing import Any

from fastmine import models
from fastmine.checks import check_choice, check_count
from fastmine.options import triplet_options
from fastmine.train.dataset import LabelledImages
from fastmine.train.depth import DEPTHS
from fastmine.train.images import Framing
from fastmine.train.survey import survey

MODELS: dict[str, Any] = {
    "nn1": models.NN1,
    "nn2": models.NN2,
    "nn3": models.NN3,
    "nn4": models.NN4,
    "small-cnn": models.SmallCNN,
}
PAPER_SIZES = {"nn1": 220, "nn2": 224, "nn3": 160, "nn4": 96}
LEARNING_RATES = {"adagrad": 0.05, "adam": 0.001}
DEMO = {"model": "small-cnn", "steps": 150}
DEMO_OPTIMIZER = {"optimizer": "adam", "learning_rate": 0.003}
# 32 images of 224×224 leave about 2 GB of activations in NN1 and NN2.
CHUNK_PIXELS = 32 * 224 * 224
SMALL_IMAGES = 64


@dataclass(frozen=True)
class Recipe:
    """Each field is the command-line option of that name. The defaults are FaceNet's."""

    model: str
    image_size: int
    channels: int
    learning_rate: float
    chunk_size: int
    steps: int = 1000
    seed: int = 0
    batch_size: int = 1800
    per_identity: int = 40
    optimizer: str = "adagrad"
    mining: str = "semihard"
    margin: float = 0.2
    soft: bool = False
    batch_norm: bool = False
    mixed_precision: bool = False
    augment: bool = False
    flip: bool = False
    keep: float = 1.0
    offline_every: int = 0
    offline_subset: int = 10_000
    holdout: int | None = None
    bit_depth: int | None = None  # None in a run of format 1: see `Framing`

    def __post_init__(self) -> None:
        triplet_options(self.mining, self.margin)
        check_choice("--optimizer", self.optimizer, LEARNING_RATES)
        if self.bit_depth not in (None, *DEPTHS):
            raise ValueError(f"--bit-depth is {self.bit_depth} but must be one of {DEPTHS}")
        least = {"chunk_size": 1, "steps": 1, "seed": 0, "per_identity": 2, "offline_every": 0}
        least["batch_size"] = 2 * self.per_identity
        if self.offline_every:
            least["offline_subset"] = 2 * self.per_identity
        for name, bound in least.items():
            if check_count(flag(name), getattr(self, name), bound) >= 2**63:
                raise ValueError(f"{flag(name)} is {getattr(self, name)} but must be below 2⁶³")
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"--learning-rate is {self.learning_rate} but must be above 0")
        if not 0 < self.keep <= 1:
            raise ValueError(f"--keep is {self.keep} but must be above 0 and at most 1")
        if self.keep < 1 and self.batch_norm:
            raise ValueError("--keep needs independent rows, so it cannot go with --batch-norm")
        if self.offline_every and self.mining not in ("hard", "semihard"):
            raise ValueError(
                f"--offline-every lists its triplets, and --mining {self.mining} has billions in "
                "a subset; use semihard or hard"
            )

    @property
    def framing(self) -> Framing:
        return Framing(self.image_size, self.channels, self.bit_depth)

    @property
    def accumulator(self) -> float:
        """Where AdaGrad's sum of squares starts.

        From zero, its first step moves every weight by the whole learning rate. At 0.05 that is
        more than a deep network's weights, and collapses it. The small one can take long steps.
        """
        return 0.1 if self.model in PAPER_SIZES else 1e-5

    def rate_at(self, progress: float) -> float:
        """The learning rate: level for 70% of the run, then falling evenly to a hundredth."""
        return self.learning_rate * min(1.0, max((1 - progress) / 0.3, 0.01))


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def make_recipe(given: dict[str, Any], data: LabelledImages) -> Recipe:
    """The options given, with the rest chosen to suit the model and the images."""
    side, channels, bit_depth = survey(data)
    model = given.get("model", "small-cnn" if side <= SMALL_IMAGES else "nn2")
    optimizer = given.get("optimizer", Recipe.optimizer)
    check_choice("--model", model, MODELS)
    check_choice("--optimizer", optimizer, LEARNING_RATES)
    size = given.get("image_size", PAPER_SIZES.get(model, min(side, SMALL_IMAGES)))
    if not 1 <= size <= 1024:
        raise ValueError(f"--image-size is {size} but must be 1 to 1024")
    batch_size = check_count("--batch-size", given.get("batch_size", Recipe.batch_size), 4)
    defaults = {
        "model": model,
        "image_size": size,
        "channels": 3 if model in PAPER_SIZES else channels,
        "bit_depth": bit_depth,
        "learning_rate": LEARNING_RATES[optimizer],
        "chunk_size": max(CHUNK_PIXELS // size**2, 2),
        "per_identity": min(Recipe.per_identity, max(batch_size // 8, 2)),
    }
    return Recipe(**(defaults | given))


def resumed_recipe(saved: Recipe, given: dict[str, Any]) -> Recipe:
    """The saved recipe. Only the length and the chunk size may be changed."""
    changed = [
        f"{flag(name)} is {value} but was {getattr(saved, name)}"
        for name, value in given.items()
        if value != getattr(saved, name) and name not in ("steps", "chunk_size")
    ]
    if changed:
        raise ValueError(f"A resumed run keeps its options: {'; '.join(changed)}")
    return replace(saved, **given)


def demo_options(given: dict[str, Any]) -> dict[str, Any]:
    return DEMO | ({} if "optimizer" in given else DEMO_OPTIMIZER) | given
