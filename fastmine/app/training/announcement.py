"""What a run says before its first step: the model, the input, the recipe and the validation."""

import logging

import numpy as np
from torch import Tensor

from fastmine.app.runs.embedder import Embedder
from fastmine.app.runs.recipe import Recipe, flag
from fastmine.app.training.trainer import Trainer
from fastmine.app.training.validation import Validation

log = logging.getLogger(__name__)

SHOWN = ["loss", "mining", "margin", "optimizer", "learning_rate", "batch_size", "per_identity"]
SHOWN += ["dim", "seed"]


def announce(trainer: Trainer, validation: Validation) -> None:
    recipe, counts = trainer.recipe, np.bincount(trainer.data.labels)
    name = f"{recipe.model} from {recipe.base_run}" if recipe.base_run else recipe.model
    if recipe.steps:
        log.info(
            f"Training {name} on {len(trainer.data):,} images of {len(counts):,} identities, for "
            f"{recipe.steps:,} steps on {trainer.ranks.device}.\nThe recipe is {_options(recipe)}."
        )
    else:
        log.info(f"Taking {name} as it is, with embeddings of {trainer.model.width:,} numbers.")
    log.info(f"{_input(trainer.model)}\nValidating on {validation.description}.")

    size, each = trainer.batches.size, min(recipe.per_identity, counts.max())
    if recipe.steps and (size < recipe.batch_size or each < recipe.per_identity):
        log.info(
            f"Batches are scaled down to fit the data: about {size:,} images, up to {each} an "
            f"identity, in place of {recipe.batch_size:,} and {recipe.per_identity}."
        )
    if recipe.model != "small-cnn":
        log.info("Faces must already be cropped: fastmine does not detect or align them.")


def _options(recipe: Recipe) -> str:
    values = {name: getattr(recipe, name) for name in SHOWN}
    if recipe.loss != "triplet":
        del values["mining"]
    valued = [f"{flag(name)} {value}" for name, value in values.items() if value is not None]
    switches = [flag(name) for name, value in vars(recipe).items() if value is True]
    return " ".join(valued + switches)


def _input(model: Embedder) -> str:
    recipe, (height, width) = model.recipe, model.recipe.image_size
    words = (
        f"The input is {height}x{width} in {'grey' if recipe.channels == 1 else 'colour'}, by "
        f"--fit {recipe.fit}, with mean {_levels(model.mean)} and deviation "
        f"{_levels(model.deviation)}."
    )
    if recipe.bit_depth:
        words += f" Wide integers are read as using {recipe.bit_depth} bits."
    return words


def _levels(channels: Tensor) -> str:
    return "/".join(f"{level:.1f}" for level in channels.flatten())
