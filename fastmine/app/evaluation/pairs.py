"""Pairs of images to verify, from a file in LFW's format."""

import itertools
import posixpath
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.data.text import indented, nfc, read_text
from fastmine.metrics.thresholds import FOLDS


class Pairs(NamedTuple):
    """Pair i is the two rows `rows[i]`, in fold `folds[i]`; `same[i]` if of one identity."""

    rows: np.ndarray
    same: np.ndarray
    folds: np.ndarray


# Two sides and a fold. A side is an identity and the number at the end of its image's file name.
ListedPair = tuple[tuple[str, int], tuple[str, int], int]


def read_pairs(path: Path) -> list[ListedPair]:
    """Lines of "name i j" and "name i other j", under "folds count" or just "count".

    `count` is of each kind in each fold. A file without folds is dealt into ten.
    """
    counts: list[int] = []
    sides = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        cells = _cells(line)
        numeric = [cell.isdecimal() for cell in cells]
        if len(cells) == 3 and all(numeric[1:]):
            sides.append(((cells[0], int(cells[1])), (cells[0], int(cells[2]))))
        elif len(cells) == 4 and all(numeric[1::2]):
            sides.append(((cells[0], int(cells[1])), (cells[2], int(cells[3]))))
        elif not sides and len(cells) in (1, 2) and all(numeric):
            counts = [int(cell) for cell in cells]
        elif cells and (sides or counts) and not line.startswith("#"):
            raise ValueError(f"{path}, line {number}: {line!r} is not like 'a 1 2' or 'a 1 b 2'")
    if not counts:
        raise ValueError(f"{path} must be UTF-8 and start with its counts, such as '10 300'")
    folds, each = [1, *counts][-2:]
    same = sum(first[0] == second[0] for first, second in sides)
    if not same or (same, len(sides) - same) != (folds * each,) * 2:
        raise ValueError(
            f"{path} announces {folds * each} pairs of each kind, but has {same} of one "
            f"identity and {len(sides) - same} of two"
        )
    # Each kind is counted apart, so the folds are balanced however the kinds are ordered.
    places = {True: itertools.count(), False: itertools.count()}
    numbered = ((pair, next(places[pair[0][0] == pair[1][0]])) for pair in sides)
    return [(*pair, i // each if folds > 1 else i % FOLDS) for pair, i in numbered]


def _cells(line: str) -> list[str]:
    """Spaces separate only where nothing else does, so that names may hold them."""
    separator = next((mark for mark in "\t;,|" if mark in line), None)
    cells = (nfc(cell.strip().strip('"')) for cell in line.split(separator))
    return [_whole(cell) for cell in cells if cell]


def _whole(cell: str) -> str:
    """A table with empty cells is often saved with its whole numbers as 4.0."""
    return cell.removesuffix(".0") if cell[:-2].isdecimal() else cell


def locate_pairs(pairs: list[ListedPair], data: LabelledImages) -> Pairs:
    """Finds ("Ada", 4) as Ada/Ada_0004.jpg, Ada/4.png or the like."""
    found: dict[tuple[str, int], list[int]] = {}
    for row, (identity, name) in enumerate(zip(data.identities.tolist(), data.names, strict=True)):
        if digits := re.search(r"\d+$", posixpath.splitext(name)[0]):
            found.setdefault((_whole(str(identity)), int(digits[0])), []).append(row)
    problems = [
        f"{side[0]} {side[1]}: {' or '.join(data.names[found.get(side, [])]) or 'no such image'}"
        for side in sorted({side for pair in pairs for side in pair[:2]})
        if len(found.get(side, [])) != 1
    ]
    if problems:
        count, some = len(problems), indented(problems[:20])
        raise ValueError(f"{count} images of the pairs are missing or ambiguous, such as:{some}")
    rows = np.array([found[first] + found[second] for first, second, _ in pairs])
    same = np.array([first[0] == second[0] for first, second, _ in pairs])
    return Pairs(rows, same, np.array([fold for _, _, fold in pairs]))
