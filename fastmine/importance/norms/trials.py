"""Finds out by experiment what a function does to the samples' rows.

A function that only moves entries is run on the samples' numbers. Any other is run on five random
rows and on three of them: it keeps rows apart if each gives the same result in either company.
A finding holds for all calls with arguments of those shapes, and is remembered.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .calls import Call, replaced, tensors_in
from .rows import Mark, Rows, Whole, read_numbers

_MOST_FINDINGS, _MOST_BYTES = 1024, 2**17
_ROWS, _FEWER, _SHUFFLED = 5, [4, 0, 0], [1, 4, 3, 0, 2]


_findings: dict[Any, list[Mark]] = {}


def after_moving(call: Call, sources: list[Tensor], outputs: int) -> list[Mark]:
    """The marks of the outputs, which consist of entries of `sources`."""
    if len(call.before) > len({id(source) for source in sources}):  # the indices' values matter
        return _tried(_move, call, outputs)
    return _remembered(_move, call, outputs)


def after_any_function(call: Call, outputs: int) -> list[Mark]:
    home = getattr(call.func, "__module__", None) or ""
    if home.startswith("torch._ops.") and home != "torch._ops.aten":
        return [None] * outputs  # an extension may not survive made-up rows, so it goes unseen
    return _remembered(_compare_companies, call, outputs)


def numbered(shape: torch.Size, mark: Mark) -> Tensor:
    if isinstance(mark, Rows):
        return mark.numbers(shape)
    return torch.zeros((), dtype=torch.int32, device="cpu").expand(shape)


def _remembered(trial: Callable[[Call], list[Mark]], call: Call, outputs: int) -> list[Mark]:
    try:
        key = call.func, call.samples, outputs, _signature((call.args, call.kwargs), call)
        marks = _findings.get(key)
    except (TypeError, KeyError):  # an array, or a tensor inside a slice
        return _tried(trial, call, outputs)
    if marks is None:
        if len(_findings) >= _MOST_FINDINGS:
            _findings.clear()
        marks = _tried(trial, call, outputs)
        kept = [*marks, *(mark for _, mark in call.before.values())]
        if sum(len(mark.owners or b"") for mark in kept if isinstance(mark, Rows)) < _MOST_BYTES:
            _findings[key] = marks
    return marks


def _signature(value: Any, call: Call) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        return kind, *[item if type(item) is int else _signature(item, call) for item in value]
    if kind is dict:
        return tuple([(name, _signature(item, call)) for name, item in value.items()])
    if kind is slice:
        return kind, _signature((value.start, value.stop, value.step), call)
    if isinstance(value, Tensor):
        return call.before[id(value)], value.dtype
    return kind, value


def _tried(trial: Callable[[Call], list[Mark]], call: Call, outputs: int) -> list[Mark]:
    with contextlib.suppress(Exception), torch.no_grad():
        if len(marks := trial(call)) == outputs:
            return marks
    return [call.mixed()] * outputs


def _move(call: Call) -> list[Mark]:
    def numbers(value: Any) -> Any:
        return replaced(value, lambda tensor: numbered(*call.before[id(tensor)]))

    source = numbers(call.args[0])
    rest, kwargs = replaced((call.args[1:], call.kwargs), Tensor.cpu)
    if call.func is Tensor.__setitem__:
        moved = source.contiguous().clone()
        moved[rest[0]] = numbers(call.args[2])
    elif call.func in (torch._pad_packed_sequence, torch._C._nn.pad_sequence):  # any padding
        moved = call.func(source, *[0.0 if type(v) is float else v for v in rest], **kwargs)
    else:
        moved = call.func(source, *rest, **kwargs)
    return [
        read_numbers(part, call.samples) or call.mixed() if part.dtype is torch.int32 else None
        for part in tensors_in(moved)
    ]


def reshaped(call: Call, shape: torch.Size) -> Mark:
    """The mark of the first argument in another shape."""
    as_move = call._replace(func=torch.reshape, args=(call.args[0], shape), kwargs={})
    return _remembered(_move, as_move, 1)[0]


def _compare_companies(call: Call) -> list[Mark]:
    marked = {key: mark for key, (_, mark) in call.before.items() if isinstance(mark, Rows)}
    axes = {key: mark.axis for key, mark in marked.items() if mark.axis is not None}
    (owners,) = {mark.owners for mark in marked.values()}
    (length,) = {call.before[key][0][axis] for key, axis in axes.items()}
    with contextlib.suppress(Exception):
        return _run_companies(call, axes, owners, None)
    # Constants and sizes may count the rows too, as a mask of ones does.
    rowed = {key: 0 for key, (shape, _) in call.before.items() if shape[:1] == (length,)}
    return _run_companies(call, rowed | axes, owners, length)


def _run_companies(
    call: Call, axes: dict[int, int], owners: bytes | None, length: int | None
) -> list[Mark]:
    """Always on the CPU, where an index out of range is an ordinary error."""
    generator = torch.Generator().manual_seed(0)
    made = {
        id(tensor): _made_up(tensor, call.before[id(tensor)][0], axes.get(id(tensor)), generator)
        for tensor in call.tensors
    }

    def run(rows: list[int]) -> list[Tensor]:
        def cut(tensor: Tensor) -> Tensor:
            key = id(tensor)
            return _take(made[key], axes[key], rows) if key in axes else made[key].clone()

        def resized(value: Any) -> Any:
            is_size = isinstance(value, (tuple, list)) and value and type(value[0]) is int
            return [len(rows), *value[1:]] if is_size and value[0] == length else value

        args, kwargs = replaced((call.args, call.kwargs), cut)
        kwargs = {name: resized(value) for name, value in kwargs.items()}
        return tensors_in(call.func(*map(resized, args), **kwargs))

    with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        state = torch.get_rng_state()
        results = run(list(range(_ROWS))), run(_FEWER), run(_SHUFFLED)
        is_random = not torch.equal(state, torch.get_rng_state())  # then only shapes can tell
    marks: list[Mark] = []
    for full, fewer, shuffled in zip(*results, strict=True):
        changed = [axis for axis, side in enumerate(full.shape) if side != fewer.shape[axis]]
        if len(changed) == 1 and full.shape[axis := changed[0]] == _ROWS:
            apart = agree(_take(full, axis, _FEWER), fewer)
            apart = apart and agree(_take(full, axis, _SHUFFLED), shuffled)
            marks.append(Rows(axis, owners) if apart or is_random else call.mixed())
        else:
            pooled = length is None and not changed and agree(full, shuffled)
            marks.append(Whole.STATISTIC if pooled else call.mixed())
    return marks


def _made_up(like: Tensor, shape: torch.Size, axis: int | None, generator: Any) -> Tensor:
    """Floats from 0 to 1, or zeros and ones, which nearly every function takes."""
    real = like.is_floating_point() or like.is_complex()
    if axis is None and not real:
        return like.cpu()
    sides = [_ROWS if number == axis else side for number, side in enumerate(shape)]
    values = torch.rand(sides, generator=generator, dtype=torch.float32, device="cpu")
    if not real:
        return (values > 0.5).to(like.dtype)
    if axis is not None:  # rows stay unlike even when they are averaged
        values.movedim(axis, -1).mul_(values.new_tensor([0.7, 0.4, 1.0, 0.55, 0.85]))
    return values.to(torch.promote_types(like.dtype, values.dtype))


def _take(values: Tensor, axis: int, rows: list[int]) -> Tensor:
    return values.index_select(axis, torch.tensor(rows, device=values.device))


def agree(first: Tensor, second: Tensor, tolerance: float = 1e-4) -> bool:
    """Whether two results differ by rounding alone."""
    if first.shape != second.shape or not (first.is_floating_point() or first.is_complex()):
        return torch.equal(first, second)
    if not first.is_cpu or first.itemsize < 4:  # tensor cores round float32 too
        tolerance = 100 * tolerance if first.dtype is not torch.bfloat16 else 0.05
    size = float(first.nan_to_num(0, 0, 0).abs().max()) if first.numel() else 0
    return torch.allclose(first, second, 0, tolerance * size, equal_nan=True)
