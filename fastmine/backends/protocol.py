"""What a back end is given, and what it must give back.

Throughout, d(i, j) is the batch's metric between anchor i and reference j, after normalisation,
and g = d(a, n) − d(a, p). Ties go to the lowest index. Gradients are 0 at a hinge's corner and at
Euclidean distance 0. Every d is within 1e-5 of what float64 gives, relative to itself.

"The working type" is float64 for float64 rows and float32 for all others.
"""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Metric = Literal["squared", "euclidean", "dot"]  # "dot" is −x·y, so that smaller is still nearer
Reduction = Literal["mean", "mean_active", "sum", "none"]
Progress = Callable[[float], object]  # told the share of the work that is done


class Batch(NamedTuple):
    """Rows and what relates them. A back end gets contiguous, non-empty tensors on one device.

    Without `refs` the rows are their own references, and no row is paired with itself.
    """

    rows: Tensor  # B×D anchors: float64, float32, float16 or bfloat16
    refs: Tensor | None = None  # M×D, of the rows' type
    # int64. Either (B,), equal for positives, or B×W bit sets, which overlap for positives.
    labels: Tensor | None = None
    ref_labels: Tensor | None = None
    self_indices: Tensor | None = None  # (B,) int64: each anchor's own row in `refs`, or −1
    # 3×T int64, in range, in place of labels: (anchor, positive, negative) for a triplet rule,
    # (anchor, reference, 1 if positive else 0) for a pair rule.
    listed: Tensor | None = None
    metric: Metric = "squared"
    normalize: bool = False  # scale rows to length 1; a zero row stays zero and gets no gradient

    @property
    def references(self) -> Tensor:
        return self.rows if self.refs is None else self.refs

    @property
    def is_empty(self) -> bool:
        return self.rows.numel() == 0 or (self.refs is not None and self.refs.numel() == 0)


class TripletRule(NamedTuple):
    """Each mined triplet costs max(0, margin − g), or softplus(margin − g) when `soft`.

    `mining`, which is ignored when the batch lists its triplets, is one of
      "hard":     per anchor, the farthest positive and the nearest negative;
      "semihard": per anchor and positive, the nearest negative with g > 0, else the farthest;
      "band":     every triplet with low < g ≤ high.
    `swap` changes the cost but not the mining: d(p, n), taken among the references, replaces
    d(a, n) where it is strictly smaller. Every soft triplet counts as active.
    """

    mining: str = "hard"
    margin: float = 0.2
    soft: bool = False
    swap: bool = False
    low: float = -math.inf
    high: float = math.inf


class PairRule(NamedTuple):
    """Costs of ordered (anchor, reference) pairs; `power` is 1 or 2.

    A positive is mined if d > positives_beyond, and costs weight·max(0, d − positive_margin)^power.
    A negative is mined if d < negatives_within, and costs weight·max(0, negative_margin − d)^power.
    """

    positive_margin: float = 0.0
    negative_margin: float = 1.0
    power: int = 2
    weight: float = 0.5
    positives_beyond: float = -math.inf
    negatives_within: float = math.inf


Rule = TripletRule | PairRule


class Pick(NamedTuple):
    """Chooses one reference per anchor: the farthest or the nearest with low ≤ d ≤ high."""

    farthest: bool
    low: float = -math.inf
    high: float = math.inf
    # Only positives strictly nearer than the picked negative, or negatives strictly farther than
    # the picked positive. Set on one side at most; no pick on the other side means none here.
    semihard: bool = False


# The entries of `LossResult.totals`. An anchor is left out when it has no positive or no negative
# (triplet rules over labels only). The mean distances are over mined triplets, before any swap,
# or over mined positive and negative pairs, and 0 if there are none. The spread is the root mean
# square distance of the normalised anchors from their mean.
TOTALS = ("mined", "active", "left_out", "positive_distance", "negative_distance", "spread")


class LossResult(NamedTuple):
    """Any non-finite input makes the loss, the gradients, their norms and the spread all NaN."""

    loss: Tensor  # working type: a scalar, or (B,) sums for reduction "none"
    totals: Tensor  # float64, in the order of TOTALS
    grad: Tensor | None  # ∂loss/∂rows, working type
    ref_grad: Tensor | None  # ∂loss/∂refs
    grad_norms: Tensor | None  # (B,) lengths of the rows of `grad`


class Backend(Protocol):
    """The primitives. Apart from `distances` and listings, their memory is linear in B + M.

    The CPU back end checks values as it reads them, which is cheaper than a pass beforehand. Its
    `loss` raises IndexError for a wrong index, and `nearest` OverflowError for non-finite rows.
    """

    def loss(
        self,
        batch: Batch,
        rule: Rule,
        reduction: Reduction,
        grad: bool,
        ref_grad: bool,
        anchor_weights: Tensor | None,
    ) -> LossResult:
        """The loss, with `grad` and `grad_norms` if `grad`, and with `ref_grad` if `ref_grad`.

        `ref_grad` is asked for only with `refs` and `grad`. A mean over nothing is 0.
        `anchor_weights` ((B,), working type, only with reduction "none") makes the gradients
        those of Σ anchor_weights·loss, rather than of Σ loss.
        """

    def extremes(
        self, batch: Batch, positive: Pick, negative: Pick, progress: Progress | None
    ) -> Tensor:
        """2×B int64: each anchor's positive and negative; −1 for none, or on non-finite input."""

    def list_triplets(
        self,
        batch: Batch,
        rule: TripletRule,
        allocate: Callable[[int], Tensor],
        progress: Progress | None,
    ) -> Tensor:
        """The "semihard" or "band" triplets of finite rows, sorted by anchor, positive, negative.

        Counts them first, then fills and returns `allocate(count)`: 3×count int64, or an error.
        """

    def nearest(self, batch: Batch, k: int, progress: Progress | None) -> tuple[Tensor, Tensor]:
        """B×k distances (working type) and indices, nearest first.

        The rows are finite and unlabelled, and each anchor has at least k references.
        """

    def distances(self, batch: Batch) -> Tensor:
        """B×M, working type. A non-finite row spoils only its own entries.

        Without `refs` the matrix is exactly symmetric, and its diagonal is d(i, i).
        """

    def distances_gradient(
        self, batch: Batch, distances: Tensor, upstream: Tensor, ref_grad: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of Σ upstream·distances for rows, and for refs if `ref_grad`."""


def working_type(rows: Tensor) -> torch.dtype:
    return torch.float64 if rows.dtype is torch.float64 else torch.float32


def working_like(rows: Tensor) -> Tensor:
    """A tensor of the working type. Allocating after it is quicker than naming a type."""
    return rows if rows.itemsize > 2 else rows.new_empty(0, dtype=torch.float32)
