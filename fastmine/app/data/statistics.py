"""What a new run measures on its data. Every image counts, so their order cannot matter."""

import contextlib
import logging

import numpy as np
import torch

from fastmine.app.data.dataset import LabelledImages, for_each
from fastmine.app.data.decoding import decode
from fastmine.app.data.preprocessing import Preprocessing

log = logging.getLogger(__name__)

BIT_DEPTHS = (1, 8, 10, 12, 14, 16)


def measure(data: LabelledImages, bit_depth: int | None) -> tuple[np.ndarray, int, int | None]:
    """The median height and width, the channels, and the bit depth unless that is given."""
    rows: dict[int, tuple[int, ...]] = {}

    def read(row: int) -> None:
        with contextlib.suppress(ValueError):  # `checked` names all broken images later
            pixels = decode(data.images[row])
            deep = pixels.dtype.kind != "f" and pixels.dtype != np.uint8
            top = min(int(pixels.max()), 65535) if deep else 0
            rows[row] = row, *pixels.shape, deep, pixels.dtype.name == "uint16", top

    for_each(read, len(data), "Measuring images")
    table = np.array(sorted(rows.values()) or [(0, 1, 1, 1, 0, 0, 0)])
    places, heights, widths, channels, deep, uint16, brightest = table.T
    if bit_depth is None and deep.any():
        bit_depth = next(bits for bits in BIT_DEPTHS if brightest.max() < 2**bits)
        log.info(f"{data.names[places[brightest.argmax()]]} sets the bit depth to {bit_depth}.")
        # A measured depth is harmless while it scales all images alike, but not beside other types.
        if bit_depth < 16 and not deep.all():
            raise ValueError(
                f"Only some images have more than 8 bits, and their values fit in {bit_depth}. "
                f"Pass --bit-depth {bit_depth} if that is their range, or 16 if they are dark"
            )
        # Bytes are the default of other integer types, and say nothing of 16-bit files.
        bit_depth = None if bit_depth == 8 and not uint16.any() else bit_depth
    return np.median([heights, widths], 1), 3 if channels.max() > 2 else 1, bit_depth


def mean_and_deviation(data: LabelledImages, preprocess: Preprocessing) -> tuple[float, float]:
    """Of all pixels. They are counted by level a few images at a time, so memory is bounded."""
    counts, levels = torch.zeros(256, dtype=torch.int64), np.arange(256)
    for pixels in data.chunks(max(2**24 // int(np.prod(preprocess.shape)), 1), preprocess):
        counts += pixels.permute(0, 2, 3, 1).flatten().bincount(minlength=256)
    mean = float(np.average(levels, weights=counts.numpy()))
    return mean, float(np.average((levels - mean) ** 2, weights=counts.numpy())) ** 0.5
