"""A distance and an index as one int64, whose order is by distance and then by index.

The index takes the place of the distance's last log₂ M bits, so a key knows its distance to
M·2⁻⁵¹ of itself. One integer minimum, atomic or not, then picks, and breaks ties as promised.
"""

import torch
import triton
import triton.language as tl

from .launch import Block

NO_KEY = tl.constexpr(2**63 - 1)


@triton.jit
def pack(distances: Block, indices: Block, mask: Block, index_mask: Block) -> Block:
    bits = distances.to(tl.int64, bitcast=True)
    size = bits & NO_KEY & ~index_mask
    return tl.where(mask, tl.where(bits < 0, -size, size) | indices, NO_KEY)


@triton.jit
def key_distance(keys: Block, index_mask: Block) -> Block:
    level = keys & ~index_mask
    size = tl.abs(level).to(tl.float64, bitcast=True)
    return tl.where(level < 0, -size, size)


def no_keys(like: torch.Tensor, *shape: int) -> torch.Tensor:
    return like.new_full(shape, NO_KEY.value, dtype=torch.int64)


def indices_of(keys: torch.Tensor, index_mask: int) -> torch.Tensor:
    return torch.where(keys == NO_KEY.value, -1, keys & index_mask)


def distances_of(keys: torch.Tensor, index_mask: int) -> torch.Tensor:
    level = keys & ~index_mask
    return level.abs().view(torch.float64) * level.sign()
