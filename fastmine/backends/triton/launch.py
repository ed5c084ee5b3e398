"""How a kernel is declared and launched: fixed tiles, and sizes that never cause a recompile."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl

from ..protocol import Progress

INTERPRETED = triton.knobs.runtime.interpret

Block: TypeAlias = tl.tensor  # a pointer, a scalar or a tile; an optional pointer may be None
Count: TypeAlias = tl.int32  # the compiled code does not depend on its value
Real: TypeAlias = tl.float64

INF = tl.constexpr(float("inf"))

# Enough programs to fill the largest GPUs a few times over.
PROGRAMS = 1 if INTERPRETED else 1024
# The interpreter's time goes by operations, not by elements, so it gets tiles at least this large.
INTERPRETED_TILE = {"ROWS": 64, "COLUMNS": 64, "DIMS": 64, "DIRECT_DIMS": 16}


def architecture() -> int:
    """The current GPU's, such as 90 for Hopper, whose settings the interpreter also takes."""
    return 90 if INTERPRETED else _architecture(triton.runtime.driver.active.get_current_device())


@functools.cache
def _architecture(device: int) -> int:
    return triton.runtime.driver.active.get_current_target().arch


def paired_registers() -> int:
    """So few that two programs of 8 warps share a multiprocessor; only Hopper's code fits."""
    return 128 if architecture() == 90 else 255


class Kernel:
    """A Triton kernel bound to its tile sizes and launch options."""

    def __init__(self, function: Callable[..., None], **tile: int) -> None:
        sizes = [
            name
            for name, parameter in inspect.signature(function).parameters.items()
            if parameter.annotation in (Count, tl.int64)
        ]
        self.function = triton.jit(function, do_not_specialize=sizes)
        self._tile = tile

    @property
    def tile(self) -> dict[str, int]:
        if INTERPRETED:
            return {name: max(n, INTERPRETED_TILE.get(name, 0)) for name, n in self._tile.items()}
        return self._tile

    def blocks(self, count: int, axis: str = "ROWS") -> int:
        return -(-count // self.tile[axis])

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return functools.partial(self.function[grid], enable_fp_fusion=True, **self.tile)


def kernel(**tile: int) -> Callable[[Callable[..., None]], Kernel]:
    return lambda function: Kernel(function, **tile)


def splits(blocks: int, most: int) -> int:
    """Among how many programs each of `blocks` pieces of work is shared, to fill the GPU."""
    return max(1, min(most, PROGRAMS // blocks))


def on_device(rows: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, which need not be the tensors'."""
    if INTERPRETED:
        return np.errstate(all="ignore")  # masked lanes overflow and divide by zero
    return torch.cuda.device(rows.device if rows.is_cuda else -1)


def in_steps(
    rows: torch.Tensor, step: int, progress: Progress | None, wait: bool = True
) -> Iterator[slice]:
    """Slices of the rows. Waiting for each keeps the progress true, and Ctrl-C prompt."""
    for start in range(0, len(rows), step):
        stop = min(start + step, len(rows))
        yield slice(start, stop)
        if wait and rows.is_cuda and (progress or stop < len(rows)):
            torch.cuda.current_stream().synchronize()
        if progress:
            progress(stop / len(rows))


@triton.jit
def block_indices(block: Block, count: Block, SIZE: tl.constexpr) -> tuple[Block, Block]:
    """A block's int64 indices, and which exist. The others repeat the last, so loads are safe."""
    indices = tl.cast(block, tl.int64) * SIZE + tl.arange(0, SIZE)
    return tl.minimum(indices, count - 1), indices < count


@triton.jit
def any_of(mask: Block) -> Block:
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def exact(number: Block) -> Block:
    """A `Real` argument, which the interpreter would otherwise round to float32."""
    return tl.full((), number, tl.float64)
