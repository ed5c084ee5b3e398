"""The figures that the trainer reports."""

from typing import Any

import numpy as np
from torch import Tensor

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.evaluation.pairs import Pairs
from fastmine.metrics import retrieval, verification
from fastmine.metrics.thresholds import FAR


def score(
    embeddings: Tensor, labels: np.ndarray, pairs: Pairs | None = None, far: float = FAR
) -> dict[str, Any]:
    listed: dict = {"pairs": tuple(pairs.rows.T), "folds": pairs.folds} if pairs else {}
    figures: dict = {"images": len(labels), "identities": len(np.unique(labels))}
    figures |= retrieval(embeddings, labels, with_map=False)
    return figures | verification(embeddings, labels, far=far, **listed)


def score_in_gallery(
    embeddings: Tensor, queries: LabelledImages, known: Tensor, gallery: LabelledImages
) -> dict[str, Any]:
    """Identities are matched by name. A query's own picture in the gallery counts for nothing."""
    names = np.r_[queries.identities.astype(str), gallery.identities.astype(str)]
    labels, gallery_labels = np.split(np.unique(names, return_inverse=True)[1], [len(queries)])
    if not np.isin(labels, gallery_labels).any():
        raise ValueError(f"The gallery has none of DATA's identities, such as {str(names[0])!r}")
    copies: dict = {"groups": queries.hashes, "gallery_groups": gallery.hashes}
    figures = retrieval(embeddings, labels, known, gallery_labels, **copies)
    return {"images": len(queries), "gallery_images": len(gallery)} | figures
