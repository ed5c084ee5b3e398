"""From an image as people save it to an upright (H, W, C) array.

The array's type says what white is: 255 for uint8, and the run's setting for any other. A file that
declares its own range therefore becomes uint8 here.
"""

import io
import struct
from pathlib import Path
from typing import Any, BinaryIO

import imagecodecs
import netpbmfile
import numpy as np
import pillow_heif
from PIL import ExifTags, Image
from PIL.ImageFile import ImageFile

from fastmine.app.data.jpeg import load_unended

pillow_heif.register_heif_opener()

SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"}
    | {".mpo", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
)
DEEP_FORMATS = ("JPEG2000", "PNG", "PPM", "TIFF")
TAG = ExifTags.Base
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB = 0, 1, 2  # TIFF's photometric interpretations
UNSPECIFIED, PREMULTIPLIED_ALPHA = 0, 1  # TIFF's extra samples
PNG_DEPTH_AT = 24  # bytes into the file
JPEG2000_START, JPEG2000_DEPTH_AT = b"\xffO\xffQ", 42  # the codestream, and bytes into it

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
    if image.format in ("JPEG", "MPO"):
        image = _loaded_jpeg(image, source)
    elif image.format == "TIFF":
        _refuse_raw(image.tag_v2)
        if (pixels := _deep_tiff(image.tag_v2, source, frame)) is not None:
            return _upright(pixels, image)
    elif image.format == "PPM" and (pixels := _deep_netpbm(image, source)) is not None:
        return pixels
    pixels, white = _samples_and_white(image, source)
    if white:
        pixels = (pixels * (255 / white)).round().astype(np.uint8)
    return _upright(pixels, image)


def _samples_and_white(image: Any, file: BinaryIO) -> tuple[np.ndarray, int | None]:
    """White is given where the file declares one that the samples' type does not."""
    pixels = _from_pillow(image)
    if image.format == "PNG" and _read(file, PNG_DEPTH_AT + 1)[PNG_DEPTH_AT] == 16:
        return imagecodecs.png_decode(_read(file)), None
    if image.format == "PPM" and image.mode == "I":
        return pixels, 65535  # Pillow has stretched the file's own range to this
    if image.format == "HEIF" and image.mode == "I;16":
        return pixels, 65535  # the plugin has moved the file's bits to the top
    if image.format == "TIFF" and image.tag_v2.get(TAG.BitsPerSample) == (12,):
        return pixels, 4095
    if image.format == "JPEG2000":
        content = _read(file)
        bits = content[content.index(JPEG2000_START) + JPEG2000_DEPTH_AT] + 1
        if 8 < bits <= 16:
            return imagecodecs.jpeg2k_decode(content), 2**bits - 1 if bits < 16 else None
        if bits < 8:
            return pixels, 256 - 2 ** (8 - bits)  # Pillow has shifted the bits to the top of a byte
    return pixels, None


def _loaded_jpeg(image: Image.Image, file: BinaryIO) -> Image.Image:
    try:
        image.load()
    except OSError:
        if image.tell() or (whole := load_unended(_read(file))) is None:
            raise
        return whole
    return image


def _refuse_raw(tags: Any) -> None:
    """Most raw files are TIFFs that start with a preview, which is all that Pillow would read."""
    is_preview = tags.get(TAG.NewSubfileType, 0) & 1
    if TAG.DNGVersion in tags or (is_preview and TAG.SubIFDs in tags):
        raise ValueError("it is a camera's raw file; develop it to JPEG or TIFF")


def _deep_netpbm(image: Image.Image, file: BinaryIO) -> np.ndarray | None:
    """The samples of a PGM or PPM file, if they use all of 16 bits."""
    least_length = 2 * image.width * image.height * len(image.getbands())
    if image.mode not in ("I", "RGB") or file.seek(0, io.SEEK_END) <= least_length:
        return None
    netpbm = netpbmfile.NetpbmFile(file)
    if netpbm.maxval != 65535:
        return None
    frames = netpbm.asarray().reshape(-1, image.height, image.width, netpbm.depth)
    return frames[0].astype(np.uint16)


def _read(file: BinaryIO, count: int = -1) -> bytes:
    file.seek(0)
    return file.read(count)


def _deep_tiff(tags: Any, file: BinaryIO, frame: int) -> np.ndarray | None:
    """The samples of a TIFF file, unless they are of a kind that Pillow reads rightly."""
    bits = tags.get(TAG.BitsPerSample, (1,))[0]
    unsigned = tags.get(TAG.SampleFormat, (1,))[0] == 1
    photometric = tags.get(TAG.PhotometricInterpretation)
    extra = tags.get(TAG.ExtraSamples, ())
    planar = tags.get(TAG.PlanarConfiguration) == 2 and tags.get(TAG.SamplesPerPixel, 1) > 1
    if bits <= 12 and unsigned and not (planar and photometric == BLACK_IS_ZERO):
        return None
    plain = photometric in (BLACK_IS_ZERO, RGB) or (unsigned and photometric == WHITE_IS_ZERO)
    if not plain or PREMULTIPLIED_ALPHA in extra:
        if unsigned and not planar:
            return None
        raise ValueError("this layout of TIFF cannot be read rightly; save it as plain grey or RGB")
    pixels = imagecodecs.tiff_decode(_read(file), index=frame)
    if planar:
        pixels = np.moveaxis(pixels, 0, -1)
    if photometric == WHITE_IS_ZERO:
        return ~pixels
    return pixels[..., :-1] if extra == (UNSPECIFIED,) else pixels


def _from_pillow(image: Image.Image) -> np.ndarray:
    if image.mode[0] in "IF":
        pixels = np.asarray(image)
        return pixels.astype(pixels.dtype.newbyteorder("="))
    opaque_mode = "L" if image.mode in ("1", "L") else "RGB"
    mode = "RGBA" if image.has_transparency_data else opaque_mode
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
