"""The softmax losses that call a back end with the keys or the classes as its anchors."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..backends.chunked.points import frames_of, lengths, points_of
from ..backends.chunked.stripes import add_rows
from ..backends.protocol import Batch, Count, LossSums, Request, SoftmaxRule, Sum, working_type

Kernel = Callable[[Batch, SoftmaxRule, Request], LossSums]


def composed_sums(kernel: Kernel, batch: Batch, rule: SoftmaxRule, request: Request) -> LossSums:
    if rule.form == "proxy":
        return _proxy_sums(kernel, batch, rule, request)
    if rule.both_ways and (rule.has_targets or rule.ignore_above < torch.inf):
        return _one_way_twice(kernel, batch, rule._replace(both_ways=False), request)
    return kernel(batch, rule, request)


def _one_way_twice(kernel: Kernel, batch: Batch, rule: SoftmaxRule, request: Request) -> LossSums:
    """CLIP's form where the queries' keys are not one run of columns with a softmax each."""
    targets, request = batch.labels, request._replace(mean_over=None)
    assert targets is not None
    across = kernel(batch, rule, request)
    turned = batch._replace(
        rows=batch.references[targets],
        refs=batch.rows,
        labels=torch.arange(len(targets), device=targets.device),
        ref_ids=if_repeated(query_ids(batch, rule)),
    )
    down = kernel(turned, rule, request._replace(ref_grad=request.grad))
    add_second_direction(across, down, len(targets))
    for own, other in (
        (across.costs, down.costs),
        (across.slopes, down.slopes),
        (across.grad, down.ref_grad),
    ):
        if own is not None and other is not None:
            own += other
    if across.ref_grad is not None and down.grad is not None:
        add_rows(across.ref_grad, targets, down.grad.to(across.ref_grad.dtype))
    return across._replace(grad_norms=None if across.grad is None else lengths(across.grad))


def add_second_direction(across: LossSums, down: LossSums, queries: int) -> None:
    """CLIP's second direction adds terms, but no pairs, to the statistics."""
    across.counts[: Count.LEFT_OUT].fill_(2 * queries)
    across.counts[Count.LEFT_OUT].zero_()
    across.sums[Sum.COST].add_(down.sums[Sum.COST])


def query_ids(batch: Batch, rule: SoftmaxRule, first_key: int = 0) -> Tensor | None:
    """For CLIP's second direction, in which a key's other queries are no negatives of it."""
    assert batch.labels is not None
    if batch.ref_ids is not None:
        return batch.ref_ids.long()[batch.labels.long()]
    return batch.labels.long() + first_key if rule.has_targets else None


def if_repeated(ids: Tensor | None) -> Tensor | None:
    """Without ids the CPU can use its kernel. A GPU would have to wait to see that none repeats."""
    return None if ids is None or (ids.is_cpu and len(ids.unique()) == len(ids)) else ids


def _proxy_sums(kernel: Kernel, batch: Batch, rule: SoftmaxRule, request: Request) -> LossSums:
    """Proxy Anchor. The costs are the proxies'; the scores and the spread are still the rows'."""
    proxies, labels = batch.references, batch.labels
    assert labels is not None
    dtype, classes = working_type(proxies), len(proxies)
    # The positives' costs are averaged over the classes that the batch has, the others over all.
    present = labels.new_zeros(classes).scatter_(0, labels, 1).sum().clamp(min=1)
    weight: Tensor | float = classes / (int(present) if present.is_cpu else present.to(dtype))
    every = torch.arange(classes, device=labels.device)
    turned = batch._replace(rows=proxies, refs=batch.rows, labels=every, ref_labels=labels)
    asked = request._replace(ref_grad=request.grad, mean_over=None)
    result = kernel(turned, rule._replace(positive_weight=weight), asked)  # type: ignore[arg-type]
    if len(labels):
        points = points_of(batch.rows, frames_of(batch.rows, None, True).own).centred
        result.sums[Sum.SPREAD].copy_((points - points.mean(0)).norm() / len(points) ** 0.5)
    return result._replace(
        grad=result.ref_grad,
        ref_grad=result.grad if request.ref_grad else None,
        grad_norms=None if result.ref_grad is None else lengths(result.ref_grad),
        hits=None if result.hits is None else result.hits.zero_(),
    )
