"""Verification: how well a threshold on the distance tells genuine pairs from impostors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arguments.arrays import Rows
from ..arguments.batches import Labels
from ..arguments.options import check_backend
from ..arguments.values import check_length
from ..backends.protocol import Batch
from .arrays import checked_batch, for_many_calls, integers
from .pair_counts import BLOCK, threshold_for
from .pairs import are_genuine, draw_pairs, labels_of, paired_distances, totals
from .rates import OperatingPoint, Rates, allowed_accepts, between, checked_rates, operating_point

FAR = 1e-3
FOLDS = 10


def verification(
    embeddings: Rows,
    labels: Labels,
    *,
    far: Rates = FAR,
    pairs: Sequence[Labels] | None = None,
    folds: Labels | None = None,
    normalize: bool = False,
    cosine: bool = False,
    backend: str | None = None,
) -> dict[str, Any]:
    """Ten-fold `accuracy`, and `val_at_far`, with their thresholds.

    A pair is accepted if its squared Euclidean distance, or 1 − cos, is at most the threshold.
    With `pairs`, (first, second), every figure is over those, in their `folds`. Else `val_at_far`
    is over all pairs, and the accuracy over up to 3,000 of each kind. A figure is None if the pairs
    are too few to show it. With several rates in `far`, `val_at_far` and `far_threshold` are lists.

    Drawn pairs are always the same for the same labels. Without `folds`, each kind is dealt into
    ten. `far_threshold` is −1 if even 0 would accept too many. The other keys are `far`,
    `impostor_pairs`, `accuracy_standard_error`, `pairs`, and the `threshold` best for all folds.
    """
    check_backend(backend)
    rates = checked_rates("far", far)
    batch = checked_batch("embeddings", embeddings, labels, normalize=normalize, cosine=cosine)
    batch = for_many_calls(batch, backend)
    classes = labels_of(batch)
    genuine, impostors = totals(classes)
    if not genuine or not impostors:
        raise ValueError(
            f"the labels give {genuine:,} pairs that match and {impostors:,} that do not; "
            "verification needs some of each"
        )
    first, second = draw_pairs(classes).T if pairs is None else _checked_pairs(pairs, len(classes))
    same = are_genuine(classes, first, second)
    if folds is None:  # each kind is dealt apart, so that the folds are balanced
        fold = (np.where(same, same.cumsum(), (~same).cumsum()) - 1) % FOLDS
    elif pairs is None:
        raise ValueError("folds belongs to pairs, which was not given")
    elif len(fold := integers("folds", folds).numpy()) != len(same):
        raise ValueError(f"folds has {len(fold)} entries but there are {len(same)} pairs")

    distances = _listed_distances(batch, torch.tensor(first), torch.tensor(second))
    if pairs is None:
        points = [_over_all_pairs(batch, rate, backend) for rate in rates.values]
    else:
        wrong, right = distances[~same], distances[same]
        points = [operating_point(wrong, right, len(right), rate) for rate in rates.values]
        impostors = len(wrong)
    return fold_accuracy(distances, same, fold) | {
        "val_at_far": rates.shaped([point.true_rate for point in points]),
        "far": rates.shaped(rates.values),
        "far_threshold": rates.shaped([point.threshold for point in points]),
        "impostor_pairs": impostors,
    }


def _listed_distances(batch: Batch, first: Tensor, second: Tensor) -> np.ndarray:
    squares = paired_distances(batch.rows, first, second, batch.normalize)
    if not squares.isfinite().all():
        raise OverflowError("the rows' squared lengths overflow float64")
    if batch.metric != "cosine":
        return squares.numpy()
    zero = torch.cat([~block.any(1).cpu() for block in batch.rows.split(BLOCK)])
    # A zero row is at a right angle to every other.
    return (squares / 2).masked_fill_(zero[first] != zero[second], 1).numpy()


def _over_all_pairs(batch: Batch, far: float, backend: str | None) -> OperatingPoint:
    genuine, impostors = totals(labels_of(batch))
    if not (allowed := allowed_accepts(far, impostors)):
        return OperatingPoint()
    threshold, true_accepts = threshold_for(batch, allowed, backend)
    return OperatingPoint(threshold, true_accepts / genuine)


def _checked_pairs(pairs: Any, count: int) -> np.ndarray:
    if not isinstance(pairs, (tuple, list)) or len(pairs) != 2:
        raise TypeError("pairs must be a tuple of two lists of rows: (first, second)")
    first, second = (integers(f"pairs[{i}]", side) for i, side in enumerate(pairs))
    check_length("pairs[1]", second, "pairs[0]", first)
    rows = torch.stack([first, second]).numpy()
    if not rows.size:
        raise ValueError("pairs is empty")
    if len(outside := rows[(rows < 0) | (rows >= count)]):
        raise IndexError(f"pairs holds {outside[0]}, outside 0 to {count - 1}")
    return rows


def fold_accuracy(distances: np.ndarray, same: np.ndarray, folds: np.ndarray) -> dict[str, Any]:
    """LFW's protocol: each fold is tested at the threshold that is best for the others."""
    order = distances.argsort()
    distances, same, folds = distances[order], same[order], folds[order]
    figures = {"threshold": _best_threshold(distances, same), "pairs": len(distances)}
    if folds.min() == folds.max():  # a single fold has no others to choose its threshold
        return {"accuracy": None, "accuracy_standard_error": None} | figures
    accuracies = []
    for fold in np.unique(folds):
        tested = folds == fold
        threshold = _best_threshold(distances[~tested], same[~tested])
        accuracies.append(np.mean((distances[tested] <= threshold) == same[tested]))
    return {
        "accuracy": float(np.mean(accuracies)),
        "accuracy_standard_error": float(np.std(accuracies, ddof=1) / len(accuracies) ** 0.5),
    } | figures


def _best_threshold(ordered: np.ndarray, same: np.ndarray) -> float:
    """The threshold that gets most pairs right, about midway between the distances around it."""
    last_of_value = np.r_[ordered[1:] != ordered[:-1], True]
    values, gain = ordered[last_of_value], np.where(same, 1, -1).cumsum()[last_of_value]
    step = max(1e-6, 1e-12 * values[-1])
    ends, best = np.r_[values[0] - step, values, values[-1] + step], np.r_[0, gain].argmax()
    return between(float(ends[best]), float(ends[best + 1]))
