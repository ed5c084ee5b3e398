"""From an image as people save it to an upright (H, W, C) array.

The array's type says what white is: 255 for uint8, and the run's setting for any other. A file that
declares its own range therefore becomes uint8 here.
"""

import struct
from pathlib import Path
from typing import Any, BinaryIO

import imagecodecs
import netpbmfile
import numpy as np
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile

# HEIC is listed so that it is named as unreadable, not passed over, where Pillow has no plugin.
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"}
    | {".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)
DEEP_FORMATS = ("JPEG2000", "PNG", "PPM", "TIFF")
TAG = ExifTags.Base

ImageLike = str | Path | Image.Image | np.ndarray


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def decode(source: ImageLike) -> np.ndarray:
    """Grey or RGB, with alpha last if there is any. The caller adds the name to a `ValueError`."""
    if isinstance(source, np.ndarray):
        if source.ndim not in (2, 3) or source.shape[2:] > (4,) or not source.size:
            raise ValueError(f"its shape is {source.shape}, not (H, W[, C]) with up to 4 channels")
        if source.dtype.kind not in "biuf":
            raise ValueError(f"its pixels are of type {source.dtype}, but must be numbers")
        return np.atleast_3d(source * np.uint8(255) if source.dtype == bool else source)
    if not isinstance(source, str | Path | Image.Image):
        raise TypeError(f"an image must be a path, a Pillow image or an array, not {type(source)}")
    try:
        if not isinstance(source, Image.Image):
            return _read_file(source, 0)
        # An image that Pillow has opened but not yet loaded must come out as its file does.
        if isinstance(source, ImageFile) and source.tile and source.format in DEEP_FORMATS:
            return _read_file(source.filename or source.fp, source.tell())
        return _upright(_from_pillow(source), source)
    except MemoryError:
        raise
    except Image.UnidentifiedImageError as error:
        raise ValueError("not an image, or of a layout that Pillow cannot read") from error
    except Exception as error:  # the decoders raise many unrelated types on damaged files
        raise ValueError(getattr(error, "strerror", None) or str(error) or "damaged") from error


def _read_file(source: Any, frame: int) -> np.ndarray:
    """Pillow keeps only 8 bits of colour, so deeper files go to libraries that keep them all."""
    if isinstance(source, str | Path):
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles a turned one.
        with open(source, "rb") as file:
            return _read_file(file, frame)
    image: Any = Image.open(source)
    if frame:
        image.seek(frame)
    if image.format == "TIFF" and (pixels := _deep_tiff(image.tag_v2, source, frame)) is not None:
        return _upright(pixels, image)
    # A file that is shorter than this cannot hold 16 bits a sample.
    deep_length = 2 * image.width * image.height * len(image.getbands())
    if image.format == "PPM" and image.mode in ("I", "RGB") and source.seek(0, 2) > deep_length:
        netpbm = netpbmfile.NetpbmFile(source)
        if netpbm.maxval == 65535:
            return netpbm.asarray().reshape(-1, *image.size[::-1], netpbm.depth)[0].astype("u2")
    pixels, white = _from_pillow(image), None
    if image.format == "PNG" and _read(source, 25)[24] == 16:  # the header's bit depth
        pixels = imagecodecs.png_decode(_read(source))
    elif image.format == "PPM" and image.mode == "I":
        white = 65535  # Pillow has stretched the file's own range to this
    elif image.format == "TIFF" and image.tag_v2.get(TAG.BitsPerSample) == (12,):
        white = 4095
    elif image.format == "JPEG2000":
        content = _read(source)
        if 8 < (bits := content[content.index(b"\xffO\xffQ") + 42] + 1) <= 16:  # in the SIZ segment
            pixels, white = imagecodecs.jpeg2k_decode(content), 2**bits - 1 if bits < 16 else None
        elif bits < 8:
            white = 256 - 2 ** (8 - bits)  # Pillow has shifted the bits to the top of a byte
    return _upright((pixels * (255 / white)).round().astype("u1") if white else pixels, image)


def _read(file: BinaryIO, count: int = -1) -> bytes:
    file.seek(0)
    return file.read(count)


def _deep_tiff(tags: Any, file: BinaryIO, frame: int) -> np.ndarray | None:
    """The samples of a TIFF file, unless they are of a kind that Pillow reads rightly."""
    bits, unsigned = tags.get(TAG.BitsPerSample, (1,))[0], tags.get(TAG.SampleFormat, (1,))[0] == 1
    photometric, extra = tags.get(TAG.PhotometricInterpretation), tags.get(TAG.ExtraSamples, ())
    planar = tags.get(TAG.PlanarConfiguration) == 2 and tags.get(TAG.SamplesPerPixel, 1) > 1
    if bits <= 12 and unsigned and not (planar and photometric == 1):
        return None
    # 0 is grey with white at zero, 1 grey, and 2 RGB. An extra sample of 1 is premultiplied alpha.
    if photometric not in ((0, 1, 2) if unsigned else (1, 2)) or 1 in extra:
        if unsigned and not planar:
            return None
        raise ValueError("this layout of TIFF cannot be read rightly; save it as plain grey or RGB")
    pixels = imagecodecs.tiff_decode(_read(file), index=frame)
    pixels = np.moveaxis(pixels, 0, -1) if planar else pixels
    return ~pixels if photometric == 0 else pixels[..., :-1] if extra == (0,) else pixels


def _from_pillow(image: Image.Image) -> np.ndarray:
    if image.mode[0] in "IF":
        return (pixels := np.asarray(image)).astype(pixels.dtype.newbyteorder("="))
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _upright(pixels: np.ndarray, image: Image.Image) -> np.ndarray:
    """Pillow's `exif_transpose` also writes the metadata back, and fails if any tag is damaged."""
    try:
        orientation = image.getexif().get(TAG.Orientation)
    except (SyntaxError, ValueError, struct.error):
        orientation = None  # viewers, too, show such a photo as it is stored
    pixels = np.atleast_3d(pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels)
    pixels = pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
    pixels = pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels
    # An alpha of 65,535 is opaque however few bits the colours use.
    opaque = pixels.shape[2] in (2, 4) and (pixels[..., -1].min() == np.uint16(65535))
    return pixels[..., :-1] if opaque else pixels
