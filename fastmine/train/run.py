"""A whole training run: from DATA to a folder with a checkpoint, logs, metrics and a report."""

import logging
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from fastmine.train import metrics, sources, storage
from fastmine.train.dataset import LabelledImages, can_form_triplets, hold_out
from fastmine.train.embedder import DIVERGED
from fastmine.train.history import History, step_values
from fastmine.train.outcome import write_outcome
from fastmine.train.ranks import Ranks, joined, pick_device
from fastmine.train.recipe import DEMO, PAPER_SIZES, Recipe, make_recipe, resumed_recipe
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
        images = sources.read_digits() if data is None else sources.read_data(data)
        if saved:
            recipe = resumed_recipe(saved["recipe"], given)
        else:
            recipe = make_recipe(_demo_options(given) if data is None else given, images)
        images = images.checked(recipe.framing, skip_broken=settings.skip_broken)
        fingerprint = _check_data(images, saved, ranks)

        held, kind = hold_out(images.labels, recipe.holdout, recipe.seed)
        trainer = Trainer(recipe, images[~held], ranks)
        validation = (images[held] if held.any() else images).at_most(VALIDATION_IMAGES)
        validated_on = HELD_OUT[kind].format(
            images=len(validation), identities=len(np.unique(validation.labels))
        )
        _describe(trainer, validated_on)

        def claim() -> None:
            stack.enter_context(storage.claimed(out))
            # Checking the images takes time, in which another run may have taken the folder.
            storage.check_usable(out, bool(saved))

        ranks.from_leader(claim)
        loop = _Loop(trainer, validation, out, fingerprint, settings)
        if saved:
            loop.restore()
        else:
            loop.save()
        loop.run()
        if not ranks.leads:
            return None
        facts = {"held_out": kind, "validated_on": validated_on}
        return out, write_outcome(out, trainer, validation, loop.history, facts)


def _demo_options(given: dict[str, Any]) -> dict[str, Any]:
    # The demo's learning rate is for its own optimiser.
    return {
        k: v for k, v in DEMO.items() if k != "learning_rate" or "optimizer" not in given
    } | given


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
    if recipe.model in PAPER_SIZES:
        log.info("Faces must already be cropped: fastmine does not detect or align them.")


@dataclass
class _Loop:
    trainer: Trainer
    validation: LabelledImages
    out: Path
    fingerprint: str
    settings: Settings

    def __post_init__(self) -> None:
        self.history = History()
        self.recipe: Recipe = self.trainer.recipe
        self.leads = self.trainer.ranks.leads
        self.saved_at = time.monotonic()

    def save(self) -> None:
        if self.leads:
            # The loss shows this only a step later, when the last good checkpoint would be gone.
            if not all(weights.isfinite().all() for weights in self.trainer.model.parameters()):
                raise ValueError(f"Weights are not finite at step {self.history.steps}. {DIVERGED}")
            facts = {"recipe": asdict(self.recipe), "data": self.fingerprint}
            groups = self.trainer.state() | {"history": self.history.tensors()}
            storage.save_checkpoint(self.out, facts | {"step": self.history.steps}, groups)
        self.saved_at = time.monotonic()

    def restore(self) -> None:
        groups = [*self.trainer.state(), "history"]
        state = self.trainer.ranks.from_leader(
            lambda: {group: storage.load_tensors(self.out, group) for group in groups}
        )
        self.trainer.restore(state)
        self.history = History({name: values.tolist() for name, values in state["history"].items()})
        if self.history.steps > self.recipe.steps:
            raise ValueError(f"--steps is {self.recipe.steps}, but {self.history.steps} are done")
        log.info(f"Resuming after step {self.history.steps:,}.")

    def run(self) -> None:
        trainer, history, last = self.trainer, self.history, self.recipe.steps
        steps, warned = range(history.steps, last), False
        pace = 0.1 if sys.stderr.isatty() else 10  # a log file needs few redrawings
        bar = tqdm(
            desc="Training",
            initial=steps.start,
            total=last,
            mininterval=pace,
            disable=not self.leads,
        )
        with bar, ExitStack() as stack:
            if self.leads:
                # Purging hides what a killed run logged after its last checkpoint.
                writer = SummaryWriter(self.out / "tensorboard", purge_step=steps.start + 1)
                stack.enter_context(writer)
            finished = time.perf_counter()
            for number, batch in zip(steps, trainer.load(steps, self._workers()), strict=True):
                batch = trainer.prepare(batch)
                started = time.perf_counter()
                loss = trainer.step(batch, number, number / last)
                values = {"time/other": started - finished}
                finished = time.perf_counter()
                values["time/step"] = finished - started
                if not self.leads:
                    continue
                stats = trainer.criterion.stats
                assert stats is not None
                values |= step_values(loss, stats, self.recipe.rate_at(number / last))
                if (number + 1) % max(last // 10, 50) == 0 or number + 1 == last:
                    values |= self._validate(number + 1)
                history.add(values)
                for name in values.keys() - {"validation/step"}:
                    writer.add_scalar(name, values[name], number + 1)
                bar.set_postfix(loss=f"{loss:.4f}", spread=f"{stats.spread:.2f}", refresh=False)
                bar.update()
                if not warned and (warned := bool(words := history.collapse(self.recipe))):
                    bar.clear()
                    log.warning(words)
                overdue = time.monotonic() - self.saved_at >= self.settings.checkpoint_seconds
                if overdue or number + 1 == last:
                    writer.flush()
                    self.save()

    def _workers(self) -> int:
        if self.settings.workers is not None:
            return self.settings.workers
        # On a CPU, workers would only take cores from the network.
        on_disk = self.trainer.data.images.shape[1:] != self.recipe.framing.shape
        return 4 if on_disk and self.trainer.ranks.device.type != "cpu" else 0

    def _validate(self, step: int) -> dict[str, float]:
        embeddings = self.trainer.model.embed(self.validation)
        found = metrics.retrieval(embeddings, torch.from_numpy(self.validation.labels))
        values = {"step": step} | {name: found[name] for name in ("recall_at_1", "map_at_r")}
        return {f"validation/{name}": value for name, value in values.items()}
