"""The options that were not given. They follow from the others and the data, never from timing."""

import math
import re
from pathlib import Path
from typing import Any

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.data.holdout import identities_to_hold_out
from fastmine.app.data.statistics import measure
from fastmine.app.runs.recipe import LEARNING_RATES, MODELS, PAPER_SIZES, Recipe, parse_size
from fastmine.arguments.values import check_choice, check_count
from fastmine.models import pretrained

# 32 images of 224×224 leave about 2 GB of activations in NN1 and NN2.
CHUNK_PIXELS = 32 * 224 * 224
SMALL_SIDE, SYMBOL_SIDE = 64, 32
# Each model is chosen from this shorter side up.
BY_SIDE = {"nn2": 224, "nn3": 160, "small-resnet": SYMBOL_SIDE + 1, "small-cnn": 0}
DEMO = {"steps": 150, "batch_size": 1800, "batch_norm": False, "augment": False}


def make_recipe(given: dict[str, Any], data: LabelledImages) -> Recipe:
    """FaceNet's recipe if one of its networks is named, and else one that a laptop finishes."""
    backbone = _backbone(given["model"]) if "model" in given else None
    sides, channels, bit_depth = measure(data, given.get("bit_depth"))
    shrink = max(1, min(sides) / SMALL_SIDE, max(sides) / (4 * SMALL_SIDE))
    if backbone:  # enlarging adds work but no detail, so it stops at half the model's size
        own, channels = max(backbone["size"]), len(backbone["mean"])
        shrink = max(sides) / min(max(*sides, own / 2), own)
    fitted = [max(round(side / shrink), 1) for side in sides]
    if backbone and backbone["fixed_size"]:
        fitted = backbone["size"]
    size = parse_size(given.get("image_size", PAPER_SIZES.get(given.get("model", ""), fitted)))
    model = given.get("model", next(name for name, side in BY_SIDE.items() if min(size) >= side))
    options: dict[str, Any] = {"model": model, "image_size": size, "backbone": backbone}
    options |= {"channels": 3 if model in PAPER_SIZES else channels, "bit_depth": bit_depth}
    options["chunk_size"] = max(CHUNK_PIXELS // math.prod(size), 2)
    options["holdout"] = identities_to_hold_out(data.labels)
    if not (paper := given.get("model") in PAPER_SIZES):
        photos = bool(min(sides) > SYMBOL_SIDE)  # a mirrored digit or letter is another one
        # The longest run is as much work as 2,000 steps at 64×64, unless --image-size is larger.
        longest = 2000 * min(SMALL_SIDE**2 / math.prod(fitted), 1)
        passes, batch, longest = (3, 32, 1000) if backbone else (40, 64, longest)
        options["steps"] = round(min(max(passes * len(data) / batch, 30), longest))
        options |= {"optimizer": "adam", "batch_size": batch, "augment": True, "flip": photos}
        options["jitter"] = photos and not backbone
        options["batch_norm"] = not backbone and given.get("keep", 1) == 1
    if backbone and not given.keys() & {"mining", "margin", "soft", "offline_every"}:
        options["loss"] = "supcon"
    options = {x: getattr(Recipe, x) for x in ("optimizer", "batch_size")} | options | given
    check_choice("--optimizer", options["optimizer"], LEARNING_RATES)
    rate = LEARNING_RATES[options["optimizer"]]
    if backbone:  # a transformer forgets its pretraining sooner than a convolutional network
        rate /= 100 if "num_attention_heads" in backbone["config"] else 10
    most = 2 if given.get("loss") == "info_nce" else Recipe.per_identity if paper else 4
    each = min(max(check_count("--batch-size", options["batch_size"], 4) // 8, 2), most)
    options = {"learning_rate": rate, "per_identity": each} | options
    return Recipe(**options)


def demo_options(given: dict[str, Any]) -> dict[str, Any]:
    adam = {} if "optimizer" in given else {"optimizer": "adam", "learning_rate": 0.003}
    whole = {} if given.keys() & {"batch_size", "loss"} else {"per_identity": 40}
    return DEMO | adam | whole | given if given.get("model", "small-cnn") in MODELS else given


def _backbone(model: str) -> dict[str, Any] | None:
    if model in MODELS:
        return None
    if re.fullmatch(r"[\w.-]+/[\w.-]+", model) or Path(model).is_dir():
        return pretrained.describe(model)
    others = "a Hugging Face name such as facebook/dinov2-small, or a model's folder"
    raise ValueError(f"--model is {model!r} but must be one of {[*MODELS]}, {others}")
