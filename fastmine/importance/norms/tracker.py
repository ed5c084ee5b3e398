"""Follows the samples from a model's inputs through every ATen operator that it runs.

Each tensor has a mark: its entries' owners, or that it is a mixture, shared or a constant. At this
level torch has already reduced its many functions, and TorchScript, to a few hundred operators.
"""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...torch_private import TorchDispatchMode, written_arguments
from ..model_inputs import parts_of
from ..nested import leaves
from ..outputs import identical
from .owners import NOBODY, SHARED, Mark, Mixed, Rows, SeveralOwners, read_from_memory, same
from .propagation import Call, join_everything, marks_after, rule_of, tensors_in

_UNSEEN = Mixed("code outside torch's operators, such as an extension's own kernel")


class Tracker(TorchDispatchMode):
    def __init__(self, inputs: Any, samples: int) -> None:
        super().__init__()
        self.samples = samples
        self._arrays = [part for part in parts_of(inputs) if isinstance(part, np.ndarray)]
        # Once samples' values have left torch, whatever comes back may be any sample's.
        self._outside = Mixed("NumPy") if self._arrays else None
        self._floats_are_outside = False
        self._lent: dict[int, tuple[Tensor, Tensor]] = {}  # a tensor, and a copy of its values
        self._marks: dict[int, tuple[weakref.ref[Tensor], Mark]] = {}
        for part in parts_of(inputs):
            if isinstance(part, Tensor):
                self.set(part, Rows(0).as_owners(part.dim(), samples))
            elif isinstance(part, list):
                for sample, row in enumerate(part):
                    for tensor in tensors_in(leaves(row)):
                        self.set(tensor, np.full([1] * tensor.dim(), sample, np.int32))

    def set(self, tensor: Tensor, mark: Mark) -> None:
        if isinstance(mark, np.ndarray):
            unowned = not tensor.numel() or (mark.size == 1 and mark.item() == NOBODY)
            mark = SHARED if unowned else mark
        self._marks[id(tensor)] = weakref.ref(tensor), mark

    def get(self, tensor: Tensor) -> Mark:
        reference, mark = self._marks.get(id(tensor), (None, None))
        if reference is None or reference() is not tensor:
            self.set(tensor, mark := None)  # so that a write through a view of it is noticed
        if mark is None and tensor.requires_grad:
            return SHARED if tensor.is_leaf else _UNSEEN
        return mark

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        tensors = tensors_in((*args, *kwargs.values()))
        if self._lent:
            self.suspended(self._notice_writes, Call(func, args, kwargs, tensors, {}))
        return Call(func, args, kwargs, tensors, {id(t): self.get(t) for t in tensors})

    def note_read(self, tensor: Tensor, reader: str) -> None:
        """Python or NumPy has been given this tensor's values."""
        mark, floats = self.get(tensor), tensor.is_floating_point()
        # One integer for the whole batch, such as its longest length, is no sample's row.
        if isinstance(mark, np.ndarray) or (isinstance(mark, Mixed) and (floats or tensor.dim())):
            self._outside = Mixed(reader)
            self._floats_are_outside |= floats

    def note_lent(self, tensor: Tensor) -> None:
        """Code outside torch has been given this tensor's memory, and may write to it."""
        if isinstance(self.get(tensor), np.ndarray):
            self._lent[id(tensor)] = tensor, self.suspended(lambda: tensor.detach().clone())

    def _notice_writes(self, call: Call) -> None:
        for key, (tensor, copy) in list(self._lent.items()):
            if any(_share_memory(tensor, t) for t in call.tensors) and not identical(tensor, copy):
                del self._lent[key]
                self.set(tensor, _UNSEEN)
                self._update_aliases(tensor, _UNSEEN, call)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # torch has then not taken composite operators apart
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        written = tensors_in(written_arguments(func, args, kwargs))
        call = self.call(func, args, kwargs)
        if written and torch.Tag.inplace_view in func.tags:  # the rule needs the earlier shape
            self.set(earlier := args[0].detach(), call.mark(args[0]))
            call, written = self.call(func, (earlier, *args[1:]), kwargs), []
        elif written and kwargs:  # `out=` is not read
            read = {name: value for name, value in kwargs.items() if not isinstance(value, Tensor)}
            call = self.call(func, args, read)
        result = func(*args, **kwargs)
        outputs = tensors_in(result if isinstance(result, tuple) else [result])
        marks = marks_after(call, outputs, rule_of(func)) if outputs else []
        if func is torch.ops.aten.lift_fresh.default and self._outside:
            marks = (
                [self._from_outside(result)] if result.dim() or self._floats_are_outside else marks
            )
        elif self._floats_are_outside and any(type(arg) is float for arg in args):
            # A number that all the rows meet moves none of them, but one for a single row may.
            marks = [self._outside if _is_constant_or_one_row(mark) else mark for mark in marks]
        found = {id(tensor): mark for tensor, mark in zip(outputs, marks, strict=True)}
        for tensor in written:
            if id(tensor) not in found:
                (found[id(tensor)],) = marks_after(call, [tensor], join_everything)
            if not same(found[id(tensor)], call.mark(tensor)):
                self._update_aliases(tensor, found[id(tensor)], call)
        for tensor in (*outputs, *written):
            self.set(tensor, found[id(tensor)])
        for lent, copy in self._lent.values():
            if any(_share_memory(lent, tensor) for tensor in written):
                copy.copy_(lent.detach())
        return result

    def _from_outside(self, tensor: Tensor) -> Mark:
        """A tensor made from an array or list may hold any sample's rows, unless it is an input."""
        layout = (
            tensor.data_ptr(),
            tensor.shape,
            tuple(n * tensor.itemsize for n in tensor.stride()),
        )
        if any(layout == (array.ctypes.data, array.shape, array.strides) for array in self._arrays):
            return Rows(0).as_owners(tensor.dim(), self.samples)
        return self._outside

    def _update_aliases(self, tensor: Tensor, mark: Mark, call: Call) -> None:
        """A write also reaches the other tensors that view the same memory."""
        for key, (reference, earlier) in list(self._marks.items()):
            if (alias := reference()) is None:
                del self._marks[key]
            elif alias is tensor or isinstance(earlier, Mixed) or not _share_memory(alias, tensor):
                continue
            elif isinstance(mark, np.ndarray):
                nobody = np.full([1] * alias.dim(), NOBODY, np.int32)
                before = earlier if isinstance(earlier, np.ndarray) else nobody
                try:
                    self.set(alias, read_from_memory(alias, [(alias, before), (tensor, mark)]))
                except SeveralOwners:
                    self.set(alias, call.mixed())
            elif isinstance(mark, Mixed) or earlier is None:
                self.set(alias, mark)


def _is_constant_or_one_row(mark: Mark) -> bool:
    return mark is None or (isinstance(mark, np.ndarray) and mark.size == 1)


def _share_memory(first: Tensor, second: Tensor) -> bool:
    if not (first.numel() and second.numel()):
        return False
    try:
        return first.untyped_storage() is second.untyped_storage()
    except NotImplementedError:  # sparse tensors, and those inside `vmap`, have no storage
        return False
