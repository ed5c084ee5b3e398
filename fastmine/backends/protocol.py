"""The primitives: what a back end is given, and what it must give back.

A back end mines and adds up. It knows nothing of reductions, statistics or autograd, which stand
once in `fastmine.ops`. At most it divides by a count that the request names.

Throughout, d(i, j) is the batch's metric between anchor i and reference j, after normalisation,
and g = d(a, n) − d(a, p). Ties go to the lowest index. Gradients are 0 at a hinge's corner and at
Euclidean distance 0. Every d is within 1e-5 of what float64 gives, relative to itself.

"The working type" is float64 for float64 rows and float32 for all others.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import ClassVar, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from .importance import Factor

# "cosine" is ½|u − v|², which for unit rows is 1 − cos without the cancellation. It comes with
# `normalize`. "dot" is −u·v, so that smaller is still nearer.
Metric = Literal["squared", "euclidean", "cosine", "dot"]
Progress = Callable[[float], object]  # told the share of the work that is done


class Batch(NamedTuple):
    """Rows and what relates them. A back end gets contiguous, non-empty tensors on one device.

    Without `refs` the rows are their own references, and no row is paired with itself.
    """

    rows: Tensor  # B×D anchors: float64, float32, float16 or bfloat16
    refs: Tensor | None = None  # M×D, of the rows' type
    # int64. Either (B,), equal for positives, or B×W bit sets, which overlap for positives.
    # For a softmax rule, `refs` may come without labels. An anchor's label is then the number of
    # the one reference that is its positive, and is in range.
    labels: Tensor | None = None
    ref_labels: Tensor | None = None
    self_indices: Tensor | None = None  # (B,) int64: each anchor's own row in `refs`, or −1
    # 3×T int64, in range, in place of labels: (anchor, positive, negative) for a triplet rule,
    # (anchor, reference, 1 if positive else 0) for a pair rule.
    listed: Tensor | None = None
    metric: Metric = "squared"
    normalize: bool = False  # scale rows to length 1; a zero row stays zero and gets no gradient
    beyond: Tensor | None = None  # only for `nearest`: (B,), working type, not NaN
    # (M,) int64, for labels that number the references. One that has the id of an anchor's
    # positive is no negative of it.
    ref_ids: Tensor | None = None
    low_precision: bool = False  # whether a softmax rule's caller has autocast or half rows

    @property
    def references(self) -> Tensor:
        return self.rows if self.refs is None else self.refs

    @property
    def is_empty(self) -> bool:
        return self.rows.numel() == 0 or (self.refs is not None and self.refs.numel() == 0)


class Pick(NamedTuple):
    """Chooses one reference per anchor: the farthest or the nearest with low ≤ d ≤ high."""

    farthest: bool
    low: float = -math.inf
    high: float = math.inf
    # Only positives strictly nearer than the picked negative, or negatives strictly farther than
    # the picked positive. Set on one side at most; no pick on the other side means none here.
    semihard: bool = False


FARTHEST, NEAREST = Pick(farthest=True), Pick(farthest=False)


class TripletRule(NamedTuple):
    """Each mined triplet costs max(0, margin − g), or softplus(margin − g) when `soft`.

    `mining`, which has no effect when the batch lists its triplets, is one of
      "extremes": per anchor, the picks `positive` and `negative`; by default, batch-hard;
      "semihard": per anchor and positive, the nearest negative with g > 0, else the farthest;
      "band":     every triplet with low < g ≤ high.
    `swap` changes the cost but not the mining: d(p, n), taken among the references, replaces
    d(a, n) where it is strictly smaller. Every soft triplet counts as active.
    """

    mining: Literal["extremes", "semihard", "band"] = "extremes"
    margin: float = 0.2
    soft: bool = False
    swap: bool = False
    low: float = -math.inf
    high: float = math.inf
    positive: Pick = FARTHEST
    negative: Pick = NEAREST


class PairRule(NamedTuple):
    """Costs of ordered (anchor, reference) pairs; `power` is 1 or 2.

    A positive is mined if d > positives_beyond, and costs weight·max(0, d − positive_margin)^power.
    A negative is mined if d < negatives_within, and costs weight·max(0, margin − d)^power.
    """

    positive_margin: float = 0.0
    margin: float = 1.0
    power: int = 2
    weight: float = 0.5
    positives_beyond: float = -math.inf
    negatives_within: float = math.inf


class SoftmaxRule(NamedTuple):
    """Costs made of log-sum-exps over an anchor's similarities s = u·v. The metric is "dot".

    A negative's logit is zₙ = scale·(s − negative_offset), and a positive's is
    zₚ = scale·(s − positive_offset). With N = LSEₙ(zₙ), an anchor's terms are, by `form`,
      "pairs":    softplus(N − zₚ), one for each positive;
      "mean":     log(e^N + Σₚ e^zₚ) − meanₚ zₚ;
      "joint":    softplus(N + LSEₚ(−zₚ));
      "separate": softplus(N) ÷ scale + softplus(LSEₚ(−zₚ)) ÷ positive_scale. In this form alone
                  zₚ has `positive_scale` for its scale, and a side that is empty adds 0.
      "proxy":    softplus(N) + positive_weight·softplus(LSEₚ(−zₚ)); an empty side adds 0;
      "sigmoid":  Σₙ softplus(zₙ) + softplus(−zₚ), for labels that number the references.
    An anchor is left out if it lacks a positive or a negative; in the last three forms, if it
    lacks both. Negatives that are only ignored still count for that.

    MINED and ACTIVE both count the terms. POSITIVES and NEGATIVES count the pairs of the anchors
    that were not left out, and TO_POSITIVES and TO_NEGATIVES add up their 1 − s.

    With `normalize`, the summed cost and its gradients are within 1e-4 of float64's,
    each relative to its own norm, for scales up to 250. So it is on a nearly collapsed batch.
    docs/api.md says where the chunked back end promises less.
    """

    form: Literal["pairs", "mean", "joint", "separate", "proxy", "sigmoid"] = "pairs"
    scale: float = 1.0
    positive_scale: float = 1.0
    positive_offset: float = 0.0
    negative_offset: float = 0.0
    # ArcFace, with a margin m = `angle` from 0 to π. A positive's s = cos θ first becomes
    # cos(θ + m) = s·cos m − sin θ·sin m, or s − m·sin m where θ > π − m. At θ = 0, sin θ has no
    # gradient. Only for "pairs", with `normalize`, and with labels that number the references.
    angular: bool = False
    angle: float = 0.0
    # The circle loss's weights, which count as constants: zₚ is multiplied by
    # max(0, 2 − positive_offset − s), and zₙ by max(0, s + negative_offset). Only for "joint".
    self_paced: bool = False
    # Each anchor has a second term, in which its positive is set against the other anchors. It
    # counts in MINED and ACTIVE alone, and no anchor is left out. Only for "pairs", not angular. A
    # back end meets it only where anchor i's label is i, and without `ignore_above`.
    both_ways: bool = False
    positive_weight: float = 1.0
    # The rest is only for "pairs", with labels that number the references. There, `angle` and
    # `positive_offset` may also be tensors with a value for each anchor, and a negative `angle`
    # always gives cos(θ + m).
    smoothing: float = 0.0  # adds smoothing·(zₚ − the mean logit of the positive and the negatives)
    ignore_above: float = math.inf  # negatives with s above the positive's plus this are ignored
    # The references are that many blocks of C rows, and class c's s is the largest with its rows.
    sub_centers: int = 1
    has_targets: bool = False  # whether the labels are the caller's `targets`, not 0, 1, 2…
    in_range: bool = False  # whether the labels are known to name references, and need no check
    queue: int = 0  # the last references, which no label may name


def row_numbers(rule: SoftmaxRule) -> dict[str, Tensor]:
    """The rule's numbers that have a value for each anchor."""
    numbers: dict[str, object] = {"angle": rule.angle, "positive_offset": rule.positive_offset}
    return {name: x for name, x in numbers.items() if isinstance(x, Tensor) and x.dim()}


# `LossSums.slopes` is ∂COST by each of these, weighted as the gradients are. If the rule has
# `row_numbers`, each has a row, with every anchor's part.
SLOPES = ("scale", "positive_scale", "positive_offset", "negative_offset", "angle")

HingeRule = TripletRule | PairRule
Rule = HingeRule | SoftmaxRule


def unknown_rule(rule: object) -> ValueError:
    """For the last case of every `match` on a rule."""
    return ValueError(f"unknown rule {rule!r}")


class Request(NamedTuple):
    """Which of the optional parts of `LossSums` are wanted."""

    grad: bool = False  # `grad` and `grad_norms`
    ref_grad: bool = False  # only with `refs` and `grad`
    per_anchor: bool = False  # `costs`
    # (B,), working type, only with `per_anchor`. The gradients and the margin's slope are then
    # those of Σ anchor_weights·costs. No other result is weighted.
    anchor_weights: Tensor | None = None
    slopes: bool = False  # a kernel for a hinge rule ignores this, and gives MARGIN_SLOPE
    mean_over: int | None = None  # MINED or ACTIVE, for `loss`; not with `per_anchor`
    hits: bool = False  # only for a softmax rule


class Count(IntEnum):
    """The entries of `LossSums.counts`."""

    MINED = 0  # triplets, or ordered pairs
    ACTIVE = 1  # those of them that cost something
    LEFT_OUT = 2  # anchors that lack a positive or a negative; 0 for pair rules and for lists
    POSITIVES = 3  # the terms of `Sum.TO_POSITIVES`; for triplets, the same as MINED
    NEGATIVES = 4


class Sum(IntEnum):
    """The entries of `LossSums.sums`."""

    COST = 0
    MARGIN_SLOPE = 1  # ∂COST/∂rule.margin, with the mining held fixed; 0 for a softmax rule
    TO_POSITIVES = 2  # d(a, p) over what was mined
    TO_NEGATIVES = 3  # d(a, n), before any swap
    SPREAD = 4  # the root mean square distance of the normalised anchors from their mean


class LossSums(NamedTuple):
    """A rule's costs, added up, with the gradients of that sum.

    The optional parts are of the working type, or float64 where that would overflow. Any
    non-finite input makes them NaN, as well as COST, MARGIN_SLOPE and SPREAD, and the rest 0.
    """

    counts: Tensor  # int64
    sums: Tensor  # of `sums_type`, as are the slopes
    costs: Tensor | None  # (B,): each anchor's part of COST
    grad: Tensor | None  # ∂COST/∂rows
    ref_grad: Tensor | None  # ∂COST/∂refs
    grad_norms: Tensor | None  # (B,): the lengths of the rows of `grad`
    slopes: Tensor | None = None  # see SLOPES
    # The reduced loss. A back end may give COST ÷ max(counts[mean_over], 1) here, and has then
    # divided `grad`, `ref_grad` and `grad_norms` likewise, which saves a GPU three launches.
    # Otherwise `fastmine.ops` fills it in, as it does `divisor` and `repeats`.
    loss: Tensor | None = None
    # int64, for a softmax rule: the anchors that have exactly one positive and are not left out,
    # and those of them whose positive's s, before any margin, is above every negative's.
    hits: Tensor | None = None
    # What the gradients have yet to be divided by. The backward pass scales them anyway.
    divisor: Tensor | int = 1
    repeats: int = 1  # how often the counts hold each item: 2 for a pair that has no order

    @classmethod
    def allocate(cls, batch: Batch, request: Request, divides: bool = False) -> "LossSums":
        """Room for a kernel to fill. Only one that `divides` gets room for the loss."""
        rows = batch.rows
        new, (count, width), dtype = rows.new_empty, rows.shape, working_type(rows)
        has_loss = divides and request.mean_over is not None
        return cls(
            counts=new(len(Count), dtype=torch.int64),
            sums=new(len(Sum), dtype=sums_type(rows.device)),
            costs=new(count, dtype=dtype) if request.per_anchor else None,
            grad=new(count, width, dtype=dtype) if request.grad else None,
            ref_grad=new(batch.references.shape, dtype=dtype) if request.ref_grad else None,
            grad_norms=new(count, dtype=dtype) if request.grad else None,
            slopes=new(len(SLOPES), dtype=sums_type(rows.device)) if request.slopes else None,
            loss=new((), dtype=dtype) if has_loss else None,
            hits=rows.new_zeros(2, dtype=torch.int64) if request.hits else None,
        )

    def tensors(self) -> dict[str, Tensor]:
        named = zip(self._fields, self, strict=True)
        return {name: part for name, part in named if isinstance(part, Tensor)}

    @property
    def scores(self) -> Tensor | None:
        """‖∂loss/∂rowᵢ‖, if the gradient was taken."""
        return None if self.grad_norms is None else self.grad_norms / self.divisor


class Job(NamedTuple):
    """A call that is looking for a back end. Its tensors are still as the user gave them."""

    primitive: str  # a method of `Backend`; "distances" stands for its gradient too
    device: torch.device
    batch: Batch | None = None  # None for the importance primitives
    rule: Rule | None = None  # for "extremes", a rule that holds the two picks
    by_name: bool = False  # whether the user chose this back end, which may then be a slow choice
    dtype: torch.dtype = torch.float32  # of the input, where there is no batch to show it
    k: int = 0  # only for "nearest"
    request: Request = Request()  # only for the two sums


class Backend(Protocol):
    """Apart from `distances` and listings, a kernel's memory is linear in B + M."""

    # Whether the two sums raise IndexError for a wrong index, and `nearest` OverflowError for
    # non-finite rows. Checking values as they are read is cheaper than a pass beforehand.
    CHECKS_VALUES: ClassVar[bool]

    def refusal(self, job: Job | None) -> str | None:
        """Why this back end cannot do the job, or None if it can.

        Without a job: why it can do nothing at all in this process.
        """

    def hinge_sums(self, batch: Batch, rule: HingeRule, request: Request) -> LossSums:
        """Mines by the rule, or reads the batch's list, and adds up the costs."""

    def softmax_sums(self, batch: Batch, rule: SoftmaxRule, request: Request) -> LossSums:
        """Adds up the rule's terms. The batch has labels, and no list."""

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

        The rows are finite, and each anchor has at least k references. With labels only negatives
        count, and with `beyond` only references whose returned d is above it. Places that are left
        over hold infinity and −1.
        """

    def match_ranks(
        self, batch: Batch, groups: Tensor | None, ref_groups: Tensor | None, whole: bool = True
    ) -> Tensor:
        """B×5 float64, from each finite, labelled anchor's ranking of all its references.

        The groups are int64, and both or neither are given. A positive of the anchor's own group
        is not ranked. With r₁ < … < rₙ the ranks of the other positives, counted from 1, a row is
        n, r₁, Σ i/rᵢ over rᵢ ≤ n, Σ i/rᵢ over all, and rₙ. It is 0 throughout if n is 0. Unless
        `whole` is set, the last two may be anything.
        """

    def distances(self, batch: Batch) -> Tensor:
        """B×M, working type. A non-finite row spoils only its own entries.

        Without `refs` the matrix is exactly symmetric, and its diagonal is d(i, i).
        """

    def distances_gradient(
        self, batch: Batch, distances: Tensor, weights: Tensor, ref_grad: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of Σ weights·distances for rows, and for refs if `ref_grad`."""

    def outer_product_norms(self, inputs: Factor, grads: Factor, gram: bool) -> Tensor:
        """For each sample, ‖gradsᵀ·inputs‖² summed over its groups.

        `gram` asks for the form Σ (inputs·inputsᵀ) ∘ (grads·gradsᵀ), which has the same value.
        """

    def classifier_scores(self, logits: Tensor, targets: Tensor) -> Tensor:
        """‖softmax − one-hot‖ of each row, in the working type; both tensors are contiguous.

        An ignored target gives 0. Any other that is not a class gives NaN, as does a row whose
        softmax is NaN.
        """


def working_type(rows: Tensor) -> torch.dtype:
    return torch.float64 if rows.dtype is torch.float64 else torch.float32


def sums_type(device: torch.device) -> torch.dtype:
    """Float64 where it is known to exist. Apple's GPUs, for one, have no such type."""
    return torch.float64 if device.type in ("cpu", "cuda", "meta") else torch.float32
