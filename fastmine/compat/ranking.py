"""sentence-transformers' multiple-negatives ranking loss: InfoNCE in up to four directions.

In each direction, row i costs the log-sum-exp of its logits, less the logit of its own pair. The
partition "per_direction" averages these costs, and "joint" takes their log-sum-exp in turn.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments.batches import keyed_batch
from ..arguments.learnable import learnable
from ..backends.protocol import Batch, SoftmaxRule, working_type
from ..extras import require
from ..ops.loss import fused_loss
from ..ops.objective import Objective, Reduction
from .paths import Unfusable, parsed, plain_number

util = require("sentence_transformers.util", "sentence-transformers")

Costs = Callable[[Reduction], Tensor]  # which may give the rows' costs for a sum too
_STEEP = 1e3  # at this scale, a positive that is 1 above its offset costs exactly 0


class Hardness(NamedTuple):
    """What multiple of a negative's similarity is added to its logit, as a constant."""

    in_batch: float = 0.0  # for other rows' documents
    own: float = 0.0  # for the row's own negatives


class Step(NamedTuple):
    """This rank's rows, and how they are compared."""

    queries: Tensor
    positives: Tensor
    first: int  # the place of row 0 among all ranks' rows
    scale: Any  # a number, or a tensor that is learnt
    normalize: bool

    @property
    def places(self) -> Tensor:
        count = self.queries.shape[0]
        return torch.arange(self.first, self.first + count, device=self.queries.device)


def ranking_loss(options: Any, columns: Sequence[Tensor]) -> Tensor:
    """The columns are queries, their documents, and any negatives. `options` is either class."""
    similarity, hardness = options.similarity_fct, _hardness(options)
    directions, joint = set(options.directions), options.partition_mode == "joint"
    if similarity is not util.cos_sim and similarity is not util.dot_score:
        name = getattr(similarity, "__name__", similarity)
        raise Unfusable(f"similarity_fct {name} has no kernel")
    if not joint and directions & {"query_to_query", "doc_to_doc"}:
        raise Unfusable("a direction among texts of one kind has its own partition")
    paired = columns if any(hardness) or "doc_to_doc" in directions else columns[:2]
    if len(columns) < 2 or any(column.shape != columns[0].shape for column in paired):
        raise Unfusable("there is not one document per query")
    scale = parsed(learnable, "scale", options.scale, "scale")

    count, gathers = columns[0].shape[0], options.gather_across_devices
    first = util.get_rank() * count if gathers else 0
    step = Step(columns[0], columns[1], first, scale, similarity is util.cos_sim)
    # With `gather_across_devices`, each rank scores its own rows against those of all.
    of_all = util.all_gather_with_grad if gathers else lambda column: column
    documents = [of_all(column) for column in columns[1:]]
    if "doc_to_query" in directions and not (joint or gathers or any(hardness)):
        return _on_kernel(step, step.queries, documents, "sum", both_ways=True) / max(2 * count, 1)
    queries = of_all(columns[0]) if directions & {"query_to_query", "doc_to_query"} else None

    other_queries = queries if "query_to_query" in directions else None
    parts: list[Costs] = [partial(_on_kernel, step, step.queries, documents, others=other_queries)]
    if any(hardness):
        parts = [lambda _: _with_hardness(step, hardness, columns[1:], documents, other_queries)]
    if queries is not None and "doc_to_query" in directions:
        parts.append(partial(_on_kernel, step, step.positives, [queries]))
    if "doc_to_doc" in directions:
        parts.append(lambda _: _among_documents(step, documents))
    if joint and len(parts) > 1:
        return reduce(torch.logaddexp, (part("none") for part in parts)).sum() / max(count, 1)
    return torch.stack([part("sum").sum() for part in parts]).mean() / max(count, 1)


def _hardness(options: Any) -> Hardness:
    if options.hardness_mode is None:
        return Hardness()
    strength = max(plain_number("hardness_strength", options.hardness_strength), 0.0)
    return Hardness(
        in_batch=strength * (options.hardness_mode in ("in_batch_negatives", "all_negatives")),
        own=strength * (options.hardness_mode in ("hard_negatives", "all_negatives")),
    )


def _pool(columns: Sequence[Tensor], others: Tensor | None) -> Tensor:
    parts = [*columns] if others is None else [*columns, others]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _on_kernel(
    step: Step,
    rows: Tensor,
    columns: Sequence[Tensor],
    reduction: Reduction,
    others: Tensor | None = None,
    both_ways: bool = False,
) -> Tensor:
    """Each row's pair is in the first column. `others` are negatives, but for the row itself."""
    pool = _pool(columns, others)
    batch = keyed_batch(rows, pool, "dot", step.normalize)._replace(labels=step.places)
    if others is not None:
        every = torch.arange(len(pool), device=pool.device)
        batch = batch._replace(
            ref_labels=every, self_indices=step.places + (len(pool) - len(others))
        )
    rule = SoftmaxRule("pairs", step.scale, both_ways=both_ways)
    return fused_loss(batch, Objective(rule, reduction))[0]


def _with_hardness(
    step: Step,
    hardness: Hardness,
    own_columns: Sequence[Tensor],
    documents: Sequence[Tensor],
    other_queries: Tensor | None,
) -> Tensor:
    positive, *negatives = _own_similarities(step, own_columns)
    logits = [step.scale * s + hardness.own * s.detach() for s in negatives]
    logits.append(_of_other_rows(step, step.queries, documents, positive, hardness.in_batch))
    if other_queries is not None:
        logits.append(_of_other_rows(step, step.queries, [other_queries], positive))
    excess = reduce(torch.logaddexp, logits) - step.scale * positive
    return excess.logaddexp(excess.new_zeros(()))


def _among_documents(step: Step, documents: Sequence[Tensor]) -> Tensor:
    (positive,) = _own_similarities(step, [step.positives])
    return _of_other_rows(step, step.positives, documents, positive) - step.scale * positive


def _of_other_rows(
    step: Step, rows: Tensor, columns: Sequence[Tensor], positive: Tensor, strength: float = 0.0
) -> Tensor:
    """N, the log-sum-exp of each row's logits with all entries of the columns but its own.

    The kernel gives softplus(N − offset), which is inverted. The offset is below every `positive`
    similarity, so that underflows only where N is nothing beside the row's own pair.
    """
    pool, scale = _pool(columns, None), step.scale + strength
    if strength:  # which is in the logits, but not in their gradients
        share = step.scale / scale
        share = share.detach().to(rows.device) if isinstance(share, Tensor) else share
        rows, pool = (x.detach() + share * (x - x.detach()) for x in (rows, pool))
    owners = torch.arange(len(columns[0]), device=pool.device).repeat(len(columns))
    batch = Batch(rows, pool, step.places, owners, metric="dot", normalize=step.normalize)
    offset: Any = -_largest(-positive)
    # The own entries are the kernel's positives, whose offset is too low for them to cost anything.
    reach: Any = 1.0
    if not step.normalize:
        reach = math.prod(_largest(_points(x.detach(), step).norm(dim=1)) for x in (rows, pool))
    rule = SoftmaxRule(
        "separate",
        scale,
        positive_scale=_STEEP,
        positive_offset=-2 * reach - 1,
        negative_offset=offset,
    )
    soft = scale * fused_loss(batch, Objective(rule, "none"))[0]
    soft = soft.clamp(min=torch.finfo(soft.dtype).tiny)
    return soft + soft.neg().expm1().neg().log() + scale * offset


def _largest(values: Tensor) -> Tensor:
    """Of the finite ones, as a constant, and at least 0."""
    return torch.cat([values.detach().nan_to_num(0, 0, 0), values.new_zeros(1)]).max()


def _own_similarities(step: Step, columns: Sequence[Tensor]) -> list[Tensor]:
    """Of each query with its own entry of each column."""
    queries = _points(step.queries, step)
    return [(queries * _points(column, step)).sum(1) for column in columns]


def _points(rows: Tensor, step: Step) -> Tensor:
    """As the kernels take them: a zero row stays zero, and gets no gradient."""
    rows = rows.to(working_type(rows))
    if not step.normalize:
        return rows
    lengths = rows.norm(dim=1, keepdim=True)
    return rows / lengths.where(lengths != 0, math.inf)
