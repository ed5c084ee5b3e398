"""What the readers of users' text files share."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from error


def nfc(name: str) -> str:
    """One spelling for accents, which macOS stores apart from their letters."""
    return unicodedata.normalize("NFC", name)


def indented(problems: Sequence[str]) -> str:
    return "".join(f"\n  {problem}" for problem in problems)
