"""Everything that decides a run's weights."""

import inspect
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fastmine import models
from fastmine.app.data.preprocessing import FITS, Preprocessing
from fastmine.app.runs import migration, storage
from fastmine.arguments.values import check_choice, check_count
from fastmine.modules import LOSSES, ClassifierLoss, FusedLossModule

PAPER_SIZES = {"nn1": 220, "nn2": 224, "nn3": 160, "nn4": 96}
MODELS: dict[str, Any] = {name: getattr(models, name.upper()) for name in PAPER_SIZES}
MODELS |= {"small-cnn": models.SmallCNN, "small-resnet": models.SmallResNet}
LEARNING_RATES = {"adagrad": 0.05, "adam": 0.001}
WIDTH = 128  # of an embedding


@dataclass(frozen=True)
class Recipe:
    """Each field is the command-line option of that name. The defaults are FaceNet's."""

    model: str
    image_size: tuple[int, int]  # height, width
    channels: int
    learning_rate: float
    chunk_size: int
    steps: int = 1000
    seed: int = 0
    batch_size: int = 1800
    per_identity: int = 40
    optimizer: str = "adagrad"
    loss: str = "triplet"
    mining: str = "semihard"
    margin: float | None = None  # the loss's own
    soft: bool = False
    batch_norm: bool = False
    mixed_precision: bool = False
    augment: bool = False
    flip: bool = False
    jitter: bool = False
    keep: float = 1.0
    offline_every: int = 0
    offline_subset: int = 10_000
    holdout: int | None = None
    fit: str = "pad"
    bit_depth: int | None = None
    float_max: float | None = None
    backbone: dict[str, Any] | None = None  # no option: what a pretrained model says of itself
    first_format: int = storage.FORMAT_VERSION  # no option: the format in which the run began

    def __post_init__(self) -> None:
        object.__setattr__(self, "image_size", parse_size(self.image_size))
        check_choice("--loss", self.loss, LOSSES)
        own = inspect.signature(LOSSES[self.loss].parse).parameters
        if self.margin is None and "margin" in own:
            object.__setattr__(self, "margin", own["margin"].default)
        foreign = ["margin"] if "margin" not in own else []
        for name in [] if self.loss == "triplet" else ["mining", "soft", "offline_every", *foreign]:
            if getattr(self, name) != getattr(Recipe, name):
                raise ValueError(f"{flag(name)} does not apply to --loss {self.loss}")
        self.criterion(classes=1)  # the loss checks its own options
        if self.loss == "info_nce" and self.per_identity != 2:
            raise ValueError("--loss info_nce takes pairs, so --per-identity must be 2")
        if self.backbone and self.batch_norm:
            raise ValueError("--batch-norm does not apply to a pretrained model")
        check_choice("--optimizer", self.optimizer, LEARNING_RATES)
        check_choice("--fit", self.fit, FITS)
        if self.bit_depth not in (None, *range(1, 17)):
            raise ValueError(f"--bit-depth is {self.bit_depth} but must be 1 to 16")
        least = {"chunk_size": 1, "steps": 1, "seed": 0, "per_identity": 2, "offline_every": 0}
        least["batch_size"] = 2 * self.per_identity
        if self.offline_every:
            least["offline_subset"] = 2 * self.per_identity
        for name, bound in least.items():
            if check_count(flag(name), getattr(self, name), bound) >= 2**63:
                raise ValueError(f"{flag(name)} is {getattr(self, name)} but must be below 2⁶³")
        for name in ("learning_rate", "float_max"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"{flag(name)} is {value} but must be above 0")
        if not 0 < self.keep <= 1:
            raise ValueError(f"--keep is {self.keep} but must be above 0 and at most 1")
        if self.keep < 1 and self.batch_norm:
            raise ValueError("--keep needs independent rows, so it cannot go with --batch-norm")
        if self.offline_every and self.mining not in ("hard", "semihard"):
            raise ValueError("--offline-every lists its triplets; use --mining semihard or hard")

    def criterion(self, classes: int) -> FusedLossModule:
        kind = LOSSES[self.loss]
        options: dict[str, Any] = {} if self.margin is None else {"margin": self.margin}
        if self.loss == "triplet":
            options |= {"mining": self.mining, "soft": self.soft}
        return kind(*(classes, WIDTH) if issubclass(kind, ClassifierLoss) else (), **options)

    @property
    def preprocess(self) -> Preprocessing:
        kind = migration.PREPROCESSING.get(self.first_format, Preprocessing)
        return kind(self.image_size, self.channels, self.fit, self.bit_depth, self.float_max)

    @property
    def accumulator(self) -> float:
        """Where AdaGrad's sum of squares starts.

        From zero, its first step moves every weight by the whole learning rate. At 0.05 that is
        more than a deep network's weights, and collapses it. The small one can take long steps.
        """
        return 0.1 if self.model in PAPER_SIZES or self.backbone else 1e-5

    def rate_at(self, progress: float) -> float:
        """The learning rate: level for 70% of the run, then falling evenly to a hundredth."""
        # Adam's first steps are its longest, and would undo some of the pretraining.
        rising = (progress + 1 / self.steps) / 0.1 if self.backbone else 1.0
        return self.learning_rate * min(1.0, rising, max((1 - progress) / 0.3, 0.01))


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def parse_size(size: object) -> tuple[int, int]:
    """Height and width, from 64, "128x64" or a pair."""
    text = "x".join(map(str, size)) if isinstance(size, list | tuple) else str(size)
    sides = [int(side) if side.isdecimal() else 0 for side in re.split("[xX×]", text, maxsplit=1)]
    if not 1 <= min(sides) <= max(sides) <= 1024:
        raise ValueError(f"--image-size is {text} but must be like 96 or 128x64, from 1 to 1024")
    return sides[0], sides[-1]


def stored_recipe(run: Path, metadata: dict[str, Any]) -> Recipe:
    with storage.damage_reported(run / storage.CHECKPOINT):
        return Recipe(**migration.upgraded_recipe(metadata["recipe"], metadata["format"]))


def with_range(recipe: Recipe, given: dict[str, Any]) -> Recipe:
    """If the user states the images' range, that replaces the reading of earlier formats."""
    stated = {x: given[x] for x in ("bit_depth", "float_max") if given.get(x) is not None}
    return replace(recipe, **stated, first_format=storage.FORMAT_VERSION) if stated else recipe


def resumed_recipe(saved: Recipe, given: dict[str, Any]) -> Recipe:
    """The saved recipe. Only the length and the chunk size may be changed, or an unknown range."""
    saved = saved if saved.first_format >= 3 else with_range(saved, given)
    recipe = replace(saved, **given)
    changed = [
        f"{flag(name)} is {getattr(recipe, name)} but was {getattr(saved, name)}"
        for name in given
        if getattr(recipe, name) != getattr(saved, name) and name not in ("steps", "chunk_size")
    ]
    if changed:
        raise ValueError(f"A resumed run keeps its options: {'; '.join(changed)}")
    return recipe
