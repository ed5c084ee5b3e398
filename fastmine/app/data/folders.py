"""A folder of images, with a subfolder for each identity."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from fastmine.app.data.decoding import has_image_suffix
from fastmine.app.data.text import indented, nfc
from fastmine.app.outputs import CHECKPOINT

log = logging.getLogger(__name__)

# What systems keep on a drive: thumbnails, deleted files, and folders that users may not open.
SYSTEM_FOLDERS = {"@eadir", "#recycle", "$recycle.bin", "system volume information", "lost+found"}
NO_PICTURE = re.compile(
    r"readme|licen[cs]e|.*\.(aae|[ct]sv|db|html|ini|json|log|md|np[yz]|onnx|py|txt|xm[lp]|ya?ml)",
    re.IGNORECASE,
)
TRAINING_SPLIT = re.compile(r"(.*[\W_])?train(ing)?([\W_].*)?", re.IGNORECASE)
OTHER_SPLIT = re.compile(
    r"(.*[\W_])?(test(ing)?|val|valid(ation)?|dev|eval|query|gallery)([\W_].*)?", re.IGNORECASE
)
FILES_NAMED = 20


def read_folder(root: Path, need_labels: bool, check: bool = True) -> dict[str, str]:
    """Each image's label, by its name from `root` on. With `check`, splits are no identities."""
    names, others = [], []
    for name in _files_under(root):
        if has_image_suffix(name):
            names.append(name)
        elif not NO_PICTURE.fullmatch(name.rpartition("/")[2]):
            others.append(name)
    if others:
        log.warning(_left_out(root, others))
    if not names:
        raise ValueError(f"{root} holds no images")
    labels = {name: folder_label(name) for name in names}
    if not need_labels:
        return labels
    check_depth(root, names)
    if check:
        check_no_splits(root, names)
    if loose := [name for name in names if not labels[name]]:
        log.warning(f"Left out {len(loose)} images in no identity's folder, such as {loose[0]}.")
    return {name: label for name, label in labels.items() if label}


def folder_label(name: str) -> str:
    """The first folder of an image's name, or nothing if it has none."""
    folder, slash, _ = name.partition("/")
    return nfc(folder) if slash else ""


def check_depth(root: Path, names: Sequence[str]) -> None:
    """Refuses a folder above or below the identities', even with a few stray pictures in it."""
    deep = [name for name in names if name.count("/") > 1]
    if sum(name.count("/") == 1 for name in names) <= len(deep) / 10:
        raise ValueError(
            f"{root} must hold one subfolder an identity, such as ada/1.jpg, but its images lie "
            f"like {(deep or names)[0]}. Give the folder that does, or a CSV file"
        )


def check_no_splits(root: Path, names: Sequence[str]) -> None:
    folders = sorted({name.partition("/")[0] for name in names if "/" in name})
    for training in filter(TRAINING_SPLIT.fullmatch, folders):
        for other in filter(OTHER_SPLIT.fullmatch, folders):
            raise ValueError(
                f"{root} must hold one subfolder an identity, but {training}/ and {other}/ look "
                "like splits. Give the folder that does, or a CSV file"
            )


def _files_under(folder: str | Path, prefix: str = "") -> Iterator[str]:
    """Their names from `folder` on. These are strings, since a million `Path`s are slow."""
    entries = sorted(os.scandir(folder), key=lambda entry: nfc(entry.name))
    if prefix and any(entry.name == CHECKPOINT for entry in entries):
        return  # this is a run kept among the data, and its chart is not a sample
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in SYSTEM_FOLDERS:
            continue
        if not entry.is_dir():
            yield prefix + entry.name
        elif not entry.is_symlink() or not _leads_back(Path(entry.path)):
            yield from _files_under(entry.path, f"{prefix}{entry.name}/")


def _leads_back(link: Path) -> bool:
    return any(parent.resolve().is_relative_to(link.resolve()) for parent in link.parents)


def _left_out(root: Path, names: list[str]) -> str:
    lines = names[:FILES_NAMED]
    rest = Counter(os.path.splitext(name)[1].lower() for name in names[FILES_NAMED:])
    lines += [f"{count:,} more with {suffix or 'no suffix'}" for suffix, count in rest.items()]
    return (
        f"Left out {len(names):,} files in {root} whose format is not read. Convert any photos "
        f"among them to JPEG or PNG:{indented(lines)}"
    )
