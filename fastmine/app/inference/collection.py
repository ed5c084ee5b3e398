"""The embeddings of many images, made now or read from a file that `fastmine embed` wrote."""

import logging
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fastmine.app.data.sources import read_data
from fastmine.app.runs import storage
from fastmine.app.runs.embedder import Embedder, from_bytes

log = logging.getLogger(__name__)


class Collection(NamedTuple):
    """Row i is called `names[i]`. `identities[i]` is its label, or empty if it has none."""

    embeddings: Tensor
    identities: np.ndarray
    names: np.ndarray
    folder: Path | None  # from which the names count, if they are those of files


def read_collection(
    path: Path, run: Path, model: Embedder, split: str, skip_broken: bool, labelled: bool = False
) -> Collection:
    if path.suffix.lower() == ".npz" and (stored := _read_embedded(path, run)):
        return stored
    images = read_data(path, split, need_labels=labelled)
    folder = (path if path.is_dir() else path.parent) if images.images.ndim == 1 else None
    images = images.checked(model.preprocess, skip_broken)
    return Collection(model.embed(images), images.identities.astype(str), images.names, folder)


def read_gallery(
    path: Path, run: Path, model: Embedder, split: str, skip_broken: bool
) -> Collection:
    """A collection whose labels will be reported as people, and so are checked."""
    is_manifest = path.suffix.lower() in (".csv", ".tsv", ".txt")
    known = read_collection(path, run, model, split, skip_broken, labelled=is_manifest)
    rows = zip(known.names, known.identities, strict=True)
    deep = [name for name, label in rows if name.count("/") > 1 and name.startswith(f"{label}/")]
    # Folders such as train/ and test/ are not people, even with a few stray pictures in them.
    if deep and not is_manifest and (known.identities != "").sum() - len(deep) <= len(deep) / 10:
        raise ValueError(f"{path} must hold one subfolder an identity, but has {deep[0]}")
    return known


def _read_embedded(path: Path, run: Path) -> Collection | None:
    """Nothing if the file holds no embeddings; it may then hold images."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if "embeddings" not in archive:
                return None
            rows, labels, names = (archive[key] for key in ("embeddings", "labels", "names"))
            made_by = str(archive.get("model", ""))
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a file from `fastmine embed`: {error}") from error
    if not (rows.size and rows.shape[1:] == (128,) and labels.shape == names.shape == (len(rows),)):
        raise ValueError(f"{path} must hold 128 numbers, a label and a name for each image")
    if rows.dtype.kind not in "if" or not np.isfinite(rows).all():
        raise ValueError(f"{path} holds embeddings that are not finite numbers")
    if not made_by:
        log.warning(f"{path} does not record its model. The results hold only if that was {run}.")
    elif made_by != storage.weights_hash(run):
        raise ValueError(f"{path} was made with other weights than those in {run}; embed again")
    return Collection(from_bytes(rows), labels.astype(str), names.astype(str), None)
