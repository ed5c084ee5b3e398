"""The vendor's matrix products, in one of three precisions.

  "plain": one product in the working type.
  "half":  one product of float16s, which is added up in float32.
  "split": three such. With x = high + low, x·y ≈ low(x)·y + high(x)·low(y) + high(x)·high(y).

Tensor cores truncate as they add. So the small parts come first, a long sum is cut into blocks, and
the high part of a row lies on a grid on which a dot product needs no rounding at all.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .bits import DIGITS, leading_bits, power_of_two

Precision = Literal["plain", "half", "split"]

ALIGNMENT = 8  # tensor cores need each row of float16s to start at a multiple of 16 bytes
PARTS = {"plain": 1, "half": 1, "split": 3}
LONGEST_SUM = {"plain": 2**30, "half": 8192, "split": 2048}
TOP = 2.0**13  # what stands for 1 in a float16, which then holds 4 and still 2⁻²⁷ in full


def precision_for(device: torch.device, dtype: torch.dtype, low_precision: bool) -> Precision:
    """What the caller asked of torch, as far as the device can do it."""
    if dtype is torch.float64 or not has_half_products(device):
        return "plain"
    allows_tf32 = device.type != "xpu" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    if low_precision or allows_tf32:
        return "half"
    # AMD's and Intel's float32 products are not slow enough for three others to pay.
    return "plain" if device.type == "xpu" or torch.version.hip else "split"


def has_half_products(device: torch.device) -> bool:
    """Whether `half_product` exists and is fast. The meta device stands in for a GPU."""
    if device.type == "xpu":
        return torch.__version__ >= "2.13"
    if device.type != "cuda":
        return device.type == "meta"
    # Torch refuses a float32 result with float16 sums, and with AMD's Composable Kernel library.
    if torch.backends.cuda.matmul.allow_fp16_accumulation:
        return False
    if torch.version.hip:
        return "Ck" not in str(torch.backends.cuda.preferred_blas_library())
    return torch.cuda.get_device_capability(device) >= (7, 0)


def half_product(left: Tensor, right: Tensor) -> Tensor:
    """Of float16 matrices, or stacks of them, in float32."""
    return (torch.mm if left.dim() == 2 else torch.bmm)(left, right, out_dtype=torch.float32)


def product(left: Tensor, right: Tensor) -> Tensor:
    return half_product(left, right) if left.dtype is torch.float16 else left @ right


def aligned(count: int, precision: Precision) -> int:
    return count if precision == "plain" else count + -count % ALIGNMENT


def blocks(count: int, precision: Precision) -> int:
    """Into how many equal parts a sum of that many terms is cut."""
    return -(-count // LONGEST_SUM[precision])


def padded(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1]))


def parts(x: Tensor, precision: Precision, left: bool, on_grid: bool = False) -> list[Tensor]:
    """One side's factors of the products that are added up. Float16s need x scaled to `TOP`."""
    if precision == "plain":
        return [x]
    if precision == "half":
        return [x.half()]
    if on_grid:  # two rows of under 2¹¹ steps have partial sums below 2²², and so exact ones
        step = power_of_two(x.norm(dim=1, keepdim=True)).clamp(min=2.0**-14) * 2.0**-10
        high = (x / step).round() * step
    else:
        high = leading_bits(x, DIGITS[torch.float16])
    low, high = (x - high).half(), high.half()
    return [low, high, high] if left else [x.half(), low, high]


def long_product(left: Tensor, right: Tensor, precision: Precision) -> Tensor:
    """left·right, where the shared axis is a multiple of its `blocks`."""
    if (count := blocks(len(right), precision)) == 1:
        return product(left, right)
    stacked = left.unflatten(1, (count, -1)).transpose(0, 1), right.unflatten(0, (count, -1))
    return product(*stacked).sum(0)
