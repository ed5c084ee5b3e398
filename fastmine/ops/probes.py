"""Runs a small, fixed problem with a job's options on two back ends, and compares the results.

To cover one more primitive, add a function to `PROBES`. It makes its input with the two `draw`
methods, which give the same values on every device, and yields its results by name.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.chunked.products import Precision, precision_for
from ..backends.importance import IGNORED_TARGET, Factor
from ..backends.protocol import (
    Backend,
    Batch,
    Job,
    LossSums,
    Request,
    SoftmaxRule,
    Sum,
    row_numbers,
    working_type,
)
from .composed import composed_sums
from .objective import tensor_fields
from .prepare import prepare

Results = Iterator[tuple[str, Tensor | None]]

# Prime numbers, so that no tile of any kernel divides them.
_ROWS, _REFS, _WIDTH, _CLASSES, _LISTED = 37, 43, 19, 7, 53
# Each row comes in a run of equal copies. That fills more than one tile or stripe, and more than
# one part of a split sum, without the near ties of so many distinct rows.
_COPIES, _CHUNKED_COPIES = 4, 200
_WIDEST = 256
_TOLERANCES = {"plain": 1e-4, "split": 1e-4, "half": 5e-3}
FEW_NEIGHBOURS = 32  # for more, Triton sorts whole rows of distances
# These replace a rule's own numbers, so that a schedule needs no new probe. They lie among the
# probe's distances, so that some hinges are active and some are not.
_NUMBERS = {
    "margin": 0.9,
    "low": 0.1,
    "high": 0.9,
    "positive_margin": 0.3,
    "weight": 0.5,
    "positives_beyond": 0.4,
    "negatives_within": 1.3,
    "scale": 3.0,
    "positive_scale": 2.0,
    "positive_offset": 0.6,
    "negative_offset": 0.2,
    "angle": 0.9,
    "smoothing": 0.1,
    "ignore_above": 0.1,
    "queue": 0,
}


class Kind(NamedTuple):
    """All of a job that can select other code in a back end, apart from its sizes."""

    primitive: str
    dtype: torch.dtype = torch.float32
    rule: Any = None
    metric: Any = "squared"
    normalize: bool = False
    label_axes: int = 0  # 1 for one label a row, 2 for multi-hot labels
    refs: bool = False
    self_indices: bool = False
    listed: bool = False
    width: int = _WIDTH
    numbered: bool = False  # whether the labels number the references
    beyond: bool = False
    many_neighbours: bool = False
    request: Request = Request(grad=True)  # without its weights
    weighted: bool = False
    ids: bool = False
    row_numbers: tuple[str, ...] = ()
    precision: Precision = "plain"  # of the chunked back end
    copies: int = _COPIES


def kind_of(job: Job) -> Kind:
    if (batch := job.batch) is None:
        return Kind(job.primitive, job.dtype)
    dtype, refs, rule, width = batch.rows.dtype, batch.refs, job.rule, batch.rows.shape[1]
    tensors: Any = {} if rule is None else dict.fromkeys(tensor_fields(rule), 1.0)
    kind = Kind(
        primitive=job.primitive,
        dtype=dtype if refs is None else torch.promote_types(dtype, refs.dtype),
        rule=rule and _with_probe_numbers(rule._replace(**tensors) if tensors else rule),
        metric=batch.metric,
        normalize=batch.normalize,
        label_axes=0 if batch.labels is None else batch.labels.dim(),
        refs=refs is not None,
        self_indices=batch.self_indices is not None,
        listed=batch.listed is not None,
        width=_WIDTH if width % 16 else 16,  # Triton compiles other code for a multiple of 16
        numbered=refs is not None and batch.labels is not None and batch.ref_labels is None,
        beyond=batch.beyond is not None,
        many_neighbours=job.k > FEW_NEIGHBOURS,
        request=job.request._replace(anchor_weights=None),
        weighted=job.request.anchor_weights is not None,
    )
    if not isinstance(rule, SoftmaxRule):
        return kind
    precision = precision_for(job.device, kind.dtype, batch.low_precision)
    if precision == "half" and rule.ignore_above < math.inf:  # rounding would move keys past it
        kind = kind._replace(rule=kind.rule._replace(ignore_above=1e6))
    return kind._replace(
        # The compiler tunes a pass to the sizes that it meets first.
        width=max(min(width, _WIDEST + width % 8), 4),
        ids=batch.ref_ids is not None,
        row_numbers=tuple(row_numbers(rule)),
        precision=precision,
        copies=_COPIES if job.device.type == "cpu" else _CHUNKED_COPIES,
    )


@functools.lru_cache(maxsize=64, typed=True)
def _with_probe_numbers(rule: Any) -> Any:
    """Zeros and infinities stay, since they turn parts of a rule on or off."""
    changes = {}
    for name, value in rule._asdict().items():
        if isinstance(value, tuple):
            changes[name] = _with_probe_numbers(value)
        elif name in _NUMBERS and value != 0 and math.isfinite(value):
            changes[name] = _NUMBERS[name]
    return rule._replace(**changes)


class Probe:
    """Draws the input for a kind of job, from a generator of its own."""

    def __init__(self, kind: Kind, device: torch.device) -> None:
        self.kind, self.device = kind, device
        self._generator = torch.Generator("cpu").manual_seed(0)

    def draw_floats(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float64, device="cpu")
        return values.to(dtype or self.kind.dtype).to(self.device)

    def draw_integers(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator, device="cpu").to(self.device)

    def draw_per_row(self, dtype: torch.dtype) -> Tensor:
        return self.copied(self.draw_floats(_ROWS, dtype=dtype))

    def copied(self, values: Tensor) -> Tensor:
        return values.repeat_interleave(self.kind.copies, 0)

    def batch(self) -> Batch:
        kind = self.kind
        anchors, count = _ROWS * kind.copies, (_REFS if kind.refs else _ROWS) * kind.copies
        own = self.draw_integers(count + 1, anchors) - 1
        # The third row of a list of pairs is a flag, and 0 and 1 do for a triplet's negative too.
        listed = [self.draw_integers(n, _LISTED * kind.copies) for n in (anchors, count, 2)]
        batch = Batch(
            rows=self._rows(_ROWS),
            refs=self._rows(_REFS) if kind.refs else None,
            labels=self._labels(_ROWS),
            ref_labels=self._labels(_REFS) if kind.refs else None,
            self_indices=own if kind.self_indices else None,
            listed=torch.stack(listed) if kind.listed else None,
            metric=kind.metric,
            normalize=kind.normalize,
            ref_ids=self._labels(_REFS) if kind.ids else None,
            low_precision=kind.precision == "half",
        )
        if kind.numbered:  # as `both_ways` needs, each anchor's positive has its own number
            numbers = torch.arange(anchors, device=self.device)
            labels = numbers if kind.rule.both_ways else self.draw_integers(count, anchors)
            batch = batch._replace(labels=labels, ref_labels=None)
        if (centres := getattr(kind.rule, "sub_centers", 1)) > 1:
            # The last is by far the nearest, so that no rounding changes which one that is.
            rows, refs = (
                x.index_fill(1, x.new_zeros(1, dtype=torch.int64), 4)
                for x in (batch.rows, batch.references)
            )
            batch = batch._replace(rows=rows, refs=torch.cat([*[-refs] * (centres - 1), refs]))
        if kind.beyond:
            batch = batch._replace(beyond=self.draw_per_row(working_type(batch.rows)))
        return prepare(batch, self.device)

    def _rows(self, count: int) -> Tensor:
        """Most of their spread is in three columns, so that distances vary widely."""
        rows = self.draw_floats(count, self.kind.width)
        return self.copied(torch.cat([rows[:, :-3] / 16, rows[:, -3:] / 2], 1))  # exact anywhere

    def _labels(self, count: int) -> Tensor | None:
        if self.kind.label_axes == 2:
            return self.copied(self.draw_integers(16, count, 67) == 0)
        return self.copied(self.draw_integers(_CLASSES, count)) if self.kind.label_axes else None


def _sums(backend: Backend, probe: Probe) -> Results:
    """Makes only the job's own request, since each other would compile more kernels."""
    kind, batch = probe.kind, probe.batch()
    rule, request, dtype = kind.rule, kind.request, working_type(batch.rows)
    if kind.weighted:
        anchors = batch.references if getattr(rule, "form", None) == "proxy" else batch.rows
        request = request._replace(anchor_weights=probe.draw_floats(len(anchors), dtype=dtype))
    if isinstance(rule, SoftmaxRule):
        margins: Any = {name: probe.draw_per_row(dtype).abs() / 8 for name in kind.row_numbers}
        result = composed_sums(backend.softmax_sums, batch, rule._replace(**margins), request)
        result = result._replace(hits=None)  # they turn on ties between a target and its copies
    else:
        result = backend.hinge_sums(batch, rule, request)
    yield from _with_mean(result, request).tensors().items()


def _with_mean(result: LossSums, request: Request) -> LossSums:
    """What a back end that leaves out the mean would otherwise have given."""
    if request.mean_over is None or result.loss is not None:
        return result
    divisor = result.counts[request.mean_over].clamp(min=1)
    parts = {name: getattr(result, name) for name in ("grad", "ref_grad", "grad_norms")}
    divided = {name: part / divisor for name, part in parts.items() if part is not None}
    return result._replace(loss=result.sums[Sum.COST] / divisor, **divided)


def _extremes(backend: Backend, probe: Probe) -> Results:
    rule = probe.kind.rule
    yield "picks", backend.extremes(probe.batch(), rule.positive, rule.negative, None)


def _list_triplets(backend: Backend, probe: Probe) -> Results:
    def allocate(count: int) -> Tensor:
        if not 0 <= count <= _ROWS * _REFS**2 * _COPIES**3:
            raise ValueError(f"it counted {count:,} triplets among {_ROWS * _COPIES} rows")
        return torch.empty((3, count), dtype=torch.int64, device=probe.device)

    yield "triplets", backend.list_triplets(probe.batch(), probe.kind.rule, allocate, None)


def _nearest(backend: Backend, probe: Probe) -> Results:
    batch = probe.batch()
    for k in (FEW_NEIGHBOURS + 1,) if probe.kind.many_neighbours else (1, 5):
        distances, indices = backend.nearest(batch, k, None)
        yield "distances", distances.masked_fill(distances == math.inf, -1)
        yield "indices", indices.sort(1).values  # among so many, rounding may swap two


def _match_ranks(backend: Backend, probe: Probe) -> Results:
    groups = probe.draw_integers(3, _ROWS * _COPIES)
    ref_groups = probe.draw_integers(3, _REFS * _COPIES) if probe.kind.refs else groups
    yield "ranks", backend.match_ranks(probe.batch(), groups, ref_groups)


def _distances(backend: Backend, probe: Probe) -> Results:
    batch = probe.batch()
    matrix = backend.distances(batch)
    yield "distances", matrix
    weights = probe.draw_floats(*matrix.shape, dtype=matrix.dtype)
    gradients = backend.distances_gradient(batch, matrix, weights, probe.kind.refs)
    yield from zip(("grad", "ref_grad"), gradients, strict=True)


def _outer_product_norms(backend: Backend, probe: Probe) -> Results:
    inputs, grads = (Factor(probe.draw_floats(3, 2, _ROWS, n), 1) for n in (_WIDTH, _REFS))
    for gram in (False, True):
        yield "norms", backend.outer_product_norms(inputs, grads, gram)


def _classifier_scores(backend: Backend, probe: Probe) -> Results:
    for classes in (_WIDTH, 2111):  # the kernels share out short and long rows in different ways
        targets = probe.draw_integers(classes, 11)
        targets[0] = IGNORED_TARGET
        yield "scores", backend.classifier_scores(probe.draw_floats(11, classes), targets)


PROBES: dict[str, Callable[[Backend, Probe], Results]] = {
    "hinge_sums": _sums,
    "softmax_sums": _sums,
    "extremes": _extremes,
    "list_triplets": _list_triplets,
    "nearest": _nearest,
    "match_ranks": _match_ranks,
    "distances": _distances,
    "outer_product_norms": _outer_product_norms,
    "classifier_scores": _classifier_scores,
}


def disagreement(kind: Kind, backend: Backend, device: torch.device, oracle: Backend) -> str | None:
    """How a back end on a device differs from an oracle on the CPU, or None if they agree."""
    run = PROBES[kind.primitive]
    expected = list(run(oracle, Probe(kind, torch.device("cpu"))))
    try:
        results = run(backend, Probe(kind, device))
        found = [None if part is None else part.cpu() for _, part in results]
    except torch.OutOfMemoryError:  # which says nothing about the kernels
        raise
    except Exception as error:  # compilers and drivers raise many types
        return f"it raised {type(error).__name__}: {error}"
    tolerance = 1e-9 if kind.dtype is torch.float64 else _TOLERANCES[kind.precision]
    if kind.copies == _CHUNKED_COPIES:  # so many copies make the same rounding error each
        tolerance *= 10
    for part, (name, right) in zip(found, expected, strict=True):
        if right is not None and not _is_near(part, right, tolerance, each=name == "sums"):
            return f"its result {name!r} is wrong"
    return None


def _is_near(found: Tensor | None, right: Tensor, tolerance: float, each: bool) -> bool:
    """Floats are held to the largest entry or, if they measure different things, each to itself."""
    if found is None or found.shape != right.shape:
        return False
    if not right.is_floating_point():
        return torch.equal(found, right)
    size = right.abs().clamp(min=1) if each else right.abs().max()
    return bool(((found - right).abs() <= tolerance * size).all())
