"""The figures that the trainer reports."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fastmine.app.data.dataset import LabelledImages
from fastmine.app.data.labels import unpadded
from fastmine.app.evaluation import cameras
from fastmine.app.evaluation.pairs import Pairs
from fastmine.metrics import identification, retrieval, verification
from fastmine.metrics.thresholds import FAR

# The first of each is the main one.
FARS = FAR, 0.01, 0.0001
FPIRS = 0.01, 0.1


def score(
    embeddings: Tensor,
    labels: np.ndarray,
    pairs: Pairs | None = None,
    fars: Sequence[float] = (FAR,),
    groups: np.ndarray | None = None,
) -> dict[str, Any]:
    """Verification, and each image's search of the others outside its own group."""
    listed: dict = {"pairs": tuple(pairs.rows.T), "folds": pairs.folds} if pairs else {}
    verified = verification(embeddings, labels, far=list(fars), **listed)
    return {
        "images": len(labels),
        "identities": len(np.unique(labels)),
        **retrieval(embeddings, labels, groups=groups, with_map=False),
        **_by_rate(verified, "far", "val_at_far", "far_threshold"),
    }


def score_in_gallery(
    embed: Callable[[LabelledImages], Tensor],
    queries: LabelledImages,
    gallery: LabelledImages,
    fpirs: Sequence[float] = FPIRS,
) -> dict[str, Any]:
    """Identities are matched by name. Those that the gallery lacks are the strangers."""
    _check_spelling(queries, gallery)
    labels, gallery_labels = cameras.shared_numbers(queries.identities, gallery.identities)
    if not np.isin(labels, gallery_labels).any():
        example = str(queries.identities[0])
        raise ValueError(f"The gallery has none of DATA's identities, such as {example!r}")
    groups, gallery_groups = cameras.gallery_groups(queries, gallery)
    ignored: dict = {"groups": groups, "gallery_groups": gallery_groups}
    embeddings, known = embed(queries), embed(gallery)
    ranked = retrieval(embeddings, labels, known, gallery_labels, **ignored)
    named = identification(embeddings, labels, known, gallery_labels, fpir=list(fpirs), **ignored)
    named["fpir_threshold"] = named.pop("threshold")
    return {
        "images": len(queries),
        "gallery_images": len(gallery),
        **ranked,
        **_by_rate(named, "fpir", "tpir", "fpir_threshold"),
    }


def _check_spelling(queries: LabelledImages, gallery: LabelledImages) -> None:
    """If only one of the files has 0007 as 7, that person would count as a stranger."""
    asked, known = (set(data.identities.astype(str).tolist()) for data in (queries, gallery))
    unmatched = {unpadded(name): name for name in sorted(known - asked)}
    for name in sorted(asked - known):
        if other := unmatched.get(unpadded(name)):
            raise ValueError(
                f"Is DATA's {name!r} the same as the gallery's {other!r}? Spell them alike or "
                "rename one"
            )


def _by_rate(figures: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Those keys hold lists. They become `rates`, a record for each, and keep the first's value."""
    columns = (figures[key] for key in keys)
    rates = [dict(zip(keys, values, strict=True)) for values in zip(*columns, strict=True)]
    return figures | rates[0] | {"rates": rates}
