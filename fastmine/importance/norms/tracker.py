"""Follows the samples' rows from a model's inputs through every torch function that it calls.

A tensor's mark says whose its entries are. Constants have none. A tensor that was not seen to come
from the inputs, but has a row for each sample, is guessed to have them in order.
"""

import enum
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..inputs import parts_of
from .calls import Call, Kind, is_in_place, tensors_in
from .propagation import marks_after
from .rows import IN_ORDER, Mark, Mixed, Rows, Whole, of_one_sample, read_numbers
from .trials import numbered

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_UNSEEN = Mixed("code out of sight, such as TorchScript or an extension")


class Trust(enum.IntEnum):
    """Which tensors with as many rows as there are samples are guessed to be theirs."""

    NONE = 0
    ALIKE = 1  # those whose rows are all the same, as after an expansion
    ANY = 2  # those that were not seen to be made
    MIXED = 3  # also those made by a function that could not be shown to keep rows apart


class Guess(NamedTuple):
    rows: Tensor
    needed: Trust


class Tracker:
    def __init__(self, inputs: Any, samples: int, trust: Trust) -> None:
        self.samples, self._trust = samples, trust
        self.guesses: list[Guess] = []
        self._hidden = self._pooled = False
        self._marks: dict[int, tuple[weakref.ref[Tensor], Mark]] = {}
        self._given = tensors_in(list(parts_of(inputs)))
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        for part in parts_of(inputs):
            if isinstance(part, Tensor):
                self.set(part, IN_ORDER)
            elif isinstance(part, list):
                for sample, row in enumerate(part):
                    for tensor in tensors_in(row):
                        self.set(tensor, of_one_sample(sample))

    def set(self, tensor: Tensor, mark: Mark) -> None:
        self._marks[id(tensor)] = weakref.ref(tensor), mark
        if type(mark) is Mixed or mark is Whole.STATISTIC:
            self._pooled |= tensor.requires_grad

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
        self.guesses.append(Guess(tensor.detach().movedim(axis, 0), needed))
        return Rows(axis)

    @property
    def trust_needed(self) -> Trust:
        return max((guess.needed for guess in self.guesses), default=Trust.NONE)

    @property
    def is_in_doubt(self) -> bool:
        # An expansion that is not for the samples has to be reduced before it can join them.
        return self.trust_needed >= (Trust.ALIKE if self._pooled else Trust.ANY)

    def saw_hidden_code(self, outputs: list[Tensor]) -> bool:
        return self._hidden or any(out.grad_fn and self._known(out) is None for out in outputs)

    def before(self, func: Any, args: tuple[Any, ...], kwargs: Any, tensors: list[Tensor]) -> Call:
        if tensors and is_in_place(func, kwargs):
            self._save_inputs_under(tensors[0])
        before = {id(tensor): (tensor.shape, self.get(tensor)) for tensor in tensors}
        return Call(func, args, kwargs, tensors, before, self.samples)

    def _save_inputs_under(self, tensor: Tensor) -> None:
        if saved := [given for given in self._given if _share_memory(given, tensor)]:
            self._overwritten += [(given, given.detach().clone()) for given in saved]
            self._given = [given for given in self._given if not _share_memory(given, tensor)]

    def restore_inputs(self) -> None:
        """Undoes what the model did to them in place, so that the pass can be made again."""
        for given, original in self._overwritten:
            given.detach().copy_(original)

    def after(self, call: Call, kind: Kind, output: Any) -> None:
        """Marks the tensors that a call made or changed."""
        if call.func == _SET_DATA:
            return self.set(call.args[0], call.mark(call.args[1]))
        outputs = tensors_in(call.args[0] if call.func is Tensor.__setitem__ else output)
        if not outputs:
            return
        for tensor, mark in zip(outputs, marks_after(call, kind, outputs), strict=True):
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
        if isinstance(earlier, Rows) or (base is None and isinstance(mark, (Rows, Mixed))):
            for reference, _ in list(self._marks.values()):
                if (other := reference()) is not None and _share_memory(other, tensor):
                    self.set(other, call.mixed())
        if base is None:
            return
        if isinstance(mark, Rows) and not isinstance(of_base, Mixed):
            numbers = torch.empty_strided(
                base.shape, base.stride(), dtype=torch.int32, device="cpu"
            )
            numbers.copy_(numbered(base.shape, of_base))
            offset = tensor.storage_offset() - base.storage_offset()
            part = numbers.as_strided(tensor.shape, tensor.stride(), offset)
            part.copy_(mark.numbers(tensor.shape))
            self.set(base, read_numbers(numbers, self.samples) or call.mixed())
        elif isinstance(of_base, (Rows, Mixed)) or not isinstance(mark, Whole):
            self.set(base, call.mixed())
        else:
            self.set(base, of_base if of_base is Whole.STATISTIC else mark)


def _share_memory(first: Tensor, second: Tensor) -> bool:
    try:
        return first.untyped_storage() is second.untyped_storage()
    except NotImplementedError:  # sparse, or inside `vmap`
        return False
