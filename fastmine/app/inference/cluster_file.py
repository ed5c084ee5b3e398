"""The CSV file of `fastmine cluster`, which `train` can read."""

import logging
import os
import posixpath
from pathlib import Path

import numpy as np

from fastmine.app.data.decoding import has_image_suffix
from fastmine.app.inference.collection import Collection, path_from
from fastmine.app.spreadsheet import as_text, write_csv

log = logging.getLogger(__name__)


def write_clusters(out: Path, images: Collection, labels: np.ndarray, overwrite: bool) -> None:
    """The largest cluster comes first, with label 1."""
    paths, sizes = _paths(images, out), np.bincount(labels).tolist()
    order = labels.argsort(kind="stable").tolist()
    rows = ((paths[row], int(labels[row]) + 1, sizes[labels[row]]) for row in order)
    write_csv(out, ("path", "label", "images"), rows, overwrite=overwrite)


def _paths(images: Collection, out: Path) -> list[str]:
    """As in any CSV file that `train` reads, they count from the file's own folder."""
    names = images.names.astype(str).tolist()
    if not has_image_suffix(names[0]):  # these are rows of an array
        return names
    if images.folder and os.path.exists(images.folder / names[0]):
        folder = path_from(out.parent, images.folder)
        names = [posixpath.join(folder, name).removeprefix("./") for name in names]
    elif not os.path.exists(out.parent / names[0]):
        log.warning(f"{names[0]} is not found. For `train`, move {out} to the embedded folder.")
    # This keeps a path from being run by a spreadsheet, and leaves it a path.
    return [name if as_text(name) == name else f"./{name}" for name in names]
