"""The study of Shrestha and Mahmood (2019), with the control that it lacks.

A CNN is trained uniformly and by importance. A siamese network is trained on pairs, and then
fine-tuned on pairs of the images that the importance sampler drew last, or of uniform ones.
"""

import io
import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastmine.app import outputs
from fastmine.app.ranks import pick_device
from fastmine.app.reproduce.digits import PAIRINGS, Digits, draw_pairs, load_digits
from fastmine.app.reproduce.stage import Curve, Stage
from fastmine.app.runs import storage
from fastmine.importance.sampler import ImportanceSampler
from fastmine.losses.contrastive import contrastive_loss
from fastmine.models import SiameseMLP, SmallCNN
from fastmine.ops.joining import joined

BATCH = 64  # images for the CNN, pairs for the siamese network
MARGIN = 1.0
CNN_WIDTHS = (16, 32, 64)
CNN_RATE, SIAMESE_RATE, FINE_TUNE_RATE = 1e-3, 3e-4, 3e-5
TEST_PAIRS_PER_IMAGE = 5
DRAWS = ("importance", "uniform")

Curves = dict[str, Curve]  # by the name of the stage


class Schedule(NamedTuple):
    """An epoch shows a network as many images as the training set has."""

    epochs: int
    cnn_epochs: int
    fine_tune_epochs: int
    images: int | None


def run_study(mnist: Path, out: Path, schedule: Schedule, seeds: int, device: str) -> list[Curves]:
    place = pick_device(device)
    train, test = (load_digits(mnist, name, schedule.images, place) for name in ("train", "test"))
    settings = schedule._asdict() | {"pixel sum": int((train.images * 255).round().long().sum())}
    record = out / "study.json"
    if record.exists() and (earlier := json.loads(record.read_text())) != settings:
        raise ValueError(
            f"{out} holds a study with {earlier}, not {settings}; choose another --out"
        )
    if not record.exists() and not storage.is_free(out):
        raise ValueError(f"{out} already holds other files; choose another --out")
    with storage.locked(out):
        outputs.write_json(record, settings)
        return [
            _Repeat(out / f"seed-{seed}", seed, schedule, train, test).run()
            for seed in range(seeds)
        ]


class _Repeat(NamedTuple):
    """The whole study, for one seed. Stages that are compared start alike and share their seeds."""

    folder: Path
    seed: int
    schedule: Schedule
    train: Digits
    test: Digits

    def run(self) -> Curves:
        curves, drawn = {}, {}
        count = len(self.train.labels)
        for draw in DRAWS:
            curves[f"cnn-{draw}"], drawn[draw] = self._classifier(draw)
        for pairing in PAIRINGS:
            curves[pairing] = self._siamese(pairing, None, torch.arange(count))
            for draw in DRAWS:
                pool = drawn[draw].flatten()[-self.schedule.fine_tune_epochs * count :]
                curves[f"{pairing}-{draw}"] = self._siamese(pairing, draw, pool)
        return curves

    def _classifier(self, draw: str) -> tuple[Curve, Tensor]:
        torch.manual_seed(self.seed)
        model = SmallCNN(10, normalize=False, widths=CNN_WIDTHS).to(self.train.images.device)
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        threshold = None if draw == "importance" else math.inf
        sampler = ImportanceSampler(model, *self.train, batch_size=BATCH, threshold=threshold)
        stage = Stage(self.folder / f"cnn-{draw}", model, CNN_RATE, sampler)
        steps = math.ceil(len(self.train.labels) / BATCH)

        def accuracy(digits: Digits) -> float:
            return float((_outputs(model, digits).argmax(1) == digits.labels).float().mean())

        def run_epoch() -> dict[str, float]:
            for _ in range(steps):
                stage.step(sampler.loss())
            return {
                "training accuracy": accuracy(self.train),
                "test accuracy": accuracy(self.test),
                "share drawn by importance": float(sampler.by_importance.float().mean()),
            }

        curve = stage.train(self.schedule.cnn_epochs, 3 * self.seed, run_epoch)
        content = io.BytesIO()
        np.save(content, sampler.indices.numpy())
        outputs.write_atomically(self.folder / f"indices-{draw}.npy", content.getvalue())
        return curve, sampler.indices

    def _siamese(self, pairing: str, draw: str | None, pool: Tensor) -> Curve:
        """Trains on pairs from `pool`: from the start, or as fine-tuning if `draw` names it."""
        torch.manual_seed(self.seed)
        device = self.train.images.device
        model = SiameseMLP().to(device)
        if draw is None:
            stage = Stage(self.folder / pairing, model, SIAMESE_RATE)
        else:
            stage = Stage(self.folder / f"{pairing}-{draw}", model, FINE_TUNE_RATE)
            stage.load(self.folder / pairing)
        images, labels = self.train
        tested, fixed = torch.arange(len(self.test.labels)), torch.Generator().manual_seed(0)
        test_pairs = draw_pairs(
            tested, self.test.labels, TEST_PAIRS_PER_IMAGE * len(tested), pairing, fixed
        )

        def run_epoch() -> dict[str, float]:
            losses = []
            for pairs in draw_pairs(pool, labels, len(labels) // 2, pairing).split(BATCH):
                rows = pairs.flatten()
                places = torch.arange(len(rows)).view(-1, 2)
                loss = _pair_loss(model(images[rows]), labels[rows], places)
                stage.step(loss)
                losses.append(loss.detach())
            test_loss = _pair_loss(_outputs(model, self.test), self.test.labels, test_pairs)
            return {
                "training loss": float(torch.stack(losses).mean()),
                "test loss": float(test_loss),
            }

        if draw is None:
            return stage.train(self.schedule.epochs, 3 * self.seed + 1, run_epoch)
        return stage.train(self.schedule.fine_tune_epochs, 3 * self.seed + 2, run_epoch)


def _pair_loss(embeddings: Tensor, labels: Tensor, pairs: Tensor) -> Tensor:
    return contrastive_loss(embeddings, labels, margin=MARGIN, pairs=pairs.to(labels).unbind(1))


@torch.no_grad()
def _outputs(model: torch.nn.Module, digits: Digits) -> Tensor:
    return joined(map(model, digits.images.split(128)), len(digits.images))
