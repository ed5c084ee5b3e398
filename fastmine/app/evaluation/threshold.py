"""The threshold for one pair, and the error rates that a run's validation shows for it."""

import decimal
import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from fastmine.app.runs import storage
from fastmine.backends.protocol import Batch
from fastmine.metrics import pair_counts
from fastmine.metrics.pairs import labels_of, totals
from fastmine.metrics.rates import allowed_accepts
from fastmine.metrics.thresholds import FAR

ADVICE = "Pass a --threshold, which `fastmine evaluate` finds on unseen identities"
# Copies of one picture lie within this squared distance, whichever batches embedded them.
ROUNDING = 1e-9


class Threshold(NamedTuple):
    distance: float  # squared
    rates: str  # in words


class Validation(NamedTuple):
    embeddings: Tensor
    labels: Tensor
    identities: Tensor | None = None  # hashes of their names, which 0.3.0 did not store

    @property
    def batch(self) -> Batch:
        return Batch(self.embeddings, labels=self.labels)


def choose_threshold(run: Path, far: float | None, threshold: float | None) -> Threshold:
    """With neither given, it is for FAR 0.001, if validation on strangers can show that."""
    if far is not None and threshold is not None:
        raise ValueError("--far chooses a threshold, so it cannot go with --threshold")
    if threshold is not None:
        threshold = max(threshold, ROUNDING)
    if unknown := why_rates_are_unknown(run, for_strangers=far is None and threshold is None):
        if threshold is None:
            raise ValueError(f"{unknown} {ADVICE}")
        return Threshold(threshold, unknown)
    held_out = load_validation(run).batch
    if threshold is None:
        threshold = _threshold_for(held_out, FAR if far is None else far)
    validated_on = _figures(run)["validated_on"]
    return Threshold(threshold, f"{_rates(held_out, threshold)}\nValidation was on {validated_on}.")


def why_rates_are_unknown(run: Path, for_strangers: bool) -> str | None:
    figures = _figures(run)
    if figures.get("steps") != storage.load_metadata(run)["step"]:
        return f"{run} is unfinished, so its error rates are unknown until you --resume it."
    if figures["collapse"]:
        return f"{run} cannot tell images apart. {figures['collapse']}"
    if figures["held_out"] == "nothing":
        return f"{run} held no images out, so its error rates are unknown."
    if figures["held_out"] == "images" and for_strangers:
        return (
            f"{run} was validated on its own training identities, so its error rates for strangers "
            "are unknown. Among those identities, --far gives a threshold."
        )
    if not (run / storage.HELD_OUT).exists():
        return f"{run} has no {storage.HELD_OUT} to give error rates; --resume it to write one."
    return None


def load_validation(run: Path) -> Validation:
    with storage.damage_reported(path := run / storage.HELD_OUT):
        tensors = safetensors.torch.load_file(path)
        return Validation(tensors["embeddings"], tensors["labels"], tensors.get("identities"))


def _least_rate(trials: int) -> float:
    """The lowest rate that so many trials can show, rounded up to two digits."""
    upwards = decimal.Context(prec=2, rounding=decimal.ROUND_CEILING)
    return float(upwards.divide(1, trials))


def _figures(run: Path) -> dict[str, Any]:
    with storage.damage_reported(path := run / storage.METRICS):
        return dict(json.loads(path.read_bytes())) if path.exists() else {}


def _threshold_for(held_out: Batch, far: float) -> float:
    _, impostors = totals(labels_of(held_out))
    if not (allowed := allowed_accepts(far, impostors)):
        raise ValueError(
            f"{impostors:,} impostor pairs cannot show --far {far:g}, "
            f"only --far {_least_rate(impostors):g} or more. {ADVICE}"
        )
    threshold, _ = pair_counts.threshold_for(held_out, allowed)
    return threshold


def _rates(held_out: Batch, threshold: float) -> str:
    genuine, impostors = totals(labels_of(held_out))
    right, wrong = pair_counts.accepted(held_out, threshold)
    rate = f"{wrong / impostors:.3%}" if wrong else "too few to give a rate"
    return (
        f"In validation this accepts {wrong:,} of {impostors:,} impostor pairs ({rate}), and "
        f"rejects {1 - right / genuine:.1%} of {genuine:,} genuine pairs."
    )
