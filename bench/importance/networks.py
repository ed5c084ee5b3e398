"""The kinds of network whose per-sample norms are timed."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

HEADS = 4


def mlp(*widths):
    layers = [layer for sides in pairwise(widths) for layer in (nn.Linear(*sides), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class CNN(nn.Module):
    """Written as tutorials write it, with functions and a `view`."""

    def __init__(self, channels=1, side=28, widths=(32, 64, 128)):
        super().__init__()
        sides = pairwise((channels, *widths))
        self.convolutions = nn.ModuleList(nn.Conv2d(a, b, 3, padding=1) for a, b in sides)
        self.head = nn.Linear(widths[-1] * (side >> len(widths)) ** 2, 128)

    def forward(self, x):
        for convolution in self.convolutions:
            x = F.max_pool2d(F.relu(convolution(x)), 2)
        return self.head(x.reshape(len(x), -1))


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = 1 if before == after else 2
        self.main = nn.Sequential(
            *(
                nn.Conv2d(before, after, 3, stride, 1, bias=False),
                nn.GroupNorm(4, after),
                nn.ReLU(),
            ),
            *(nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.GroupNorm(4, after)),
        )
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(before, after, 1, 2, bias=False)

    def forward(self, x):
        return F.relu(self.main(x) + self.skip(x))


def resnet(*widths):
    return nn.Sequential(
        nn.Conv2d(3, widths[0], 3, padding=1),
        *(Block(*sides) for sides in pairwise((widths[0], *widths))),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)),
    )


def torch_encoder(width):
    return nn.TransformerEncoderLayer(width, HEADS, 4 * width, 0, batch_first=True)


class Encoder(nn.Module):
    """One layer, made of linear layers as Hugging Face's are."""

    def __init__(self, width):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in "qkv")
        self.out = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x):
        heads = [
            layer(x).view(*x.shape[:2], HEADS, -1).transpose(1, 2) for layer in self.projections
        ]
        mixed = F.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(x.shape)
        x = self.first_norm(x + self.out(mixed))
        return self.second_norm(x + self.feed(x))


class Transformer(nn.Module):
    def __init__(self, width, layer=torch_encoder):
        super().__init__()
        self.words, self.positions = nn.Embedding(1000, width), nn.Embedding(512, width)
        self.layers = nn.Sequential(layer(width), layer(width))
        self.head = nn.Linear(width, 10)

    def forward(self, tokens):
        # Opacus needs the positions repeated for each sample.
        x = self.words(tokens) + self.positions(
            torch.arange(tokens.shape[1]).repeat(len(tokens), 1)
        )
        return self.head(self.layers(x).mean(1))


class Recurrent(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.lstm, self.head = nn.LSTM(inputs, width, batch_first=True), nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])
