"""From an image as people save it to the square of bytes that a network takes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fastmine.train.depth import as_bytes, deep_colour, deep_grey

# HEIC is listed so that it is named as unreadable, not passed over, where Pillow has no plugin.
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"}
    | {".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)

Decoded = Image.Image | np.ndarray
ImageLike = str | Path | Decoded


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def decode(source: ImageLike, *, all_bits: bool = True) -> Decoded:
    """The image upright. One of more than 8 bits is an array, since Pillow would clip it."""
    if isinstance(source, str | Path):
        try:
            with Image.open(source) as opened:
                return decode(opened, all_bits=all_bits)
        except MemoryError:
            raise
        # Pillow's decoders raise many unrelated types on damaged files.
        except Exception as error:
            unknown = isinstance(error, Image.UnidentifiedImageError)
            reason = "not an image that Pillow can read" if unknown else error
            raise ValueError(f"{source}: {getattr(error, 'strerror', None) or reason}") from error
    if isinstance(source, np.ndarray):
        if source.ndim not in (2, 3) or source.shape[2:] > (4,) or not source.size:
            raise ValueError(
                f"an image has shape {source.shape} but must be (H, W), or (H, W, C) with up to 4 "
                "channels"
            )
        return source
    if not isinstance(source, Image.Image):
        raise TypeError(f"an image must be a path, a Pillow image or an array, not {type(source)}")
    if all_bits and (colour := deep_colour(source)) is not None:
        return colour
    image = ImageOps.exif_transpose(source)
    if image.mode.startswith("I"):
        return deep_grey(image, clip=not all_bits)
    return as_bytes(np.asarray(image), "it") if image.mode == "F" else _flat(image)


def in_bytes(image: Decoded, bit_depth: int | None) -> Image.Image:
    """A decoded image in 8-bit grey or RGB."""
    if isinstance(image, Image.Image):
        return image
    pixels = as_bytes(image, "the array", bit_depth)
    return _flat(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels))


def _flat(image: Image.Image) -> Image.Image:
    """In grey or RGB, with anything transparent laid on white."""
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return _in_mode(image, "L" if image.mode in ("1", "L") else "RGB")


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


@dataclass(frozen=True)
class Framing:
    """The form of a network's input. Images are cut to their central square, then scaled.

    `bit_depth` is the least that a 16-bit image is taken to use. It is None for a run of format 1,
    whose network learnt from images read as all 16, clipped, and in colour by their high bytes.
    """

    size: int
    channels: int
    bit_depth: int | None = 8

    def __call__(self, source: ImageLike) -> np.ndarray:
        """uint8 pixels, (size, size, channels)."""
        image = in_bytes(decode(source, all_bits=self.bit_depth is not None), self.bit_depth)
        image = _in_mode(image, "L" if self.channels == 1 else "RGB")
        if image.size != (square := (self.size, self.size)):
            image = ImageOps.fit(image, square, Image.Resampling.BILINEAR)
        return np.frombuffer(image.tobytes(), np.uint8).reshape(self.shape)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, self.channels
