"""Dot products, arrays and memory maps, and the CPU's scan, which reads a corpus where it lies."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastmine import distances, nearest_neighbors
from fastmine.backends import cpu
from fastmine.backends.cpu import instruction_sets, scan
from fastmine.metrics import matches, retrieval
from python_tests.metrics.test_retrieval import by_sorting
from python_tests.test_cpu_kernels import SHAPES, exact_squares, has_exact_ties, points

EVERY_INSTRUCTION_SET = pytest.mark.parametrize("instruction_set", instruction_sets.supported())


@pytest.fixture
def scanned(monkeypatch):
    monkeypatch.setattr(scan, "MOST_COPIED", 0)
    monkeypatch.setattr(matches, "is_mapped", lambda rows: True)
    for module in (matches, distances):
        monkeypatch.setattr(module, "is_in_memory", lambda rows: False)


def products(x, y):
    return -(x.double()[:, None] * y.double()).sum(2)


def assert_is_a_sort(result, d, exact_ties=False):
    found, indices = (part.cpu() for part in result)
    best, order = (part[:, : found.shape[1]] for part in d.sort(dim=1, stable=True))
    torch.testing.assert_close(found, best.to(found.dtype), rtol=2e-7, atol=0)
    of_indices = F.pad(d, (1, 0), value=torch.inf).gather(1, indices + 1)
    torch.testing.assert_close(of_indices, best, rtol=1e-13, atol=0)
    assert not exact_ties or indices.equal(order.where(best < torch.inf, -1))


def test_the_largest_products_come_first(backend):
    x, y = torch.tensor([[1.0, 0], [-1, 1]]), torch.tensor([[1.0, 0], [5, 3], [0, 0], [-1, -9]])
    found, indices = backend(nearest_neighbors, x, y, k=3, dot=True, beyond_cuda=True)
    assert indices.tolist() == [[1, 0, 2], [2, 0, 1]]
    assert found.tolist() == [[-5, -1, 0], [0, 1, 2]]


@pytest.mark.parametrize("k", [3, 35])
def test_products_with_labels_and_a_bound_equal_a_sort(backend, k):
    x, labels, beyond = points("grid", 45), torch.arange(45) % 3, torch.randint(-9, 9, (45,))
    d = products(x, x)
    d[(labels[:, None] == labels) | (d <= beyond[:, None])] = torch.inf
    options = {"k": k, "dot": True, "labels": labels, "beyond": beyond}
    assert_is_a_sort(backend(nearest_neighbors, x, **options), d, exact_ties=True)


@EVERY_INSTRUCTION_SET
@pytest.mark.parametrize("dot", [False, True], ids=["distance", "dot"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_filter_loses_no_neighbour(scanned, instruction_set, dot, shape):
    y = points(shape, 701, 37)
    own = torch.randperm(701)[:70]
    d = (products if dot else exact_squares)(y[own], y).scatter_(1, own[:, None], torch.inf)
    beyond = d.sort(1).values[:, 20].float()
    farther = d.where(d.float() > beyond[:, None], torch.inf)
    with instruction_sets.forced(instruction_set):
        for count, k in [(1, 5), (3, 1), (7, 40), (70, 3)]:
            options = {"k": k, "dot": dot, "self_indices": own[:count]}
            result = nearest_neighbors(y[own[:count]], y, **options)
            assert_is_a_sort(result, d[:count], has_exact_ties(shape))
            result = nearest_neighbors(y[own[:count]], y, **options, beyond=beyond[:count])
            assert_is_a_sort(result, farther[:count], has_exact_ties(shape))


@pytest.mark.parametrize("dot", [False, True], ids=["distance", "dot"])
@pytest.mark.parametrize("width", [1, 2, 1100])
@pytest.mark.parametrize("sizes", [(-1, 1), (-40, -20), (-30, 30), (10, 40)], ids=str)
def test_rows_of_any_lengths(scanned, dot, width, sizes):
    y = torch.randn(300, width).double() * 10 ** torch.empty(300, 1).double().uniform_(*sizes)
    d = (products if dot else exact_squares)(y[:9], y[9:])
    assert_is_a_sort(nearest_neighbors(y[:9], y[9:], k=4, dot=dot), d)


@pytest.mark.threaded
def test_more_queries_than_one_pass_takes(scanned):
    x, shares = points("grid", 4200, 5), []
    labels, beyond = torch.arange(4200) % 2, torch.randint(4, (4200,))
    options = {"k": 2, "labels": labels, "ref_labels": labels[:90], "beyond": beyond}
    d = exact_squares(x, x[:90]).round()
    d[(labels[:, None] == labels[:90]) | (d <= beyond[:, None])] = torch.inf
    assert_is_a_sort(nearest_neighbors(x, x[:90], **options, progress=shares.append), d, True)
    assert shares == sorted(shares) and shares[-1] == 1
    arguments = x, labels, x[:90], labels[:90]
    found = retrieval(*arguments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "MOST_COPIED", 2**30)
        assert found == pytest.approx(retrieval(*arguments), rel=1e-12)


@pytest.mark.parametrize("queries", [2, 20])
def test_a_scan_puts_zero_rows_at_a_right_angle(scanned, queries):
    y = torch.randn(60, 3) * (torch.arange(60) % 7 > 0)[:, None]
    found, indices = nearest_neighbors(y[:queries], y, k=60, cosine=True)
    expected = nearest_neighbors(y[:queries], y, k=60, cosine=True, backend="reference")
    torch.testing.assert_close(found, expected[0])
    assert indices[1].equal(expected[1][1])


@pytest.mark.parametrize("path", ["scan", "copy", "reference"])
@pytest.mark.parametrize("queries", [2, 20, 200])
def test_right_angles_go_to_the_lowest_rows_on_every_path(request, path, queries):
    if path == "scan":
        request.getfixturevalue("scanned")
    options = {"cosine": True, "backend": "reference" if path == "reference" else "cpu"}
    rows = torch.block_diag(torch.rand(queries, 9), torch.rand(300, 9))
    x, y, labels = rows[:queries], rows[queries:], torch.zeros(queries, dtype=torch.int64)
    assert (nearest_neighbors(x, y, k=5, **options)[1] == torch.arange(5)).all()
    assert retrieval(x, labels, y, torch.arange(300) // 3, **options)["map"] == 1


@EVERY_INSTRUCTION_SET
@pytest.mark.parametrize("shape", ["random", "grid", "nested_clusters", "equal", "outlier"])
@pytest.mark.parametrize("kind", ["one query", "alone", "cameras", "multi-hot"])
def test_a_scan_ranks_as_a_full_sort(scanned, instruction_set, shape, kind):
    y, y_labels, groups = points(shape, 90 if kind == "alone" else 403), torch.arange(403) % 9, {}
    arguments = [y[:19], torch.randint(11, (19,)), y, y_labels]
    if kind == "one query":
        arguments[:2] = y[:1], y_labels[:1]
    elif kind == "alone":
        arguments = [y, y_labels[:90]]
    elif kind == "cameras":
        groups = {"groups": torch.randint(3, (19,)), "gallery_groups": torch.randint(3, (403,))}
    else:
        arguments[1], arguments[3] = torch.rand(19, 70) < 0.03, torch.rand(403, 70) < 0.05
    with instruction_sets.forced(instruction_set):
        assert retrieval(*arguments, **groups) == by_sorting(*arguments, **groups)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"dot": True}, {"cosine": True}], ids=str)
@pytest.mark.parametrize("layout", ["f2", "f8", ">f4", "sliced", "reversed", "by column"])
def test_a_read_only_map_gives_what_a_tensor_does(tmp_path, layout, options):
    x, y = points("random", 5).numpy(), points("random", 900).half().numpy()
    stored = np.asfortranarray(y) if layout == "by column" else y
    np.save(tmp_path / "y.npy", stored.astype(layout) if "f" in layout else stored)
    mapped = np.load(tmp_path / "y.npy", mmap_mode="r")
    part = {"sliced": np.s_[::2, :7], "reversed": np.s_[::-1, :]}.get(layout, np.s_[:, :])
    sides = x[:, part[1]], mapped[part]
    copies = (torch.tensor(np.array(side, "f8")) for side in sides)
    expected, expected_indices = nearest_neighbors(*copies, k=3, **options, backend="reference")
    found, indices = nearest_neighbors(*sides, k=3, **options)
    assert indices.equal(expected_indices)
    assert found.dtype == (torch.float64 if layout == "f8" else torch.float32)
    torch.testing.assert_close(found.float(), expected.float())


@pytest.mark.parametrize("queries", [1, 9])
def test_a_scan_names_a_bad_row_that_it_would_have_skipped(scanned, queries):
    y, labels = points("random", 50), [0] * 50
    y[31, 2] = torch.inf
    with pytest.raises(ValueError, match="row 31 of references"):
        nearest_neighbors(y[:queries], y, labels=labels[:queries], ref_labels=labels, dot=True)
    with pytest.raises(ValueError, match="row 31 of gallery"):
        retrieval(y[:queries], labels[:queries], y, labels)


def test_only_rows_that_are_known_to_be_in_memory_are_copied_for_speed(monkeypatch, tmp_path):
    monkeypatch.setattr(scan, "MOST_COPIED", 0)
    array, labels = np.random.default_rng(0).normal(size=(2000, 4)), np.arange(2000) // 2
    np.save(tmp_path / "rows.npy", array)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r+")
    in_memory = array, array[:], torch.tensor(array)
    for rows in (*in_memory, mapped, np.asarray(mapped), torch.from_numpy(mapped)):
        with (
            mock.patch.object(cpu, "scan_nearest", wraps=cpu.scan_nearest) as searches,
            mock.patch.object(cpu, "scan_match_ranks", wraps=cpu.scan_match_ranks) as rankings,
        ):
            nearest_neighbors(rows)
            retrieval(rows, labels, with_map=False)
            retrieval(array[:200], labels[:200], rows, labels)
        is_copied = any(rows is other for other in in_memory)
        assert (searches.call_count, rankings.call_count) == ((0, 0) if is_copied else (2, 1))


LIMITED = """
import re, resource, sys, numpy as np, torch, fastmine
torch.set_num_threads(1)  # each thread has a stack, which counts
from fastmine import metrics
corpus = np.memmap(sys.argv[1], np.float16, "r", shape=(180_000, 384))
queries, labels = np.ones((3, 384), np.float32), np.arange(len(corpus))
held = int(re.findall(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[0]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (held + 100_000_000, resource.RLIM_INFINITY))
print(fastmine.nearest_neighbors(queries[:, :380], corpus[:, :380], cosine=True)[1].max().item())
print(metrics.ranking(queries, corpus, {0: {1: 1}}, dot=True)["mrr_at_10"])
print(metrics.retrieval(queries[:1], [3], corpus, labels // 100)["minp"])
print(metrics.identification(queries, [0, -1, -1], corpus, labels, fpir=0.5)["tpir"])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits private memory alone")
def test_a_corpus_larger_than_the_memory_allowed(tmp_path):
    with (tmp_path / "zeros").open("wb") as file:
        file.truncate(180_000 * 384 * 2)  # 138 MB, of which none is stored
    command = [sys.executable, "-c", LIMITED, tmp_path / "zeros"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    assert done.stdout.split() == ["0", "0.5", "0.25", "0.0"], done.stderr


MANY_THREADS = """
import torch
from bench.memory import peak_megabytes
from fastmine.backends.cpu import scan
from fastmine.metrics import matches, retrieval
torch.set_num_threads(32)
x, labels, found = torch.randn(300_032, 4), torch.arange(300_032) % 2, {}
arguments = x[:32], labels[:32], x[32:], labels[32:]
scan.MOST_COPIED, matches.is_mapped = 0, lambda rows: True
assert peak_megabytes(lambda: found.update(retrieval(*arguments))) < 300
torch.set_num_threads(1)
assert found == retrieval(*arguments)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the measure of memory is Linux's")
def test_many_threads_rank_large_classes_in_little_memory():
    subprocess.run([sys.executable, "-c", MANY_THREADS], check=True, cwd=Path(__file__).parents[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dot": True, "cosine": True}, "only one can be True"),
        ({"dot": 1}, "dot must be True or False"),
        ({"references": np.eye(2, dtype="i1")}, "references has dtype int8"),
        ({"references": np.ma.masked_equal(np.eye(2), 0)}, "masked entries"),
        ({"references": [[1.0, 0]]}, "a tensor or a NumPy array, not list"),
        ({"references": np.ones(2)}, "references must be 2-d"),
        ({"references": np.ones((0, 2)), "dot": True}, "only 0 other rows"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nearest_neighbors(np.eye(2), **options)
