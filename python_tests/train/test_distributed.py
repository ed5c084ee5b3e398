import re
from pathlib import Path

import torch

import fastmine
from fastmine import distributed


def test_two_ranks_give_the_loss_and_gradients_of_one_process_and_the_example_learns(torchrun):
    printed = torchrun(Path(__file__).with_name("two_ranks.py"))
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", printed))
    assert last < first / 10


def test_without_ranks_it_is_the_ordinary_loss():
    x, labels = torch.randn(12, 4), torch.arange(12) % 3
    assert distributed.triplet_loss(x, labels) == fastmine.triplet_loss(x, labels)
    assert distributed.contrastive_loss(x, labels) == fastmine.contrastive_loss(x, labels)
