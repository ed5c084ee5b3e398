"""The commands' arguments and output, where Windows differs."""

import glob
import io
import os
import sys


def print_in_utf8() -> None:
    """Windows gives a pipe or a file a code page that cannot hold every name or sign."""
    for stream in (sys.stdout, sys.stderr):
        if sys.platform == "win32" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def expanded_arguments() -> list[str]:
    """Windows leaves ~, * and ? to the program. Typer would expand [1] too, which names hold."""
    if sys.platform != "win32":
        return sys.argv[1:]
    return [name for word in sys.argv[1:] for name in _expanded(word)]


def _expanded(word: str) -> list[str]:
    if word == "~" or word.startswith(("~/", "~\\")):  # Windows would take ~x for another user
        word = os.path.expanduser(word)
    return sorted(glob.glob(word.replace("[", "[[]"))) or [word]
