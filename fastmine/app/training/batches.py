"""What each step trains on. It depends on the seed and the step's number alone."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.ranks import Ranks
from fastmine.app.runs.recipe import Recipe
from fastmine.app.training.augment import apply_jitter, draw_warps
from fastmine.sampler import IdentitySampler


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
        if recipe.loss == "info_nce":
            self.sampler.random_negatives = 0
        self.size = len(self.sampler.batch(0))
        self.offline: np.ndarray | None = None  # (N, 3) rows, which the steps take in turn

    def __getitem__(self, step: int) -> Batch:
        recipe, random = self.recipe, np.random.default_rng([self.recipe.seed, step, 1])
        if self.offline is not None:
            count = self.size // 3
            first = step % recipe.offline_every * count
            groups = self.offline[np.arange(first, first + count) % len(self.offline)]
        else:
            groups = self.sampler.batch(step)[:, None]
            if recipe.loss == "info_nce":  # the pairs come first, and the rest have no key
                found = self.data.labels[groups[: len(groups) // 2 * 2]].reshape(-1, 2)
                groups = groups[: 2 * np.cumprod(found[:, 0] == found[:, 1]).sum()].reshape(-1, 2)
            if recipe.batch_norm:
                # Statistics are taken per chunk and per rank, which must not be one identity each.
                groups = random.permutation(groups)
        places = self.ranks.share(np.arange(groups.size).reshape(groups.shape)).reshape(-1)
        rows = groups.reshape(-1)[places]
        warps = None
        if recipe.augment or recipe.flip:
            warps = draw_warps(groups.size, random, warp=recipe.augment, flip=recipe.flip)[places]
        pixels = self.data.pixels(rows, recipe.preprocess)
        if recipe.jitter:
            apply_jitter(pixels, random.uniform(-1, 1, (groups.size, 2 + recipe.channels))[places])
        return Batch(pixels, torch.from_numpy(self.data.labels[rows]), warps)
