"""The default threshold of `cluster`, which depends on the photos.

Among n photos the genuine pairs grow as n and the impostor pairs as n², so no single false accept
rate suits both a family album and a large archive. Nor does one suit both two photos of each
person and twenty.
"""

from pathlib import Path

import numpy as np
from torch import Tensor

from fastmine.app.evaluation.threshold import load_validation
from fastmine.backends.protocol import Batch
from fastmine.metrics.pair_counts import as_distance, count_pairs
from fastmine.metrics.rates import between

MOST_PHOTOS = 5000  # whose pairs are counted
# Partners are counted within the distance that accepts this share of the genuine pairs. Few
# impostors come so near.
COUNTED_SHARE = 0.25
LEEWAY = 1.5  # the count runs low where the photos vary more than validation's
FEWEST_PARTNERS = 0.25


def threshold_for_run(run: Path, photos: Tensor) -> float:
    """For a run whose validation `choose_threshold` has accepted."""
    return best_threshold(load_validation(run).batch, photos)


def best_threshold(held_out: Batch, photos: Tensor) -> float:
    """The distance with the best F-score over the photos' pairs, at validation's rates.

    A photo is taken to have as many genuine partners as in validation, unless it shows fewer, and
    at least as many impostors.
    """
    counts = count_pairs(held_out)
    bins = np.flatnonzero(counts.same + counts.different)
    recall, far = (part[bins].cumsum() / part.sum() for part in (counts.same, counts.different))
    genuine = 2 * counts.same.sum() / len(held_out.rows)
    near = np.searchsorted(recall, COUNTED_SHARE)
    if len(photos) > 1 and recall[near] > far[near]:
        # Validation's false accepts are few, so only half of them are relied on.
        excess = _share_within(photos, bins[near]) - far[near] / 2 + 1 / counts.different.sum()
        counted = excess / (recall[near] - far[near]) * (len(photos) - 1)
        genuine = min(genuine, max(LEEWAY * counted, FEWEST_PARTNERS))
    impostors = max(len(photos) - 1 - genuine, genuine)
    best = (2 * recall / (1 + recall + far * impostors / genuine)).argmax()
    # It lies midway between the end of that bin and the start of the next that holds any pair.
    following = np.append(bins[1:], bins[-1] + 1)
    low, high = as_distance(counts.start(np.array([bins[best] + 1, following[best]]))).tolist()
    return between(low, high)


def _share_within(photos: Tensor, last_bin: int) -> float:
    sample = photos[np.random.default_rng(0).permutation(len(photos))[:MOST_PHOTOS]]
    one_label = sample.new_zeros(len(sample)).long()
    pairs = count_pairs(Batch(sample, labels=one_label)).same
    return float(pairs[: last_bin + 1].sum() / pairs.sum())
