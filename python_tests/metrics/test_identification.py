import numpy as np
import pytest
import torch

from fastmine.metrics import identification


def people(count, identities, grid=False):
    labels = torch.randint(identities, (count,))
    centres = torch.randn(40, 6, generator=torch.Generator().manual_seed(1))
    rows = centres[labels] + 0.5 * torch.randn(count, 6)
    return (rows.round() if grid else rows), labels


def test_worked_on_paper():
    # The known probes lie 1, 3 and 5 from their own row, and one lies 1 from the wrong row.
    gallery = np.array([[0.0], [100]])
    probes = np.array([1.0, 3, 105, 99, 2, 4, 6, 8])[:, None]
    found = identification(probes, [0, 0, 1, 0, 7, 7, 8, 9], gallery, [0, 1], fpir=[0.25, 0.5, 0.1])
    assert found["tpir"] == [2 / 4, 3 / 4, None]
    assert 9 <= found["threshold"][0] < 16 and 25 <= found["threshold"][1] < 36
    assert (found["threshold"][2], found["known_probes"], found["strangers"]) == (None, 4, 4)


@pytest.mark.parametrize("grid", [False, True], ids=["distinct", "tied"])
@pytest.mark.parametrize("cameras", [1, 2])
def test_equals_the_definition(grid, cameras):
    (x, labels), (y, y_labels) = people(300, 40, grid), people(50, 20, grid)
    d, same = (x[:, None].double() - y).square().sum(2), labels[:, None] == y_labels
    stranger, groups = ~same.any(1), {}
    if cameras > 1:
        groups = {"groups": torch.randint(2, (300,)), "gallery_groups": torch.randint(2, (50,))}
        ignored = same & (groups["groups"][:, None] == groups["gallery_groups"])
        d, same = d.masked_fill(ignored, torch.inf), same & ~ignored
    least, nearest = d.min(1)
    refused = least[stranger].sort().values[int(0.1 * stranger.sum())]
    named_rightly = (least < refused) & (y_labels[nearest] == labels)
    found = identification(x, labels, y, y_labels, fpir=0.1, **groups)
    assert found["tpir"] == int(named_rightly.sum()) / int(same.any(1).sum())
    assert (least[stranger] <= found["threshold"]).equal(least[stranger] < refused)


def test_strangers_alone_give_a_threshold():
    found = identification(torch.arange(1.0, 101)[:, None], [-1] * 100, torch.zeros(1, 1), [0])
    assert found["tpir"] is None and 1 <= found["threshold"] < 4


def test_no_one_is_named_where_strangers_equal_the_gallery():
    found = identification(torch.ones(4, 2), [0, 1, 2, 3], torch.ones(1, 2), [0], fpir=0.5)
    assert (found["tpir"], found["threshold"]) == (0, -1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fpir": 1}, "fpir is 1 but"),
        ({"gallery": None}, "gallery must be a tensor"),
        ({"labels": [0]}, "labels has 1 rows but probes has 2"),
        ({"labels": torch.eye(2), "gallery_labels": torch.eye(2)}, "one identity"),
    ],
)
def test_bad_input_is_named(options, message):
    rows = torch.eye(2)
    arguments = {"probes": rows, "labels": [0, 1], "gallery": rows, "gallery_labels": [0, 1]}
    with pytest.raises((TypeError, ValueError), match=message):
        identification(**arguments | options)
