"""JPEG files that lack their end marker, as some phones' panoramas do.

Given the marker, libjpeg fills whatever else is missing with grey. So the file is decoded with two
different fillers after it: a whole picture depends on neither.
"""

import io
import re

from PIL import Image

END, PROGRESSIVE_FRAME = b"\xff\xd9", b"\xff\xc2"
FILLERS = (b"\x00" * 64, b"\xa5" * 64)
SCAN_HEADER = re.compile(b"\xff\xda\x00[\x08\x0a\x0c\x0e]([\x01-\x04])")
COEFFICIENTS = 64  # in a block of one channel


def load_unended(content: bytes) -> Image.Image | None:
    """The picture, or None if more than the marker is missing."""
    content = content.removesuffix(END[:1])
    header = Image.open(io.BytesIO(content))
    ending = b""  # without the marker, a sequential file stops where its data do
    if header.info.get("progressive"):
        if _finished_coefficients(content) != COEFFICIENTS * len(header.getbands()):
            return None
        ending = END
    first, second = (Image.open(io.BytesIO(content + filler + ending)) for filler in FILLERS)
    try:
        return first if first.tobytes() == second.tobytes() else None
    except OSError:
        return None


def _finished_coefficients(content: bytes) -> int:
    """How many coefficients, over all channels, have a scan for their last bit (T.81, B.2.3)."""
    finished = 0
    # A thumbnail's scans come before the picture's own frame.
    for scan in SCAN_HEADER.finditer(content, content.rfind(PROGRESSIVE_FRAME)):
        channels = ord(scan[1])
        start = scan.end() + 2 * channels
        first, last, bits = content[start : start + 3].ljust(3, b"\xff")
        if bits & 0x0F == 0:
            finished += channels * (last - first + 1)
    return finished
