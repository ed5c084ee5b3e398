"""How much of a data set a run has seen in training."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.runs import storage

log = logging.getLogger(__name__)


class Seen(NamedTuple):
    """For each row, whether training had its image, and whether it had its identity."""

    images: np.ndarray
    identities: np.ndarray


def seen_rows(training_set: dict[str, Tensor], data: LabelledImages) -> Seen:
    """An identity was seen if training had its name, or one of its images under any name."""
    if not training_set:
        return Seen(*np.zeros((2, len(data)), bool))
    hashes = data.row_hashes()
    images = torch.isin(hashes["images"], training_set["images"]).numpy()
    names = torch.isin(hashes["identities"], training_set["identities"]).numpy()
    return Seen(images, np.isin(data.labels, data.labels[images | names]))


def training_overlap(run: Path, data: LabelledImages) -> dict[str, int | None]:
    if not (training_set := storage.load_tensors(run, "training_set")):
        log.warning(f"{run} does not record which identities it has seen; --resume it to add that.")
        return {"seen_identities": None, "seen_images": None}
    seen = seen_rows(training_set, data)
    identities, images = len(np.unique(data.labels[seen.identities])), int(seen.images.sum())
    if identities:
        log.warning(
            f"{identities:,} of {data.labels.max() + 1:,} identities were seen in training, and "
            f"{images:,} of {len(data):,} images, so these figures flatter the run."
        )
    return {"seen_identities": identities, "seen_images": images}
