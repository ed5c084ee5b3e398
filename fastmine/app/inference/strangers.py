"""How near people who are not in a gallery come to it, and the threshold that keeps them out.

Photos of one person succeed or fail together, so they count for less than as many people would.
As in surveys (Korn and Graubard, 1998), the rate is bounded as if by fewer, independent photos.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special
from torch import Tensor

import fastmine
from fastmine.metrics.rates import loosest_threshold

CONFIDENCE = 0.9
FEWEST_NEAR = 30  # photos, among which the likeness within a person is measured


@dataclass(frozen=True)
class Strangers:
    """Photo i shows `people[i]`, and lies `distances[i]` from the nearest other person."""

    distances: np.ndarray
    people: np.ndarray  # numbered from 0
    coverage: float  # the mean share of the gallery that is other people's
    kind: str  # in words

    def __str__(self) -> str:
        return f"{len(self.people):,} photos of {self.people.max() + 1:,} {self.kind}"

    def trials(self, fpir: float) -> float:
        """How many independent photos, against the whole gallery, would tell as much of `fpir`."""
        nearest = min(max(2 * fpir, FEWEST_NEAR / len(self.distances)), 0.5)
        near = self.distances <= np.quantile(self.distances, nearest)
        share, count = near.mean(), self.people.max() + 1
        if count < 2 or share == 1:
            return 1.0
        excess = np.bincount(self.people, near - share)
        variance = np.square(excess).sum() * count / (count - 1) / len(near) ** 2
        independent = share * (1 - share) / max(variance, share * (1 - share) / len(near))
        # A variance from few people is itself uncertain.
        doubt = (special.ndtri(CONFIDENCE) / special.stdtrit(count - 1, CONFIDENCE)) ** 2
        return max(float(independent * doubt * self.coverage), 1.0)

    def can_show(self, fpir: float) -> bool:
        return self.trials(fpir) * fpir >= 1

    def named(self, threshold: float) -> int:
        return int((self.distances <= threshold).sum())

    def threshold(self, fpir: float) -> float:
        """The loosest whose upper bound (Clopper and Pearson's) is `fpir`, or that names none."""
        shares = np.arange(len(self.distances)) / len(self.distances)
        trials = self.trials(fpir)
        bounds = special.betaincinv(shares * trials + 1, (1 - shares) * trials, CONFIDENCE)
        allowed = max(int((bounds <= fpir * self.coverage).sum()) - 1, 0)
        return loosest_threshold(self.distances, np.empty(0), allowed)

    def clearly_exceed(self, threshold: float, fpir: float) -> bool:
        """For people of the gallery itself, where one close pair names two of them."""
        share = self.named(threshold) / 2 / len(self.distances)
        trials = self.trials(fpir)
        hits, misses = share * trials, (1 - share) * trials
        return bool(share and special.betaincinv(hits, misses + 1, 1 - CONFIDENCE) > fpir)


def as_strangers(
    photos: Tensor, labels: Tensor, gallery: Tensor, gallery_labels: Tensor, kind: str
) -> Strangers | None:
    """Searches the gallery for each photo, without the images that have its label."""
    sizes = gallery_labels.bincount(minlength=int(labels.max()) + 1 if len(labels) else 0)
    others = 1 - sizes[labels] / len(gallery)
    if not (usable := others > 0).any():
        return None
    photos, labels = photos[usable], labels[usable]
    distances, _ = fastmine.nearest_neighbors(
        photos, gallery, labels=labels, ref_labels=gallery_labels
    )
    _, people = np.unique(labels.numpy(), return_inverse=True)
    return Strangers(distances[:, 0].numpy(), people, float(others[usable].mean()), kind)
