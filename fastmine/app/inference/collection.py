"""The embeddings of many images, and the file in which `fastmine embed` keeps them."""

import io
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fastmine.app.data.folders import check_depth, check_no_splits, folder_label
from fastmine.app.data.sources import CSV_SUFFIXES, DAMAGED_NPZ, read_data
from fastmine.app.runs import storage
from fastmine.app.runs.embedder import Embedder, from_bytes, to_bytes

log = logging.getLogger(__name__)


class Collection(NamedTuple):
    """Row i is called `names[i]`. `identities[i]` is its label, or empty if it has none."""

    embeddings: Tensor
    identities: np.ndarray
    names: np.ndarray
    folder: Path | None = None  # from which the names count, if they are those of files
    hashes: np.ndarray | None = None  # of the pixels; files of 0.3.0 have neither of these two

    def people(self) -> np.ndarray:
        """Whom each row shows. An image with no label stands for itself."""
        labels = self.identities.astype(str)
        return np.where(labels == "", self.names.astype(str), labels)


@dataclass(frozen=True)
class Reader:
    """Turns a command's DATA into collections, by the model of `run`."""

    run: Path
    model: Embedder
    split: str
    skip_broken: bool

    def embed(self, path: Path, need_labels: bool = False) -> Collection:
        images = read_data(path, self.split, need_labels=need_labels)
        are_files = images.images.ndim == 1
        folder = (path if path.is_dir() else path.parent) if are_files else None
        images = images.checked(self.model.preprocess, self.skip_broken)
        embeddings = self.model.embed(images)
        return Collection(embeddings, images.identities, images.names, folder, images.hashes)

    def read(self, path: Path) -> Collection:
        """Images, or a file from `embed`."""
        if path.suffix.lower() == ".npz" and (stored := self._read_embedded(path)):
            return stored
        return self.embed(path)

    def read_gallery(self, path: Path) -> Collection:
        """A collection whose labels will be reported as people, and so are checked."""
        if path.suffix.lower() in CSV_SUFFIXES:
            return self.embed(path, need_labels=True)
        known = self.read(path)
        rows = zip(known.names, known.identities, strict=True)
        if by_folder := [name for name, label in rows if label and label == folder_label(name)]:
            check_depth(path, by_folder)
            check_no_splits(path, by_folder)
        return known

    def _read_embedded(self, path: Path) -> Collection | None:
        """Nothing if the file holds no embeddings; it may then hold images."""
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                if "embeddings" not in archive:
                    return None
                rows, labels, names = (archive[key] for key in ("embeddings", "labels", "names"))
                made_by, folder = str(archive.get("model", "")), str(archive.get("folder", ""))
                hashes = archive.get("hashes")
        except (KeyError, *DAMAGED_NPZ) as error:
            raise ValueError(f"{path} is not a file from `fastmine embed`: {error}") from error
        if not made_by:
            log.warning(f"{path} does not record its model, so it is taken to be {self.run}.")
        elif made_by != storage.model_hash(self.run):
            raise ValueError(f"{path} was made by another model than {self.run}; embed again")
        width = self.model.embed([]).shape[1]
        if not (rows.size and labels.ndim == 1 and rows.shape == (len(labels), width)):
            raise ValueError(f"{path} must hold {width} numbers and a label for each image")
        if names.shape != labels.shape:
            raise ValueError(f"{path} has {len(labels)} labels, but names of shape {names.shape}")
        if rows.dtype.kind not in "if" or not np.isfinite(rows).all():
            raise ValueError(f"{path} holds embeddings that are not finite numbers")
        if hashes is not None and hashes.shape != labels.shape:
            hashes = None  # a program has picked rows, and knew nothing of these
        source = path.parent / folder if folder else None
        return Collection(from_bytes(rows), labels.astype(str), names.astype(str), source, hashes)


def embedded_file(images: Collection, run: Path, out: Path, as_bytes: bool) -> memoryview:
    """The content of an .npz that will lie at `out`."""
    arrays: dict[str, Any] = {
        "embeddings": (to_bytes(images.embeddings) if as_bytes else images.embeddings).numpy(),
        "labels": images.identities,
        "names": images.names.astype(str),
        "model": storage.model_hash(run),
        "hashes": images.hashes,
        "folder": path_from(out.parent, images.folder) if images.folder else "",
    }
    np.savez(file := io.BytesIO(), **arrays)
    return file.getbuffer()


def path_from(start: Path, folder: Path) -> str:
    """With slashes. It is absolute only where no path leads there, as to another drive."""
    start, folder = start.resolve(), folder.resolve()
    path = Path(os.path.relpath(folder, start)) if folder.drive == start.drive else folder
    return path.as_posix()
