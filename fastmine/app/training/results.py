"""What a finished run leaves behind: metrics.json, a picture and the report page."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from fastmine.app import outputs
from fastmine.app.data.dataset import LabelledImages
from fastmine.app.data.preprocessing import Preprocessing
from fastmine.app.evaluation import metrics
from fastmine.app.report.files import write_report
from fastmine.app.runs import storage
from fastmine.app.runs.history import History, collapse
from fastmine.app.runs.recipe import Recipe
from fastmine.app.training.loop import Loop

RAW_SIDE = 64


def write_results(loop: Loop, data: LabelledImages) -> dict[str, Any]:
    """`data` is all of the images, those held out included."""
    out, recipe, history = loop.out, loop.trainer.recipe, loop.history
    validation = loop.validation.images
    embeddings = loop.trainer.model.embed(validation)
    figures = metrics.score(embeddings, validation.labels) | {
        "held_out": loop.validation.held_out,
        "validated_on": loop.validation.description,
        "raw_pixels": metrics.score(raw_pixels(validation, recipe.preprocess), validation.labels),
        "steps": loop.done,
        **_about_training(history, recipe),
        "recipe": asdict(recipe),
    }
    tensors = {"embeddings": embeddings, "labels": torch.from_numpy(validation.labels)}
    tensors["identities"] = validation.row_hashes()["identities"]  # for `search` to know them by
    outputs.write_atomically(out / storage.HELD_OUT, safetensors.torch.save(tensors))
    outputs.write_json(out / storage.METRICS, figures)

    write_report(out, loop.trainer.model, history, figures, data, validation, embeddings)
    return figures


def _about_training(history: History, recipe: Recipe) -> dict[str, Any]:
    if not recipe.steps:
        return dict.fromkeys(("loss", "spread", "collapse", "overhead_share")) | {"seconds": 0.0}
    working, other = sum(history["time/step"]), sum(history["time/other"])
    return {
        "loss": history["train/loss"][-1],
        "spread": history["train/spread"][-1],
        "collapse": collapse(history, recipe, steps=1),
        "seconds": working + other,
        "overhead_share": other / (working + other),
    }


def raw_pixels(data: LabelledImages, preprocess: Preprocessing) -> Tensor:
    """The baseline that needs no training: pixels from 0 to 1, about 64×64 of them at most."""
    height, width = preprocess.size
    scale = min(RAW_SIDE / (height * width) ** 0.5, 1)
    small = replace(preprocess, size=(round(height * scale), round(width * scale)))
    return data.pixels(np.arange(len(data)), small).flatten(1).to(torch.float32).div_(255)
