"""Writes CSV files whose names stay text in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path

from fastmine.app.outputs import write_atomically

# What a spreadsheet would take for a formula, a truth value, a number, a date or a time.
MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
NOT_TEXT = re.compile(
    rf"[\s=+\-@'＝＋－＠].*|true|false|(?=.*\d)(?:[\d\s.,:/()%$€£¥+e-]|[ap]m|(?:{MONTHS})[a-z]*+)++",
    re.IGNORECASE | re.DOTALL,
)


def as_text(name: str) -> str:
    """With an apostrophe in front, if a spreadsheet would otherwise run or change it."""
    unchanged = re.fullmatch("0|[1-9][0-9]{0,10}", name)
    return f"'{name}" if NOT_TEXT.fullmatch(name) and not unchanged else name


def write_csv(path: Path, headings: tuple, rows: Iterable[tuple], overwrite: bool = True) -> None:
    # Quoting keeps a name in one cell whatever the separator, and the mark tells Excel of UTF-8.
    table = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    table.writerows(
        [as_text(x) if isinstance(x, str) else x for x in row] for row in (headings, *rows)
    )
    write_atomically(
        path, text.getvalue().encode("utf-8-sig", "backslashreplace"), overwrite=overwrite
    )
