"""The options that were not given. They follow from the others and the data, never from timing."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.data.holdout import identities_to_hold_out
from fastmine.app.data.statistics import measure
from fastmine.app.runs.recipe import (
    LEARNING_RATES,
    MODELS,
    PAPER_SIZES,
    Recipe,
    changed_options,
    parse_size,
    takes_pairs,
)
from fastmine.arguments.values import check_choice, check_count
from fastmine.models import pretrained

Options = dict[str, Any]

# 32 images of 224×224 leave about 2 GB of activations in NN1 and NN2.
CHUNK_PIXELS = 32 * 224 * 224
SMALL_SIDE, SYMBOL_SIDE = 64, 32
# Each model is chosen from this shorter side up.
BY_SIDE = {"nn2": 224, "nn3": 160, "small-resnet": SYMBOL_SIDE + 1, "small-cnn": 0}
TRIPLET_OPTIONS = {"mining", "margin", "soft", "offline_every"}
# These decide what a network's weights mean, and by which hashes a run knows its images.
FIXED_BY_BASE = ["model", "image_size", "channels", "fit", "backbone", "dim"]
FIXED_BY_BASE += ["batch_norm", "local_contrast"]

FEWEST_STEPS = 30
SCRATCH_BATCH, SCRATCH_PASSES, SCRATCH_STEPS = 64, 150, 5000
PRETRAINED_BATCH, PRETRAINED_PASSES, PRETRAINED_STEPS = 32, 3, 1000
SMALL_CNN_COST = 2  # for each pixel, as a multiple of small-resnet's
WARMUP = 0.1


def make_recipe(given: Options, data: LabelledImages, base: Recipe | None = None) -> Recipe:
    """FaceNet's recipe if one of its networks is named, and else one that a laptop finishes.

    `base` is the recipe of the run that --model names.
    """
    sides, channels, bit_depth = measure(
        data, given.get("bit_depth", base.bit_depth if base else None)
    )
    if base:
        network = _base_network(given, base)
        is_paper = base.model in PAPER_SIZES and base.optimizer == Recipe.optimizer
        given = given | {"model": base.model}
    else:
        network = _new_network(given, sides, channels)
        is_paper = given.get("model") in PAPER_SIZES
    training: Options
    if is_paper:
        training = {"optimizer": Recipe.optimizer, "batch_size": Recipe.batch_size}
    elif network["backbone"]:
        training = _for_pretrained(given, len(data), sides)
    else:
        training = _from_scratch(given, len(data), sides)
    options: Options = training | network | {"bit_depth": bit_depth} | given

    options.setdefault("chunk_size", max(CHUNK_PIXELS // math.prod(network["image_size"]), 2))
    if options.get("steps") != 0 and not base:  # those two depend on whom the weights have seen
        options.setdefault("holdout", identities_to_hold_out(data.labels))
    if not is_paper and not network["backbone"]:
        options.setdefault("mirror", options["flip"])
    options.setdefault("learning_rate", _learning_rate(options))
    options.setdefault("per_identity", _per_identity(options, is_paper))
    return Recipe(**options)


def demo_options(given: Options) -> Options:
    """FaceNet's loss and batches, on digits."""
    if given.get("model", "small-cnn") not in MODELS:
        return given
    demo: Options = {"steps": 150, "batch_size": Recipe.batch_size, "loss": "triplet"}
    demo |= {"batch_norm": False, "augment": False, "warmup": Recipe.warmup, "decay": Recipe.decay}
    if "optimizer" not in given:
        demo |= {"optimizer": "adam", "learning_rate": 0.003}
    if not given.keys() & {"batch_size", "loss"}:
        demo["per_identity"] = Recipe.per_identity
    return demo | given


def _new_network(given: Options, sides: np.ndarray, channels: int) -> Options:
    model = given.get("model")
    if model is not None and model not in MODELS:
        return _pretrained_network(given, sides)
    size = parse_size(given.get("image_size", PAPER_SIZES.get(model or "") or _small_size(sides)))
    model = model or next(name for name, side in BY_SIDE.items() if min(size) >= side)
    channels = 3 if model in PAPER_SIZES else channels
    return {"model": model, "image_size": size, "channels": channels, "backbone": None}


def _pretrained_network(given: Options, sides: np.ndarray) -> Options:
    model = given["model"]
    if not (re.fullmatch(r"[\w.-]+/[\w.-]+", model) or Path(model).is_dir()):
        raise ValueError(
            f"--model is {model!r} but must be one of {[*MODELS]}, a Hugging Face name such as "
            "facebook/dinov2-small, or the folder of a model or a run"
        )
    backbone, as_it_is = pretrained.describe(model), given.get("steps") == 0
    size = backbone["size"]
    if not (as_it_is or backbone["fixed_size"]):
        # Enlarging adds work but no detail, so it stops at half the model's size.
        longer = min(max(*sides, max(size) / 2), max(size))
        size = _shrunk(sides, max(sides) / longer)
    return {
        "image_size": parse_size(given.get("image_size", size)),
        "channels": len(backbone["mean"]),
        "backbone": backbone,
        "dim": None if as_it_is else Recipe.dim,
    }


def _base_network(given: Options, base: Recipe) -> Options:
    stated = {name: given[name] for name in FIXED_BY_BASE if name in given and name != "model"}
    if changes := changed_options(base, stated):
        raise ValueError(f"Training on from {given['model']} keeps its network: {changes}")
    kept = {name: getattr(base, name) for name in (*FIXED_BY_BASE, "float_max", "flip")}
    if given.get("steps") == 0:
        kept["mirror"] = base.mirror
    return kept | {"base_run": given["model"]}


def _from_scratch(given: Options, images: int, sides: np.ndarray) -> Options:
    photos = _are_photos(sides)
    # The longest run is as much work as it is at 64×64, unless --image-size is larger.
    work = math.prod(_small_size(sides)) * (1 if photos else SMALL_CNN_COST)
    longest = SCRATCH_STEPS * min(SMALL_SIDE**2 / work, 1)
    return _common(given, sides) | {
        "steps": _steps(SCRATCH_PASSES * images / SCRATCH_BATCH, longest),
        "batch_size": SCRATCH_BATCH,
        "decay": 1 - WARMUP,
        "batch_norm": given.get("keep", 1) == 1,
        "local_contrast": photos,
        "rigid": photos,
        "jitter": photos,
    }


def _for_pretrained(given: Options, images: int, sides: np.ndarray) -> Options:
    return _common(given, sides) | {
        "steps": _steps(PRETRAINED_PASSES * images / PRETRAINED_BATCH, PRETRAINED_STEPS),
        "batch_size": PRETRAINED_BATCH,
    }


def _common(given: Options, sides: np.ndarray) -> Options:
    return {
        "optimizer": "adam",
        "warmup": WARMUP,  # Adam's first steps are its longest, and would undo some pretraining
        "loss": "triplet" if given.keys() & TRIPLET_OPTIONS else "supcon",
        "augment": True,
        "flip": _are_photos(sides),  # a mirrored digit or letter is another one
    }


def _learning_rate(options: Options) -> float:
    check_choice("--optimizer", options["optimizer"], LEARNING_RATES)
    rate = LEARNING_RATES[options["optimizer"]]
    if backbone := options["backbone"]:
        # A transformer forgets its pretraining sooner than a convolutional network.
        return rate / (100 if "num_attention_heads" in backbone["config"] else 10)
    # Batch norm lets a shallow network take longer steps, which would undo a base run's work.
    is_shallow = options["model"] not in PAPER_SIZES
    if is_shallow and options["batch_norm"] and options["optimizer"] == "adam":
        return rate if "base_run" in options else 3 * rate
    return rate


def _per_identity(options: Options, is_paper: bool) -> int:
    """As many as leave room for eight identities."""
    if takes_pairs(options.get("loss", Recipe.loss)):
        return 2
    most = Recipe.per_identity if is_paper else 4
    return min(max(check_count("--batch-size", options["batch_size"], 4) // 8, 2), most)


def _steps(wanted: float, most: float) -> int:
    return round(min(max(wanted, FEWEST_STEPS), most))


def _are_photos(sides: np.ndarray) -> bool:
    return bool(min(sides) > SYMBOL_SIDE)


def _small_size(sides: np.ndarray) -> list[int]:
    return _shrunk(sides, max(1, min(sides) / SMALL_SIDE, max(sides) / (4 * SMALL_SIDE)))


def _shrunk(sides: np.ndarray, factor: float) -> list[int]:
    return [max(round(side / factor), 1) for side in sides]
