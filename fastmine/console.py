"""The commands' output."""

import io
import sys


def print_in_utf8() -> None:
    """Windows gives a pipe or a file a code page that cannot hold every name or sign."""
    for stream in (sys.stdout, sys.stderr):
        if sys.platform == "win32" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
