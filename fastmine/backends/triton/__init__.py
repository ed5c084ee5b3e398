"""The Triton back end: every primitive but the softmax rules, on a GPU or in the interpreter."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..protocol import (
    Batch,
    LossSums,
    PairRule,
    Pick,
    Progress,
    Request,
    Rule,
    TripletRule,
    unknown_rule,
    working_type,
)
from . import launch, listed, matrix, pairs, search, triplets
from .availability import refusal as refusal
from .costs import pair_numbers
from .importance import classifier_scores as classifier_scores
from .importance import outer_product_norms as outer_product_norms
from .keys import distances_of
from .launch import Kernel, in_steps, on_device
from .points import NO_KEY, POISON, Points, index_mask, is_lean, prepared, scaled_on_host
from .sums import add_up

CHECKS_VALUES = False
STEP_WORK = 2**39  # a search's multiply-adds between one report of progress and the next


def hinge_sums(batch: Batch, rule: Rule, request: Request) -> LossSums:
    result, keys = LossSums.allocate(batch, request, divides=True), None
    if isinstance(rule, TripletRule) and rule.mining == "extremes" and batch.listed is None:
        keys = result.counts.new_empty(2, batch.rows.shape[0])
    with on_device(batch.rows):
        points = prepared(batch, result.grad, result.ref_grad, result.costs, keys)
        loss, programs, arguments = _loss_launch(points, batch, rule, request, keys)
        is_pair_rule = isinstance(rule, PairRule)
        add_up(loss, programs, points, result, request, is_pair_rule, *arguments)
    return result


def _loss_launch(
    points: Points, batch: Batch, rule: Rule, request: Request, keys: Tensor | None
) -> tuple[Kernel, int, tuple[object, ...]]:
    """The kernel that adds up a rule's costs, its number of programs, and its own arguments."""
    count, alone, items = batch.rows.shape[0], batch.refs is None, batch.listed
    ref_count = count if batch.refs is None else batch.refs.shape[0]
    match rule:
        case TripletRule(mining="extremes" | "semihard" | "band") if (
            keys is not None or items is not None
        ):
            if keys is not None:
                picked = rule.positive, rule.negative
                search.find_picks(points, keys, slice(0, count), ref_count, *picked)
                items = keys
            assert items is not None
            loss, total = listed.listed_triplets, items.shape[1]
            cost = rule.margin, int(rule.soft), rule.swap, keys is not None
            return loss, _programs(loss, total), (items, total, *cost)
        case PairRule() if items is None:
            widest = pairs.WIDEST if 80 <= launch.architecture() < 120 else pairs.WIDE
            loss = widest if _fits_wide(points, request) else pairs.NARROW
            programs = _programs(loss, count, ref_count)
            return loss, programs, (*pair_numbers(rule), alone, request.ref_grad)
        case PairRule() if items is not None:
            loss, total = listed.listed_pairs, items.shape[1]
            return loss, _programs(loss, total), (items, total, *pair_numbers(rule))
        case TripletRule(mining="semihard" | "band"):
            picks = rule.mining == "semihard"
            wide = picks or (not rule.swap and _fits_wide(points, request))
            loss = triplets.WIDE if wide else triplets.NARROW
            programs = _programs(loss, count)
            table = triplets.new_table(points, programs * loss.tile["ROWS"], ref_count, picks)
            numbers = rule.margin, int(rule.soft), rule.low, rule.high
            return loss, programs, (*table, *numbers, rule.swap, alone or request.ref_grad)
    raise unknown_rule(rule)


def _fits_wide(points: Points, request: Request) -> bool:
    """Whether the wide tiles have registers enough. Each of these options takes some."""
    options = request.ref_grad, request.per_anchor, torch.are_deterministic_algorithms_enabled()
    return is_lean(points) and not any(options)


def _programs(loss: Kernel, rows: int, columns: int | None = None) -> int:
    """A loss's programs take its blocks or tiles in turn, so that their sums take fixed room."""
    tiles = loss.blocks(rows) * (1 if columns is None else loss.blocks(columns, "COLUMNS"))
    return max(min(tiles, launch.PROGRAMS), 1)


def _search_step(batch: Batch) -> int:
    return max(STEP_WORK // batch.references.numel(), 1024)


def extremes(batch: Batch, positive: Pick, negative: Pick, progress: Progress | None) -> Tensor:
    with on_device(batch.rows):
        keys = batch.rows.new_empty((2, len(batch.rows)), dtype=torch.int64)
        points = prepared(batch, keys=keys)
        for rows in in_steps(batch.rows, _search_step(batch), progress):
            search.find_picks(points, keys, rows, len(batch.references), positive, negative)
        mask = index_mask(len(batch.references))
        finite = points.summaries[:, POISON.value].sum() == 0
        return torch.where(finite & (keys != NO_KEY.value), keys & mask, -1)


def list_triplets(
    batch: Batch, rule: TripletRule, allocate: Callable[[int], Tensor], progress: Progress | None
) -> Tensor:
    if rule.mining not in ("semihard", "band"):
        raise unknown_rule(rule)
    with on_device(batch.rows):
        points, done = prepared(batch), 0
        counted = matrix.mined_triplets(points, batch, rule, None)
        listing = allocate(int(sum(mined.count_nonzero() for _, _, mined in counted)))
        for a, p, mined in matrix.mined_triplets(points, batch, rule, progress):
            pair, n = mined.nonzero(as_tuple=True)
            listing[:, done : done + len(n)] = torch.stack([a[pair], p[pair], n])
            done += len(n)
        return listing


def nearest(batch: Batch, k: int, progress: Progress | None) -> tuple[Tensor, Tensor]:
    root, ref_count = batch.metric == "euclidean", len(batch.references)
    batch = batch._replace(metric="squared") if root else batch
    few, dtype = k <= search.MOST_NEIGHBOURS.value, working_type(batch.rows)
    step = _search_step(batch) if few else matrix.stripe_height(ref_count)
    with on_device(batch.rows):
        points, keys = prepared(batch), batch.rows.new_empty(len(batch.rows), k, dtype=torch.int64)
        scale, mask = scaled_on_host(points, batch), index_mask(ref_count)
        beyond = None if batch.beyond is None else _scaled_bounds(batch.beyond, scale, root)
        for rows in in_steps(keys, step, progress):
            if few:
                found = search.find_neighbours(points, rows, ref_count, k, beyond)
            else:
                found = keys.new_empty((rows.stop - rows.start, ref_count))
                matrix.fill_matrix(points, rows.start, found)
                if beyond is not None:
                    too_near = distances_of(found, mask, dtype) <= beyond[rows, None]
                    found.masked_fill_(too_near, NO_KEY.value)
            keys[rows] = found.topk(k, largest=False).values
        missing = keys > search.LAST_FOUND
        d = (distances_of(keys, mask, dtype) / scale).masked_fill_(missing, torch.inf)
        return (d.sqrt_() if root else d).to(dtype), (keys & mask).masked_fill_(missing, -1)


def _scaled_bounds(beyond: Tensor, scale: Tensor, root: bool) -> Tensor:
    """`beyond` in the kernels' units, which are squares even if the caller takes their `root`."""
    bounds = beyond.double()
    if root:  # the margin keeps a root that passes from being rounded down to its bound
        bounds = bounds * bounds.abs() * (1 + 4 * torch.finfo(beyond.dtype).eps)
    scaled = (bounds * scale).to(beyond.dtype)
    # A negative bound admits a distance of 0, even if the bound has underflowed.
    return scaled.masked_fill_((beyond < 0) & (scaled == 0), -torch.finfo(beyond.dtype).tiny)


def match_ranks(
    batch: Batch, groups: Tensor | None, ref_groups: Tensor | None, whole: bool = True
) -> Tensor:
    with on_device(batch.rows):
        points, ref_count = prepared(batch), len(batch.references)
        sums = batch.rows.new_empty((len(batch.rows), 5), dtype=torch.float64)
        for rows in in_steps(sums, matrix.stripe_height(ref_count), None):
            ignored = (
                None if groups is None or ref_groups is None else groups[rows, None].eq(ref_groups)
            )
            sums[rows] = matrix.ranked_matches(points, rows, ref_count, ignored)
        return sums


def distances(batch: Batch) -> Tensor:
    shape = len(batch.rows), len(batch.references)
    with on_device(batch.rows):
        result = batch.rows.new_empty(shape, dtype=working_type(batch.rows))
        return matrix.fill_matrix(prepared(batch), 0, result)


def distances_gradient(
    batch: Batch, distances: Tensor, weights: Tensor, ref_grad: bool
) -> tuple[Tensor, Tensor | None]:
    request = Request(grad=True, ref_grad=ref_grad)
    result = LossSums.allocate(batch, request)
    loss, both = matrix.weighted_distances, batch.refs is None or ref_grad
    with on_device(batch.rows):
        points = prepared(batch, result.grad, result.ref_grad)
        add_up(loss, _programs(loss, *weights.shape), points, result, request, False, weights, both)
    assert result.grad is not None
    return result.grad, result.ref_grad
