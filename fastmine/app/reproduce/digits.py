"""MNIST in memory, and the study's two ways of pairing its images."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fastmine.app.data.idx import read_mnist

PAIRINGS = ("regular", "balanced")


class Digits(NamedTuple):
    images: Tensor  # N×1×28×28, from 0 to 1
    labels: Tensor


def load_digits(folder: Path, split: str, limit: int | None, device: torch.device) -> Digits:
    images, labels = (torch.from_numpy(array[:limit]) for array in read_mnist(folder, split))
    classes = labels.unique().tolist()
    if images.shape[1:] != (28, 28) or len(classes) < 2 or classes[-1] > 9:
        raise ValueError(
            f"the study needs 28×28 images of two or more classes from 0 to 9, but the {split} "
            f"split in {folder} has shape {tuple(images.shape)} and classes {classes}"
        )
    return Digits((images[:, None] / 255).to(device), labels.to(device))


def draw_pairs(
    pool: Tensor, labels: Tensor, count: int, pairing: str, generator: torch.Generator | None = None
) -> Tensor:
    """count×2 entries of `pool`, which lists images and may repeat them.

    Regular pairs are drawn independently, so about a tenth of them show the same digit.
    Balanced pairs alternate between the same digit and different ones.
    """
    classes, order = labels.cpu()[pool].sort(stable=True)
    pool = pool[order]
    first, second = torch.randint(len(pool), (2, count), generator=generator)
    if pairing == "balanced":
        start = torch.searchsorted(classes, classes[first])
        size = torch.searchsorted(classes, classes[first], right=True) - start
        place = torch.rand(count, dtype=torch.float64, generator=generator)
        inside = start + (place * size).long()
        outside = (start + size + (place * (len(pool) - size)).long()) % len(pool)
        second = torch.where(torch.arange(count) % 2 == 0, inside, outside)
    return torch.stack([pool[first], pool[second]], 1)
