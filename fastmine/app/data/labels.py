"""Labels that a spreadsheet or a typist may have spoilt."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

# What programs write for a missing value, and spreadsheets for a long number that they rounded.
LOST = re.compile(r"NaN|nan|#?N/A|n/a|NULL|null|#[A-Z/0]+[!?]|\d([.,]\d+)?E\+\d+")
WHOLE_NUMBER = re.compile(r"([1-9]\d{0,2}(?:[ ,.']\d{3})+|\d+)(?:[.,]0+)?")


class Entry(NamedTuple):
    line: int
    path: str
    label: str


def label_problems(entries: list[Entry]) -> Iterator[str]:
    """A sentence for each label that looks spoilt."""
    judged: set[str] = set()
    spellings: dict[str, str] = {}
    for line, path, label in entries:
        if label in judged:
            continue
        looks_lost = LOST.fullmatch(label)
        # Nan is also a name, so the label is accepted where the row's own path holds it.
        if looks_lost and label.lower() not in re.split(r"[\W\d_]", path.lower()):
            judged.add(label)
            yield f"line {line}: {label!r} looks like a lost label; restore or rename it"
        elif (first := spellings.setdefault(loosely(label), label)) != label:
            judged.add(label)
            yield f"line {line}: is {label!r} the same as {first!r}? Spell them alike or rename one"
        elif not looks_lost:
            judged.add(label)


def loosely(label: str) -> str:
    """Equal for labels that may be one identity typed two ways. 'r', 'R' and 'ℝ' are three."""
    visible = "".join(sign for sign in label if unicodedata.category(sign) not in ("Cc", "Cf"))
    if len(visible) == 1 and not visible.isdecimal():
        return visible
    plain = unicodedata.normalize("NFKC", visible)
    number = WHOLE_NUMBER.fullmatch(plain)
    return re.sub(r"\D", "", number[1]) if number else plain.casefold()


def unpadded(label: str) -> str:
    """One spelling, since a spreadsheet may have saved 01 as 1 or 1.0 in only one of two files."""
    name = loosely(label)
    return name.lstrip("0") or name[:1]
