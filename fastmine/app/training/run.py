"""A whole training run: from DATA to a folder with a checkpoint, logs, metrics and a report."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from fastmine.app.data import sources
from fastmine.app.data.holdout import hold_out
from fastmine.app.ranks import pick_device, process_group
from fastmine.app.runs import migration, storage
from fastmine.app.runs import recipe as recipes
from fastmine.app.training import defaults
from fastmine.app.training.loop import Loop
from fastmine.app.training.results import write_results
from fastmine.app.training.trainer import Trainer

log = logging.getLogger(__name__)

VALIDATION_IMAGES = 5000
VALIDATED_ON = {
    "identities": "{:,} images of {:,} identities that training never sees",
    "images": "{:,} held-out images of the training identities; strangers may fare worse",
    "nothing": "{:,} training images, since nothing is held out",
}


def train(
    data: Path | None,
    out: Path,
    given: dict[str, Any],
    resume: bool = False,
    numbered: bool = False,
    skip_broken: bool = False,
    device: str | None = None,
    workers: int | None = None,
    checkpoint_seconds: float = 120.0,
) -> tuple[Path, dict[str, Any]] | None:
    """Trains with the `Recipe` fields in `given`. Rank 0 returns the folder and its metrics."""
    if resume and numbered:
        raise ValueError("--resume continues a run and --numbered starts another; pass only one")
    with process_group(pick_device(device)) as ranks, ExitStack() as stack:
        if not ranks.is_main:
            logging.getLogger("fastmine").setLevel(logging.ERROR)
        out = ranks.from_main(lambda: storage.first_free(out) if numbered else out)
        saved = ranks.from_main(lambda: storage.run_to_continue(out, resume))
        if resume and not saved:
            log.info(f"{out} has no checkpoint yet, so the run starts from the beginning.")
        # A resumed run must keep the labels that it has learnt, however they look.
        source = sources.read_data(data, check_labels=not saved) if data else sources.read_digits()
        if saved:
            recipe = recipes.resumed_recipe(recipes.stored_recipe(out, saved), given)
        else:
            recipe = defaults.make_recipe(given if data else defaults.demo_options(given), source)
        images = source.checked(recipe.preprocess, skip_broken)
        if saved:
            images = migration.without_newly_read(saved, source, images)
        images.check_pairs()
        if len(set(ranks.gather(fingerprint := images.fingerprint()))) > 1:
            raise ValueError("The ranks see different data; every machine needs the same copy")
        changed = saved and saved["data"] != fingerprint
        if changed and not migration.same_data(saved, source, images, recipe.preprocess):
            raise ValueError(
                "DATA is not what this run was trained on. To resume it, give the same DATA again, "
                "with no image added, removed, renamed or changed"
            )

        held, kind = hold_out(images.labels, recipe.holdout, recipe.seed)
        trainer = Trainer(recipe, images[~held], ranks, new=not saved)
        validation = (images[held] if held.any() else images).at_most(VALIDATION_IMAGES)
        about = VALIDATED_ON[kind].format(len(validation), validation.labels.max() + 1)
        del source  # `images` may be a copy

        def lock() -> None:
            stack.enter_context(storage.locked(out))
            # Checking the images takes time, in which another run may have taken the folder.
            storage.run_to_continue(out, bool(saved))

        ranks.from_main(lock)
        loop = Loop(trainer, validation, out, fingerprint)
        if saved:
            loop.restore()
        _describe(trainer, about)
        loop.run(workers, checkpoint_seconds)
        return (out, write_results(loop, images, kind, about)) if ranks.is_main else None


def _describe(trainer: Trainer, validated_on: str) -> None:
    recipe, data, size = trainer.recipe, trainer.data, trainer.batches.size
    counts = np.bincount(data.labels)
    depth = f" Wide integers are read as using {recipe.bit_depth} bits." * bool(recipe.bit_depth)
    mean, deviation = (
        "/".join(f"{level:.1f}" for level in levels.flatten())
        for levels in (trainer.model.mean, trainer.model.deviation)
    )
    valued = ["loss", *["mining"] * (recipe.loss == "triplet"), "margin", "optimizer"]
    valued += ["learning_rate", "batch_size", "per_identity", "seed"]
    chosen = [f"{recipes.flag(x)} {v}" for x in valued if (v := getattr(recipe, x)) is not None]
    chosen += [recipes.flag(name) for name, value in vars(recipe).items() if value is True]
    log.info(
        f"Training {recipe.model} on {len(data):,} images of {len(counts):,} identities, for "
        f"{recipe.steps:,} steps on {trainer.ranks.device}.\nThe input is "
        f"{'x'.join(map(str, recipe.image_size))} in {'grey' if recipe.channels == 1 else 'colour'}"
        f", by --fit {recipe.fit}, with mean {mean} and deviation {deviation}.{depth}\n"
        f"The recipe is {' '.join(chosen)}.\nValidating on {validated_on}."
    )
    each = min(recipe.per_identity, counts.max())
    if size < recipe.batch_size or each < recipe.per_identity:
        log.info(
            f"Batches are scaled down to fit the data: about {size:,} images, up to {each} an "
            f"identity, in place of {recipe.batch_size:,} and {recipe.per_identity}."
        )
    if recipe.model != "small-cnn":
        log.info("Faces must already be cropped: fastmine does not detect or align them.")
