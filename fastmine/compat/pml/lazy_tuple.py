"""A miner's result: the usual tuple of indices, made only when it is read."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import register_pytree_node

from .selections import Selection


def _plain(value: Any) -> Any:
    return value.selection.columns() if isinstance(value, MinedIndices) else value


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


class MinedIndices(_Unread):
    """(a, p, n) or (a1, p, a2, n). The fused losses take its rule, and never read it."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection

    def __len__(self) -> int:
        return self.selection.width

    def __radd__(self, other: tuple[Any, ...]) -> tuple[Any, ...]:
        return other + self.selection.columns()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self.selection.columns(),)

    __iter__ = _on_plain_tuple("__iter__")
    __getitem__ = _on_plain_tuple("__getitem__")
    __contains__ = _on_plain_tuple("__contains__")
    __add__ = _on_plain_tuple("__add__")
    __mul__ = __rmul__ = _on_plain_tuple("__mul__")
    __eq__ = _on_plain_tuple("__eq__")
    __ne__ = _on_plain_tuple("__ne__")
    __hash__ = _on_plain_tuple("__hash__")
    __repr__ = _on_plain_tuple("__repr__")
    count = _on_plain_tuple("count")
    index = _on_plain_tuple("index")


class MinedTuple(MinedIndices, tuple[Any, ...]):
    """The same as a true tuple, for all but torch.compile, which rejects the unread slots."""

    def __new__(cls, selection: Any) -> Any:
        if not isinstance(selection, Selection):  # type(x)(items), as in helpers that move tensors
            return tuple(selection)
        return tuple.__new__(cls, (_Unread(),) * selection.width)


register_pytree_node(MinedTuple, lambda mined: (list(mined), None), lambda items, _: tuple(items))
# A subclass can only be pickled as a call of `tuple`, which torch.load refuses by default.
torch.serialization.add_safe_globals([tuple])
