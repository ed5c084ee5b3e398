"""Augmentation: a small random turn, zoom, shear and shift; mirroring; and changes of light."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

PIXELS_AT_ONCE = 2**18
GPU_PIXELS_AT_ONCE = 2**24
LEVELS = np.arange(256, dtype=np.float32)

# The largest changes. A shift is a share of the side.
TURN, SHIFT, STRETCH = np.radians(15), 0.08, 0.15
RIGID_TURN, RIGID_SHIFT, ZOOM = np.radians(10), 0.055, 0.08
EXPOSURE, GAMMA = 0.25, 0.25  # as logarithms
BRIGHTNESS, TINT = 0.2, 0.05


def draw_warps(
    count: int, random: np.random.Generator, *, warp: bool, flip: bool, rigid: bool = False
) -> Tensor:
    """(count, 2, 3) affine maps in the coordinates of `grid_sample`, where a side is 2 long.

    A rigid one does not stretch or shear, since a face's proportions tell who it is.
    """
    noise = random.uniform(-1, 1, (7, count)) * warp
    turns, shifts, stretches = np.split(noise, [1, 3])
    turns = turns.ravel() * (RIGID_TURN if rigid else TURN)
    shifts = shifts * 2 * (RIGID_SHIFT if rigid else SHIFT)
    linear = np.array([[np.cos(turns), -np.sin(turns)], [np.sin(turns), np.cos(turns)]])
    if rigid:
        linear *= 1 + ZOOM * stretches[0]
    else:
        linear += STRETCH * stretches.reshape(2, 2, count)
    maps = np.concatenate([linear, shifts[:, None]], 1)
    if flip:
        maps[0] *= random.choice([-1, 1], count)
    return torch.from_numpy(maps.astype(np.float32)).permute(2, 0, 1).contiguous()


def vary_exposure(pixels: Tensor, noise: np.ndarray) -> None:
    """Relights a uint8 batch in place. Each image has 2 + channels numbers from −1 to 1.

    Nothing is added or taken away, so what little a dark photo shows is kept.
    """
    for image, (exposure, gamma, *tints) in zip(pixels.numpy(), noise, strict=True):
        curve = 255 * (LEVELS / 255) ** np.exp(GAMMA * gamma) * np.exp(EXPOSURE * exposure)
        for channel, tint in zip(image, tints, strict=True):
            table = (curve * (1 + TINT * tint)).round().clip(0, 255).astype(np.uint8)
            channel[:] = table.take(channel)


def vary_brightness(pixels: Tensor, noise: np.ndarray) -> None:
    """The relighting of formats up to 3: contrast about mid-grey, and a shift of all levels."""
    for image, (contrast, brightness, *tints) in zip(pixels.numpy(), noise, strict=True):
        gains = (1 + BRIGHTNESS * contrast) * (1 + TINT * np.array(tints))
        shift = float(128 * BRIGHTNESS * (brightness - contrast) + 0.5)
        image[:] = (image * gains.astype(np.float32)[:, None, None] + shift).clip(0, 255)


RELIGHT = {"exposure": vary_exposure, "brightness": vary_brightness}


def apply_warps(pixels: Tensor, warps: Tensor) -> None:
    """Warps a uint8 batch in place, a few images at a time to stay in cache."""
    (height, width), device = pixels.shape[2:], pixels.device
    centres = ((torch.arange(side) * 2 + 1) / side - 1 for side in (height, width))
    y, x = torch.meshgrid(*centres, indexing="ij")
    points = torch.stack([x, y, torch.ones_like(x)]).flatten(1).to(device)
    # Both sides are 2 long on the grid, so a turn must allow for the picture's shape.
    warps = warps * torch.tensor([[1, height / width, 1], [width / height, 1, 1]])
    # Staying within the last centre repeats the border, which Apple's `grid_sample` may not do.
    last = points[:2, -1:]
    count = max((PIXELS_AT_ONCE if pixels.is_cpu else GPU_PIXELS_AT_ONCE) // (height * width), 1)
    for rows in (slice(start, start + count) for start in range(0, len(pixels), count)):
        # This is one matrix product, where `affine_grid` makes a slow one for each image.
        grid = (warps[rows].to(device) @ points).clamp(-last, last).view(-1, 2, height, width)
        part = F.grid_sample(pixels[rows].float(), grid.permute(0, 2, 3, 1), align_corners=False)
        pixels[rows] = part.round_()
