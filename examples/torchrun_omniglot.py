"""Trains on Omniglot with ArcFace's classes spread over the ranks, and again in one process.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/torchrun_omniglot.py DATA

DATA is the folder or .npz file that examples/omniglot.py describes.
It needs: pip install ".[train]"
"""

import argparse
import copy
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image, ImageOps
from torch import Tensor, nn

from fastmine import ArcFaceLoss, IdentitySampler
from fastmine.distributed import ShardedClassifierLoss
from fastmine.models import SmallCNN

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data", type=Path)
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()

if args.data.is_file():
    drawings, names = np.load(args.data)["train_images"], np.load(args.data)["train_labels"]
elif paths := sorted(args.data.glob("images_background/*/*/*.png")):
    drawings = [ImageOps.invert(Image.open(path).convert("L")).resize((28, 28)) for path in paths]
    names = [str(path.parent) for path in paths]
else:
    parser.error(f"{args.data} holds no images_background/alphabet/character/drawing.png")
characters, numbers = np.unique(names, return_inverse=True)
images, labels = torch.tensor(np.stack(drawings))[:, None] / 255, torch.tensor(numbers)


def train(model: nn.Module, head: nn.Module, rank: int, ranks: int) -> Tensor:
    """Each step's loss and accuracy."""
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], lr=0.001)
    curve = []
    for rows in IdentitySampler(labels, 128, 2, batches=args.steps, rank=rank, world_size=ranks):
        loss = head(model(images[rows]), labels[rows])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append([loss.item(), head.stats.accuracy])
    return torch.tensor(curve)


def main() -> None:
    torch.manual_seed(0)
    model = SmallCNN()  # with no batch norm, whose statistics would be each rank's own
    head = ShardedClassifierLoss(ArcFaceLoss, len(characters), 128, margin=0.3, scale=16)
    print(f"rank {dist.get_rank()} holds classes {head.classes.start} to {head.classes.stop - 1}")

    one_model, one_head = (
        copy.deepcopy(model),
        ArcFaceLoss(len(characters), 128, margin=0.3, scale=16),
    )
    one_head.load_state_dict({"weight": head.state_dict()["weight"].full_tensor()})

    wrapped = nn.parallel.DistributedDataParallel(model)
    sharded = train(wrapped, head, dist.get_rank(), dist.get_world_size())
    if dist.get_rank() == 0:
        alone, every = train(one_model, one_head, 0, 1), max(args.steps // 6, 1)
        for first in range(0, args.steps, every):
            means = [curve[first : first + every].mean(0) for curve in (sharded, alone)]
            shown = [f"loss {loss:.4f}, accuracy {accuracy:.1%}" for loss, accuracy in means]
            print(f"from step {first + 1:3}: sharded {shown[0]}; alone {shown[1]}")


dist.init_process_group("gloo")
main()  # a function, so that the model lets go of the group before that is destroyed
dist.destroy_process_group()
