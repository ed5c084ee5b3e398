"""Verification: how well a threshold on the distance tells genuine pairs from impostors."""

import numbers
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from ..arguments.batches import Labels
from ..arguments.options import check_backend
from ..arguments.values import check_length
from .arrays import Rows, checked_batch, for_many_calls, integers
from .pair_counts import between, threshold_for
from .pairs import are_genuine, draw_pairs, labels_of, paired_distances, totals

FAR = 1e-3
FOLDS = 10


def verification(
    embeddings: Rows,
    labels: Labels,
    *,
    far: float = FAR,
    pairs: Sequence[Labels] | None = None,
    folds: Labels | None = None,
    normalize: bool = False,
    cosine: bool = False,
    backend: str | None = None,
) -> dict[str, Any]:
    """Ten-fold `accuracy`, and `val_at_far` over all pairs, with their thresholds.

    A pair is accepted if its squared Euclidean distance, or 1 − cos, is at most the threshold.
    The accuracy is over `pairs`, (first, second), in their `folds`; by default, up to 3,000 of
    each kind are drawn. A figure is None if the pairs are too few to show it.

    Drawn pairs are always the same for the same labels. Without `folds`, each kind is dealt into
    ten. `far_threshold` is −1 if even 0 would accept too many. The other keys are `far`,
    `impostor_pairs`, `accuracy_standard_error`, `pairs`, and the `threshold` best for all folds.
    """
    check_backend(backend)
    batch = checked_batch("embeddings", embeddings, labels, normalize=normalize, cosine=cosine)
    batch = for_many_calls(batch, backend)
    classes = labels_of(batch)
    genuine, impostors = totals(classes)
    allowed = allowed_accepts(far, impostors)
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

    squares = paired_distances(
        batch.rows, torch.tensor(first), torch.tensor(second), batch.normalize
    )
    if not squares.isfinite().all():
        raise OverflowError("the rows' squared lengths overflow float64")
    if cosine:  # a zero row is at a right angle to every other
        zero = ~batch.rows.any(1).cpu()
        squares[zero[first] != zero[second]] = 2
    figures = fold_accuracy(squares.numpy() / (2 if cosine else 1), same, fold)
    figures |= {"val_at_far": None, "far": far, "far_threshold": None, "impostor_pairs": impostors}
    if allowed:
        threshold, true_accepts = threshold_for(batch, allowed, backend)
        figures |= {"val_at_far": true_accepts / genuine, "far_threshold": threshold}
    return figures


def allowed_accepts(far: float, impostors: int) -> int:
    """The most false accepts within a rate of `far`. With none, the pairs cannot show that rate."""
    if not isinstance(far, numbers.Real):
        raise TypeError(f"far must be a number, not {type(far).__name__}")
    if not 0 < far < 1:
        raise ValueError(f"far is {far} but must be above 0 and below 1")
    return int(Fraction(str(far)) * impostors)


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
