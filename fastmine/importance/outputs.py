"""Joins what a model returned for each chunk into what it would return for the batch."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .model_inputs import is_setting, take_rows
from .nested import Path, describe, leaves, leaves_with_paths, map_leaves, map_with_paths

_MISSING = object()
_DIFFERS = "differs between chunks"


class Run(NamedTuple):
    output: Any
    samples: int


class NotJoined(Tensor):
    """Stands for a part of the output that has no value for the batch. Using it is an error."""

    reason: str

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name == "reason":  # Python and torch ask objects about these
            raise AttributeError(name)
        raise ValueError(self.reason)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.reason}>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise ValueError(next(leaf for leaf in leaves((args, kwargs)) if type(leaf) is cls).reason)


class JoinedOutput:
    """Two runs of different lengths show which tensors have the samples on their first axis.

    Those are `joined`, with the shape (samples, rows of each, …). Anything else is `shared`, for as
    long as every chunk returns the same.
    """

    def __init__(self, count: int, group_size: int, first: Run, trial: Run) -> None:
        self.joined: dict[Path, Tensor] = {}
        self.shared: dict[Path, Any] = {}
        self._reasons: dict[Path, str] = {}
        self._with_graph: set[Path] = set()
        self._by_sample: set[Path] = set()  # those seen to be more than positions in a chunk
        self._layout, self._filled = map_leaves(lambda _: _MISSING, first.output), 0
        others = dict(leaves_with_paths(trial.output))
        for path, part in leaves_with_paths(first.output):
            other = others.get(path, _MISSING)
            if not (isinstance(part, Tensor) or is_setting(part)):
                self._reasons[path] = f"is of type {type(part).__name__}"
            elif not (isinstance(part, Tensor) and isinstance(other, Tensor)):
                self.shared[path] = part
                self._check_shared(path, other)
            elif part.shape == other.shape and not plainly_differ(other.detach(), part.detach()):
                self.shared[path] = part.detach().clone()
            elif rows := _rows_of_each(part, first.samples, other, trial.samples, group_size):
                # All the room is set aside at once, for the reason that `ops.joining.joined` gives.
                self.joined[path] = part.new_empty(count, rows, *part.shape[1:])
            elif part.shape == other.shape:
                self._reasons[path] = _DIFFERS
            else:
                self._reasons[path] = (
                    f"has shape {tuple(part.shape)} for {first.samples} rows and "
                    f"{tuple(other.shape)} for {trial.samples}"
                )

    def append(self, run: Run) -> None:
        found = dict(leaves_with_paths(run.output))
        for path, part in tensors_by_path(run.output).items():
            if not (path in self.joined or path in self.shared or path in self._reasons):
                raise ValueError(f"{describe('output', path)} is there for some chunks only")
            if part.requires_grad:
                self._with_graph.add(path)
        for path in list(self.shared):
            self._check_shared(path, found.get(path, _MISSING))
        for path, whole in list(self.joined.items()):
            place = whole[self._filled : self._filled + run.samples].flatten(0, 1)
            if reason := _mismatch(place, found.get(path)):
                self._reasons[path] = reason
                del self.joined[path]
            else:
                place.copy_(found[path].detach())
                if path not in self._by_sample and not _are_positions(place):
                    self._by_sample.add(path)
        is_first, self._filled = not self._filled, self._filled + run.samples
        for path in [] if is_first else self.joined.keys() - self._by_sample:
            if self._filled == len(whole := self.joined[path]) and whole.any():
                self._reasons[path] = "counts from 0 in each chunk (make such targets in loss_fn)"
                del self.joined[path]

    def of_rows(self, rows: Tensor) -> dict[Path, Tensor]:
        """The tensors that the model returned for these samples."""
        joined = {path: part.flatten(0, 1) for path, part in take_rows(self.joined, rows).items()}
        return joined | {path: part for path, part in self.shared.items() if torch.is_tensor(part)}

    def tensors(self) -> dict[Path, Tensor]:
        """Each tensor as a leaf, which requires a gradient if the model's own did."""
        parts = (self.joined | self.shared).items()
        return {
            path: part.detach().requires_grad_(path in self._with_graph)
            for path, part in parts
            if isinstance(part, Tensor)
        }

    def nested(self, tensors: dict[Path, Tensor]) -> Any:
        """The output as the model lays it out, around copies that may be changed in place."""

        def part(path: Path, _: Any) -> Any:
            if path in self._reasons:
                return _not_joined(path, self._reasons[path])
            if path in self.joined:
                return tensors[path].flatten(0, 1).clone()
            return tensors[path].clone() if path in tensors else self.shared[path]

        return map_with_paths(part, self._layout)

    def _check_shared(self, path: Path, part: Any) -> None:
        first = self.shared[path]
        if isinstance(first, Tensor):
            same = isinstance(part, Tensor) and identical(part.detach(), first)
        else:
            same = type(part) is type(first) and part == first
        if not same:
            self._reasons[path] = _DIFFERS
            del self.shared[path]


def tensors_by_path(output: Any) -> dict[Path, Tensor]:
    return {path: leaf for path, leaf in leaves_with_paths(output) if isinstance(leaf, Tensor)}


def identical(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return torch.equal(a, b) or torch.allclose(a, b, 0, 0, equal_nan=True)


def plainly_differ(a: Tensor, b: Tensor) -> bool:
    """Other shapes and kernels round otherwise, perhaps in bfloat16, but not by a tenth."""
    if a.shape != b.shape:
        return True
    dtype = torch.promote_types(a.dtype, torch.float32)
    return bool((a.to(dtype) - b.to(dtype)).norm() > 0.1 * b.to(dtype).norm())


def _rows_of_each(one: Tensor, samples: int, other: Tensor, others: int, group_size: int) -> int:
    """The rows that a sample has on the first axis, if no other axis follows the samples; or 0."""
    rest = one.shape[1:]
    for rows in (1, group_size):
        if one.shape == (rows * samples, *rest) and other.shape == (rows * others, *rest):
            return rows
    return 0


def _are_positions(part: Tensor) -> bool:
    if part.dim() != 1 or part.dtype is not torch.int64:
        return False
    return part.equal(torch.arange(len(part), device=part.device))


def _mismatch(place: Tensor, part: Any) -> str | None:
    if not isinstance(part, Tensor) or part.dtype != place.dtype:
        return "changes its type between chunks"
    if part.shape != place.shape:
        return f"has shape {tuple(part.shape)} in a chunk that should give {tuple(place.shape)}"
    return None


def _not_joined(path: Path, reason: str) -> NotJoined:
    stand_in = torch.empty(0).as_subclass(NotJoined)
    stand_in.reason = (
        f"{describe('output', path)} {reason}, so the chunks cannot be joined. The model must "
        "return a tensor with one row per sample, or group_size rows, on its first axis alone"
    )
    return stand_in
