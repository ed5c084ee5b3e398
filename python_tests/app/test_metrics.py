import torch
import torch.nn.functional as F

from fastmine.app.report import hard_examples
from fastmine.train import from_bytes, to_bytes


def clusters(identities=12, each=9, noise=0.8):
    labels = torch.arange(identities).repeat_interleave(each)
    return torch.randn(identities, 8)[labels] + noise * torch.randn(len(labels), 8), labels


def test_a_wrong_label_tops_the_hard_examples():
    x, labels = clusters(noise=0.1)
    labels[20] = 7
    x = F.normalize(x)
    assert hard_examples.hardest_triplets(x, labels, 3)[0].anchor == 20


def test_bytes_keep_distances():
    x = F.normalize(torch.randn(50, 128))
    codes = to_bytes(x)
    assert codes.numpy().nbytes == 50 * 128
    assert (torch.pdist(from_bytes(codes)) ** 2 - torch.pdist(x) ** 2).abs().max() < 0.01
