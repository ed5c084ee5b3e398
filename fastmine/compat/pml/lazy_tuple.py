"""A miner's result: the usual tuple of indices, made only when it is read."""

from collections.abc import Callable
from typing import Any

import torch

from ...torch_private import compiler_is_at_work, register_as_tuple
from .selections import Selection


def _plain(value: Any) -> Any:
    return value.selection.columns() if isinstance(value, MinedTuple) else value


def _on_plain_tuple(name: str) -> Any:
    def method(self: Any, *arguments: Any) -> Any:
        return getattr(_plain(self), name)(*map(_plain, arguments))

    return method


class _Unread:
    """Fills a tuple's slots. torch.cat and its kin read those directly, and so end up here."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        keywords = {name: _plain(value) for name, value in (kwargs or {}).items()}
        return function(*map(_plain, args), **keywords)


# Distinct, or torch.compile would read the tuple at every step to see that they are still one.
_SLOTS = tuple(_Unread() for _ in range(4))


class MinedTuple(_Unread, tuple[Any, ...]):
    """(a, p, n) or (a1, p, a2, n). The fused losses take its rule, and never read it."""

    selection: Selection

    def __new__(cls, selection: Any) -> Any:
        if not isinstance(selection, Selection):  # type(x)(items), as in helpers that move tensors
            return tuple(selection)
        mined = tuple.__new__(cls, _SLOTS[: selection.width])
        mined.selection = selection
        return mined

    @torch.compiler.disable
    def __getitem__(self, key: Any) -> Any:
        if compiler_is_at_work():  # it is writing guards, which will check the slots
            return tuple.__getitem__(self, key)
        return self.selection.columns()[key]

    def __radd__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return other + self.selection.columns()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self.selection.columns(),)

    __iter__ = _on_plain_tuple("__iter__")
    __contains__ = _on_plain_tuple("__contains__")
    __add__ = _on_plain_tuple("__add__")
    __mul__ = __rmul__ = _on_plain_tuple("__mul__")
    __eq__ = _on_plain_tuple("__eq__")
    __ne__ = _on_plain_tuple("__ne__")
    __hash__ = _on_plain_tuple("__hash__")
    __repr__ = _on_plain_tuple("__repr__")
    count = _on_plain_tuple("count")
    index = _on_plain_tuple("index")


register_as_tuple(MinedTuple)
# A subclass can only be pickled as a call of `tuple`, which torch.load refuses by default.
torch.serialization.add_safe_globals([tuple])
