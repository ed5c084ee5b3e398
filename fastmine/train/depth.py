"""Brings pixels of more than 8 bits down to bytes.

A 16-bit file does not say how many of its bits are used, and cameras often use 10, 12 or 14. So a
run measures that on its training images, and scales every image alike from then on.
"""

import sys

import numpy as np
from PIL import Image, ImageOps

DEPTHS = (8, 10, 12, 14, 16)
# Pillow's name for the layout of a file's 16-bit colour, and the name with the bytes exchanged.
OTHER_ORDER = {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA")
    for order, other in ("BL", "LB", "NB" if sys.byteorder == "little" else "NL")
}


def is_deep(pixels: np.ndarray) -> bool:
    return pixels.dtype.kind == "u" and pixels.dtype.itemsize == 2


def depth_of(brightest: float) -> int:
    return next(bits for bits in DEPTHS if brightest < 2**bits)


def as_bytes(pixels: np.ndarray, source: object, bits: int | None = 8) -> np.ndarray:
    """Pixels as uint8: from 0 to 1, from 0 to 255, or from uint16 that uses at least `bits`."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "biuf":
        raise ValueError(f"{source} has pixels of type {pixels.dtype}, but they must be numbers")
    low, high = float(pixels.min()), float(pixels.max())
    white = 1 if high <= 1 else 255
    # What would be scaled to black holds bytes, merely stored in 16 bits.
    if is_deep(pixels) and high >= max(2 ** ((bits or 16) - 8), 2):
        white = 2 ** max(bits or 16, depth_of(high)) - 1
    if not 0 <= low <= high <= white:
        raise ValueError(
            f"{source} has pixels from {low:g} to {high:g}; they must be uint8, uint16, "
            "or lie within 0 to 1 or 0 to 255"
        )
    scaled = np.multiply(pixels, 255 / white, dtype=np.float32)
    return scaled.round(out=scaled).astype(np.uint8)


def deep_grey(image: Image.Image, *, clip: bool) -> np.ndarray:
    """An image of one of Pillow's integer modes, as uint16."""
    pixels = np.asarray(image)
    if not clip and not 0 <= pixels.min() <= pixels.max() < 2**16:
        raise ValueError(f"its pixels run from {pixels.min()} to {pixels.max()}, not 0 to 65535")
    return pixels.clip(0, 2**16 - 1).astype(np.uint16)


def deep_colour(opened: Image.Image) -> np.ndarray | None:
    """The upright uint16 pixels of a file not yet decoded, if it holds 16-bit colour.

    Pillow keeps only the high bytes. Told that the byte order is the other one, it keeps the low.
    """
    path, tiles = getattr(opened, "filename", ""), getattr(opened, "tile", [])
    arguments = [last if isinstance(last, tuple) else (last,) for *_, last in tiles]
    if not (path and tiles and all(first and str(first[0]) in OTHER_ORDER for first in arguments)):
        return None
    # `opened` may be the caller's, who would get only its high bytes from a second reading.
    with Image.open(path) as upper, Image.open(path) as lower:
        upper.seek(opened.tell())
        lower.seek(opened.tell())
        lower.tile = [
            tile._replace(args=(OTHER_ORDER[layout], *rest))
            for tile, (layout, *rest) in zip(tiles, arguments, strict=True)
        ]
        high, low = (np.asarray(ImageOps.exif_transpose(half)) for half in (upper, lower))
    pixels = high.astype(np.uint16) << 8 | low
    # An opaque alpha channel says nothing of the bits that the colours use.
    return pixels[..., :3] if (pixels[..., 3:] == 2**16 - 1).all() else pixels
