"""The threshold that `verify` uses, and the error rates that a run's validation shows for it."""

import json
import math
from pathlib import Path

import safetensors.torch

from fastmine.app.runs import storage
from fastmine.backends.protocol import Batch
from fastmine.metrics import pair_counts
from fastmine.metrics.pairs import labels_of, totals
from fastmine.metrics.rates import allowed_accepts
from fastmine.metrics.thresholds import FAR

ADVICE = "Pass a --threshold, which `fastmine evaluate` finds on unseen identities"


def choose_threshold(run: Path, far: float | None, threshold: float | None) -> tuple[float, str]:
    """With neither given, it is for FAR 0.001, if validation on strangers can show that."""
    if far is not None and threshold is not None:
        raise ValueError("--far chooses a threshold, so it cannot go with --threshold")
    path, saved = run / storage.METRICS, run / storage.HELD_OUT
    with storage.damage_reported(path):
        figures = dict(json.loads(path.read_bytes())) if path.exists() else {}
    if figures.get("steps") != storage.load_metadata(run)["step"]:
        unknown = f"{run} is unfinished, so its error rates are unknown until you --resume it."
    elif figures["collapse"]:
        unknown = f"{run} cannot tell images apart. {figures['collapse']}"
    elif figures["held_out"] == "nothing":
        unknown = f"{run} held no images out, so its error rates are unknown."
    elif figures["held_out"] == "images" and far is None and threshold is None:
        unknown = (
            f"{run} was validated on its own training identities, so its error rates for strangers "
            "are unknown. Among those identities, --far gives a threshold."
        )
    elif not saved.exists():
        unknown = f"{run} has no {saved.name} to give error rates; --resume it to write one."
    else:
        threshold, rates = _from_validation(run, far, threshold)
        return threshold, f"{rates}\nValidation was on {figures['validated_on']}."
    if threshold is None:
        raise ValueError(f"{unknown} {ADVICE}")
    return threshold, unknown


def load_validation(run: Path) -> Batch:
    with storage.damage_reported(saved := run / storage.HELD_OUT):
        tensors = safetensors.torch.load_file(saved)
        return Batch(tensors["embeddings"], labels=tensors["labels"])


def _from_validation(run: Path, far: float | None, threshold: float | None) -> tuple[float, str]:
    genuine, impostors = totals(labels_of(held_out := load_validation(run)))
    allowed = allowed_accepts(FAR if far is None else far, impostors)
    if threshold is None and not allowed:
        least = math.ceil(1e4 / impostors) / 1e4
        raise ValueError(
            f"{impostors:,} impostor pairs cannot show --far {FAR if far is None else far:g}, "
            f"only --far {least:g} or more. {ADVICE}"
        )
    if threshold is None:
        threshold = pair_counts.threshold_for(held_out, allowed)[0]
    right, wrong = pair_counts.accepted(held_out, threshold)
    rate = f"{wrong / impostors:.3%}" if wrong else "too few to give a rate"
    return threshold, (
        f"In validation this accepts {wrong:,} of {impostors:,} impostor pairs ({rate}), and "
        f"rejects {1 - right / genuine:.1%} of {genuine:,} genuine pairs."
    )
