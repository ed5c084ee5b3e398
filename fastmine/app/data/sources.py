"""Finds the images and labels in whatever the user gave as DATA."""

import os
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.data.decoding import has_image_suffix
from fastmine.app.data.folders import read_folder
from fastmine.app.data.idx import find_idx, read_mnist
from fastmine.app.data.manifest import read_manifest
from fastmine.extras import require

CSV_SUFFIXES = (".csv", ".tsv", ".txt")
DAMAGED_NPZ = ValueError, EOFError, zipfile.BadZipFile, zlib.error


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
        return _from_files(read_folder(path, need_labels, check_labels), path)
    if has_image_suffix(path.name) and not need_labels:
        return _from_files({path.name: ""}, path.parent)
    if path.suffix.lower() == ".npz":
        return _read_npz(path, split, need_labels)
    if path.suffix.lower() in CSV_SUFFIXES:
        return _read_csv(path, need_labels, check_labels)
    image = "" if need_labels else "an image in a format that is read, "
    raise ValueError(f"{path} is not {image}a folder of images or of idx files, a .csv or an .npz")


def read_digits() -> LabelledImages:
    """The 1,797 handwritten digits, 8×8, that come with scikit-learn."""
    pixels, digits = require("sklearn.datasets", "train").load_digits(return_X_y=True)
    return _from_arrays(pixels.reshape(-1, 8, 8) / 16, digits, "scikit-learn's digits")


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
    label_keys = {f"{split}_images": f"{split}_labels", f"x_{split}": f"y_{split}"}
    label_keys |= {"images": "labels", "x": "y"}
    images = labels = None
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            names = {name.lower(): name for name in archive.files}
            if key := next((key for key in label_keys if key in names), None):
                images = archive[names[key]]
                labels = archive[names[label_keys[key]]] if label_keys[key] in names else None
    except DAMAGED_NPZ as error:
        raise ValueError(f"{path} is not an .npz of plain arrays: {error}") from error
    if images is None or (need_labels and labels is None):
        needed = ", or ".join(" and ".join(pair) for pair in label_keys.items())
        raise ValueError(f"{path} holds {', '.join(names) or 'nothing'}, but needs {needed}")
    return _from_arrays(images, np.full(images.shape[:1], "") if labels is None else labels, path)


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
