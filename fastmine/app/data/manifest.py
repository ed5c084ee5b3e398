"""A CSV file of image paths and labels."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from fastmine.app.data.decoding import has_image_suffix
from fastmine.app.data.labels import label_problems
from fastmine.app.data.text import indented, nfc, read_text

LABEL_HEADINGS = ("label", "identity", "person", "class", "subject")
PATH_HEADINGS = ("path", "filepath", "imagepath", "file", "filename", "image")
CAMERA_HEADINGS = ("camera", "cameraid", "cam", "camid")

Row = tuple[int, list[str]]


class Manifest(NamedTuple):
    """By each image's path from the CSV file's folder, or else its absolute path."""

    labels: dict[str, str]
    cameras: dict[str, str] | None


def read_manifest(path: Path, need_labels: bool = True, check: bool = True) -> Manifest:
    """With `check`, needed labels that look lost or mistyped are refused too."""
    above, rows = _table(path)
    heading = _headings(above)
    named = ([i for i, cell in enumerate(row) if has_image_suffix(cell)] for _, row in rows)
    images = next(filter(None, named))
    path_column = (_headed(heading, PATH_HEADINGS, images) or images)[0]
    others = sorted({i for _, row in rows for i, cell in enumerate(row) if cell} - {path_column})
    camera_columns = _headed(heading, CAMERA_HEADINGS, others)
    others = [column for column in others if column not in camera_columns]
    candidates = _headed(heading, LABEL_HEADINGS, others) or others
    if need_labels and len(candidates) != 1:
        raise ValueError(
            f"{path} has {len(candidates) or 'no filled'} columns that could hold the labels; "
            "it needs one, headed 'label'"
        )
    label_column = candidates[0] if len(candidates) == 1 else -1

    labels: dict[str, str] = {}
    cameras: dict[str, str] = {}
    problems, sound = [], []
    for line, row in rows:
        cells = dict(enumerate(row))
        name = cells.get(path_column, "")
        label = " ".join(nfc(cells.get(label_column, "")).split())
        if row == above:
            continue
        if not has_image_suffix(name):
            problems.append(f"line {line}: {name!r} is not the name of an image file")
        elif need_labels and not label:
            problems.append(f"line {line}: {name} has no label")
        elif heading and any(row[len(heading) :]):
            problems.append(f"line {line}: more cells than headings; quote the cell that was split")
        elif (first := labels.setdefault(_normal_name(path.parent, name), label)) != label:
            problems.append(f"line {line}: {name} is labelled both {first!r} and {label!r}")
        else:
            sound.append((line, name, label))
            if camera_columns:
                cameras[_normal_name(path.parent, name)] = cells.get(camera_columns[0], "")
    if need_labels and check:
        problems += label_problems(sound)
    label = dict(enumerate(above)).get(label_column, "")
    if need_labels and label in labels.values():
        problems.insert(0, f"the first row has the label {label!r}, but names no image file")
    if problems:
        raise ValueError(f"{path} cannot be used:{indented(problems)}")
    return Manifest(labels, cameras or None)


def _table(path: Path) -> tuple[list[str], list[Row]]:
    """The row of headings, if any, and the rows below it. Titles above it are dropped."""
    text = read_text(path)
    readings = []
    for separator in [",", *(mark for mark in ";\t|" if mark in text)]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise ValueError(f"{path}, line {reader.line_num}: {error}") from error
        rows = [(line, row) for line, row in rows if any(row) and not _is_comment(row)]
        naming = [i for i, (_, row) in enumerate(rows) if any(map(has_image_suffix, row))]
        if naming:
            split = sum(len(row) > 1 for _, row in rows)
            readings.append((len(naming) + split, rows[: naming[0]], rows[naming[0] :]))
    if not readings:
        raise ValueError(f"{path} names no image files; it needs UTF-8 rows like 'ada/1.jpg,ada'")
    _, above, rows = max(readings, key=lambda reading: reading[0])
    for place, (_, row) in reversed(list(enumerate(above))):
        if {*_headings(row)} & {*PATH_HEADINGS} and {*_headings(row)} & {*LABEL_HEADINGS}:
            return row, above[place + 1 :] + rows
    # Headings that are not known words still fill as many cells as a row of data.
    wide = above and len(above[-1][1]) >= len(rows[0][1])
    return above[-1][1] if wide else [], rows


def _headings(row: list[str]) -> list[str]:
    words = (re.sub(r"[\W_]", "", cell.lower()) for cell in row)
    return [word if word == "class" else word.removesuffix("s") for word in words]


def _is_comment(row: list[str]) -> bool:
    return row[0].startswith("#") and not any(map(has_image_suffix, row))


def _headed(heading: list[str], names: tuple[str, ...], columns: list[int]) -> list[int]:
    """Of `columns`, those under the first of `names` that heads any."""
    for name in names:
        if found := [i for i in columns if heading[i : i + 1] == [name]]:
            return found
    return []


def _normal_name(folder: Path, name: str) -> str:
    """One spelling for a file, with slashes."""
    path = folder / name.replace("\\", "/")
    return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()
