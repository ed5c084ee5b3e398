"""A CSV file of image paths and labels, and perhaps cameras."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from fastmine.app.data.decoding import has_image_suffix
from fastmine.app.data.file_names import FileNames
from fastmine.app.data.labels import Entry, label_problems, unpadded
from fastmine.app.data.text import indented, nfc, read_text

# Headings are compared in lower case and in the singular, without spaces or punctuation.
LABEL_HEADINGS = ("label", "identity", "person", "class", "subject")
PATH_HEADINGS = ("path", "filepath", "imagepath", "file", "filename", "image")
CAMERA_HEADINGS = ("camera", "cameraid", "cam", "camid")
NEVER_LABELS = ("image", "count", "size", "split", "score", "distance", "vote", "width", "height")


class Manifest(NamedTuple):
    """By each image's path from the CSV file's folder, or else its absolute path."""

    labels: dict[str, str]
    cameras: dict[str, str] | None


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


class Table(NamedTuple):
    header: list[str]  # empty if there is none
    rows: list[Row]

    def columns_headed(self, names: tuple[str, ...], among: list[int]) -> list[int]:
        """Those under the first of `names` that heads any."""
        headings = dict(enumerate(_headings(self.header)))
        for name in names:
            if found := [column for column in among if headings.get(column) == name]:
                return found
        return []


class Columns(NamedTuple):
    path: int
    label: int | None
    camera: int | None


def read_manifest(path: Path, need_labels: bool = True, check: bool = True) -> Manifest:
    """With `check`, needed labels that look lost or mistyped are refused too."""
    table, files = _read_table(path), FileNames(path.parent)
    columns = _find_columns(path, table, need_labels, check)
    labels: dict[str, str] = {}
    cameras: dict[str, str] = {}
    problems, entries = [], []
    for row in table.rows:
        if row.cells == table.header:
            continue
        written = row.cell(columns.path)
        name, label = files.find(written), " ".join(nfc(row.cell(columns.label)).split())
        camera = unpadded(row.cell(columns.camera))
        if not has_image_suffix(written):
            problem = f"{written!r} is not the name of an image in a format that is read"
        elif need_labels and not label:
            problem = f"{written} has no label"
        elif table.header and any(row.cells[len(table.header) :]):
            problem = "more cells than headings; quote the cell that was split"
        elif labels.setdefault(name, label) != label:
            problem = f"{written} is labelled both {labels[name]!r} and {label!r}"
        elif cameras.setdefault(name, camera) != camera and check:
            problem = f"{written} has both camera {cameras[name]!r} and {camera!r}"
        else:
            entries.append(Entry(row.line, written, label))
            continue
        problems.append(f"line {row.line}: {problem}")
    if need_labels and check:
        problems += label_problems(entries)
    heading = Row(0, table.header).cell(columns.label)
    if need_labels and heading in labels.values():
        problems.insert(0, f"the first row has the label {heading!r}, but names no image file")
    if problems:
        raise ValueError(f"{path} cannot be used:{indented(problems)}")
    return Manifest(labels, None if columns.camera is None else cameras)


def _find_columns(path: Path, table: Table, need_labels: bool, check: bool) -> Columns:
    first = next(row for row in table.rows if _names_an_image(row.cells))
    images = [column for column, cell in enumerate(first.cells) if has_image_suffix(cell)]
    path_column = (table.columns_headed(PATH_HEADINGS, images) or images)[0]
    filled = {column for row in table.rows for column, cell in enumerate(row.cells) if cell}
    others = sorted(filled - {path_column})
    cameras = table.columns_headed(CAMERA_HEADINGS, others)
    candidates = table.columns_headed(LABEL_HEADINGS, others)
    # Where the labels' column is empty, or the one after the paths, no other stands in for it.
    unused = [column for column in range(len(table.header)) if column not in filled]
    has_gap = not filled.issuperset(range(path_column, min(others, default=0)))
    if not (candidates or has_gap or table.columns_headed(LABEL_HEADINGS, unused)):
        unfit = [table.columns_headed((name,), others) for name in NEVER_LABELS]
        candidates = sorted(set(others).difference(cameras, *unfit))
    if not candidates and not check:  # a resumed run keeps the column that it has learnt
        candidates = others
    if need_labels and len(candidates) != 1:
        raise ValueError(
            f"{path} has {len(candidates) or 'no filled'} columns that could hold the labels; "
            "it needs one, headed 'label'"
        )
    label_column = candidates[0] if len(candidates) == 1 else None
    return Columns(path_column, label_column, cameras[0] if cameras else None)


def _read_table(path: Path) -> Table:
    """Titles above the headings are dropped."""
    rows = _read_rows(path)
    start = next(place for place, row in enumerate(rows) if _names_an_image(row.cells))
    for place in reversed(range(start)):
        headings = set(_headings(rows[place].cells))
        if headings & {*PATH_HEADINGS} and headings & {*LABEL_HEADINGS}:
            return Table(rows[place].cells, rows[place + 1 :])
    for place in reversed(range(start)):  # even without a label, these are no title or note
        cells = rows[place].cells
        if (
            len(cells) >= len(rows[start].cells) > 1
            and {*_headings(cells)} & {*PATH_HEADINGS}
            and all(cells[:2])
        ):
            return Table(cells, rows[place + 1 :])
    # Headings that are not known words still fill as many cells as a row of data.
    has_header = start > 0 and len(rows[start - 1].cells) >= len(rows[start].cells)
    return Table(rows[start - 1].cells if has_header else [], rows[start:])


def _read_rows(path: Path) -> list[Row]:
    """By the separator that splits most rows and shows most images."""
    text = read_text(path)
    best: list[Row] = []
    best_score = 0
    for separator in [",", *(mark for mark in ";\t|" if mark in text)]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise ValueError(f"{path}, line {reader.line_num}: {error}") from error
        rows = [row for row in rows if any(row.cells) and not _is_comment(row.cells)]
        images = sum(_names_an_image(row.cells) for row in rows)
        score = images + sum(len(row.cells) > 1 for row in rows)
        if images and score > best_score:
            best, best_score = rows, score
    if not best:
        raise ValueError(f"{path} names no image files; it needs UTF-8 rows like 'ada/1.jpg,ada'")
    return best


def _headings(cells: list[str]) -> list[str]:
    words = (re.sub(r"[\W_]", "", cell.lower()) for cell in cells)
    return [word if word == "class" else word.removesuffix("s") for word in words]


def _names_an_image(cells: list[str]) -> bool:
    return any(map(has_image_suffix, cells))


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not _names_an_image(cells)
