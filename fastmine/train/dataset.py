"""Labelled images, in memory or read from disk as they are needed."""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from fastmine.sampler import IdentitySampler
from fastmine.train.depth import as_bytes, is_deep
from fastmine.train.images import Framing
from fastmine.train.text import listed

log = logging.getLogger(__name__)

CACHE_BYTES = 512 * 2**20
# Quicker images are all Python, and threads would only fight for the interpreter.
SECONDS_WORTH_THREADS = 150e-6


@dataclass(frozen=True)
class LabelledImages:
    """Row i is the file or (H, W, C) array `images[i]`, of `identities[i]`, called `names[i]`."""

    images: np.ndarray
    identities: np.ndarray
    names: np.ndarray

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, rows: np.ndarray) -> "LabelledImages":
        return LabelledImages(self.images[rows], self.identities[rows], self.names[rows])

    @cached_property
    def labels(self) -> np.ndarray:
        """The identities, numbered from 0."""
        return np.unique(self.identities, return_inverse=True)[1].astype(np.int64)

    def is_framed(self, framing: Framing) -> bool:
        """Whether the images are in memory, just as the network takes them."""
        return self.images.shape[1:] == framing.shape and self.images.dtype == np.uint8

    def pixels(self, rows: np.ndarray, framing: Framing) -> Tensor:
        """uint8 (rows, channels, size, size), stored channels last, as convolutions like it."""
        if self.is_framed(framing):
            batch = self.images[rows]
        else:
            batch = np.empty((len(rows), *framing.shape), np.uint8)

            def fill(place: int) -> None:
                batch[place] = framing(self.images[rows[place]])

            _for_each(fill, len(rows))
        return torch.from_numpy(batch).permute(0, 3, 1, 2)

    def chunks(self, size: int, framing: Framing) -> Iterator[Tensor]:
        for start in range(0, len(self), size):
            yield self.pixels(np.arange(start, min(start + size, len(self))), framing)

    def checked(self, framing: Framing, *, skip_broken: bool = False) -> "LabelledImages":
        """Decodes every image once, to name all broken ones now. Small data stays decoded."""
        if is_deep(self.images):
            images = as_bytes(self.images, "the array", framing.bit_depth)
            return replace(self, images=images).checked(framing)
        fits = len(self) * math.prod(framing.shape) <= CACHE_BYTES
        if self.is_framed(framing) or (self.images.ndim > 1 and not fits):
            return self
        cache = np.empty((len(self) if fits else 0, *framing.shape), np.uint8)
        broken: dict[int, str] = {}

        def check(row: int) -> None:
            try:
                cache[row : row + 1] = framing(self.images[row])
            except ValueError as error:
                broken[row] = str(error)

        with tqdm(None, "Checking images", len(self), False, delay=1, disable=None) as bar:
            _for_each(check, len(self), bar.update)
        whole = replace(self, images=cache) if fits else self
        if not broken:
            return whole
        problems = listed([broken[row] for row in sorted(broken)])
        summary = f"{len(broken)} of {len(self)} images cannot be read:{problems}"
        if not skip_broken or len(broken) == len(self):
            raise ValueError(f"{summary}\nRepair or remove them, or pass --skip-broken.")
        log.warning(f"{summary}\nGoing on without them.")
        return whole[np.delete(np.arange(len(self)), list(broken))]

    def fingerprint(self) -> str:
        """Changes with the names and labels, and with the pixels of data held in memory."""
        digest = hashlib.sha256(ascii(self.names.tolist()).encode())
        digest.update(self.labels.tobytes())
        if self.images.ndim > 1:
            digest.update(np.ascontiguousarray(self.images).data)
        return digest.hexdigest()

    def at_most(self, count: int) -> "LabelledImages":
        """A fixed sample that keeps several images of each identity in it."""
        if len(self) <= count:
            return self
        each = min(max(20, count // (self.labels.max() + 1)), count // 2)
        return self[np.sort(IdentitySampler(self.labels, count, each, random_negatives=0).batch(0))]


def _for_each(
    work: Callable[[int], None], count: int, report: Callable[[int], object] = lambda done: None
) -> None:
    """Does `work` for each image, on torch's number of threads if the first few are slow."""

    def seconds_for(places: range) -> float:
        started = time.perf_counter()
        for place in places:
            work(place)
        return time.perf_counter() - started

    first, rest = range(count)[:3], range(count)[3:]
    quickest = min((seconds_for(first[i : i + 1]) for i in first), default=0)
    report(len(first))
    threads = torch.get_num_threads() if quickest > SECONDS_WORTH_THREADS else 1
    size = min(len(rest) // (4 * threads) + 1, 256)
    shares = [rest[start : start + size] for start in range(0, len(rest), size)]
    with ThreadPoolExecutor(threads) as pool:
        for share, _ in zip(shares, pool.map(seconds_for, shares), strict=True):
            report(len(share))
