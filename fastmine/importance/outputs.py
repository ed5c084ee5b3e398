"""Joins what a model returned for each chunk into what it would return for the batch."""

from typing import Any, NoReturn

from torch import Tensor, nn

from .model_inputs import is_setting
from .nested import Path, describe, leaves, leaves_with_paths, map_with_paths


class NotJoined:
    """Stands for a part of the output that has no value for the batch. Using it is an error."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(self.reason)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "reason":  # Python and torch ask objects about these
            raise AttributeError(name)
        self.refuse()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        next(leaf for leaf in leaves((args, kwargs)) if type(leaf) is cls).refuse()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = refuse
    __matmul__ = __neg__ = __pow__ = __getitem__ = __bool__ = __float__ = refuse


def tensors_by_path(output: Any) -> dict[Path, Tensor]:
    return {path: leaf for path, leaf in leaves_with_paths(output) if isinstance(leaf, Tensor)}


class JoinedOutput:
    """Tensors are concatenated along their first axis. What all the chunks share is kept."""

    def __init__(self, count: int) -> None:
        self._count, self._filled = count, 0
        self._parts: dict[Path, Any] = {}
        self._with_graph: set[Path] = set()

    def append(self, output: Any, size: int) -> None:
        if not self._filled:
            # All the room is set aside at once, for the reason that `ops.joining.joined` gives.
            self._layout = map_with_paths(self._room_for, output)
            self._parts = dict(leaves_with_paths(self._layout))
        found = dict(leaves_with_paths(output))
        for path, whole in self._parts.items():
            part = found.get(path)
            if isinstance(whole, NotJoined):
                continue
            if reason := _mismatch(whole, part, size):
                self._parts[path] = _not_joined(path, reason)
            elif isinstance(part, Tensor):
                whole[self._filled : self._filled + size] = part.detach()
                if part.requires_grad:
                    self._with_graph.add(path)
        self._filled += size

    def _room_for(self, path: Path, leaf: Any) -> Any:
        if isinstance(leaf, nn.Parameter):
            return _not_joined(path, "is a parameter")
        if isinstance(leaf, Tensor):
            return leaf.new_empty(self._count, *leaf.shape[1:])
        return leaf if is_setting(leaf) else _not_joined(path, f"is of type {type(leaf).__name__}")

    def differentiable(self) -> dict[Path, Tensor]:
        """The joined tensors that had a graph, without it."""
        tensors = ((path, part) for path, part in self._parts.items() if isinstance(part, Tensor))
        return {path: tensor for path, tensor in tensors if path in self._with_graph}

    def nested(self, replaced: dict[Path, Tensor]) -> Any:
        """The output as the model lays it out, with some of its tensors replaced."""
        whole = map_with_paths(lambda path, _: replaced.get(path, self._parts[path]), self._layout)
        return whole.refuse() if isinstance(whole, NotJoined) else whole


def _mismatch(whole: Any, part: Any, size: int) -> str | None:
    if not isinstance(whole, Tensor):
        return None if type(part) is type(whole) and part == whole else "differs between chunks"
    if not isinstance(part, Tensor) or part.dtype != whole.dtype:
        return "changes its type between chunks"
    if part.shape[:1] != (size,):
        return f"has shape {tuple(part.shape)} for {size} rows"
    if part.shape[1:] != whole.shape[1:]:
        return f"has rows of shape {tuple(whole.shape[1:])}, and then {tuple(part.shape[1:])}"
    return None


def _not_joined(path: Path, reason: str) -> NotJoined:
    return NotJoined(
        f"{describe('output', path)} {reason}, so the chunks cannot be joined. The model must "
        "return it as a tensor with one row per sample on its first axis"
    )
