"""The earlier run that `--model RUN` trains on from."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fastmine.app.runs import storage
from fastmine.app.runs.embedder import load_run
from fastmine.app.runs.recipe import MODELS, Recipe


class BaseRun(NamedTuple):
    recipe: Recipe
    weights: dict[str, Tensor]
    training_set: dict[str, Tensor]  # hashes of all that its weights have seen


def open_base_run(model: str | None) -> BaseRun | None:
    """None unless `model` names a run's folder."""
    if model is None or model in MODELS or not (Path(model) / storage.CHECKPOINT).exists():
        return None
    embedder = load_run(model)
    if not (training_set := storage.load_tensors(Path(model), "training_set")):
        raise ValueError(
            f"{model} does not record whom it has seen, so no one could be held out from it. "
            "--resume it once on its own data, which adds that"
        )
    return BaseRun(embedder.recipe, embedder.state_dict(), training_set)
