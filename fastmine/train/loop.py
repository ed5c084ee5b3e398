"""The steps of a run, with its logging, validation and checkpoints."""

import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from fastmine.train import metrics, storage
from fastmine.train.dataset import LabelledImages
from fastmine.train.embedder import DIVERGED
from fastmine.train.history import History, step_values
from fastmine.train.logs import scalar_log
from fastmine.train.trainer import Trainer

log = logging.getLogger(__name__)


class Loop:
    def __init__(
        self, trainer: Trainer, validation: LabelledImages, out: Path, fingerprint: str
    ) -> None:
        self.trainer, self.validation = trainer, validation
        self.out, self.fingerprint = out, fingerprint
        self.recipe, self.history = trainer.recipe, History()
        self._embedded: tuple[int, Tensor] | None = None

    def save(self) -> None:
        if not self.trainer.ranks.leads:
            return
        # The loss shows this only a step later, when the last good checkpoint would be gone.
        if not all(weights.isfinite().all() for weights in self.trainer.model.parameters()):
            raise ValueError(f"Weights are not finite at step {self.history.steps}. {DIVERGED}")
        facts = {"recipe": asdict(self.recipe), "data": self.fingerprint}
        groups = self.trainer.state() | {"history": self.history.tensors()}
        storage.save_checkpoint(self.out, facts | {"step": self.history.steps}, groups)

    def restore(self) -> None:
        groups = [*self.trainer.state(), "history"]
        state = self.trainer.ranks.from_leader(
            lambda: {group: storage.load_tensors(self.out, group) for group in groups}
        )
        with storage.interpreting(self.out):
            self.trainer.restore(state)
        self.history = History({name: values.tolist() for name, values in state["history"].items()})
        if self.history.steps > self.recipe.steps:
            raise ValueError(f"--steps is {self.recipe.steps}, but {self.history.steps} are done")
        log.info(f"Resuming after step {self.history.steps:,}.")

    def run(self, workers: int | None, checkpoint_seconds: float) -> None:
        """Takes the remaining steps. Rank 0 keeps the records."""
        history, last, steps = self.history, self.recipe.steps, self._steps(workers)
        if not self.trainer.ranks.leads:
            for _ in steps:
                pass
            return
        pace = 0.1 if sys.stderr.isatty() else 10  # a log file needs few redrawings
        bar = tqdm(desc="Training", initial=history.steps, total=last, mininterval=pace)
        saved_at, warned = time.monotonic(), False
        with bar, scalar_log(self.out / "tensorboard", history.steps + 1) as record:
            for values in steps:
                history.add(values)
                if history.steps % max(last // 10, 50) == 0 or history.steps == last:
                    values |= self._validate()
                record(history.steps, values)
                latest = "loss={train/loss:.4f}, spread={train/spread:.2f}".format_map(values)
                bar.set_postfix_str(latest, refresh=False)
                bar.update()
                if not warned and (words := history.collapse(self.recipe)):
                    warned = True
                    bar.clear()
                    log.warning(words)
                if time.monotonic() - saved_at >= checkpoint_seconds or history.steps == last:
                    self.save()
                    saved_at = time.monotonic()

    def validation_embeddings(self) -> Tensor:
        """By the present weights. The last step's serve the report too."""
        if self._embedded is None or self._embedded[0] != self.history.steps:
            self._embedded = self.history.steps, self.trainer.model.embed(self.validation)
        return self._embedded[1]

    def _steps(self, workers: int | None) -> Iterator[dict[str, float]]:
        """Trains, and yields each step's numbers. The caller's time counts as "other"."""
        trainer, last = self.trainer, self.recipe.steps
        if workers is None:
            # On a CPU, workers would only take cores from the network.
            decoded = trainer.data.is_framed(self.recipe.framing)
            workers = 0 if decoded or trainer.ranks.device.type == "cpu" else 4
        steps, finished = range(self.history.steps, last), time.perf_counter()
        for number, batch in zip(steps, trainer.load(steps, workers), strict=True):
            batch = trainer.prepare(batch)
            started = time.perf_counter()
            loss = trainer.step(batch, number, number / last)
            other, finished = started - finished, time.perf_counter()
            stats = trainer.criterion.stats
            assert stats is not None
            times = {"time/other": other, "time/step": finished - started}
            yield times | step_values(loss, stats, self.recipe.rate_at(number / last))

    def _validate(self) -> dict[str, float]:
        labels = torch.from_numpy(self.validation.labels)
        found = metrics.retrieval(self.validation_embeddings(), labels)
        values = {f"validation/{name}": found[name] for name in ("recall_at_1", "map_at_r")}
        self.history.add(values | {"validation/step": self.history.steps})
        return values
