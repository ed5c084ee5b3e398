"""What a finished run leaves behind: metrics.json, a picture and the report page."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastmine.train import metrics, plots, report, storage
from fastmine.train.dataset import LabelledImages
from fastmine.train.images import Framing
from fastmine.train.loop import Loop
from fastmine.train.pair_counts import count_pairs

REVIEWED_IMAGES = 5000
RAW_SIDE = 64


def write_outcome(loop: Loop, facts: dict[str, Any]) -> dict[str, Any]:
    out, recipe, history, validation = loop.out, loop.recipe, loop.history, loop.validation
    embeddings = loop.validation_embeddings()
    figures = metrics.score(embeddings, validation.labels)
    working, other = sum(history["time/step"]), sum(history["time/other"])
    figures |= facts | {
        "raw_pixels": metrics.score(raw_pixels(validation, recipe.framing), validation.labels),
        "steps": history.steps,
        "loss": history["train/loss"][-1],
        "spread": history["train/spread"][-1],
        "collapse": history.collapse(recipe, finished=True),
        "seconds": working + other,
        "overhead_share": other / (working + other),
        "recipe": asdict(recipe),
    }
    storage.write_json(out / storage.METRICS, figures)

    groups = plots.mapped_groups(validation)
    pictures = {
        "overview": plots.overview(history, embeddings, groups),
        "curves": plots.curves(history),
        "verification": plots.verification(count_pairs(embeddings, validation.labels), figures),
    }
    storage.write_atomically(out / "training.png", pictures["overview"])
    reviewed, model = loop.trainer.data.at_most(REVIEWED_IMAGES), loop.trainer.model
    page = report.render(out.resolve().name, figures, pictures, groups, reviewed, model)
    storage.write_atomically(out / "report.html", page.encode(errors="replace"))
    return figures


def raw_pixels(data: LabelledImages, framing: Framing) -> Tensor:
    """The baseline that needs no training: pixels from 0 to 1, at no more than 64×64."""
    small = replace(framing, size=min(framing.size, RAW_SIDE))
    return data.pixels(np.arange(len(data)), small).flatten(1).to(torch.float32).div_(255)
