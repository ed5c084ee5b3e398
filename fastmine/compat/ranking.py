"""sentence-transformers' multiple-negatives ranking loss: InfoNCE in up to four directions.

In each direction, row i costs the log-sum-exp of its logits, less the logit of its own pair. The
partition "per_direction" averages these costs, and "joint" takes their log-sum-exp in turn.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..arguments.batches import keyed_batch
from ..backends.protocol import SoftmaxRule, working_type
from ..extras import require
from ..losses.similarity import similarity_loss
from ..ops.learnable import learnable
from ..ops.loss import fused_loss
from ..ops.objective import Objective, Reduction
from .paths import Unfusable, parsed, plain_number

util = require("sentence_transformers.util", "sentence-transformers")

Costs = Callable[[Reduction], Tensor]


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
    to_documents = partial(_with_hardness, hardness) if any(hardness) else _on_kernel
    parts: list[Costs] = [
        partial(to_documents, step, step.queries, documents, others=other_queries)
    ]
    if queries is not None and "doc_to_query" in directions:
        parts.append(partial(_on_kernel, step, step.positives, [queries]))
    if "doc_to_doc" in directions:  # which is only ever joint
        parts.append(lambda _: _among_documents(step, documents))
    if joint and len(parts) > 1:
        return torch.stack([part("none") for part in parts]).logsumexp(0).sum() / max(count, 1)
    return torch.stack([part("sum") for part in parts]).mean() / max(count, 1)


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


def _own_keys(step: Step, columns: Sequence[Tensor], count: int) -> Tensor:
    """Each row's place in the first `count` columns of a pool."""
    places = step.places
    return places[:, None] + len(columns[0]) * torch.arange(count, device=places.device)


def _with_hardness(
    hardness: Hardness,
    step: Step,
    rows: Tensor,
    columns: Sequence[Tensor],
    reduction: Reduction,
    others: Tensor | None,
) -> Tensor:
    """As `_on_kernel`, whose logits cannot have a part without a gradient."""
    pool, scale = _pool(columns, others), _scale(step)
    own_keys = _own_keys(step, columns, len(columns) + (others is not None))
    strengths, own_strengths = scale.new_zeros(len(pool)), scale.new_zeros(own_keys.shape[1])
    strengths[: len(columns) * len(columns[0])] = hardness.in_batch
    own_strengths[1:] = hardness.own

    def cost(s: Tensor, numbers: Tensor, scale: Tensor) -> Tensor:
        keys, constant = own_keys[numbers], s.detach()
        own = constant.gather(1, keys) * own_strengths
        own[:, len(columns) :] = -math.inf
        logits = (constant * strengths).scatter_(1, keys, own).addcmul_(s, scale)
        return cross_entropy(logits, keys[:, 0], reduction="none")

    return similarity_loss(cost, rows, pool, scale, normalize=step.normalize, reduction=reduction)


def _among_documents(step: Step, columns: Sequence[Tensor]) -> Tensor:
    """Each positive against the documents of the other rows."""
    own_keys, scale = _own_keys(step, columns, len(columns)), _scale(step)

    def cost(s: Tensor, numbers: Tensor, scale: Tensor) -> Tensor:
        logits = s * scale
        # Their shares of the sum are 0, so autograd need not copy the rows to hide them as well.
        logits.detach().scatter_(1, own_keys[numbers], torch.finfo(s.dtype).min)
        return logits.logsumexp(1)

    pool = _pool(columns, None)
    sums = similarity_loss(
        cost, step.positives, pool, scale, normalize=step.normalize, reduction="none"
    )
    return sums - scale * (_points(step.queries, step) * _points(step.positives, step)).sum(1)


def _scale(step: Step) -> Tensor:
    scale = torch.as_tensor(step.scale, dtype=working_type(step.queries))
    return scale.to(step.queries.device, non_blocking=True)


def _points(rows: Tensor, step: Step) -> Tensor:
    """As the kernels take them: a zero row stays zero, and gets no gradient."""
    rows = rows.to(working_type(rows))
    if not step.normalize:
        return rows
    lengths = rows.norm(dim=1, keepdim=True)
    return rows / lengths.where(lengths != 0, math.inf)
