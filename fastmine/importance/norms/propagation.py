"""The marks of a call's results, from those of its arguments."""

import torch
from torch import Tensor

from .calls import LOOKUPS, Call, Kind, tensors_in
from .rows import Mark, Mixed, Rows, Whole
from .trials import after_any_function, after_moving, reshaped


def marks_after(call: Call, kind: Kind, outputs: list[Tensor]) -> list[Mark]:
    count = len(outputs)
    first = call.before.get(id(call.args[0]), (None, None))[1] if call.args else None
    if kind is Kind.UNARY:
        return [first] * count
    # A kernel of the model's own may fill such a tensor unseen, inside an autograd Function.
    if kind is Kind.LIKE and type(first) is Rows and torch.is_grad_enabled():
        return [first]
    if kind is Kind.CONSTANT or kind is Kind.LIKE:
        return [None] * count
    sources = _sources(call, kind)
    marks = [call.mark(source) for source in sources]
    rows = [mark for mark in marks if type(mark) is Rows]
    for source, mark in zip(sources, marks, strict=True):
        # A mask that depends on other samples moves nothing of theirs.
        if type(mark) is Mixed and source.numel() and not (rows and source.dtype is torch.bool):
            return [mark] * count
        if mark is Whole.STATISTIC and _differs_by_row(source, call):
            return [call.mixed()] * count
    if not rows:
        if call.func in LOOKUPS and kind is Kind.MOVE and len(call.before) > 1:
            return marks_after(call, Kind.OTHER, outputs)  # the samples may be the indices
        return [Whole.STATISTIC if Whole.STATISTIC in marks else Whole.SHARED] * count
    if kind is Kind.MOVE:
        if call.func is Tensor.__setitem__ and len(rows) == 1 and first is rows[0]:
            return [first]
        return after_moving(call, sources, count)
    if any(mark.axis is None for mark in rows):
        return [rows[0] if len(set(rows)) == 1 else call.mixed()] * count
    if kind is Kind.RESHAPE:
        return [_reshape(call, rows[0], outputs[0].shape)]
    if kind is Kind.OTHER:
        return after_any_function(call, count)
    found = broadcast_rows(call, axes := outputs[0].dim())
    if found is None or (kind is Kind.ATTENTION and (found.axis or 0) >= axes - 2):
        return [call.mixed()]
    return [found]


def _sources(call: Call, kind: Kind) -> list[Tensor]:
    """The arguments whose entries go into the result."""
    if call.func is Tensor.__setitem__:
        return tensors_in(call.args[::2])
    if kind is Kind.MOVE or kind is Kind.RESHAPE:
        return tensors_in(call.args[0])
    return call.tensors


def _differs_by_row(statistic: Tensor, call: Call) -> bool:
    """Whether it has an entry for each of the rows that it meets, as weighted sums of them do."""
    for shape, mark in call.before.values():
        if type(mark) is Rows and mark.axis is not None:
            axis = mark.axis - len(shape)
            if -axis <= statistic.dim() and statistic.shape[axis] > 1 and statistic.stride(axis):
                return True
    return False


def _reshape(call: Call, rows: Rows, shape: torch.Size) -> Mark:
    before = call.before[id(call.args[0])][0]
    end = (rows.axis or 0) + 1
    return rows if before[:end] == shape[:end] else reshaped(call, shape)


def broadcast_rows(call: Call, axes: int) -> Rows | None:
    """The rows of the arguments once they are broadcast to so many axes, if they are all alike."""
    found = {
        mark if mark.axis is None else Rows(mark.axis + axes - len(shape), mark.owners)
        for shape, mark in call.before.values()
        if type(mark) is Rows
    }
    return found.pop() if len(found) == 1 else None
