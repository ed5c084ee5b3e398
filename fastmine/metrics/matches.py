"""Retrieval: where each query's matches rank in a gallery."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..arguments.arrays import Rows, is_in_memory, is_mapped
from ..arguments.batches import Labels
from ..arguments.options import check_backend
from ..arguments.values import check_flag
from ..backends.protocol import Batch
from ..ops import search
from .arrays import checked_batch, checked_depths, for_many_calls
from .groups import checked_groups, count_matches, without_own_group

NEIGHBOURS_AT_ONCE = 2**21
# Past this share of the gallery, ranking the matches is faster than listing the nearest rows.
DEEPEST_SEARCH = 1 / 128
# With more matches a query, a scan is so much slower that any gallery but a map is better copied.
MOST_SCANNED_MATCHES = 64
# For more queries, copying a gallery that is in memory takes less time than it saves.
MOST_SCANNED_QUERIES = 128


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
    1 − cos. Ties go to the lowest index. `recall_at_k` is a hit rate: how often any match is among
    the first k. `groups` are cameras: a row with the query's label and group is ignored. A query
    with no match is left out. `with_map=False` leaves out `map` and `minp`, which need the whole
    ranking, and is faster. Give distractors a label that no query has.
    """
    check_flag("with_map", with_map)
    depths = checked_depths(k)
    check_backend(backend)
    batch = checked_batch(
        "queries", queries, labels, gallery, gallery_labels, normalize=normalize, cosine=cosine
    )
    cameras = checked_groups("queries", batch, groups, gallery_groups)
    assert batch.labels is not None
    ranks, searched = None, queries if gallery is None else gallery
    is_copy_faster = is_in_memory(searched) and len(queries) > MOST_SCANNED_QUERIES
    if not with_map and cameras is None and batch.labels.dim() == 1:
        least, may_scan = max(depths, default=1), gallery is not None or not is_copy_faster
        ranks = _from_neighbours(for_many_calls(batch, backend), least, may_scan, backend)
    if ranks is None:
        may_scan = is_mapped(searched) or (not is_copy_faster and _has_small_classes(batch))
        ranks = search.match_ranks(batch, cameras, with_map, may_scan, backend)
    if not (kept := ranks.matches > 0).any():
        where = "" if groups is None else " in another group"
        raise ValueError(f"no query has a match: another row with its label{where}")
    shares = {f"recall_at_{depth}": (ranks.first <= depth).double() for depth in depths}
    shares["map_at_r"] = ranks.precisions_within_r / ranks.matches
    if with_map:
        shares["map"] = ranks.precisions / ranks.matches
        shares["minp"] = ranks.matches / ranks.last
    figures = {name: float(share[kept].mean()) for name, share in shares.items()}
    return figures | {"queries": int(kept.sum())}


def _has_small_classes(batch: Batch) -> bool:
    assert batch.labels is not None
    if batch.labels.dim() != 1:
        return False
    matches = count_matches(batch, without_own_group(batch, None))
    return bool(matches.sum() <= MOST_SCANNED_MATCHES * len(matches))


def _from_neighbours(
    batch: Batch, least: int, may_scan: bool, backend: str | None
) -> search.MatchRanks | None:
    """The ranks that the first max(R, `least`) places show, or None if those are too many.

    A first match beyond them counts as infinitely far.
    """
    assert batch.labels is not None
    labels = batch.labels.cpu()
    ref_labels = labels if batch.ref_labels is None else batch.ref_labels.cpu()
    matches = count_matches(batch, without_own_group(batch, None))
    depths = matches[matches > 0].clamp(min=least)
    if not len(depths) or depths.sum() > DEEPEST_SEARCH * len(depths) * len(ref_labels):
        return None
    unknown = torch.full((len(labels),), torch.nan, dtype=torch.float64)
    ranks = search.MatchRanks(matches, unknown.clone(), unknown.clone(), unknown, unknown)
    # The deepest searches come first, so that one large class does not slow the others'.
    waiting = matches.argsort(descending=True, stable=True)[: len(depths)]
    while len(waiting):
        depth = min(max(int(matches[waiting[0]]), least), len(ref_labels) - (batch.refs is None))
        rows, waiting = waiting.tensor_split([max(NEIGHBOURS_AT_ONCE // depth, 1)])
        neighbours = _neighbours(batch, rows, depth, may_scan, backend)
        hits = ref_labels.take(neighbours) == labels[rows, None]
        places = torch.arange(1, depth + 1, dtype=torch.float64)
        any_hit, first = hits.max(1)
        ranks.first[rows] = places[first].where(any_hit, torch.inf)
        hits &= places <= matches[rows, None]
        found = hits.cumsum(1, dtype=torch.float64).mul_(hits)
        ranks.precisions_within_r[rows] = found @ (1 / places)
    return ranks


def _neighbours(
    batch: Batch, rows: Tensor, depth: int, may_scan: bool, backend: str | None
) -> Tensor:
    searched = batch._replace(labels=None, ref_labels=None)
    everyone = len(rows) == len(batch.rows)  # searching a set in itself takes half the work
    if not everyone:
        some = rows.to(batch.rows.device)
        own = some if batch.refs is None else None
        searched = searched._replace(rows=batch.rows[some], refs=batch.references, self_indices=own)
    _, indices = search.nearest(searched, depth, backend, None, "gallery", may_scan or not everyone)
    return indices.cpu()[rows] if everyone else indices.cpu()
