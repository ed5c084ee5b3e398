"""Batches to measure on."""

import functools

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fastmine


def batch(rows: int, width: int, per_label: int, kind: str = "random") -> tuple[Tensor, Tensor]:
    """Embeddings and shuffled labels, the same for every contender."""
    if kind == "trained":
        embeddings, labels = _trained_on_digits(width)
        return embeddings[:rows].clone(), labels[:rows]
    torch.manual_seed(0)
    labels = torch.randperm(rows) // per_label
    noise, centres = torch.randn(rows, width), torch.randn(rows, width)
    shapes = {
        "random": lambda: noise,
        "tight classes": lambda: centres[labels] + 1e-3 * noise,
        "two tight clusters": lambda: centres[torch.randint(2, (rows,))] + 1e-5 * noise,
        "equal rows": lambda: centres[:1].repeat(rows, 1),
        "far outlier": lambda: torch.cat([1e6 * noise[:1], noise[1:]]),
    }
    return shapes[kind]() if kind in shapes else noise.to(getattr(torch, kind)), labels


@functools.cache
def _trained_on_digits(width: int) -> tuple[Tensor, Tensor]:
    """A real network's embeddings of 1,797 handwritten digits, in ten classes."""
    torch.manual_seed(0)
    pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    pixels = pixels.float() / 16
    network = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, width))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(300):
        rows = torch.randint(len(pixels), (256,))
        optimizer.zero_grad()
        fastmine.triplet_loss(network(pixels[rows]), labels[rows], mining="semihard").backward()
        optimizer.step()
    return network(pixels).detach(), labels
