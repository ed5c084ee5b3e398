"""The threshold of `search`, which depends on the gallery: a stranger meets every image in it.

Two kinds of people can stand in for strangers: those whom the run held out, and the gallery's own,
each searched among the others. The second kind also shows when the gallery is unlike the run's
data, so that the first would flatter it.
"""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import fastmine
from fastmine.app.data.dataset import name_hashes
from fastmine.app.evaluation.threshold import (
    ROUNDING,
    Validation,
    load_validation,
    why_rates_are_unknown,
)
from fastmine.app.inference.collection import Collection
from fastmine.app.inference.strangers import CONFIDENCE, Strangers, as_strangers
from fastmine.app.runs import storage
from fastmine.app.runs.embedder import from_bytes, to_bytes
from fastmine.metrics.rates import allowed_accepts

MOST_PHOTOS = 5000  # of the gallery's own, that are searched
ROUND_RATES = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
OTHERWISE = "Add people to the gallery or to the run's --holdout, or pass --far or --threshold"


class SearchThreshold(NamedTuple):
    distance: float | None  # None names no one
    fpir: float | None  # the share of strangers that it names, if that is known
    words: str


class StandIns(NamedTuple):
    held_out: Strangers | None
    own: Strangers | None
    own_are_unseen: bool  # a model keeps people whom it has learnt further apart than strangers

    def trusted(self) -> list[Strangers]:
        kinds = self.held_out, self.own if self.own_are_unseen else None
        return [strangers for strangers in kinds if strangers]


def for_rate(run: Path, gallery: Collection, fpir: float) -> SearchThreshold:
    """Names at most `fpir` of strangers."""
    stand_ins = find_stand_ins(run, gallery)
    enough = [strangers for strangers in stand_ins.trusted() if strangers.can_show(fpir)]
    if not enough:
        return _no_one(_why_none_can_show(run, stand_ins, fpir))
    shown_by, own = enough[0], stand_ins.own
    distance = shown_by.threshold(fpir)
    if own and own.named(distance) > allowed_accepts(fpir, len(own.distances)):
        if own.can_show(fpir):
            shown_by = own
        elif own.clearly_exceed(distance, fpir):
            return _no_one(
                f"The {own} lie nearer to each other than held-out people come to them, and are "
                f"too few to show a rate of {_percent(fpir)}. Check for a person under two labels."
            )
        distance = own.threshold(fpir)
    return SearchThreshold(
        distance,
        fpir,
        f"At most {_percent(fpir)} of strangers are named in this gallery "
        f"({CONFIDENCE:.0%} confidence), within a squared distance of {distance:.6g}. "
        f"That names {shown_by.named(distance):,} of {shown_by}.",
    )


def at_distance(run: Path, gallery: Collection, distance: float) -> SearchThreshold:
    """The rate that the user's own threshold has."""
    if not (trusted := find_stand_ins(run, gallery).trusted()):
        words = "Nothing here shows how many strangers that names in this gallery."
        return SearchThreshold(distance, None, words)
    worst = max(trusted, key=lambda kind: kind.named(distance) / len(kind.distances))
    named = worst.named(distance)
    fpir = named / len(worst.distances) if named else None
    rate = f"about {_percent(fpir)} of strangers" if fpir else "too few strangers to give a rate"
    words = f"In this gallery the threshold names {rate}: {named:,} of {worst}."
    return SearchThreshold(distance, fpir, words)


def find_stand_ins(run: Path, gallery: Collection) -> StandIns:
    _, numbers = np.unique(gallery.people(), return_inverse=True)
    people, names = torch.from_numpy(numbers), name_hashes(gallery.people())
    held_out = None
    if not why_rates_are_unknown(run, for_strangers=True):
        validation = load_validation(run)
        owners = _held_out_labels(validation, gallery.embeddings, people, names)
        held_out = as_strangers(
            validation.embeddings, validation.labels, gallery.embeddings, owners, "held-out people"
        )

    trained = storage.load_tensors(run, "training_set")
    nothing = torch.empty(0, dtype=torch.int64)
    seen_names = seen = torch.isin(names, trained.get("identities", nothing))
    if gallery.hashes is not None:  # names alone may mislead: unrelated sets number people alike
        seen = torch.isin(torch.from_numpy(gallery.hashes), trained.get("images", nothing))
    rows = torch.isin(people, people[seen], invert=True).nonzero()[:, 0]
    rows = rows[np.random.default_rng(0).permutation(len(rows))[:MOST_PHOTOS]]
    own = as_strangers(
        gallery.embeddings[rows], people[rows], gallery.embeddings, people, "people in the gallery"
    )
    return StandIns(held_out, own, bool(trained) and not seen_names[rows].any())


def _held_out_labels(
    validation: Validation, gallery: Tensor, people: Tensor, names: Tensor
) -> Tensor:
    """For each image of the gallery, its person's label in validation, or else an unused one.

    A held-out person is known by their name, or by one of their pictures under any name.
    """
    owners = torch.full((int(people.max()) + 1,), int(validation.labels.max()) + 1)
    if validation.identities is not None:
        known, order = validation.identities.sort()
        match = torch.isin(names, known)
        owners[people[match]] = validation.labels[order[torch.searchsorted(known, names[match])]]
    for pictures in (validation.embeddings, from_bytes(to_bytes(validation.embeddings))):
        distances, rows = fastmine.nearest_neighbors(gallery, pictures)
        match = distances[:, 0] <= ROUNDING
        owners[people[match]] = validation.labels[rows[match, 0]]
    return owners[people]


def _why_none_can_show(run: Path, stand_ins: StandIns, fpir: float) -> str:
    words = f"Nothing here can show that at most {_percent(fpir)} of strangers would be."
    if unknown := why_rates_are_unknown(run, for_strangers=True):
        words += f" {unknown}"
    for rate, strangers in itertools.product(ROUND_RATES, stand_ins.trusted()):
        if rate > fpir and strangers.can_show(rate):
            return f"{words} The {strangers} can show --fpir {rate:g}."
    return words


def _no_one(why: str) -> SearchThreshold:
    return SearchThreshold(None, None, f"No one is named. {why} {OTHERWISE}.")


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
