"""Which sample each part of a tensor belongs to."""

import enum
import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

NOBODY = -1
# Samples are numbered from here while torch moves them, so that padding is not taken for one.
_FIRST_NUMBER = 2**30


class Rows(NamedTuple):
    """Each slice along `axis` belongs to one sample. With no axis, the whole tensor does."""

    axis: int | None
    owners: bytes | None = None  # an int32 for each slice; None is 0, 1, 2, …

    def numbers(self, shape: torch.Size) -> Tensor:
        """A tensor of that shape that holds its sample's number in each entry."""
        if self.axis is None:
            return (_unpack(self.owners, 1)[0] + _FIRST_NUMBER).expand(shape)
        numbers = _unpack(self.owners, shape[self.axis]) + _FIRST_NUMBER
        return numbers.view(-1, *[1] * (len(shape) - self.axis - 1)).expand(shape)

    def are_all_owned(self) -> bool:
        return self.owners is None or bool(np.frombuffer(self.owners, np.int32).min() != NOBODY)

    def first(self, count: int, samples: int) -> "Rows":
        """The first `count` slices."""
        return _listed(0, _unpack(self.owners, count)[:count], samples)


class Mixed(NamedTuple):
    """Some entries belong to several samples."""

    cause: str


class Whole(enum.Enum):
    """A tensor that serves all the samples alike."""

    SHARED = "made from parameters alone"
    STATISTIC = "made from all the samples, whatever their order"


Mark = Rows | Mixed | Whole | None  # None is for constants
IN_ORDER = Rows(0)


def of_one_sample(sample: int) -> Rows:
    return Rows(None, np.int32(sample).tobytes())


def read_numbers(numbers: Tensor, samples: int) -> Rows | None:
    """The inverse of `Rows.numbers`, if one axis tells the samples apart."""
    shape = numbers.shape
    if numbers.numel() == 0:
        return IN_ORDER if shape[0] == samples else None
    numbers = numbers[tuple(slice(None if step else 1) for step in numbers.stride())]
    highest = numbers.clamp_min(_FIRST_NUMBER + NOBODY) - _FIRST_NUMBER
    lowest = highest.masked_fill(highest == NOBODY, samples)
    top = int(highest.max())
    alone = top == int(lowest.min())
    if alone and (top == int(highest.min()) or samples not in shape):
        return of_one_sample(top)
    for axis, length in enumerate(shape):
        if alone and length != samples:
            continue
        high, low = (
            side.movedim(axis, 0).reshape(side.shape[axis], -1) for side in (highest, lowest)
        )
        owners = high.amax(1)
        if bool((owners <= low.amin(1)).all()):
            return _listed(axis, owners.expand(length), samples)
    return None


def gather(values: Tensor, owners: bytes | None, samples: int) -> Tensor:
    """(slices, steps, …) → (samples, steps, …): each sample's slices end to end, then zeros."""
    if owners is None:
        return values
    slots, most = _slots(owners, samples)
    if slots is not None:
        spaced = values.new_zeros(samples * most, *values.shape[1:])
        values = spaced.index_copy_(0, slots.to(values.device), values)
    return values.reshape(samples, -1, *values.shape[2:])


def add_up(values: Tensor, owners: bytes | None, samples: int) -> Tensor:
    """(slices, …) → (samples, …): the sum of each sample's slices."""
    return values if owners is None else gather(values[:, None], owners, samples).sum(1)


@functools.lru_cache(maxsize=16)
def _slots(owners: bytes, samples: int) -> tuple[Tensor | None, int]:
    """Where each slice goes (None if it is there already), and the most that a sample has."""
    listed = _unpack(owners, 0).long()
    counts = listed.bincount(minlength=samples)
    most, order = int(counts.max()), listed.argsort(stable=True)
    ranks = order.argsort() - (counts.cumsum(0) - counts)[listed]
    slots = listed * most + ranks
    in_place = torch.equal(slots, torch.arange(samples * most, device="cpu"))
    return None if in_place else slots, most


def _listed(axis: int, owners: Tensor, samples: int) -> Rows:
    in_order = torch.equal(owners, _unpack(None, samples))
    return Rows(axis, None if in_order else owners.numpy().tobytes())


def _unpack(owners: bytes | None, count: int) -> Tensor:
    if owners is None:
        return torch.arange(count, dtype=torch.int32, device="cpu")
    return torch.from_numpy(np.frombuffer(owners, np.int32).copy())
