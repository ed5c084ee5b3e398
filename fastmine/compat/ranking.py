"""sentence-transformers' multiple-negatives ranking loss, which is InfoNCE, on the kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..arguments.batches import keyed_batch
from ..backends.protocol import SoftmaxRule
from ..extras import require
from ..ops.learnable import learnable
from ..ops.loss import fused_loss
from ..ops.objective import Objective
from .paths import Unfusable, parsed

util = require("sentence_transformers.util", "sentence-transformers")


def ranking_loss(options: Any, columns: Sequence[Tensor]) -> Tensor:
    """The columns are queries, their documents, and any negatives. `options` is either class."""
    similarity = options.similarity_fct
    if similarity is not util.cos_sim and similarity is not util.dot_score:
        name = getattr(similarity, "__name__", similarity)
        raise Unfusable(f"similarity_fct {name} has no kernel")
    if options.hardness_mode is not None and options.hardness_strength > 0:
        raise Unfusable(f"hardness_mode {options.hardness_mode} has no kernel")
    if len(columns) < 2 or columns[0].shape != columns[1].shape:
        raise Unfusable("there is not one document per query")
    rule = SoftmaxRule("pairs", parsed(learnable, "scale", options.scale, "scale"))
    both_ways, count = _is_symmetric(options), columns[0].shape[0]

    def total(rows: Tensor, keys: Sequence[Tensor], rule: SoftmaxRule, first: int = 0) -> Tensor:
        """Row i's positive is key `first + i`."""
        pool = keys[0] if len(keys) == 1 else torch.cat(tuple(keys))
        batch = keyed_batch(rows, pool, "dot", similarity is util.cos_sim)
        if first:
            batch = batch._replace(labels=torch.arange(first, first + count, device=rows.device))
        return fused_loss(batch, Objective(rule, "sum"))[0]

    if options.gather_across_devices:  # each rank scores its own rows against those of all
        first = util.get_rank() * count
        documents = [util.all_gather_with_grad(column) for column in columns[1:]]
        loss = total(columns[0], documents, rule, first)
        if both_ways:
            loss = loss + total(columns[1], [util.all_gather_with_grad(columns[0])], rule, first)
    else:
        loss = total(columns[0], columns[1:], rule._replace(both_ways=both_ways))
    return loss / max(count * (1 + both_ways), 1)


def _is_symmetric(options: Any) -> bool:
    others = [name for name in options.directions if name != "query_to_doc"]
    if others and (others != ["doc_to_query"] or options.partition_mode == "joint"):
        raise Unfusable(
            f"directions {', '.join(others)} with partition_mode {options.partition_mode} "
            "have no kernel"
        )
    return bool(others)
