"""Finds the images and labels in whatever the user gave as DATA."""

import logging
import os
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.data.decoding import has_image_suffix
from fastmine.app.data.idx import find_idx, read_mnist
from fastmine.app.data.manifest import read_manifest
from fastmine.app.data.text import nfc
from fastmine.app.outputs import CHECKPOINT
from fastmine.extras import require

log = logging.getLogger(__name__)


def read_data(
    path: Path, split: str = "train", *, need_labels: bool = True, check_labels: bool = True
) -> LabelledImages:
    """An image folder, a CSV file, an .npz or a folder of idx files; the last two have splits."""
    if split not in ("train", "test"):
        raise ValueError(f"split is {split!r} but must be 'train' or 'test'")
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    if path.is_dir():
        if find_idx(path, "train", "images") or find_idx(path, "test", "images"):
            return _from_arrays(*read_mnist(path, split), path)
        return _from_files(_read_folder(path, need_labels), path)
    if has_image_suffix(path.name) and not need_labels:
        return _from_files({path.name: ""}, path.parent)
    if path.suffix.lower() == ".npz":
        return _read_npz(path, split, need_labels)
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return _read_csv(path, need_labels, check_labels)
    raise ValueError(f"{path} is not a folder of images or of idx files, a .csv or an .npz")


def read_digits() -> LabelledImages:
    """The 1,797 handwritten digits, 8×8, that come with scikit-learn."""
    pixels, digits = require("sklearn.datasets", "train").load_digits(return_X_y=True)
    return _from_arrays(pixels.reshape(-1, 8, 8) / 16, digits, "scikit-learn's digits")


def _images_under(folder: str | Path, prefix: str = "") -> Iterator[str]:
    """Their names from `folder` on. These are strings, since a million `Path`s are slow."""
    entries = sorted(os.scandir(folder), key=lambda entry: nfc(entry.name))
    if prefix and any(entry.name == CHECKPOINT for entry in entries):
        return  # this is a run kept among the data, and its chart is not a sample
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "@eaDir":  # a NAS's thumbnails
            continue
        if not entry.is_dir():
            if has_image_suffix(entry.name):
                yield prefix + entry.name
        elif not entry.is_symlink() or not _leads_back(Path(entry.path)):
            yield from _images_under(entry.path, f"{prefix}{entry.name}/")


def _leads_back(link: Path) -> bool:
    return any(parent.resolve().is_relative_to(link.resolve()) for parent in link.parents)


def _read_folder(root: Path, need_labels: bool) -> dict[str, str]:
    names = list(_images_under(root))
    if not names:
        raise ValueError(f"{root} holds no images")
    labels = {name: nfc(name.partition("/")[0]) if "/" in name else "" for name in names}
    if not need_labels:
        return labels
    # A few stray pictures beside the real subfolders must not make identities of train/ and test/.
    deep = [name for name in names if name.count("/") > 1]
    loose = [name for name in names if "/" not in name]
    if len(names) - len(deep) - len(loose) <= len(deep) / 10:
        raise ValueError(
            f"{root} must hold one subfolder an identity, such as {root / 'ada' / '1.jpg'}, but "
            f"its images lie like {root / (deep or names)[0]}. Give the folder that does, or a "
            "CSV file"
        )
    if loose:
        log.warning(f"Left out {len(loose)} images in no identity's folder, such as {loose[0]}.")
    return {name: label for name, label in labels.items() if label}


def _from_files(labels: dict[str, str], root: Path) -> LabelledImages:
    """`labels` is by each file's name, which counts from `root` unless it is absolute."""
    files = np.array([os.path.join(root, name) for name in labels], dtype=object)
    return LabelledImages(files, np.array(list(labels.values())), np.array(list(labels), object))


def _read_csv(path: Path, need_labels: bool, check_labels: bool) -> LabelledImages:
    manifest = read_manifest(path, need_labels, check_labels)
    images = _from_files(manifest.labels, path.parent)
    if manifest.cameras is None:
        return images
    return replace(images, cameras=np.array([manifest.cameras[name] for name in images.names]))


def _read_npz(path: Path, split: str, need_labels: bool) -> LabelledImages:
    keys = [(f"{split}_images", f"{split}_labels"), (f"x_{split}", f"y_{split}")]
    keys += [("images", "labels"), ("x", "y")]
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            names = {name.lower(): name for name in archive.files}
            pair = next((pair for pair in keys if pair[0] in names), ())
            arrays = [archive[names[key]] for key in pair if key in names]
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is not an .npz of plain arrays: {error}") from error
    if len(arrays) < 1 + need_labels:
        needed = ", or ".join(" and ".join(pair) for pair in keys)
        raise ValueError(f"{path} holds {', '.join(names) or 'nothing'}, but needs {needed}")
    labels = arrays[1] if len(arrays) == 2 else np.full(arrays[0].shape[:1], "")
    return _from_arrays(arrays[0], labels, path)


def _from_arrays(images: np.ndarray, labels: np.ndarray, source: object) -> LabelledImages:
    shape = images.shape
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and shape[1] <= 4:
        if shape[3] <= 4:
            raise ValueError(f"{source} has shape {shape}, whose channels could be first or last")
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] > 4 or not images.size:
        raise ValueError(
            f"{source} has images of shape {shape}, but they must be (N, H, W), (N, H, W, C) or "
            "(N, C, H, W), with up to 4 channels and at least one image"
        )
    if labels.shape not in ((len(images),), (len(images), 1)):
        raise ValueError(f"{source} has {len(images)} images but labels of shape {labels.shape}")
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise ValueError(f"{source} has labels that are neither whole numbers nor text")
    names = np.array([f"#{row}" for row in range(len(images))], dtype=object)
    return LabelledImages(images, labels.reshape(-1), names)
