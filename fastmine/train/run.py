"""A whole training run: from DATA to a folder with a checkpoint, logs, metrics and a report."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastmine.train import sources, storage
from fastmine.train.dataset import LabelledImages
from fastmine.train.holdout import can_form_triplets, hold_out
from fastmine.train.loop import Loop
from fastmine.train.outcome import write_outcome
from fastmine.train.ranks import Ranks, joined, pick_device
from fastmine.train.recipe import PAPER_SIZES, Recipe, demo_options, make_recipe, resumed_recipe
from fastmine.train.trainer import Trainer

log = logging.getLogger(__name__)

VALIDATION_IMAGES = 5000
HELD_OUT = {
    "identities": "{images:,} images of {identities:,} identities that training never sees",
    "images": "{images:,} held-out images of the training identities, too few to hold any out",
    "nothing": "{images:,} training images, since nothing is held out",
}


@dataclass(frozen=True)
class Settings:
    """The options that leave the weights as they are."""

    resume: bool = False
    numbered: bool = False
    skip_broken: bool = False
    device: str | None = None
    workers: int | None = None
    checkpoint_seconds: float = 120.0


def train(
    data: Path | None, out: Path, given: dict[str, Any], settings: Settings
) -> tuple[Path, dict[str, Any]] | None:
    """Trains with the `Recipe` fields in `given`. Rank 0 returns the folder and its metrics."""
    if settings.resume and settings.numbered:
        raise ValueError("--resume continues a run and --numbered starts another; pass only one")
    with joined(pick_device(settings.device)) as ranks, ExitStack() as stack:
        if not ranks.leads:
            logging.getLogger("fastmine").setLevel(logging.ERROR)
        out, saved = ranks.from_leader(lambda: _inspect_folder(out, settings))
        # A resumed run must keep the labels that it has learnt, however they look.
        images = sources.read_digits() if data is None else sources.read_data(data, vet=not saved)
        if saved:
            with storage.interpreting(out):
                recipe = Recipe(**saved["recipe"])
            recipe = resumed_recipe(recipe, given)
        else:
            recipe = make_recipe(demo_options(given) if data is None else given, images)
        images = images.checked(recipe.framing, skip_broken=settings.skip_broken)
        fingerprint = _check_data(images, saved, ranks)

        held, kind = hold_out(images.labels, recipe.holdout, recipe.seed)
        trainer = Trainer(recipe, images[~held], ranks)
        validation = (images[held] if held.any() else images).at_most(VALIDATION_IMAGES)
        validated_on = HELD_OUT[kind].format(
            images=len(validation), identities=len(np.unique(validation.labels))
        )
        del images  # the two parts are copies
        _describe(trainer, validated_on)

        def claim() -> None:
            stack.enter_context(storage.claimed(out))
            # Checking the images takes time, in which another run may have taken the folder.
            storage.check_usable(out, bool(saved))

        ranks.from_leader(claim)
        loop = Loop(trainer, validation, out, fingerprint)
        if saved:
            loop.restore()
        else:
            loop.save()
        loop.run(settings.workers, settings.checkpoint_seconds)
        if not ranks.leads:
            return None
        facts = {"held_out": kind, "validated_on": validated_on}
        return out, write_outcome(loop, facts)


def _inspect_folder(out: Path, settings: Settings) -> tuple[Path, dict[str, Any] | None]:
    out = storage.first_free(out) if settings.numbered else out
    storage.check_usable(out, settings.resume)
    if not storage.is_free(out):
        return out, storage.load_facts(out)
    if settings.resume:
        log.info(f"{out} has no checkpoint yet, so the run starts from the beginning.")
    return out, None


def _check_data(images: LabelledImages, saved: dict[str, Any] | None, ranks: Ranks) -> str:
    if not can_form_triplets(images.labels):
        raise ValueError(
            "Training needs two identities, one of them with two images, but the data has "
            f"{len(images)} images of {images.labels.max() + 1}"
        )
    fingerprint = images.fingerprint()
    if len(set(ranks.gather(fingerprint))) > 1:
        raise ValueError("The ranks see different data; every machine needs the same copy")
    if saved and saved["data"] != fingerprint:
        raise ValueError(
            "DATA is not what this run was trained on. To resume it, give the same DATA again, "
            "with no image added, removed, renamed or changed"
        )
    return fingerprint


def _describe(trainer: Trainer, validated_on: str) -> None:
    recipe, data, size = trainer.recipe, trainer.data, trainer.batches.size
    counts = np.bincount(data.labels)
    log.info(
        f"Training {recipe.model} at {recipe.image_size}×{recipe.image_size} on {len(data):,} "
        f"images of {len(counts):,} identities, for {recipe.steps:,} steps on "
        f"{trainer.ranks.device}.\nValidating on {validated_on}."
    )
    each = min(recipe.per_identity, counts.max())
    if size < recipe.batch_size or each < recipe.per_identity:
        log.info(
            f"Batches are scaled down to fit the data: about {size:,} images, up to {each} an "
            f"identity, in place of {recipe.batch_size:,} and {recipe.per_identity}."
        )
    if (recipe.bit_depth or 8) > 8:
        log.info(f"16-bit images are read as using {recipe.bit_depth} bits.")
    if recipe.model in PAPER_SIZES:
        log.info("Faces must already be cropped: fastmine does not detect or align them.")
