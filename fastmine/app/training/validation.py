"""The images that validate a run. Neither it nor a run that it starts from may have seen them."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.data.holdout import (
    can_form_triplets,
    hold_out,
    hold_out_images,
    identities_to_hold_out,
)
from fastmine.app.evaluation.overlap import Seen, seen_rows
from fastmine.app.runs.recipe import Recipe

MOST_IMAGES = 5000
DESCRIPTIONS = {
    "identities": "{:,} images of {:,} identities that training never sees",
    "images": "{:,} held-out images of the training identities; strangers may fare worse",
    "nothing": "{:,} training images, since nothing is held out",
}


class Validation(NamedTuple):
    images: LabelledImages
    held_out: str  # a key of DESCRIPTIONS

    @property
    def description(self) -> str:
        return DESCRIPTIONS[self.held_out].format(len(self.images), self.images.labels.max() + 1)


def split(
    data: LabelledImages, recipe: Recipe, seen_before: dict[str, Tensor]
) -> tuple[LabelledImages, Validation]:
    """The images to train on, and the validation. `seen_before` is a base run's training set."""
    if recipe.base_run or not recipe.steps:
        held, kind = _hold_out_unseen(data.labels, recipe, seen_rows(seen_before, data))
    else:
        held, kind = hold_out(data.labels, recipe.holdout, recipe.seed)
    validation = Validation((data[held] if held.any() else data).at_most(MOST_IMAGES), kind)
    return data[~held] if recipe.steps else data, validation


def _hold_out_unseen(labels: np.ndarray, recipe: Recipe, seen: Seen) -> tuple[np.ndarray, str]:
    if not recipe.steps and not recipe.holdout:  # training needs none, so all may validate
        for kind, rows in {"identities": ~seen.identities, "images": ~seen.images}.items():
            if can_form_triplets(labels[rows]):
                return rows, kind
        return np.zeros(len(labels), bool), "nothing"
    if recipe.holdout == 0:
        return hold_out(labels, 0, recipe.seed)
    strangers = np.flatnonzero(np.bincount(labels[~seen.identities]) > 1)
    wanted = recipe.holdout or identities_to_hold_out(labels)
    if wanted and wanted <= len(strangers):
        return hold_out(labels, wanted, recipe.seed, among=strangers)
    if recipe.holdout:
        raise ValueError(
            f"--holdout is {recipe.holdout}, but only {len(strangers)} identities with two images "
            "or more are new to the model, by their names and their images"
        )
    return hold_out_images(labels, recipe.seed, ~seen.images)
