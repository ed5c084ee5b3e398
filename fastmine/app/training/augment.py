"""Augmentation: a small random turn, zoom, shear and shift; mirroring; and changes of light."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

TURN = np.radians(15)
STRETCH = 0.15  # of each axis, and shear
SHIFT = 0.08  # of the side
LIGHT, TINT = 0.2, 0.05  # of contrast and brightness, and of each channel
PIXELS_AT_ONCE = 2**18


def draw_warps(count: int, random: np.random.Generator, *, warp: bool, flip: bool) -> Tensor:
    """(count, 2, 3) affine maps in the coordinates of `grid_sample`, where a side is 2 long."""
    noise = random.uniform(-1, 1, (7, count)) * warp
    cosine, sine = np.cos(TURN * noise[0]), np.sin(TURN * noise[0])
    maps = np.array([[cosine, -sine, 2 * SHIFT * noise[1]], [sine, cosine, 2 * SHIFT * noise[2]]])
    maps[:, :2] += STRETCH * noise[3:].reshape(2, 2, count)
    if flip:
        maps[0] *= random.choice([-1, 1], count)
    return torch.from_numpy(maps.astype(np.float32)).permute(2, 0, 1).contiguous()


def apply_jitter(pixels: Tensor, noise: np.ndarray) -> None:
    """Relights a uint8 batch in place. Each image has 2 + channels numbers from −1 to 1."""
    gains = (1 + LIGHT * noise[:, :1]) * (1 + TINT * noise[:, 2:])
    shifts = 128 * LIGHT * (noise[:, 1:2] - noise[:, :1])
    for image, gain, shift in zip(pixels.numpy(), gains, shifts, strict=True):
        image[:] = (image * gain.astype("f4")[:, None, None] + float(shift[0] + 0.5)).clip(0, 255)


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
    count = max(PIXELS_AT_ONCE * (1 if pixels.is_cpu else 64) // (height * width), 1)
    for rows in (slice(start, start + count) for start in range(0, len(pixels), count)):
        # This is one matrix product, where `affine_grid` makes a slow one for each image.
        grid = (warps[rows].to(device) @ points).clamp(-last, last).view(-1, 2, height, width)
        part = F.grid_sample(pixels[rows].float(), grid.permute(0, 2, 3, 1), align_corners=False)
        pixels[rows] = part.round_()
