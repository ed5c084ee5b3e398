"""The identities in a gallery that are nearest to each probe."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import fastmine
from fastmine.app.inference.collection import Collection
from fastmine.app.inference.search_threshold import SearchThreshold

NEIGHBOURS_AT_ONCE = 2**21


class Match(NamedTuple):
    identity: str
    distance: float
    image: str


class Answer(NamedTuple):
    probe: str
    nearest: list[Match]
    threshold: SearchThreshold

    @property
    def identity(self) -> str | None:
        best, limit = self.nearest[0], self.threshold.distance
        return best.identity if limit is not None and best.distance <= limit else None

    def as_json(self) -> dict[str, Any]:
        return {
            "probe": self.probe,
            "identity": self.identity,
            "fpir": self.threshold.fpir,
            "threshold": self.threshold.distance,
            "nearest": [match._asdict() for match in self.nearest],
        }

    def in_words(self) -> str:
        lines = [f"{self.probe}: {self.identity or 'unknown'}"]
        width, limit = max(len(match.identity) for match in self.nearest), self.threshold.distance
        for match in self.nearest:
            line = f"  {match.distance:.4f}  {match.identity:{width}}  {match.image}"
            is_past = limit is not None and match.distance > limit
            lines.append(f"{line}  (past the threshold)" if is_past else line)
        return "\n".join(lines)


def nearest_identities(gallery: Collection, probes: Tensor, top: int) -> Iterator[list[Match]]:
    """For each probe, the nearest first. An identity is as near as its nearest image."""
    people = gallery.people()
    _, numbers, sizes = np.unique(people, return_inverse=True, return_counts=True)
    labels, top = torch.from_numpy(numbers), min(top, len(sizes))
    # Even if the largest identities come first, this many images hold `top` identities.
    k = int(np.sort(sizes)[::-1][: top - 1].sum()) + 1
    for block in probes.split(max(NEIGHBOURS_AT_ONCE // k, 1)):
        distances, rows = fastmine.nearest_neighbors(block, gallery.embeddings, k=k)
        places = _first_of_each(labels[rows], top)
        distances, rows = distances.gather(1, places), rows.gather(1, places)
        for its_distances, its_rows in zip(distances.tolist(), rows.tolist(), strict=True):
            yield [
                Match(str(people[row]), distance, str(gallery.names[row]))
                for distance, row in zip(its_distances, its_rows, strict=True)
            ]


def _first_of_each(labels: Tensor, count: int) -> Tensor:
    """In each row, the places where its first `count` different labels first stand."""
    places, left = [], torch.ones_like(labels, dtype=torch.uint8)
    for _ in range(count):
        places.append(place := left.argmax(1, keepdim=True))
        left.masked_fill_(labels == labels.gather(1, place), 0)
    return torch.cat(places, 1)
