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


def photos_of(people, each, noise=0.7):
    torch.manual_seed(1)
    rows = torch.randn(people, 16).repeat_interleave(each, 0)
    return normalize(rows + noise * torch.randn_like(rows))


@pytest.mark.parametrize(("people", "each"), [(5, 6), (20, 6), (400, 6), (60, 2)])
def test_no_distance_has_a_much_better_f_score(people, each):
    batch, genuine, impostor = held_out(0.7)
    partners, others = each - 1, (people - 1) * each

    def f_score(threshold):
        right, wrong = partners * np.mean(genuine <= threshold), np.mean(impostor <= threshold)
        return 2 * right / (partners + right + wrong * others)

    found = best_threshold(batch, photos_of(people, each))
    assert f_score(found) > max(map(f_score, genuine)) - 0.04


def test_more_people_get_a_stricter_threshold():
    few, more, many = (best_threshold(held_out(0.7)[0], photos_of(n, 6)) for n in (3, 30, 500))
    assert few > more > many


def test_people_with_fewer_photos_than_in_validation_get_a_stricter_threshold():
    batch = held_out(0.7)[0]
    assert best_threshold(batch, photos_of(120, 1)) < best_threshold(batch, photos_of(20, 6))


@pytest.mark.parametrize(("people", "each"), [(1, 1), (2, 1), (500, 2)])
def test_separate_identities_stay_separate(people, each):
    batch, genuine, impostor = held_out(0.05)
    found = best_threshold(batch, photos_of(people, each, 0.05))
    assert 2 * genuine.max() < found < impostor.min()
