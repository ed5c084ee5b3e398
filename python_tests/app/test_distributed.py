from pathlib import Path

import torch

import fastmine
from fastmine import distributed


def test_two_ranks_give_the_loss_and_gradients_of_one_process(torchrun):
    # Forked ranks need not import torch again.
    torchrun("--start-method=fork", "--run-path", Path(__file__).with_name("two_ranks.py"))


def test_without_ranks_it_is_the_ordinary_loss():
    x, labels = torch.randn(12, 4), torch.arange(12) % 3
    assert distributed.triplet_loss(x, labels) == fastmine.triplet_loss(x, labels)
    assert distributed.contrastive_loss(x, labels) == fastmine.contrastive_loss(x, labels)
