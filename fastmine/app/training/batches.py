"""What each step trains on. It depends on the seed and the step's number alone."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.ranks import Ranks
from fastmine.app.runs.recipe import Recipe, takes_pairs
from fastmine.app.training.augment import RELIGHT, draw_warps
from fastmine.sampler import IdentitySampler


class Stream(IntEnum):
    """With the seed and the step, this gives each use its own random numbers."""

    BATCH = 1
    OFFLINE = 2
    KEEP = 3


class Batch(NamedTuple):
    """One rank's share of a step."""

    pixels: Tensor
    labels: Tensor
    warps: Tensor | None


class Batches(Dataset[Batch]):
    def __init__(self, data: LabelledImages, recipe: Recipe, ranks: Ranks) -> None:
        self.data, self.recipe, self.ranks = data, recipe, ranks
        self.sampler = IdentitySampler(
            data.labels, recipe.batch_size, recipe.per_identity, seed=recipe.seed
        )
        if takes_pairs(recipe.loss):
            self.sampler.random_negatives = 0
        self.size = len(self.sampler.batch(0))
        self.offline: np.ndarray | None = None  # (N, 3) rows, which the steps take in turn

    def __getitem__(self, step: int) -> Batch:
        recipe = self.recipe
        random = np.random.default_rng([recipe.seed, step, Stream.BATCH])
        groups = self._groups(step, random)
        # Each rank draws for the whole batch, so that the number of ranks changes nothing.
        places = self.ranks.share(np.arange(groups.size).reshape(groups.shape)).reshape(-1)
        rows = groups.reshape(-1)[places]
        warps = None
        if recipe.augment or recipe.flip:
            warps = draw_warps(
                groups.size, random, warp=recipe.augment, flip=recipe.flip, rigid=recipe.rigid
            )[places]
        pixels = self.data.pixels(rows, recipe.preprocess)
        if recipe.jitter:
            noise = random.uniform(-1, 1, (groups.size, 2 + recipe.channels))
            RELIGHT[recipe.lighting](pixels, noise[places])
        return Batch(pixels, torch.from_numpy(self.data.labels[rows]), warps)

    def _groups(self, step: int, random: np.random.Generator) -> np.ndarray:
        """The whole batch's rows, in groups that stay on one rank: triplets, pairs or lone rows."""
        if self.offline is not None:
            count = self.size // 3
            first = step % self.recipe.offline_every * count
            return self.offline[np.arange(first, first + count) % len(self.offline)]
        rows = self.sampler.batch(step)
        groups = self._pairs(rows) if takes_pairs(self.recipe.loss) else rows[:, None]
        # Statistics are taken per chunk and per rank, which must not be one identity each.
        return random.permutation(groups) if self.recipe.batch_norm else groups

    def _pairs(self, rows: np.ndarray) -> np.ndarray:
        """The sampler puts the pairs first. The rows after them have no key."""
        pairs = rows[: len(rows) // 2 * 2].reshape(-1, 2)
        queries, keys = self.data.labels[pairs].T
        return pairs[np.logical_and.accumulate(queries == keys)]
