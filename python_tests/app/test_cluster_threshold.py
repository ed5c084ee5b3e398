"""The default threshold of `fastmine cluster`."""

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from fastmine.app.inference.cluster_threshold import best_threshold
from fastmine.backends.protocol import Batch

LABELS = torch.arange(120) // 6


def held_out(noise):
    torch.manual_seed(0)
    rows = normalize(torch.randn(20, 16)[LABELS] + noise * torch.randn(120, 16))
    first, second = torch.triu_indices(120, 120, 1)
    distances, same = torch.pdist(rows).square(), LABELS[first] == LABELS[second]
    return Batch(rows, labels=LABELS), distances[same].numpy(), distances[~same].numpy()


@pytest.mark.parametrize("photos", [30, 120, 5000])
def test_no_distance_has_a_much_better_f_score(photos):
    batch, genuine, impostor = held_out(0.7)

    def f_score(threshold):  # each photo has five partners
        right, wrong = 5 * np.mean(genuine <= threshold), np.mean(impostor <= threshold)
        return 2 * right / (5 + right + wrong * (photos - 6))

    assert f_score(best_threshold(batch, photos)) > max(map(f_score, genuine)) - 0.02


def test_more_photos_get_a_stricter_threshold():
    batch = held_out(0.7)[0]
    assert best_threshold(batch, 20) > best_threshold(batch, 200) > best_threshold(batch, 20_000)


@pytest.mark.parametrize("photos", [1, 2, 10**6])
def test_separate_identities_stay_separate(photos):
    batch, genuine, impostor = held_out(0.05)
    assert 2 * genuine.max() < best_threshold(batch, photos) < impostor.min()
