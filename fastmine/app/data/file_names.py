"""Finds the file that a path in a CSV file means, however its writer spelt it."""

import os
import re
from pathlib import Path

from fastmine.app.data.text import nfc

# How our own CSV files write a byte of a name that is not UTF-8.
ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")


class FileNames:
    """Gives each file one name: from `folder` on, or else absolute, and with slashes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._listings: dict[Path, dict[str, str]] = {}

    def find(self, written: str) -> str:
        """A backslash separates folders, as on Windows, unless a file has it in its name."""
        path = self.folder / written.replace("\\", "/")
        if "\\" in written or not written.isascii():
            unescaped = ESCAPED_BYTE.sub(lambda byte: chr(int(byte[1], 16)), written)
            readings = self.folder / written, self.folder / unescaped, path
            path = next(filter(None, map(self._on_disk, readings)), path)
        if path.is_relative_to(self.folder):
            path = path.relative_to(self.folder)
        return path.as_posix()

    def _on_disk(self, path: Path) -> Path | None:
        """The path as it is stored, where accents may be composed in another way."""
        if os.path.exists(path):
            return path
        if path == path.parent or not (parent := self._on_disk(path.parent)):
            return None
        if os.path.exists(parent / path.name):
            return parent / path.name
        if parent not in self._listings:
            stored = sorted(os.listdir(parent)) if parent.is_dir() else []
            self._listings[parent] = {nfc(name): name for name in stored}
        name = self._listings[parent].get(nfc(path.name))
        return parent / name if name else None
