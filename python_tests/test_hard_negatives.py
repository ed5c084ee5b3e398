"""`nearest_neighbors` with `labels` and `beyond`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastmine import nearest_neighbors
from fastmine.backends.cpu import instruction_sets
from python_tests.test_cpu_kernels import exact_squares, has_exact_ties, points

INF = torch.inf
LINE = torch.tensor([[0.0], [0], [1], [2], [-2], [5]])


def test_worked_on_paper(backend):
    labels = torch.tensor([7, 8, 7, 9, 8, 7])
    found, indices = backend(nearest_neighbors, LINE, k=3, labels=labels, beyond=1)
    assert indices.tolist() == [
        [3, 4, -1],
        [3, 5, -1],
        [4, -1, -1],
        [0, 1, 5],
        [0, 2, 3],
        [3, 1, 4],
    ]
    assert found[2].tolist() == [9, INF, INF]


@pytest.mark.parametrize("k", [1, 2])
def test_a_query_with_no_other_label_gets_nothing(backend, k):
    x = points("random", 8 if backend.slow else 900)
    found, indices = backend(nearest_neighbors, x, k=k, labels=[5] * len(x))
    assert found.eq(INF).all() and indices.eq(-1).all()


def test_beyond_0_skips_only_equal_rows(backend):
    _, indices = backend(nearest_neighbors, LINE, beyond=0)
    assert indices[:, 0].tolist() == [2, 2, 0, 2, 0, 3]


def check(search, x, y, k, labels, ref_labels, quantiles, exact_ties, **distance):
    """Compares a search with a sort of float64 distances. `quantiles` places each query's bound."""
    refs = x if y is None else y
    sides = [F.normalize(side.double()) if "cosine" in distance else side for side in (x, refs)]
    d = exact_squares(*sides)
    d = d.round() if exact_ties and x.equal(x.round()) else d
    d = d / 2 if "cosine" in distance else d.sqrt() if "squared" in distance else d
    options, bound = {}, torch.full((len(x), 1), -1.0).double()
    if quantiles is not None:
        places = (quantiles * (len(refs) - 1)).long()[:, None]
        # Unless ties are exact, a bound lies just off a distance, on either side of it.
        shift = 1 if exact_ties else 1 + 2e-5 * torch.randn(len(x), 1).sign()
        bound = (d.sort(1).values.gather(1, places) * shift).to(x.dtype).double()
        options["beyond"] = bound[:, 0]
    if labels is not None:
        other = labels if y is None else ref_labels
        same = (
            labels[:, None] == other if labels.dim() == 1 else labels.float() @ other.float().T > 0
        )
        d = d.masked_fill(same, INF)
        options |= {"labels": labels, "ref_labels": None if y is None else ref_labels}
    if y is None:
        d.fill_diagonal_(INF)
    found, indices = search(nearest_neighbors, x, y, k=k, **options, **distance)
    found, indices = found.cpu().double(), indices.cpu()
    assert (found > bound).all() and indices.eq(-1).equal(found.isinf())
    close = {"rtol": 1e-5, "atol": 1e-20}
    torch.testing.assert_close(found, F.pad(d, (1, 0), value=INF).gather(1, indices + 1), **close)
    # No row that is clearly beyond the bound was passed over.
    missed = F.pad(d, (1, 0)).scatter(1, indices + 1, INF)[:, 1:]
    assert not ((missed > bound * (1 + 1e-5) + 1e-20) & (missed < found[:, -1:] * (1 - 1e-5))).any()
    assert (found[:, 1:] >= found[:, :-1]).all()
    if exact_ties:
        best, order = d.where(d > bound, INF).sort(dim=1, stable=True)
        assert indices.equal(order.where(best < INF, -1)[:, :k])


@pytest.mark.parametrize(
    ("kind", "k"),
    [("labels", 1), ("beyond", 1), ("both", 4), ("both", 35), ("multi-hot", 4), ("references", 4)],
)
def test_equals_a_sort(backend, kind, k):
    x, y = points("grid", 45), points("grid", 70) if kind == "references" else None
    labels = {"beyond": None, "multi-hot": torch.rand(45, 70) < 0.1}.get(kind, torch.arange(45) % 3)
    quantiles = None if kind == "labels" else torch.rand(45).sqrt()
    check(backend, x, y, k, labels, torch.randint(4, (70,)), quantiles, exact_ties=True)


@pytest.mark.parametrize("distance", [{"cosine": True}, {"squared": False}], ids=str)
def test_the_bound_is_in_the_chosen_distance(backend, distance):
    check(backend, points("random", 40), None, 3, None, None, torch.rand(40), False, **distance)


@pytest.mark.parametrize("instruction_set", instruction_sets.supported())
@pytest.mark.parametrize("shape", ["random", "grid", "nested_clusters", "outlier"])
@pytest.mark.parametrize(
    ("queries", "k", "distance"),
    [
        (None, 2, {}),
        (3, 5, {}),
        (30, 4, {}),
        (30, 1, {"cosine": True}),
        (200, 90, {"squared": False}),
        (200, 1, {}),
        (200, 3, {"cosine": True}),
        (200, 2, {"squared": False}),
    ],
    ids=[
        "symmetric",
        "thin",
        "scan",
        "unit scan",
        "whole rows",
        "filter",
        "unit filter",
        "lengths",
    ],
)
def test_each_cpu_kernel(instruction_set, shape, queries, k, distance):
    y, ref_labels = points(shape, 1601, 70), torch.randint(9, (1601,))
    x, labels = (y, ref_labels) if queries is None else (y[:queries], ref_labels[:queries].flip(0))
    quantiles = torch.rand(len(x)) ** 3
    quantiles[1::7], quantiles[2::7] = 1, 0.999  # these come up short
    arguments = x, None if queries is None else y, k, labels, ref_labels

    def search(function, *arguments, **options):
        with instruction_sets.forced(instruction_set):
            return function(*arguments, **options)

    if "cosine" in distance and shape == "grid":
        y[:, -1] = 1  # no zero rows
    exact_ties = has_exact_ties(shape) and not distance
    check(search, *arguments, quantiles, exact_ties, **distance)
    if queries:
        check(search, *arguments, None, exact_ties, **distance)


@pytest.mark.parametrize("queries", [3, 30, 200], ids=["thin", "scan", "filter"])
def test_each_cpu_kernel_reads_every_word_of_multi_hot_labels(queries):
    y, ref_labels = points("grid", 1601, 70), torch.rand(1601, 130) < 0.08
    x, labels = y[:queries], ref_labels[:queries].flip(0)
    check(lambda search, *a, **o: search(*a, **o), x, y, 4, labels, ref_labels, None, True)


@pytest.mark.parametrize("size", [2.0**-60, 2.0**50])
def test_magnitudes_where_floats_give_way_to_doubles(size):
    x = points("grid", 300)
    expected = nearest_neighbors(x, k=3, beyond=2)[1]
    assert nearest_neighbors(size * x, k=3, beyond=2 * size**2)[1].equal(expected)


def test_a_returned_distance_as_the_bound_gives_the_next_rows():
    x = points("random", 900, 200)
    found, indices = nearest_neighbors(x, k=2)
    assert nearest_neighbors(x, beyond=found[:, 0])[1].equal(indices[:, 1:])


@pytest.mark.parametrize(
    "beyond", [np.float16(1), [1] * 6, np.ones(6, "u1"), torch.tensor(1.0, requires_grad=True)]
)
def test_beyond_takes_numbers_in_any_form(beyond):
    assert nearest_neighbors(LINE, beyond=beyond)[1][:, 0].tolist() == [3, 3, 4, 0, 0, 3]


def test_infinite_bounds(backend):
    x = points("random", 40)
    indices = backend(nearest_neighbors, x, k=2, beyond=torch.tensor([-INF, INF] * 20))[1].cpu()
    assert indices[::2].equal(nearest_neighbors(x, k=2)[1][::2]) and indices[1::2].eq(-1).all()


def test_on_a_device_without_kernels(lazy):
    options = {"k": 2, "labels": [0, 1] * 3, "beyond": torch.ones(6), "backend": "cpu"}
    indices = nearest_neighbors(LINE.to(lazy), **options)[1]
    assert indices.device == lazy and indices.cpu().equal(nearest_neighbors(LINE, **options)[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beyond": float("nan")}, "beyond holds NaN"),
        ({"beyond": torch.ones(6, 1)}, r"beyond has shape \(6, 1\).*6 queries"),
        ({"beyond": "far"}, "beyond must hold numbers"),
        ({"beyond": True}, "beyond must hold numbers"),
        ({"labels": [0, 1]}, "labels has 2 rows but queries has 6"),
        ({"ref_labels": [0] * 6, "references": LINE}, "labels is missing"),
        ({"labels": [0] * 6, "references": LINE}, "references and ref_labels must be given"),
        ({"labels": [0] * 6, "k": 6}, "only 5 other rows"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nearest_neighbors(LINE, **options)


@pytest.mark.parametrize("classes", [None, 2, 200])
@pytest.mark.parametrize("kind", ["right angles", "copies"])
def test_crowds_of_ties(classes, kind):
    """Rows that share no column tie, as do copies, of which some have one label throughout."""
    labels = None if classes is None else torch.randint(classes, (1601,))
    which = torch.randint(500 if kind == "right angles" else 130, (1601,))
    x = (torch.eye(500) if kind == "right angles" else points("grid", 130, 500))[which]
    if classes and kind == "copies":
        labels[(which < 20) | ((which < 40) & (torch.arange(1601) < 1000))] = 0
    squares = x.square().sum(1)
    d = squares[:, None] + squares - 2 * x @ x.T
    d = d.fill_diagonal_(INF) if labels is None else d.masked_fill(labels[:, None] == labels, INF)
    expected = d.argsort(dim=1, stable=True)
    for k in (1, 2, 5):
        assert nearest_neighbors(x, k=k, labels=labels)[1].equal(expected[:, :k])
