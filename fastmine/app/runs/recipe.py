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
from fastmine.modules import LOSSES, ClassifierLoss, FusedLossModule, KeyedLoss

PAPER_SIZES = {"nn1": 220, "nn2": 224, "nn3": 160, "nn4": 96}
MODELS: dict[str, Any] = {name: getattr(models, name.upper()) for name in PAPER_SIZES}
MODELS |= {"small-cnn": models.SmallCNN, "small-resnet": models.SmallResNet}
LEARNING_RATES = {"adagrad": 0.05, "adam": 0.001}
LIGHTINGS = "exposure", "brightness"
LARGEST_DIM = 8192
LOWEST_RATE = 0.01  # as a share of the highest


@dataclass(frozen=True)
class Recipe:
    """The first block of fields are the command's options. The defaults are FaceNet's."""

    model: str
    image_size: tuple[int, int]  # height, width
    channels: int
    learning_rate: float
    chunk_size: int
    steps: int = 1000
    seed: int = 0
    dim: int | None = 128  # None takes a pretrained network's features as they are
    batch_size: int = 1800
    per_identity: int = 40
    optimizer: str = "adagrad"
    loss: str = "triplet"
    mining: str = "semihard"
    margin: float | None = None  # the loss's own
    soft: bool = False
    batch_norm: bool = False
    local_contrast: bool = False
    mirror: bool = False
    mixed_precision: bool = False
    augment: bool = False
    rigid: bool = False
    flip: bool = False
    jitter: bool = False
    keep: float = 1.0
    offline_every: int = 0
    offline_subset: int = 10_000
    holdout: int | None = None
    fit: str = "pad"
    bit_depth: int | None = None
    float_max: float | None = None

    warmup: float = 0.0  # the share of the run over which the learning rate rises
    decay: float = 0.3  # and that over which it falls
    lighting: str = "exposure"  # what `jitter` varies
    backbone: dict[str, Any] | None = None  # what a pretrained model says of itself
    base_run: str | None = None  # the run that --model named; `model` is then that run's
    first_format: int = storage.FORMAT_VERSION  # the format in which the run began

    def __post_init__(self) -> None:
        object.__setattr__(self, "image_size", parse_size(self.image_size))
        check_choice("--loss", self.loss, LOSSES)
        margin = inspect.signature(LOSSES[self.loss].parse).parameters.get("margin")
        if self.margin is None and margin is not None:
            object.__setattr__(self, "margin", margin.default)
        self._check_loss(has_margin=margin is not None)
        self._check_values()
        self._check_network()

    def _check_loss(self, has_margin: bool) -> None:
        foreign = [] if self.loss == "triplet" else ["mining", "soft", "offline_every"]
        if not has_margin:
            foreign.append("margin")
        for name in foreign:
            if getattr(self, name) != getattr(Recipe, name):
                raise ValueError(f"{flag(name)} does not apply to --loss {self.loss}")
        self.criterion(classes=1, width=1)  # the loss checks its own options
        if takes_pairs(self.loss) and self.per_identity != 2:
            raise ValueError(f"--loss {self.loss} takes pairs, so --per-identity must be 2")
        if self.offline_every and self.mining not in ("hard", "semihard"):
            raise ValueError("--offline-every lists its triplets; use --mining semihard or hard")

    def _check_values(self) -> None:
        check_choice("--optimizer", self.optimizer, LEARNING_RATES)
        check_choice("--fit", self.fit, FITS)
        check_choice("lighting", self.lighting, LIGHTINGS)
        if self.bit_depth not in (None, *range(1, 17)):
            raise ValueError(f"--bit-depth is {self.bit_depth} but must be 1 to 16")
        if self.dim is not None and not 2 <= self.dim <= LARGEST_DIM:
            raise ValueError(f"--dim is {self.dim} but must be 2 to {LARGEST_DIM}")
        least = {"chunk_size": 1, "steps": 0, "seed": 0, "per_identity": 2, "offline_every": 0}
        least["batch_size"] = 2 * self.per_identity
        if self.offline_every:
            least["offline_subset"] = 2 * self.per_identity
        for name, bound in least.items():
            if check_count(flag(name), getattr(self, name), bound) >= 2**63:
                raise ValueError(f"{flag(name)} is {getattr(self, name)} but must be below 2^63")
        for name in ("learning_rate", "float_max"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{flag(name)} is {value} but must be above 0")
        if not (0 <= self.warmup <= 1 and 0 < self.decay <= 1):
            raise ValueError(f"warmup {self.warmup} and decay {self.decay} must be shares of a run")
        if not 0 < self.keep <= 1:
            raise ValueError(f"--keep is {self.keep} but must be above 0 and at most 1")

    def _check_network(self) -> None:
        for name in ("batch_norm", "local_contrast"):
            if self.backbone and getattr(self, name):
                raise ValueError(f"{flag(name)} does not apply to a pretrained model")
        if self.keep < 1 and self.batch_norm:
            raise ValueError("--keep needs independent rows, so it cannot go with --batch-norm")
        if self.steps == 0 and not self.base_run:
            if not self.backbone:
                raise ValueError("--steps 0 trains nothing, so --model must be pretrained or a run")
            if self.dim is not None:
                raise ValueError("--dim adds a layer, which --steps 0 would leave untrained")

    def criterion(self, classes: int, width: int) -> FusedLossModule:
        kind = LOSSES[self.loss]
        options: dict[str, Any] = {} if self.margin is None else {"margin": self.margin}
        if self.loss == "triplet":
            options |= {"mining": self.mining, "soft": self.soft}
        if issubclass(kind, ClassifierLoss):
            return kind(classes, width, **options)
        return kind(**options)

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
        """The learning rate after that share of the run. It rises and falls evenly."""
        rising = (progress + 1 / self.steps) / self.warmup if self.warmup else 1.0
        falling = max((1 - progress) / self.decay, LOWEST_RATE)
        return self.learning_rate * min(1.0, rising, falling)


def takes_pairs(loss: str) -> bool:
    """Whether the loss is of queries and keys, in place of labelled rows."""
    return loss in LOSSES and issubclass(LOSSES[loss], KeyedLoss)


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
    if saved.first_format < 3:
        saved = with_range(saved, given)
    free = {name: given[name] for name in ("steps", "chunk_size") if name in given}
    fixed = {name: value for name, value in given.items() if name not in free}
    if saved.base_run and "model" in fixed and Path(fixed["model"]) == Path(saved.base_run):
        del fixed["model"]
    if changes := changed_options(saved, fixed):
        raise ValueError(f"A resumed run keeps its options: {changes}")
    steps = free.get("steps", saved.steps)
    if (steps == 0) != (saved.steps == 0):  # a run of no steps keeps no images for training
        raise ValueError(
            f"--steps is {steps} but was {saved.steps}. For that, pass this run as --model, with a "
            "new --out"
        )
    return replace(saved, **free)


def changed_options(recipe: Recipe, given: dict[str, Any]) -> str:
    """Words for those of the options that differ from the recipe's, if any do."""
    if "image_size" in given:
        given = given | {"image_size": parse_size(given["image_size"])}
    return "; ".join(
        f"{flag(name)} is {value} but was {getattr(recipe, name)}"
        for name, value in given.items()
        if value != getattr(recipe, name)
    )
