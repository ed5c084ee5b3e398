"""Market-1501's rule, for data with a `camera` column.

A match from the query's own camera is ignored, and so is every image with the junk label.
"""

import logging

import numpy as np

from fastmine.app.data.dataset import LabelledImages

log = logging.getLogger(__name__)

JUNK_LABEL = "-1"


def without_junk(data: LabelledImages, name: str) -> LabelledImages:
    """The images that count. `name` is what the user knows them as."""
    if data.cameras is None:
        return data
    # A table of floats saves it with a fraction.
    junk = np.isin(data.identities.astype(str), [JUNK_LABEL, f"{JUNK_LABEL}.0"])
    if junk.all():
        raise ValueError(f"{name} has only images with the junk label {JUNK_LABEL}")
    if junk.any():
        log.info(f"Leaving out {junk.sum():,} images of {name} with the junk label {JUNK_LABEL}.")
    if len(unknown := data.names[~junk & (data.cameras == "")]):
        raise ValueError(f"{name} has a camera column, but no camera for {unknown[0]}")
    return data[~junk]


def camera_numbers(data: LabelledImages) -> np.ndarray | None:
    """For a search of the data in itself. None if it has no cameras."""
    if data.cameras is None:
        return None
    numbers = np.unique(data.cameras, return_inverse=True)[1]
    views = np.unique(np.c_[data.labels, numbers], axis=0)
    if len(views) == data.labels.max() + 1:
        raise ValueError(
            "No identity of DATA was seen by two cameras, and a match from the same camera does "
            "not count. Remove the camera column to count those"
        )
    return numbers


def gallery_groups(queries: LabelledImages, gallery: LabelledImages) -> list[np.ndarray]:
    """For each side, numbers that are equal where a match must not count.

    That is where the camera is the same, or without cameras where the picture is.
    """
    assert queries.hashes is not None and gallery.hashes is not None
    if queries.cameras is None and gallery.cameras is None:
        return [queries.hashes, gallery.hashes]
    if queries.cameras is None or gallery.cameras is None:
        side = "the gallery" if queries.cameras is None else "DATA"
        raise ValueError(f"Only {side} has a camera column; give one to both, or to neither")
    ours, theirs = shared_numbers(queries.cameras, gallery.cameras)
    # A query would find its own picture, if the two files gave that different cameras.
    for row in np.flatnonzero(np.isin(queries.hashes, gallery.hashes)):
        copies = gallery.hashes == queries.hashes[row]
        copies &= gallery.identities == queries.identities[row]
        if len(others := gallery.names[copies & (theirs != ours[row])]):
            raise ValueError(
                f"{queries.names[row]} and the gallery's {others[0]} are the same picture, "
                "but have different cameras"
            )
    return [ours, theirs]


def shared_numbers(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    """Two arrays of names as integers, which are equal where the names are."""
    names = np.r_[first.astype(str), second.astype(str)]
    return np.split(np.unique(names, return_inverse=True)[1], [len(first)])
