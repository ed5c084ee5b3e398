"""Trains one small network on Omniglot with each of three losses, and tests it on new alphabets.

    python examples/omniglot.py DATA

DATA is a folder with images_background and images_evaluation, unzipped from python/ in
https://github.com/brendenlake/omniglot (Lake, Salakhutdinov and Tenenbaum, 2015; MIT licence).
It may also be an .npz of 28×28 train_images and test_images, with train_labels and test_labels.
It needs: pip install ".[train]"
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import fastmine
from fastmine.models import SmallCNN

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data", type=Path)
parser.add_argument("--steps", type=int, default=300, help="for each loss")
parser.add_argument("--backend", help="of the softmax losses")
args = parser.parse_args()


def read(split: str, folder: str) -> tuple[Tensor, Tensor]:
    """Images with ink at 1, and their characters numbered from 0."""
    if args.data.is_file():
        images, characters = (np.load(args.data)[f"{split}_{key}"] for key in ("images", "labels"))
    else:
        paths = sorted((args.data / folder).glob("*/*/*.png"))
        if not paths:
            parser.error(f"{args.data / folder} holds no alphabet/character/drawing.png")
        small = [Image.open(p).convert("L").resize((28, 28), Image.LANCZOS) for p in paths]
        images, characters = 255 - np.stack(small), [str(path.parent) for path in paths]
    labels = np.unique(characters, return_inverse=True)[1]
    return torch.tensor(images)[:, None] / 255, torch.tensor(labels)


images, labels = read("train", "images_background")
test_images, test_labels = read("test", "images_evaluation")


@torch.no_grad()
def accuracy(model: torch.nn.Module) -> float:
    """20-way one-shot: match a drawing of each of 20 characters to another drawing of each."""
    embeddings = torch.cat([model.eval()(part) for part in test_images.split(256)])
    drawings = embeddings[test_labels.argsort(stable=True)].unflatten(
        0, (test_labels.max() + 1, -1)
    )
    random, right = np.random.default_rng(0), []
    for _ in range(500):
        characters = random.choice(drawings.shape[0], 20, replace=False)
        asked, shown = random.choice(drawings.shape[1], 2, replace=False)
        _, nearest = fastmine.nearest_neighbors(
            drawings[characters, asked], drawings[characters, shown]
        )
        right.append(nearest[:, 0] == torch.arange(20))
    return torch.cat(right).float().mean().item()


def new_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return SmallCNN(batch_norm=True)


print(f"untrained: {accuracy(new_model()):.1%}")
losses = {
    "triplet": fastmine.TripletLoss(mining="semihard", margin=0.2),
    "SupCon": fastmine.SupConLoss(temperature=0.1, backend=args.backend),
    "ArcFace": fastmine.ArcFaceLoss(
        int(labels.max()) + 1, 128, margin=0.3, scale=16, backend=args.backend
    ),
}
for name, criterion in losses.items():
    model = new_model()
    # ArcFace has a weight of its own, with a row for each training character.
    optimizer = torch.optim.Adam([*model.parameters(), *criterion.parameters()], lr=0.003)
    for rows in fastmine.IdentitySampler(labels, 128, 4, random_negatives=0, batches=args.steps):
        loss = criterion(model(images[rows]), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"{name}: {accuracy(model):.1%}")
