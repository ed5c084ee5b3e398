"""The default threshold of `cluster`, which depends on the number of photos.

Among n photos the genuine pairs grow as n and the impostor pairs as n², so no single false accept
rate suits both a family album and a large archive.
"""

from pathlib import Path

import numpy as np

from fastmine.app.evaluation.threshold import load_validation
from fastmine.backends.protocol import Batch
from fastmine.metrics.pair_counts import as_distance, count_pairs
from fastmine.metrics.rates import between


def threshold_for_run(run: Path, photos: int) -> float:
    """For a run whose validation `choose_threshold` has accepted."""
    return best_threshold(load_validation(run), photos)


def best_threshold(held_out: Batch, photos: int) -> float:
    """The distance with the best F-score over the pairs of so many photos, at validation's rates.

    Each photo is taken to have as many genuine partners as in validation, and at least as many
    impostors.
    """
    counts = count_pairs(held_out)
    bins = np.flatnonzero(counts.same + counts.different)
    recall, far = (part[bins].cumsum() / part.sum() for part in (counts.same, counts.different))
    genuine = 2 * counts.same.sum() / len(held_out.rows)
    impostors = max(photos - 1 - genuine, genuine)
    best = (2 * recall / (1 + recall + far * impostors / genuine)).argmax()
    # It lies midway between the end of that bin and the start of the next that holds any pair.
    gap = bins[best] + 1, np.append(bins, bins[-1] + 1)[best + 1]
    return between(*as_distance(counts.start(np.array(gap))).tolist())
