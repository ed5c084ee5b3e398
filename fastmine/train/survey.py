"""What a data set's images are like, which sets a new run's defaults."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fastmine.train.dataset import LabelledImages
from fastmine.train.depth import depth_of, is_deep
from fastmine.train.images import Decoded, ImageLike, decode, in_bytes

SAMPLE = 32


class Survey(NamedTuple):
    side: int  # the median shorter side
    channels: int  # 3 if any image has colour
    bit_depth: int  # what the brightest 16-bit image needs


def survey(data: LabelledImages) -> Survey:
    """Looks at a sample, and for the depth at all images if the sample has one of 16 bits."""
    sides, channels, deep = [], 1, False
    for decoded in _readable(data.images[:: max(len(data) // SAMPLE, 1)]):
        image = in_bytes(decoded, 8)
        sides.append(min(image.size))
        channels = max(channels, len(image.getbands()))
        deep |= bool(_brightest(decoded))
    brightest = max(map(_brightest, _readable(data.images))) if deep else 0
    return Survey(int(np.median(sides or [1])), channels, depth_of(brightest))


def _readable(sources: Iterable[ImageLike]) -> Iterator[Decoded]:
    for source in sources:
        with contextlib.suppress(ValueError):  # broken images are all named later
            yield decode(source)


def _brightest(image: Decoded) -> int:
    return int(image.max()) if isinstance(image, np.ndarray) and is_deep(image) else 0
