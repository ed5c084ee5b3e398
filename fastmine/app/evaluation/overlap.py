"""How much of a data set a run has seen in training."""

import logging
from pathlib import Path

import numpy as np
import torch

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.runs import storage

log = logging.getLogger(__name__)


def training_overlap(run: Path, data: LabelledImages) -> dict[str, int | None]:
    """An identity was seen if training had its name, or one of its images under any name."""
    if not (trained := storage.load_tensors(run, "training_set")):
        log.warning(f"{run} does not record which identities it has seen; --resume it to add that.")
        return {"seen_identities": None, "seen_images": None}
    seen = {key: torch.isin(rows, trained[key]).numpy() for key, rows in data.row_hashes().items()}
    identities = len(np.unique(data.labels[seen["images"] | seen["identities"]]))
    if identities:
        log.warning(
            f"{identities:,} of {data.labels.max() + 1:,} identities were seen in training, and "
            f"{seen['images'].sum():,} of {len(data):,} images, so these figures flatter the run."
        )
    return {"seen_identities": identities, "seen_images": int(seen["images"].sum())}
