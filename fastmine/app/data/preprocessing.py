"""From a decoded image to the bytes that a network takes. No image's reading depends on another."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile
from PIL.ImageOps import fit, pad

from fastmine.app.data.decoding import DEEP_FORMATS, ImageLike, decode

PADDING = 128  # in every channel
FITS: dict[str, Callable[..., Image.Image]] = {
    "pad": partial(pad, color=f"rgb({PADDING}, {PADDING}, {PADDING})"),
    "crop": fit,
    "stretch": Image.Image.resize,
}


@dataclass(frozen=True)
class Preprocessing:
    """`bit_depth` sets white for integers other than uint8, and `float_max` for floats."""

    size: tuple[int, int]  # height, width
    channels: int
    fit: str = "pad"
    bit_depth: int | None = None
    float_max: float | None = None
    array_as_a_whole = False  # whether one unreadable row casts doubt on all of an .npz
    depths_in_low_bits = range(1, 16)  # at which the high byte of a 16-bit file is not the picture

    @property
    def shape(self) -> tuple[int, int, int]:
        return *self.size, self.channels

    def __call__(self, source: ImageLike) -> np.ndarray:
        """uint8 pixels, (height, width, channels)."""
        if self.bit_depth in self.depths_in_low_bits and _may_have_lost_bits(source):
            raise ValueError("Pillow has loaded it, and kept only 8 bits of colour; give its path")
        pixels = decode(source)
        pixels = pixels if pixels.dtype == np.uint8 else self.to_uint8(pixels)
        if pixels.shape == self.shape:
            return pixels
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if self.channels == 1 else "RGB")
        image = FITS[self.fit](image, self.size[::-1], Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(self.shape)

    def white(self, pixels: np.ndarray) -> float:
        if pixels.dtype.kind == "f":
            return self.float_max or 1
        # No picture fills the range of int32 or int64, so those types declare nothing.
        return 2 ** (self.bit_depth or (16 if pixels.dtype.name == "uint16" else 8)) - 1

    def to_uint8(self, pixels: np.ndarray) -> np.ndarray:
        white = self.white(pixels)
        levels = np.multiply(pixels, 255 / white, dtype=np.float32).round()
        # This is checked after rounding, so that a float of 1.0000001 is simply white.
        if levels.min() >= 0 and levels.max() <= 255:
            return levels.astype(np.uint8)
        low, high = float(pixels.min()), float(pixels.max())
        if not (levels.min() >= 0 and high < (np.inf if pixels.dtype.kind == "f" else 2**16)):
            advice = f"rescale them to lie within 0 to {white:g}"
        elif pixels.dtype.kind == "f":
            advice = "give the value of white with --float-max, such as --float-max 255"
        else:
            advice = f"they need --bit-depth {int(high).bit_length()} or more"
        raise ValueError(f"its pixels run from {low:g} to {high:g}, not 0 to {white:g}; {advice}")


def _may_have_lost_bits(source: ImageLike) -> bool:
    """Once Pillow has loaded such an image, nothing says whether its file had 16 bits."""
    if not isinstance(source, ImageFile) or source.tile:
        return False
    return source.format in DEEP_FORMATS and source.mode in ("RGB", "RGBA")
