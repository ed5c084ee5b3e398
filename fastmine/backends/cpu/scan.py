"""Searches that read the references where they lie, once for each few thousand queries.

They keep no copy, so the references may be larger than memory. Their batch is not prepared: each
side has its own float type, its rows may be any distance apart, and zero rows have no extra axis.
"""

import torch
from torch import Tensor

from ..protocol import Batch, Progress, working_type
from .instruction_sets import kernels

# The other kernels copy the references, at up to 8 bytes a value. Among themselves, that lets rows
# halve their products, and a copy ranks all of a row faster.
MOST_COPIED = 2**26
# For this many queries, copying would take much of the time. Fewer are measured directly anyway.
FEW_QUERIES = range(17, 129)
NARROWEST = 32


def scans(batch: Batch, k: int | None) -> bool:
    """Whether a scan is the way to the k nearest, or with no k to the ranks of matches."""
    if batch.references.numel() > MOST_COPIED:
        return True
    if k is None:
        return False
    if batch.metric == "dot":  # no other kernel measures a product exactly
        return True
    refs, (count, width) = batch.refs, batch.rows.shape
    if refs is None or len(refs) < 256 * k or count >= FEW_QUERIES.stop:
        return False
    converted = refs.dtype != batch.rows.dtype or not refs.is_contiguous()
    return converted or (count in FEW_QUERIES and width >= NARROWEST)


def scan_nearest(batch: Batch, k: int, progress: Progress | None) -> tuple[Tensor, Tensor]:
    """What `nearest` gives."""
    found = batch.rows.new_empty(len(batch.rows), k, dtype=torch.float64)
    indices = torch.empty_like(found, dtype=torch.int64)
    if batch.beyond is not None:
        batch = batch._replace(beyond=batch.beyond.double())
    kernels("metric").scan_nearest(torch.get_num_threads(), batch, k, found, indices, progress)
    dtype = torch.promote_types(working_type(batch.rows), working_type(batch.references))
    return found.to(dtype), indices


def scan_match_ranks(batch: Batch, groups: Tensor | None, ref_groups: Tensor | None) -> Tensor:
    """What `match_ranks` gives."""
    sums = batch.rows.new_empty(len(batch.rows), 5, dtype=torch.float64)
    kernels("metric").scan_match_ranks(torch.get_num_threads(), batch, groups, ref_groups, sums)
    return sums
