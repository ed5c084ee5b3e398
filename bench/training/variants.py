"""Harder variants of ORL and Omniglot, on which the trainer's defaults were chosen.

    python -m bench.training.variants orl_faces omniglot.npz --out runs/variants

Each is an .npz of images and labels, which `bench.training.orl` takes in place of ORL:

- harsh-light: one photo of each person, aligned, laid on a relief and lit from 64 directions.
- misaligned: ORL's photos, each turned, scaled and shifted as by a poor detector.
- one-photo: Omniglot's characters with a long tail, where seven in ten keep one drawing.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage

from fastmine.app.data.decoding import decode
from fastmine.app.data.sources import read_data

SIZE = HEIGHT, WIDTH = 64, 56
CAMERA = np.array([0, 0, 1])
WHOLE = torch.eye(2, 3)
INNER_FACE = torch.tensor([[0.72, 0, 0], [0, 0.66, 0.2]])


def moved(faces, moves, crop, size=SIZE):
    """Each face under its own (zoom, turn, x, y), then cropped."""
    zoom, turn, x, y = moves.T
    maps = torch.stack([1 + zoom, -turn, x, turn, 1 + zoom, y], 1).view(-1, 2, 3)
    maps = maps @ torch.cat([crop, torch.tensor([[0.0, 0, 1]])])
    grid = F.affine_grid(maps, (len(faces), 1, *size), align_corners=False)
    return F.grid_sample(faces, grid, padding_mode="border", align_corners=False)


def aligned(faces):
    """Moves each face towards the mean of all, from coarse detail to fine."""
    moves = torch.zeros(len(faces), 4, requires_grad=True)
    optimizer = torch.optim.Adam([moves], 0.01)
    for blur in (4, 2):
        fine, coarse = (ndimage.gaussian_filter(faces, s, axes=(2, 3)) for s in (blur, 3 * blur))
        detail = torch.from_numpy(fine - coarse)
        for _ in range(40):
            crops = moved(detail, moves - moves.mean(0), INNER_FACE, (24, 21))
            rows = F.normalize(crops.flatten(1))
            optimizer.zero_grad()
            (moves.square().sum() - (rows @ F.normalize(rows.mean(0), dim=0)).sum()).backward()
            optimizer.step()
    return moved(faces, (moves - moves.mean(0)).detach(), INNER_FACE)


def relief(face):
    """Heights in pixels: a dome, a nose, and hollows where the photo is dark."""
    y, x = np.meshgrid(np.linspace(-1, 1, HEIGHT), np.linspace(-1, 1, WIDTH), indexing="ij")
    dome = 22 * np.sqrt(np.maximum(1.25 - x**2 - 0.35 * y**2, 0.01))
    nose = 9 * np.exp(-((x / 0.17) ** 2) - (y / np.where(y < 0, 0.4, 0.12)) ** 2)
    detail = ndimage.gaussian_filter(face, 1.5) - ndimage.gaussian_filter(face, 8)
    return dome + nose + 0.9 * detail / detail.std()


def lit(face, heights, azimuth, elevation, random):
    """Under one flash, with cast shadows, a highlight, and the sensor's noise."""
    across = np.cos(elevation)
    light = np.array([np.sin(elevation), across * np.sin(azimuth), across * np.cos(azimuth)])
    normals = np.stack([*(-slope for slope in np.gradient(heights)), np.ones(SIZE)], -1)
    normals /= np.linalg.norm(normals, axis=-1, keepdims=True)
    reach = np.arange(2, 40, 2)[:, None, None]
    rays = np.indices(SIZE)[:, None] + light[:2, None, None, None] * reach
    blocked = ndimage.map_coordinates(heights, rays, order=1, cval=-99) > heights + light[2] * reach
    direct = ndimage.gaussian_filter(1.0 - blocked.any(0), 0.7)
    halfway = (light + CAMERA) / np.linalg.norm(light + CAMERA)
    albedo = (face / face.mean()) ** 0.8 * 140
    shine = 50 * np.maximum(normals @ halfway, 0) ** 20
    picture = direct * (albedo * np.maximum(normals @ light, 0) + shine) + 0.05 * albedo
    return picture * random.uniform(0.8, 1.3) + random.normal(1, 1, SIZE)


def harsh_light(faces, labels, random):
    azimuths = np.radians(random.uniform(-1, 1, 64) * 105)
    elevations = np.radians(random.uniform(-40, 65, 64))
    first = np.unique(labels, return_index=True)[1]
    pictures = []
    for face in faces[first, 0].numpy():
        heights = relief(face)
        pictures += [lit(face, heights, *x, random) for x in zip(azimuths, elevations, strict=True)]
    # Even well-aligned faces are off by half a pixel.
    errors = torch.from_numpy(random.normal(0, 0.012, (len(pictures), 4)))
    pictures = moved(torch.from_numpy(np.array(pictures))[:, None].float(), errors.float(), WHOLE)
    return pictures, labels[first].repeat(64)


def misaligned(faces, random):
    moves = random.normal(0, [0.07, 0.1, 0.08, 0.08], (len(faces), 4))
    return moved(faces, torch.from_numpy(moves).float(), WHOLE * 0.9)


def long_tail(labels, random):
    """The rows to keep. The counts fall off as those of Labeled Faces in the Wild do."""
    counts = random.zipf(2.35, labels.max() + 1)
    return np.concatenate([np.flatnonzero(labels == i)[:n] for i, n in enumerate(counts)])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("orl", type=Path)
    parser.add_argument("omniglot", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/variants"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)

    def save(name, images, labels):
        pixels = np.asarray(images).squeeze().clip(0, 255).round().astype(np.uint8)
        np.savez(args.out / f"{name}.npz", images=pixels, labels=labels)

    orl = read_data(args.orl)
    faces = torch.from_numpy(np.array([decode(x)[..., 0] for x in orl.images]))[:, None].float()
    save("harsh-light", *harsh_light(aligned(faces), orl.labels, random))
    save("misaligned", misaligned(faces, random), orl.labels)
    omniglot = read_data(args.omniglot, "train")
    rows = long_tail(omniglot.labels, random)
    save("one-photo", omniglot.images[rows], omniglot.labels[rows])


if __name__ == "__main__":
    main()
