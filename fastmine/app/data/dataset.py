"""Labelled images, in memory or read from disk as they are needed."""

import hashlib
import logging
import math
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from fastmine.app.data.holdout import can_form_triplets
from fastmine.app.data.preprocessing import Preprocessing
from fastmine.app.data.text import indented
from fastmine.sampler import IdentitySampler

log = logging.getLogger(__name__)

CACHE_BYTES = 512 * 2**20
# Quicker images spend their time in Python, where threads only wait for each other.
SECONDS_WORTH_THREADS = 150e-6
TIMED_IMAGES = 3
LARGEST_BLOCK = 256  # images that a thread takes at once
EXAMPLES = 5  # broken images, which show a cause that all share


def hash64(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def name_hashes(identities: np.ndarray) -> Tensor:
    names, places = np.unique(identities, return_inverse=True)
    return torch.tensor([hash64(ascii(str(name)).encode()) for name in names])[places]


@dataclass(frozen=True)
class LabelledImages:
    """Row i is the file or (H, W, C) array `images[i]`, of `identities[i]`, called `names[i]`."""

    images: np.ndarray
    identities: np.ndarray
    names: np.ndarray
    hashes: np.ndarray | None = None  # of each image's preprocessed pixels, once they are checked
    cameras: np.ndarray | None = None  # text from a CSV file's `camera` column; "" if empty

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, rows: np.ndarray) -> "LabelledImages":
        hashes = None if self.hashes is None else self.hashes[rows]
        cameras = None if self.cameras is None else self.cameras[rows]
        return LabelledImages(
            self.images[rows], self.identities[rows], self.names[rows], hashes, cameras
        )

    @cached_property
    def labels(self) -> np.ndarray:
        """The identities, numbered from 0."""
        return np.unique(self.identities, return_inverse=True)[1].astype(np.int64)

    def is_preprocessed(self, preprocess: Preprocessing) -> bool:
        """Whether the images are in memory, just as the network takes them."""
        return self.images.shape[1:] == preprocess.shape and self.images.dtype == np.uint8

    def read(self, row: int, preprocess: Preprocessing) -> np.ndarray:
        try:
            return preprocess(source := self.images[row])
        except ValueError as error:
            name = source if isinstance(source, str) else self.names[row]
            raise ValueError(f"{name}: {error}") from error

    def pixels(self, rows: np.ndarray, preprocess: Preprocessing) -> Tensor:
        """uint8 (rows, channels, height, width), stored channels last, which convolves fastest."""
        if self.is_preprocessed(preprocess):
            batch = self.images[rows]
        else:
            batch = np.empty((len(rows), *preprocess.shape), np.uint8)
            for_each(lambda i: np.copyto(batch[i], self.read(rows[i], preprocess)), len(rows))
        return torch.from_numpy(batch).permute(0, 3, 1, 2)

    def chunks(self, size: int, preprocess: Preprocessing) -> Iterator[Tensor]:
        for start in range(0, len(self), size):
            yield self.pixels(np.arange(start, min(start + size, len(self))), preprocess)

    def checked(self, preprocess: Preprocessing, skip_broken: bool = False) -> "LabelledImages":
        """Reads every image once, to name all broken ones now. Small data stays in memory."""
        fits = len(self) * math.prod(preprocess.shape) <= CACHE_BYTES
        cache = np.empty((len(self) if fits else 0, *preprocess.shape), np.uint8)
        hashes = np.zeros(len(self), np.int64)
        broken: dict[int, str] = {}

        def check(row: int) -> None:
            try:
                pixels = self.read(row, preprocess)
            except ValueError as error:
                broken[row] = str(error)
                return
            hashes[row] = hash64(pixels.tobytes())
            if fits:
                cache[row] = pixels

        for_each(check, len(self), "Checking images")
        whole = replace(self, images=cache if fits else self.images, hashes=hashes)
        if not broken:
            return whole
        shared = len(broken) == len(self) or (self.images.ndim > 1 and preprocess.array_as_a_whole)
        shown = sorted(broken)[: EXAMPLES if shared else None]
        problems = indented([broken[row] for row in shown])
        summary = f"{len(broken)} of {len(self)} images cannot be read:{problems}"
        if shared:
            raise ValueError(summary)
        if not skip_broken:
            raise ValueError(f"{summary}\nRepair or remove them, or pass --skip-broken.")
        log.warning(f"{summary}\nGoing on without them.")
        return whole[np.delete(np.arange(len(self)), list(broken))]

    def check_pairs(self) -> None:
        if not can_form_triplets(self.labels):
            raise ValueError(
                "DATA needs two identities, one of them with two images, but has "
                f"{len(self)} images of {self.labels.max() + 1}"
            )

    def fingerprint(self) -> str:
        """Of checked images. It changes with any name, label or pixel."""
        content = ascii(self.names.tolist()).encode() + np.c_[self.labels, self.hashes].tobytes()
        return hashlib.sha256(content).hexdigest()

    def row_hashes(self) -> dict[str, Tensor]:
        """Of checked images. By these a run knows its training data again, without holding it."""
        return {"images": torch.tensor(self.hashes), "identities": name_hashes(self.identities)}

    def at_most(self, count: int) -> "LabelledImages":
        """A fixed sample that keeps several images of each identity in it."""
        if len(self) <= count:
            return self
        each = min(max(20, count // (self.labels.max() + 1)), count // 2)
        return self[np.sort(IdentitySampler(self.labels, count, each, random_negatives=0).batch(0))]


def for_each(work: Callable[[int], object], count: int, title: str = "") -> None:
    """Does `work` for each image, on torch's number of threads if the first few are slow."""
    first, rest = range(count)[:TIMED_IMAGES], range(count)[TIMED_IMAGES:]
    quickest = min((timeit.timeit(partial(work, row), number=1) for row in first), default=0)
    threads = torch.get_num_threads() if quickest > SECONDS_WORTH_THREADS else 1
    size = min(len(rest) // (4 * threads) + 1, LARGEST_BLOCK)
    blocks = [rest[start : start + size] for start in range(0, len(rest), size)]
    bar = tqdm(None, title, len(rest), leave=False, delay=1, disable=None if title else True)

    def work_through(block: range) -> int:
        for row in block:
            work(row)
        return len(block)

    with bar, ThreadPoolExecutor(threads) as pool:
        for done in pool.map(work_through, blocks):
            bar.update(done)
