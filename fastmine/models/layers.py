"""The layers that the networks share."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DARK_LEVELS = 4  # of 255: added before the logarithm, which would otherwise magnify noise
FLAT_CONTRAST = 0.05  # below this, detail is taken for noise and is not scaled up
BLUR = 1 / 20  # of the picture's side


def local_contrast(pixels: Tensor) -> Tensor:
    """One channel of detail that light hardly changes, from (N, C, H, W) levels of 0 to 255.

    Light multiplies a surface's own shade, and varies slowly. So the logarithm, less its blur,
    leaves the surface. That is then divided by its local size.
    """
    height, width = pixels.shape[2:]
    deviation = BLUR * math.sqrt(height * width)
    # Differences of logarithms are too fine for half precision.
    with torch.autocast(pixels.device.type, enabled=False):
        down, across = (_gaussian(side, deviation, pixels) for side in (height, width))
        logarithm = (pixels.mean(1, keepdim=True) + DARK_LEVELS).log()
        detail = logarithm - down @ logarithm @ across.T
        return detail / (down @ detail.square() @ across.T + FLAT_CONTRAST**2).sqrt()


def _gaussian(side: int, deviation: float, like: Tensor) -> Tensor:
    """The matrix that blurs along one side. Its rows add up to 1, also at the borders."""
    places = torch.arange(side, dtype=like.dtype, device=like.device) / deviation
    # The clamp keeps far weights from becoming denormal numbers, which are slow.
    return (-0.5 * (places[:, None] - places).square()).clamp_min(-30).softmax(1)


class L2Pool(nn.Module):
    """√Σx² over each 3×3 window. Where the window is all zero, so is the gradient."""

    def forward(self, x: Tensor) -> Tensor:
        # Squares overflow float16 from 256 up.
        wide = x.float() if x.dtype == torch.float16 else x
        # ONNX has no `divisor_override`, so the mean is multiplied back into a sum.
        energy = F.avg_pool2d(wide * wide, 3, stride=1, padding=1) * 9
        # The root's slope is infinite at 0; the clamp passes no gradient there.
        return energy.clamp_min(torch.finfo(energy.dtype).tiny).sqrt().to(x.dtype)


class ResponseNorm(nn.Module):
    """x / (1 + 10⁻⁴ · mean of x² over five channels)^¾, which is `nn.LocalResponseNorm(5)`.

    That module pools and takes a general power, and on a CPU costs as much as the rest of NN2.
    """

    def forward(self, x: Tensor) -> Tensor:
        x, channel = x.permute(0, 2, 3, 1), torch.arange(x.shape[1], device=x.device)
        window = ((channel[:, None] - channel).abs() <= 2).to(x.dtype)
        small = x * (1e-4 / 5) ** 0.5
        root = F.linear(small * small, window, window.new_ones(len(window))).rsqrt()
        return (x * root * root.sqrt()).permute(0, 3, 1, 2)


class Stack(nn.Sequential):
    """A network whose constructor takes options, not layers. It can still be sliced."""

    def __getitem__(self, index: int | slice) -> Any:
        return nn.Sequential(*self)[index]


class Maxout(nn.Module):
    """The larger of each two neighbouring units."""

    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, 2)).amax(2)


class UnitLength(nn.Module):
    """Scales each row to length 1, in float32 at least, so autocast cannot blur distances."""

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x.to(torch.promote_types(x.dtype, torch.float32)), dim=1)


def convolution(
    inputs: int, outputs: int, kernel: int, stride: int = 1, *, batch_norm: bool, gain: float = 1.0
) -> list[nn.Module]:
    """A convolution padded to keep its size, started so that a ReLU after it keeps the scale."""
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=not batch_norm)
    _draw(layer.weight, gain * (2 / (inputs * kernel**2)) ** 0.5)
    if layer.bias is None:
        return [layer, nn.BatchNorm2d(outputs)]
    nn.init.zeros_(layer.bias)
    return [layer]


def conv_relu(
    inputs: int, outputs: int, kernel: int, stride: int = 1, *, batch_norm: bool, gain: float = 1.0
) -> nn.Sequential:
    layers = convolution(inputs, outputs, kernel, stride, batch_norm=batch_norm, gain=gain)
    return nn.Sequential(*layers, nn.ReLU())


def linear(inputs: int, outputs: int) -> nn.Linear:
    """A linear layer started so that it keeps the scale."""
    layer = nn.Linear(inputs, outputs)
    _draw(layer.weight, inputs**-0.5)
    nn.init.zeros_(layer.bias)
    return layer


def _draw(weight: Tensor, deviation: float) -> None:
    # On the meta device there is nothing to draw, and torch would import its compiler to do it.
    if not weight.is_meta:
        nn.init.normal_(weight, std=deviation)


def halving_pool() -> nn.MaxPool2d:
    return nn.MaxPool2d(3, stride=2, padding=1)


def response_norm(batch_norm: bool) -> nn.Module:
    """The paper's "norm". It gives no constants, so these are torch's; batch norm replaces it."""
    return nn.Identity() if batch_norm else ResponseNorm()


def positions(size: int | tuple[int, int], halvings: int) -> int:
    """The height times the width of a feature map, after layers of stride 2 that round up."""
    height, width = (size, size) if isinstance(size, int) else size
    return math.ceil(height / 2**halvings) * math.ceil(width / 2**halvings)
