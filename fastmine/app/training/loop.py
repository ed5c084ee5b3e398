"""The steps of a run, with its logging, validation and checkpoints."""

import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from fastmine.app.runs import storage
from fastmine.app.runs.embedder import DIVERGED
from fastmine.app.runs.history import History, collapse
from fastmine.app.training.scalar_log import scalar_log
from fastmine.app.training.trainer import Trainer
from fastmine.app.training.validation import Validation
from fastmine.metrics import retrieval

log = logging.getLogger(__name__)

UNITS = {"days": 86400, "hours": 3600, "minutes": 60}
VALIDATIONS, FEWEST_STEPS_BETWEEN = 10, 50


@dataclass
class Loop:
    trainer: Trainer
    validation: Validation
    out: Path
    fingerprint: str
    seen_before: dict[str, Tensor]  # the training set of the run that this one starts from
    history: History = field(default_factory=dict)

    @property
    def done(self) -> int:
        return len(self.history.get("train/loss", []))

    def save(self) -> None:
        # The loss shows this only a step later, when the last good checkpoint would be gone.
        if not all(weights.isfinite().all() for weights in self.trainer.weights):
            raise ValueError(f"Weights are not finite at step {self.done}. {DIVERGED}")
        series = {name: torch.tensor(x, dtype=torch.float64) for name, x in self.history.items()}
        groups = self.trainer.state() | {
            "history": series,
            "training_set": self._training_set,
            "seen_before": self.seen_before,
        }
        about = {"recipe": asdict(self.trainer.recipe), "data": self.fingerprint, "step": self.done}
        storage.save_checkpoint(self.out, about, groups)

    @cached_property
    def _training_set(self) -> dict[str, Tensor]:
        """Hashes of all that the weights have seen, here or in the runs before."""
        hashes = self.trainer.data.row_hashes()
        if not self.trainer.recipe.steps:
            hashes = {kind: rows[:0] for kind, rows in hashes.items()}
        for kind, earlier in self.seen_before.items():
            hashes[kind] = torch.cat([earlier, hashes[kind]])
        return hashes

    def restore(self) -> None:
        groups, last = [*self.trainer.state(), "history"], self.trainer.recipe.steps
        state = self.trainer.ranks.from_main(
            lambda: {group: storage.load_tensors(self.out, group) for group in groups}
        )
        with storage.damage_reported(self.out / storage.CHECKPOINT):
            self.trainer.restore(state)
        self.history = {name: values.tolist() for name, values in state["history"].items()}
        if self.done > last:
            raise ValueError(f"--steps is {last}, but {self.done} are done")
        log.info(f"Resuming after step {self.done:,}.")

    def run(self, workers: int | None, checkpoint_seconds: float) -> None:
        """Takes the remaining steps. Rank 0 keeps the records."""
        last, steps = self.trainer.recipe.steps, self._steps(workers)
        if not self.trainer.ranks.is_main:
            for _ in steps:
                pass
            return
        if self.done < last:
            seconds = self.trainer.seconds_per_step() * (last - self.done)
            log.info(f"Expected time: about {_duration(seconds)}.")
        self.save()
        if self.done == last:
            return
        validate_every = max(last // VALIDATIONS, FEWEST_STEPS_BETWEEN)
        pace = 0.1 if sys.stderr.isatty() else 10  # a log file needs few redrawings
        bar = tqdm(desc="Training", initial=self.done, total=last, mininterval=pace)
        saved_at, warning = time.monotonic(), None
        with bar, scalar_log(self.out / "tensorboard", self.done + 1) as record:
            for step, values in enumerate(steps, self.done + 1):
                if step % validate_every == 0 or step == last:
                    values |= self._validate() | {"validation/step": step}
                for name, value in values.items():
                    self.history.setdefault(name, []).append(value)
                    record(name, value, step)
                latest = "loss={train/loss:.4f}, spread={train/spread:.2f}".format_map(values)
                bar.set_postfix_str(latest, refresh=False)
                bar.update()
                if not warning and (warning := collapse(self.history, self.trainer.recipe)):
                    bar.clear()
                    log.warning(warning)
                if time.monotonic() - saved_at >= checkpoint_seconds or step == last:
                    self.save()
                    saved_at = time.monotonic()

    def _steps(self, workers: int | None) -> Iterator[dict[str, float]]:
        """Trains, and yields each step's numbers. The caller's time counts as "other"."""
        trainer, last, finished = self.trainer, self.trainer.recipe.steps, time.perf_counter()
        for number, batch in enumerate(trainer.load(range(self.done, last), workers), self.done):
            started = time.perf_counter()
            loss = trainer.step(batch, number, number / last)
            other, finished = started - finished, time.perf_counter()
            stats = trainer.criterion.stats
            assert stats is not None
            yield {
                "time/other": other,
                "time/step": finished - started,
                "train/loss": loss,
                "train/spread": stats.spread,
                "train/active_share": stats.active / max(stats.mined, 1),
                "train/positive_distance": stats.positive_distance,
                "train/negative_distance": stats.negative_distance,
                "train/learning_rate": trainer.optimizer.param_groups[0]["lr"],
            }

    def _validate(self) -> dict[str, float]:
        images = self.validation.images
        found = retrieval(self.trainer.model.embed(images), images.labels, with_map=False)
        return {f"validation/{name}": found[name] for name in ("recall_at_1", "map_at_r")}


def _duration(seconds: float) -> str:
    """In the largest unit of which there are two."""
    for unit, length in UNITS.items():
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"
