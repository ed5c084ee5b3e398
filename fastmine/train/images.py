"""From an image as people save it to the square of bytes that a network takes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

# HEIC is listed so that it is named as unreadable, not passed over, where Pillow has no plugin.
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"}
    | {".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)

ImageLike = str | Path | Image.Image | np.ndarray


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def as_bytes(pixels: np.ndarray, source: object) -> np.ndarray:
    """Pixels as uint8, from 16 bits, from 0 to 1 or from 0 to 255."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "biuf":
        raise ValueError(f"{source} has pixels of type {pixels.dtype}, but they must be numbers")
    low, high = float(pixels.min()), float(pixels.max())
    # Bytes that were merely stored in 16 bits would all be scaled to black.
    sixteen_bits = pixels.dtype.kind == "u" and pixels.dtype.itemsize == 2 and high > 255
    white = 65535 if sixteen_bits else 1 if high <= 1 else 255
    if not 0 <= low <= high <= white:
        raise ValueError(
            f"{source} has pixels from {low:g} to {high:g}; they must be uint8, uint16, "
            "or lie within 0 to 1 or 0 to 255"
        )
    return (pixels.astype(np.float32) * (255 / white)).round().astype(np.uint8)


def open_image(source: ImageLike) -> Image.Image:
    """The image upright, in 8-bit grey or RGB, with anything transparent laid on white."""
    if isinstance(source, str | Path):
        try:
            with Image.open(source) as opened:
                return open_image(opened)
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
        pixels = as_bytes(source, "the array")
        source = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if not isinstance(source, Image.Image):
        raise TypeError(f"an image must be a path, a Pillow image or an array, not {type(source)}")
    image = ImageOps.exif_transpose(source)
    # Pillow's own conversion of deep images clips at 255 where it should scale.
    if image.mode.startswith("I"):
        image = Image.fromarray(as_bytes(np.asarray(image).clip(0, 65535).astype(np.uint16), "it"))
    elif image.mode == "F":
        image = Image.fromarray(as_bytes(np.asarray(image), "it"))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


@dataclass(frozen=True)
class Framing:
    """The shape of a network's input. Images are cut to their central square, then scaled."""

    size: int
    channels: int

    def __call__(self, source: ImageLike) -> np.ndarray:
        """uint8 pixels, (size, size, channels)."""
        image = open_image(source).convert("L" if self.channels == 1 else "RGB")
        image = ImageOps.fit(image, (self.size, self.size), Image.Resampling.BILINEAR)
        return np.asarray(image).reshape(self.shape)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, self.channels
