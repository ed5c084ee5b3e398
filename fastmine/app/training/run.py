"""A whole training run: from DATA to a folder with a checkpoint, logs, metrics and a report."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fastmine.app.data import sources
from fastmine.app.data.dataset import LabelledImages
from fastmine.app.ranks import pick_device, process_group
from fastmine.app.runs import migration, storage
from fastmine.app.runs.recipe import Recipe, resumed_recipe, stored_recipe
from fastmine.app.training import defaults
from fastmine.app.training.announcement import announce
from fastmine.app.training.base_run import open_base_run
from fastmine.app.training.loop import Loop
from fastmine.app.training.results import write_results
from fastmine.app.training.trainer import Trainer
from fastmine.app.training.validation import split

log = logging.getLogger(__name__)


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
        base = None if saved else ranks.from_main(lambda: open_base_run(given.get("model")))

        # A resumed run must keep the labels that it has learnt, however they look.
        source = sources.read_data(data, check_labels=not saved) if data else sources.read_digits()
        if saved:
            recipe = resumed_recipe(stored_recipe(out, saved), given)
            seen_before = ranks.from_main(lambda: storage.load_tensors(out, "seen_before"))
        else:
            options = given if data else defaults.demo_options(given)
            recipe = defaults.make_recipe(options, source, base.recipe if base else None)
            seen_before = base.training_set if base else {}
        images = _checked_images(source, recipe, saved, skip_broken)
        del source  # `images` may be a copy
        fingerprint = images.fingerprint()
        if len(set(ranks.gather(fingerprint))) > 1:
            raise ValueError("The ranks see different data; every machine needs the same copy")

        training, validation = split(images, recipe, seen_before)
        trainer = Trainer(recipe, training, ranks, new=not saved and not base)
        if base:
            trainer.model.load_state_dict(base.weights)
        del base

        def lock() -> None:
            stack.enter_context(storage.locked(out))
            # Checking the images takes time, in which another run may have taken the folder.
            storage.run_to_continue(out, bool(saved))

        ranks.from_main(lock)
        loop = Loop(trainer, validation, out, fingerprint, seen_before)
        if saved:
            loop.restore()
        announce(trainer, validation)
        loop.run(workers, checkpoint_seconds)
        return (out, write_results(loop, images)) if ranks.is_main else None


def _checked_images(
    source: LabelledImages, recipe: Recipe, saved: dict[str, Any], skip_broken: bool
) -> LabelledImages:
    """The readable images. Those of a resumed run must be the ones that it began with."""
    images = source.checked(recipe.preprocess, skip_broken)
    if saved:
        images = migration.without_newly_read(saved, source, images)
    images.check_pairs()
    changed = saved and saved["data"] != images.fingerprint()
    if changed and not migration.same_data(saved, source, images, recipe.preprocess):
        raise ValueError(
            "DATA is not what this run was trained on. To resume it, give the same DATA again, "
            "with no image added, removed, renamed or changed. To train on from it with other "
            "data, pass it as --model, with a new --out"
        )
    return images
