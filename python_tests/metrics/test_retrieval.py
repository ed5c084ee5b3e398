import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastmine.backends.cpu import instruction_sets
from fastmine.metrics import matches, retrieval


def clusters(count=60, classes=7, width=8, grid=False):
    labels = torch.randint(classes, (count,))
    centres = torch.randn(classes, width, generator=torch.Generator().manual_seed(1))
    rows = centres[labels] + torch.randn(count, width)
    return (rows.round() if grid else rows), labels


def by_sorting(x, labels, y=None, y_labels=None, groups=None, gallery_groups=None, k=(1, 5, 10)):
    """The definitions, a query at a time."""
    alone, found = y is None, []
    if alone:
        y, y_labels, gallery_groups = x, labels, groups
    for i, row in enumerate(x.double()):
        order = (y.double() - row).square().sum(1).argsort(stable=True)
        same = y_labels == labels[i] if labels.dim() == 1 else (y_labels & labels[i]).any(1)
        ignored = torch.arange(len(y)) == (i if alone else -1)
        if groups is not None:
            ignored |= same & (gallery_groups == groups[i])
        ranks = np.flatnonzero(same[order[~ignored[order]]].numpy()) + 1
        if count := len(ranks):
            precisions = np.arange(1, count + 1) / ranks
            recalls = {f"recall_at_{depth}": ranks[0] <= depth for depth in k}
            within_r = precisions[ranks <= count].sum() / count
            whole = {"map": precisions.mean(), "minp": precisions[-1]}
            found.append(recalls | {"map_at_r": within_r} | whole)
    means = {name: np.mean([query[name] for query in found]) for name in found[0]}
    return pytest.approx(means | {"queries": len(found)}, rel=1e-12)


def test_worked_on_paper():
    # The last point has no match, so it is found but does not search.
    x, labels = torch.tensor([0.0, 1, 2.5, 4.5, 10, 30])[:, None], [0, 0, 1, 0, 1, 2]
    assert retrieval(x, labels, k=(1, 5)) == pytest.approx(
        {
            "recall_at_1": 2 / 5,
            "recall_at_5": 1,
            "map_at_r": (1 / 2 + 1 / 2 + 0 + 1 / 4 + 0) / 5,
            "map": (5 / 6 + 5 / 6 + 1 / 4 + 7 / 12 + 1 / 2) / 5,
            "minp": (2 / 3 + 2 / 3 + 1 / 4 + 2 / 3 + 1 / 2) / 5,
            "queries": 5,
        }
    )


def test_only_a_match_from_the_querys_own_camera_is_ignored():
    gallery, cameras = torch.tensor([[1.0], [2], [3]]), {"gallery_groups": [0, 0, 1]}
    found = retrieval(torch.zeros(2, 1), [7, 8], gallery, [7, 8, 7], groups=[0, 0], **cameras)
    assert (found["queries"], found["recall_at_1"], found["map"]) == (1, 0, 1 / 2)


@pytest.mark.parametrize("grid", [False, True], ids=["distinct", "tied"])
@pytest.mark.parametrize("kind", ["alone", "gallery", "cameras", "alone with cameras", "multi-hot"])
def test_equals_a_full_sort(backend, kind, grid):
    x, labels = clusters(grid=grid)
    arguments, groups = [x, labels], {}
    if "alone" not in kind:
        arguments += clusters(150, 6, grid=grid)
    if kind == "alone with cameras":
        groups["groups"] = torch.randint(3, (60,))
    if kind in ("cameras", "multi-hot"):
        groups = {"groups": torch.randint(3, (60,)), "gallery_groups": torch.randint(3, (150,))}
    if kind == "multi-hot":
        arguments[1], arguments[3] = torch.rand(60, 70) < 0.03, torch.rand(150, 70) < 0.05
    expected = by_sorting(*arguments, **groups)
    assert backend(retrieval, *arguments, **groups, beyond_cuda=True) == expected
    del expected.expected["map"], expected.expected["minp"]
    assert backend(retrieval, *arguments, **groups, with_map=False) == expected


@pytest.mark.parametrize("gallery", [False, True])
def test_searching_in_parts_changes_nothing(monkeypatch, gallery):
    x, labels = clusters(classes=12)
    arguments = (x, labels.clamp(3, 10), *(clusters() if gallery else ()))
    whole = retrieval(*arguments, with_map=False)
    monkeypatch.setattr(matches, "DEEPEST_SEARCH", 1)
    assert retrieval(*arguments, with_map=False) == pytest.approx(whole)
    monkeypatch.setattr(matches, "NEIGHBOURS_AT_ONCE", 30)
    assert retrieval(*arguments, with_map=False) == pytest.approx(whole)


@pytest.mark.parametrize("instruction_set", instruction_sets.supported())
@pytest.mark.parametrize("scale", [0, 1, 2.0**-90, 2.0**70], ids=["equal", "1", "tiny", "huge"])
def test_large_classes_with_many_ties(instruction_set, scale):
    (x, labels), (y, y_labels) = (clusters(count, 3, 20, grid=True) for count in (101, 2501))
    arguments = scale * x, labels, scale * y, y_labels
    groups = {"groups": torch.randint(4, (101,)), "gallery_groups": torch.randint(4, (2501,))}
    expected = by_sorting(*arguments, **groups)
    with instruction_sets.forced(instruction_set):
        assert retrieval(*arguments, **groups) == expected
        del expected.expected["map"], expected.expected["minp"]
        assert retrieval(*arguments, **groups, with_map=False) == expected


def test_agrees_with_pytorch_metric_learning_and_scikit_learn():
    calculators = pytest.importorskip("pytorch_metric_learning.utils.accuracy_calculator")
    inference = pytest.importorskip("pytorch_metric_learning.utils.inference")
    from pytorch_metric_learning.distances import CosineSimilarity
    from sklearn.metrics import label_ranking_average_precision_score

    (x, labels), (y, y_labels) = clusters(), clusters(150)
    found = retrieval(x, labels, y, y_labels, cosine=True)
    names = "precision_at_1", "mean_average_precision_at_r", "mean_average_precision"
    peer = calculators.AccuracyCalculator(names, knn_func=inference.CustomKNN(CosineSimilarity()))
    theirs = peer.get_accuracy(x, labels, y, y_labels)
    ours = [found[name] for name in ("recall_at_1", "map_at_r", "map")]
    assert ours == pytest.approx([theirs[name] for name in names])
    truth, cosines = labels[:, None] == y_labels, F.normalize(x) @ F.normalize(y).T
    assert found["map"] == pytest.approx(label_ranking_average_precision_score(truth, cosines))


@pytest.mark.parametrize("option", ["normalize", "cosine"])
def test_lengths_do_not_count_once_rows_are_normalised(option):
    x, labels = clusters()
    found = retrieval(x * torch.rand(60, 1), labels, **{option: True})
    assert found == by_sorting(F.normalize(x.double()), labels)


@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8"])
def test_takes_arrays_as_they_come(dtype):
    x, labels = clusters(grid=True)
    array = x.numpy().astype(dtype)[:, ::-1]
    array.flags.writeable = False
    assert retrieval(array, labels.numpy().astype("u2"), k=3) == by_sorting(x, labels, k=[3])


def test_takes_embeddings_on_a_device_and_labels_on_the_cpu(lazy):
    x, labels = clusters()
    assert retrieval(x.to(lazy).requires_grad_(), labels, backend="cpu") == by_sorting(x, labels)


ROWS, LABELS = torch.eye(4), [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [0, 1, 2, 3]}, "no query has a match"),
        ({"labels": [0, 1, 2, 3], "with_map": False}, "no query has a match"),
        ({"groups": LABELS}, "no query has a match.*another group"),
        ({"labels": [0, 1]}, "labels has 2 rows but queries has 4"),
        ({"gallery": ROWS}, "gallery and gallery_labels must be given together"),
        ({"gallery": ROWS[:, :3], "gallery_labels": LABELS}, "gallery has 3 columns"),
        ({"gallery": ROWS[:0], "gallery_labels": []}, "gallery has no rows"),
        ({"gallery": ROWS / 0, "gallery_labels": LABELS}, "row 0 of gallery holds NaN"),
        ({"gallery": ROWS, "gallery_labels": LABELS, "groups": LABELS}, "given together"),
        ({"gallery_groups": LABELS}, "gallery, which was not given"),
        ({"groups": [0, 1]}, "groups has 2 rows but queries has 4"),
        ({"groups": [0.5] * 4}, "groups must be a 1-d list of integers"),
        ({"k": (1, 0)}, "k must be at least 1"),
        ({"queries": np.eye(4, dtype=int)}, "queries has dtype int64"),
        ({"queries": ROWS.tolist()}, "a tensor or a NumPy array, not list"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        retrieval(**{"queries": ROWS, "labels": LABELS} | options)
