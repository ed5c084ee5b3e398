"""What a finished run leaves behind: metrics.json, a picture and the report page."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastmine.train import metrics, plots, report, storage
from fastmine.train.dataset import LabelledImages
from fastmine.train.history import History
from fastmine.train.images import Framing
from fastmine.train.trainer import Trainer

REVIEWED_IMAGES = 5000
RAW_SIDE = 64


def write_outcome(
    out: Path, trainer: Trainer, validation: LabelledImages, history: History, facts: dict[str, Any]
) -> dict[str, Any]:
    recipe = trainer.recipe
    embeddings = trainer.model.embed(validation)
    figures, counts = metrics.score(embeddings, validation.labels)
    working, other = sum(history["time/step"]), sum(history["time/other"])
    figures |= facts | {
        "raw_pixels": metrics.score(raw_pixels(validation, recipe.framing), validation.labels)[0],
        "steps": history.steps,
        "loss": history["train/loss"][-1],
        "spread": history["train/spread"][-1],
        "collapse": history.collapse(recipe, finished=True),
        "seconds": working + other,
        "overhead_share": other / (working + other),
        "recipe": asdict(recipe),
    }
    storage.write_json(out / storage.METRICS, figures)

    pictures = {
        "overview": plots.overview(history, embeddings, validation),
        "curves": plots.curves(history),
        "verification": plots.verification(counts, figures),
    }
    storage.write_atomically(out / "training.png", pictures["overview"])
    reviewed = trainer.data.at_most(REVIEWED_IMAGES)
    page = report.render(out.resolve().name, figures, pictures, reviewed, trainer.model)
    storage.write_atomically(out / "report.html", page.encode(errors="replace"))
    return figures


def raw_pixels(data: LabelledImages, framing: Framing) -> Tensor:
    """The baseline that needs no training: pixels from 0 to 1, at no more than 64×64."""
    small = Framing(min(framing.size, RAW_SIDE), framing.channels)
    return data.pixels(np.arange(len(data)), small).flatten(1).to(torch.float32) / 255
