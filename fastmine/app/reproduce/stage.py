"""One network's training, saved after each epoch so that a stopped study can go on."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastmine.app.runs import storage
from fastmine.importance.sampler import ImportanceSampler

Curve = list[dict[str, float]]  # the measures after each epoch
log = logging.getLogger(__name__)


class Stage:
    def __init__(
        self, folder: Path, model: nn.Module, rate: float, sampler: ImportanceSampler | None = None
    ) -> None:
        self.folder, self.model, self.sampler = folder, model, sampler
        self.optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)

    def step(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def train(self, epochs: int, seed: int, run_epoch: Callable[[], dict[str, float]]) -> Curve:
        """Runs the epochs that remain. Each is seeded, so stopping changes no result."""
        curve = self.load(self.folder) if (self.folder / storage.CHECKPOINT).exists() else []
        for epoch in range(len(curve), epochs):
            torch.manual_seed(seed * 10_007 + epoch)
            curve.append(run_epoch())
            self._save(curve)
            measures = ", ".join(f"{name} {value:.4f}" for name, value in curve[-1].items())
            log.info("%s, epoch %d of %d: %s", self.folder, epoch + 1, epochs, measures)
        return curve

    def load(self, folder: Path) -> Curve:
        """Takes the weights and Adam's averages, but not its rate, from a stage's checkpoint."""
        self.model.load_state_dict(storage.load_tensors(folder, "model"))
        numbers = range(len(list(self.model.parameters())))
        states = [storage.load_tensors(folder, f"adam{number}") for number in numbers]
        storage.restore_optimizer(self.optimizer, states)
        metadata = storage.load_metadata(folder, keys=("curve",))
        if self.sampler is not None:
            draws: dict[str, Any] = storage.load_tensors(folder, "sampler")
            self.sampler.load_state_dict(draws | {"tau": metadata["tau"]})
        return metadata["curve"]

    def _save(self, curve: Curve) -> None:
        metadata: dict[str, Any] = {"curve": curve}
        groups = {f"adam{n}": state for n, state in self.optimizer.state_dict()["state"].items()}
        groups["model"] = self.model.state_dict()
        if self.sampler is not None:
            groups["sampler"] = self.sampler.state_dict()
            metadata["tau"] = groups["sampler"].pop("tau")
        self.folder.mkdir(parents=True, exist_ok=True)
        storage.save_checkpoint(self.folder, metadata, groups)
