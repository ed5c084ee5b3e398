"""The contrastive loss on a list of pairs so long that it is best looked up in the matrix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...backends.protocol import Batch, PairRule
from ...ops.distances import distance_matrix
from .arrays import Array, add_at, as_array, as_tensors, library_of
from .terms import Term

_RUN = 2**15  # pairs at a time, so that no temporary leaves the cache


def matrix_is_quicker(batch: Batch, pairs: int) -> bool:
    (count, width), refs = batch.rows.shape, batch.refs
    # The matrix needs a copy of constant references, which a few wide rows do not repay.
    if refs is not None and not refs.requires_grad and width > 4 * count:
        return False
    return 4 * pairs > count * batch.references.shape[0]


def hinges_on_matrix(
    batch: Batch, pairs: Sequence[Tensor], rule: PairRule, terms: list[Term]
) -> Tensor:
    if batch.refs is not None and not batch.refs.requires_grad:
        # The backward pass reads them, and by then a memory may have taken its next batch.
        batch = batch._replace(refs=batch.refs.clone())
    matrix = distance_matrix(batch, None)
    d, (a1, p, a2, n) = as_array(matrix.detach()), map(as_array, pairs)
    pull, slopes = _one_side(d, a1, p, 1, rule.positive_margin, terms[0])
    push, push_slopes = _one_side(d, a2, n, -1, rule.negative_margin, terms[1])
    slopes += push_slopes
    # This sum has the loss's gradient, and is finite only if every distance is. It then takes on
    # the loss's value.
    loss = torch.dot(matrix.view(-1), *as_tensors(slopes))
    loss.detach().mul_(0).add_(pull + push)
    return loss


def _one_side(
    d: Array, anchors: Array, others: Array, sign: int, margin: float, term: Term
) -> tuple[float, Array]:
    """The reduced max(0, sign·(d − margin)), and its derivative by each entry of `d`."""
    library, width, d = library_of(d), d.shape[1], d.reshape(-1)
    slopes, total, active = library.zeros_like(d), 0.0, 0
    for start in range(0, len(anchors), _RUN):
        entries = anchors[start : start + _RUN] * width
        entries += others[start : start + _RUN]
        excess = d.take(entries) - margin if sign > 0 else margin - d.take(entries)
        is_active = excess > 0
        if count := int(library.count_nonzero(is_active)):
            total, active = total + float(excess.clip(min=0).sum()), active + count
            add_at(slopes, entries, library.asarray(is_active, dtype=d.dtype))
    divisor = term.divisor(len(anchors), active)
    slopes *= sign / divisor
    return total / divisor, slopes
