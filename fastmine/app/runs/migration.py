"""All that the runs of earlier releases need.

Formats 1 and 2 cropped to a square, and took the range of floats and 16-bit images from each
image's brightest pixel. So their checkpoints do not say which range their training images had.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import numpy as np
from PIL import Image

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.data.preprocessing import Preprocessing
from fastmine.app.data.statistics import BIT_DEPTHS


def upgraded_recipe(recipe: dict[str, Any], version: int) -> dict[str, Any]:
    """The recipe with the choices that its format did not store."""
    recipe = dict(recipe)
    if version < 3:
        recipe |= {"fit": "crop", "first_format": version}
    if version < 4:
        warmup = 0.1 if recipe.get("backbone") else 0.0
        recipe |= {"warmup": warmup, "lighting": "brightness"}
    return recipe


class Format2Preprocessing(Preprocessing):
    """The usual ranges, but an image is refused if the old reading gave it another scale."""

    array_as_a_whole = True
    depths_in_low_bits = range(9, 16)
    dimmest_16_bit = 2**14

    def white(self, pixels: np.ndarray) -> float:
        if pixels.dtype.kind == "f":
            return 1
        # A depth of 8 was stored both for 8-bit files and for bytes held in 16 bits.
        if (uint16 := pixels.dtype.name == "uint16") and (self.bit_depth or 8) > 8:
            return super().white(pixels)
        white, dimmest = (65535, self.dimmest_16_bit) if uint16 else (255, 2)
        if 0 < pixels.max() < dimmest:
            raise ValueError("this run did not store the range of such images; give --bit-depth")
        return white


class Format1Preprocessing(Format2Preprocessing):
    """Format 1 has no bit depth, and kept the high bytes of colour."""

    dimmest_16_bit = 2**8

    def to_uint8(self, pixels: np.ndarray) -> np.ndarray:
        colour = pixels.dtype.name == "uint16" and pixels.shape[2] > 2 and self.white(pixels)
        return (pixels >> 8).astype(np.uint8) if colour else super().to_uint8(pixels)


PREPROCESSING: dict[int, type[Preprocessing]] = {1: Format1Preprocessing, 2: Format2Preprocessing}


class _AsFingerprinted(Preprocessing):
    """The old reading with its faults, which the stored fingerprint holds too."""

    def white(self, pixels: np.ndarray) -> float:
        brightest, depth = pixels.max(), self.bit_depth or 16
        if pixels.dtype.name != "uint16" or brightest < max(2 ** (depth - 8), 2):
            return 1 if brightest <= 1 else 255
        return 2 ** max(depth, next(bits for bits in BIT_DEPTHS if brightest < 2**bits)) - 1


def same_data(
    saved: dict, source: LabelledImages, kept: LabelledImages, now: Preprocessing
) -> bool:
    """An old fingerprint covers names, labels, and whichever form of the pixels was in memory."""
    data = source[np.isin(source.names.astype(str), kept.names.astype(str))]

    def matches(images: Iterable[np.ndarray]) -> bool:
        digest = hashlib.sha256(ascii(data.names.tolist()).encode() + data.labels.tobytes())
        for pixels in images:
            digest.update(pixels.tobytes())
        return digest.hexdigest() == saved["data"]

    old = _AsFingerprinted(**asdict(now))
    forms: list = [(), map(now, data.images), map(old, data.images)]
    if data.images.ndim > 1:  # a large array was held at its own size
        forms.append(
            data.images if data.images.dtype == np.uint8 else map(old.to_uint8, data.images)
        )
    return saved["format"] < 3 and any(map(matches, forms))


def without_newly_read(saved: dict, source: LabelledImages, kept: LabelledImages) -> LabelledImages:
    """A run of 0.3.0 or before goes on without the files that only later releases can read."""
    if source.images.ndim > 1 or kept.fingerprint() == saved["data"]:
        return kept
    files = dict(zip(source.names, source.images, strict=True))
    earlier = kept[np.array([not _is_newly_read(files[name]) for name in kept.names])]
    return earlier if saved["format"] < 3 or earlier.fingerprint() == saved["data"] else kept


def _is_newly_read(file: str) -> bool:
    if file.lower().endswith((".heic", ".heif", ".hif", ".mpo")):
        return True
    with Image.open(file) as image:
        try:
            if image.format in ("JPEG", "MPO"):
                image.load()
        except OSError:  # it lacks its end marker
            return True
    return False
