"""What a finished run leaves behind: metrics.json, a picture and the report page."""

from dataclasses import asdict, replace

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
from fastmine.app.runs.history import collapse
from fastmine.app.training.loop import Loop

RAW_SIDE = 64


def write_results(loop: Loop, data: LabelledImages, held_out: str, validated_on: str) -> dict:
    """`data` is all of the images, those held out included."""
    out, recipe, history, validation = loop.out, loop.trainer.recipe, loop.history, loop.validation
    embeddings = loop.trainer.model.embed(validation)
    figures = metrics.score(embeddings, validation.labels)
    working, other = sum(history["time/step"]), sum(history["time/other"])
    figures |= {
        "held_out": held_out,
        "validated_on": validated_on,
        "raw_pixels": metrics.score(raw_pixels(validation, recipe.preprocess), validation.labels),
        "steps": loop.done,
        "loss": history["train/loss"][-1],
        "spread": history["train/spread"][-1],
        "collapse": collapse(history, recipe, steps=1),
        "seconds": working + other,
        "overhead_share": other / (working + other),
        "recipe": asdict(recipe),
    }
    tensors = {"embeddings": embeddings, "labels": torch.from_numpy(validation.labels)}
    tensors["identities"] = validation.row_hashes()["identities"]  # for `search` to know them by
    outputs.write_atomically(out / storage.HELD_OUT, safetensors.torch.save(tensors))
    outputs.write_json(out / storage.METRICS, figures)

    write_report(out, loop.trainer.model, history, figures, data, validation, embeddings)
    return figures


def raw_pixels(data: LabelledImages, preprocess: Preprocessing) -> Tensor:
    """The baseline that needs no training: pixels from 0 to 1, about 64×64 of them at most."""
    (height, width), scale = preprocess.size, min(RAW_SIDE / np.prod(preprocess.size) ** 0.5, 1)
    small = replace(preprocess, size=(round(height * scale), round(width * scale)))
    return data.pixels(np.arange(len(data)), small).flatten(1).to(torch.float32).div_(255)
