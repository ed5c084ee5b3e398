"""MNIST's idx files, plain or gzipped."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np


def read_idx(path: Path) -> np.ndarray:
    """The uint8 array in one idx file."""
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        try:
            start = file.read(4)
            sizes = file.read(4 * start[3]) if len(start) == 4 else b""
            if start[:3] != b"\0\0\x08" or not sizes or len(sizes) != 4 * start[3]:
                raise ValueError(f"{path} is not an idx file of unsigned bytes")
            shape, values = np.frombuffer(sizes, ">u4").tolist(), bytearray()
            # In pieces, so that neither a false header nor a long tail can fill the memory.
            while len(values) <= math.prod(shape) and (piece := file.read(2**20)):
                values += piece
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{path} is not a whole gzip file: {error}") from error
    if not 0 < len(values) == math.prod(shape):
        held = "more" if len(values) > math.prod(shape) else len(values)
        raise ValueError(f"{path} holds {held} values but its header says {shape}")
    return np.frombuffer(values, np.uint8).reshape(shape)


def find_idx(folder: Path, split: str, kind: str) -> Path | None:
    """The file of "images" or "labels" for "train" or "test", under any of its usual names."""
    start = f"{'t10k' if split == 'test' else split}-{kind}"
    return next(filter(Path.is_file, sorted(folder.glob(f"{start}?idx?-ubyte*"))), None)


def read_mnist(folder: Path | str, split: str = "train") -> tuple[np.ndarray, np.ndarray]:
    """Images (N, H, W) as uint8 and labels (N,) as int64, of the "train" or "test" split."""
    arrays = []
    for kind, dimensions in (("images", 3), ("labels", 1)):
        if (path := find_idx(Path(folder), split, kind)) is None:
            raise ValueError(f"{folder} has no idx file of {split} {kind}, named as MNIST's are")
        arrays.append(read_idx(path))
        if arrays[-1].ndim != dimensions:
            raise ValueError(f"{path} has shape {arrays[-1].shape}, which is not that of {kind}")
    images, labels = arrays
    if len(images) != len(labels):
        raise ValueError(f"{folder} has {len(images)} {split} images but {len(labels)} labels")
    return images, labels.astype(np.int64)
