"""Open-set identification: naming the probes that a gallery knows, and no stranger."""

from typing import Any

import torch

from ..arguments.arrays import Rows
from ..arguments.batches import Labels
from ..arguments.options import check_backend
from ..ops import search
from .arrays import checked_batch
from .groups import checked_groups, count_matches, without_own_group
from .rates import Rates, checked_rates, operating_point


def identification(
    probes: Rows,
    labels: Labels,
    gallery: Rows,
    gallery_labels: Labels,
    *,
    fpir: Rates = 0.01,
    groups: Labels | None = None,
    gallery_groups: Labels | None = None,
    normalize: bool = False,
    cosine: bool = False,
    backend: str | None = None,
) -> dict[str, Any]:
    """`tpir`, the share of known probes named rightly, at the `threshold` for a rate of `fpir`.

    A probe is named after its nearest row of the gallery, if their squared Euclidean distance, or
    1 − cos, is at most the threshold. A probe whose label the gallery lacks is a stranger, and the
    threshold names at most `fpir` of these. With several rates, both figures are lists.

    Both are None with fewer than 1 ÷ `fpir` strangers, and `tpir` is with no known probe. The
    threshold is −1 if even 0 would name too many. `groups` are as in `retrieval`. The other keys
    are `fpir`, and the counts `known_probes` and `strangers`.
    """
    check_backend(backend)
    rates = checked_rates("fpir", fpir)
    if gallery is None:
        raise TypeError("gallery must be a tensor or a NumPy array, not None")
    batch = checked_batch(
        "probes", probes, labels, gallery, gallery_labels, normalize=normalize, cosine=cosine
    )
    assert batch.labels is not None and batch.ref_labels is not None
    if batch.labels.dim() != 1:
        raise ValueError("labels is multi-hot, but a probe has one identity: give one integer each")
    cameras = checked_groups("probes", batch, groups, gallery_groups)
    identities, known_identities = batch.labels.cpu().long(), batch.ref_labels.cpu().long()
    searched = without_own_group(batch, cameras)
    distances, rows = (
        part.cpu()[:, 0] for part in search.nearest(searched, 1, backend, None, "gallery")
    )
    if not distances[rows >= 0].isfinite().all():
        raise OverflowError("the squared distances overflow; give the rows as float64")
    stranger = ~torch.isin(identities, known_identities)
    known = count_matches(batch, searched) > 0
    wrong = distances[stranger].numpy()
    right = distances[known & (known_identities[rows] == identities)].numpy()
    points = [operating_point(wrong, right, int(known.sum()), rate) for rate in rates.values]
    return {
        "tpir": rates.shaped([point.true_rate for point in points]),
        "threshold": rates.shaped([point.threshold for point in points]),
        "fpir": rates.shaped(rates.values),
        "known_probes": int(known.sum()),
        "strangers": len(wrong),
    }
