"""Retrieval: where each query's matches rank in a gallery."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..arguments.batches import Labels
from ..arguments.options import check_backend
from ..arguments.values import check_count, check_flag
from ..backends.protocol import Batch
from ..ops import search
from .arrays import Rows, checked_batch, for_many_calls
from .groups import checked_groups

NEIGHBOURS_AT_ONCE = 2**21
DEEPEST_SEARCH = 8192  # past this, ranking every row is faster than listing the nearest


def retrieval(
    queries: Rows,
    labels: Labels,
    gallery: Rows | None = None,
    gallery_labels: Labels | None = None,
    *,
    groups: Labels | None = None,
    gallery_groups: Labels | None = None,
    k: int | Iterable[int] = (1, 5, 10),
    normalize: bool = False,
    cosine: bool = False,
    with_map: bool = True,
    backend: str | None = None,
) -> dict[str, float]:
    """`recall_at_1` and so on for each k, `map_at_r`, `map`, `minp`, and the number of `queries`.

    Each query ranks the gallery, or without one the other queries, by Euclidean distance or by
    1 − cos. Ties go to the lowest index. `groups` are cameras: a row with the query's label and
    group is ignored. A query with no match is left out. `with_map=False` leaves out `map` and
    `minp`, which need the whole ranking, and is faster when classes are small.

    Give distractors a label that no query has. A row that is not finite is refused. The call holds
    a copy of the gallery, a second for half precision, and a block of distances.
    """
    check_flag("with_map", with_map)
    depths = [check_count("k", depth) for depth in (k if isinstance(k, Iterable) else [k])]
    check_backend(backend)
    batch = checked_batch(
        "queries", queries, labels, gallery, gallery_labels, normalize=normalize, cosine=cosine
    )
    cameras = checked_groups("queries", batch, groups, gallery_groups)
    assert batch.labels is not None
    if with_map or groups is not None or batch.labels.dim() == 2:
        sums = search.match_ranks(batch, *cameras or (None, None), backend)
    else:
        sums = _from_neighbours(for_many_calls(batch, backend), max(depths, default=1), backend)
    matches, first, within_r, overall, last = sums.unbind(1)
    if not (kept := matches > 0).any():
        where = "" if groups is None else " in another group"
        raise ValueError(f"no query has a match: another row with its label{where}")
    shares = {f"recall_at_{depth}": (first <= depth).double() for depth in depths}
    shares["map_at_r"] = within_r / matches
    if with_map:
        shares["map"] = overall / matches
        shares["minp"] = matches / last
    figures = {name: float(share[kept].mean()) for name, share in shares.items()}
    return figures | {"queries": int(kept.sum())}


def _from_neighbours(batch: Batch, least: int, backend: str | None) -> Tensor:
    """What `match_ranks` gives, from the first max(R, `least`) places alone, for class numbers.

    A first match beyond them counts as infinitely far, and the last sum is not filled in.
    """
    assert batch.labels is not None
    alone, labels = batch.refs is None, batch.labels.cpu()
    ref_labels = labels if batch.ref_labels is None else batch.ref_labels.cpu()
    ordered = ref_labels.sort().values
    ends = [torch.searchsorted(ordered, labels, right=right) for right in (False, True)]
    matches = ends[1] - ends[0] - int(alone)
    if max(int(matches.max()), least) > DEEPEST_SEARCH:
        return search.match_ranks(batch, None, None, backend)
    sums = torch.zeros(len(labels), 5, dtype=torch.float64)
    sums[:, 0] = matches
    # The deepest searches come first, so that one large class does not slow the others'.
    waiting = matches.argsort(descending=True, stable=True)[: matches.count_nonzero()]
    while len(waiting):
        depth = min(max(int(matches[waiting[0]]), least), len(ref_labels) - alone)
        rows, waiting = waiting.tensor_split([max(NEIGHBOURS_AT_ONCE // depth, 1)])
        hits = ref_labels.take(_neighbours(batch, rows, depth, backend)) == labels[rows, None]
        places = torch.arange(1, depth + 1, dtype=torch.float64)
        any_hit, first = hits.max(1)
        sums[rows, 1] = places[first].where(any_hit, torch.inf)
        hits &= places <= matches[rows, None]
        sums[rows, 2] = hits.cumsum(1, dtype=torch.float64).mul_(hits) @ (1 / places)
    return sums


def _neighbours(batch: Batch, rows: Tensor, depth: int, backend: str | None) -> Tensor:
    plain = batch._replace(labels=None, ref_labels=None)
    if len(rows) == len(batch.rows):  # searching a set in itself takes half the work
        return search.nearest(plain, depth, backend, None)[1].cpu()[rows]
    rows = rows.to(batch.rows.device)
    own = rows if batch.refs is None else None
    part = plain._replace(rows=batch.rows[rows], refs=batch.references, self_indices=own)
    return search.nearest(part, depth, backend, None)[1].cpu()
