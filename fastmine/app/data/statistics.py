"""What a new run measures on its data. Every image counts, so their order cannot matter."""

import contextlib
import logging
from typing import NamedTuple

import numpy as np
import torch

from fastmine.app.data.dataset import LabelledImages, for_each
from fastmine.app.data.decoding import decode
from fastmine.app.data.preprocessing import Preprocessing

log = logging.getLogger(__name__)

BIT_DEPTHS = (1, 8, 10, 12, 14, 16)
BYTES_AT_ONCE = 2**24


class Measurement(NamedTuple):
    height: int
    width: int
    channels: int
    is_uint16: bool
    brightest: int | None  # only of integers wider than a byte


def measure(data: LabelledImages, bit_depth: int | None) -> tuple[np.ndarray, int, int | None]:
    """The median height and width, the channels, and the bit depth unless that is given."""
    by_row: dict[int, Measurement] = {}

    def read(row: int) -> None:
        with contextlib.suppress(ValueError):  # `checked` names all broken images later
            pixels = decode(data.images[row])
            height, width, channels = pixels.shape
            deep = pixels.dtype.kind != "f" and pixels.dtype != np.uint8
            brightest = min(int(pixels.max()), 65535) if deep else None
            is_uint16 = pixels.dtype.name == "uint16"
            by_row[row] = Measurement(height, width, channels, is_uint16, brightest)

    for_each(read, len(data), "Measuring images")
    sides = [(image.height, image.width) for image in by_row.values()] or [(1, 1)]
    is_colour = any(image.channels > 2 for image in by_row.values())
    if bit_depth is None:
        bit_depth = _bit_depth(by_row, data.names)
    return np.median(sides, 0), 3 if is_colour else 1, bit_depth


def _bit_depth(by_row: dict[int, Measurement], names: np.ndarray) -> int | None:
    deep = {row: image.brightest for row, image in by_row.items() if image.brightest is not None}
    if not deep:
        return None
    row = max(sorted(deep), key=deep.__getitem__)
    bit_depth = next(bits for bits in BIT_DEPTHS if deep[row] < 2**bits)
    log.info(f"{names[row]} sets the bit depth to {bit_depth}.")
    # A measured depth is harmless while it scales all images alike, but not beside other types.
    if bit_depth < 16 and len(deep) < len(by_row):
        raise ValueError(
            f"Only some images have more than 8 bits, and their values fit in {bit_depth}. "
            f"Pass --bit-depth {bit_depth} if that is their range, or 16 if they are dark"
        )
    # Bytes are the default of other integer types, and say nothing of 16-bit files.
    if bit_depth == 8 and not any(image.is_uint16 for image in by_row.values()):
        return None
    return bit_depth


def mean_and_deviation(data: LabelledImages, preprocess: Preprocessing) -> tuple[float, float]:
    """Of all pixels. They are counted by level a few images at a time, so memory is bounded."""
    counts, levels = torch.zeros(256, dtype=torch.int64), np.arange(256)
    for pixels in data.chunks(max(BYTES_AT_ONCE // int(np.prod(preprocess.shape)), 1), preprocess):
        counts += pixels.permute(0, 2, 3, 1).flatten().bincount(minlength=256)
    mean = float(np.average(levels, weights=counts.numpy()))
    return mean, float(np.average((levels - mean) ** 2, weights=counts.numpy())) ** 0.5
