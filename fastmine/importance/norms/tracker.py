"""Follows the samples' rows from a model's inputs through every torch function that it calls.

A tensor's mark says whose its entries are. Constants have none. A tensor that was not seen to come
from the inputs, but has a row for each sample, is guessed to have them in order.
"""

import enum
import weakref
from typing import Any

import torch
from torch import Tensor

from ..inputs import parts_of
from .calls import LOOKUPS, Kind, tensors_in
from .rows import IN_ORDER, Mixed, Rows, of_one_sample, read_numbers
from .trials import Call, Mark, Whole, after_any_function, after_moving, numbered, reshaped

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_UNSEEN = Mixed("code out of sight, such as TorchScript or an extension")


class Trust(enum.IntEnum):
    """Which tensors with as many rows as there are samples are guessed to be theirs."""

    NONE = 0
    EXPANDED = 1  # those that were expanded to that many
    ANY = 2


class Tracker:
    def __init__(self, inputs: Any, samples: int, trust: Trust) -> None:
        self.samples, self._trust = samples, trust
        self.guesses: list[Tensor] = []
        self._hidden = self._bold = self._pooled = False
        self._marks: dict[int, tuple[weakref.ref[Tensor], Mark]] = {}
        for part in parts_of(inputs):
            if isinstance(part, Tensor):
                self.set(part, IN_ORDER)
            elif isinstance(part, list):
                for sample, row in enumerate(part):
                    for tensor in tensors_in(row):
                        self.set(tensor, of_one_sample(sample))

    def set(self, tensor: Tensor, mark: Mark) -> None:
        self._marks[id(tensor)] = weakref.ref(tensor), mark

    def get(self, tensor: Tensor) -> Mark:
        mark = self._known(tensor)
        if mark is not None or not tensor.requires_grad:
            return mark
        if tensor.grad_fn is None:
            return Whole.SHARED
        self._hidden = True
        mark = self.guess(tensor, Trust.ANY) or _UNSEEN
        self.set(tensor, mark)
        return mark

    def _known(self, tensor: Tensor) -> Mark:
        known = self._marks.get(id(tensor))
        return known[1] if known is not None and known[0]() is tensor else None

    def guess(self, tensor: Tensor, needed: Trust, axis: int = 0) -> Rows | None:
        if self._trust < needed or tensor.shape[axis : axis + 1] != (self.samples,):
            return None
        self.guesses.append(tensor.detach().movedim(axis, 0))
        self._bold |= needed is Trust.ANY
        return Rows(axis)

    @property
    def is_in_doubt(self) -> bool:
        # An expansion that is not for the samples has to be reduced before it can join them.
        return self._bold or (self._pooled and bool(self.guesses))

    def saw_hidden_code(self, outputs: list[Tensor]) -> bool:
        return self._hidden or any(out.grad_fn and self._known(out) is None for out in outputs)

    def before(self, func: Any, args: tuple[Any, ...], kwargs: Any, tensors: list[Tensor]) -> Call:
        before = {id(tensor): (tensor.shape, self.get(tensor)) for tensor in tensors}
        return Call(func, args, kwargs, tensors, before, self.samples)

    def after(self, call: Call, kind: Kind, output: Any) -> None:
        """Marks the tensors that a call made or changed."""
        if call.func == _SET_DATA:
            return self.set(call.args[0], call.before[id(call.args[1])][1])
        outputs = tensors_in(call.args[0] if call.func is Tensor.__setitem__ else output)
        if not outputs:
            return
        for tensor, mark in zip(outputs, _follow(call, kind, outputs), strict=True):
            if type(mark) is not Rows:
                self._pooled |= mark is Whole.STATISTIC or type(mark) is Mixed
                if mark is Whole.SHARED and not tensor.requires_grad:
                    mark = None
                elif mark is Whole.STATISTIC and not tensor.is_floating_point():
                    mark = None  # such as the greatest length
            shape, earlier = call.before.get(id(tensor), (None, mark))
            if earlier != mark and shape == tensor.shape:
                self._overwrite(tensor, earlier, mark, call)
            self.set(tensor, mark)

    def _overwrite(self, tensor: Tensor, earlier: Mark, mark: Mark, call: Call) -> None:
        """A change in place also reaches the tensors that share the memory."""
        base = tensor._base
        of_base = None if base is None else self._known(base)
        if isinstance(earlier, Rows):
            memory = tensor.untyped_storage()
            for reference, _ in list(self._marks.values()):
                other = reference()
                dense = other is not None and other.layout is torch.strided
                if other is not None and dense and other.untyped_storage() is memory:
                    self.set(other, call.mixed())
        if base is None:
            return
        if isinstance(mark, Rows) and not isinstance(of_base, Mixed):
            numbers = torch.empty_strided(base.shape, base.stride(), dtype=torch.int32)
            numbers.copy_(numbered(base.shape, of_base))
            offset = tensor.storage_offset() - base.storage_offset()
            part = numbers.as_strided(tensor.shape, tensor.stride(), offset)
            part.copy_(mark.numbers(tensor.shape))
            self.set(base, read_numbers(numbers, self.samples) or call.mixed())
        elif isinstance(of_base, (Rows, Mixed)) or not isinstance(mark, Whole):
            self.set(base, call.mixed())
        else:
            self.set(base, of_base if of_base is Whole.STATISTIC else mark)


def _follow(call: Call, kind: Kind, outputs: list[Tensor]) -> list[Mark]:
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
    marks = [call.before[id(source)][1] for source in sources]
    rows = [mark for mark in marks if type(mark) is Rows]
    for source, mark in zip(sources, marks, strict=True):
        # A mask that depends on other samples moves nothing of theirs.
        if type(mark) is Mixed and source.numel() and not (rows and source.dtype is torch.bool):
            return [mark] * count
        if mark is Whole.STATISTIC and _differs_by_row(source, call):
            return [call.mixed()] * count
    if not rows:
        if call.func in LOOKUPS and kind is Kind.MOVE and len(call.before) > 1:
            return _follow(call, Kind.OTHER, outputs)  # the samples may be the indices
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
