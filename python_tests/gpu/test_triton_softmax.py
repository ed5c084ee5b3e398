"""The Triton softmax kernels across tiles and splits, and what the host does for them."""

import itertools

import pytest
import torch

import fastmine
from fastmine.backends import cpu
from fastmine.backends.protocol import Batch, Request, SoftmaxRule
from python_tests.cases import assert_near
from python_tests.gpu.triton_cases import DEVICE, moved

pytest.importorskip("triton")
from fastmine.backends import triton as backend
from fastmine.backends.triton import launch
from python_tests.gpu.test_triton_host import Operations, peak_bytes
from python_tests.gpu.test_triton_host import launches as launches

RULES = {
    "pairs": SoftmaxRule("pairs", 9, 1, 0.3, 0.1),
    "mean": SoftmaxRule("mean", 9, 1, 0.3, 0.1),
    "separate": SoftmaxRule("separate", 9, 2, 0.3, 0.1),
    "self_paced": SoftmaxRule("joint", 9, 1, 0.6, 0.4, self_paced=True),
    "angular": SoftmaxRule("pairs", 9, angular=True, angle=1.3),
    "both_ways": SoftmaxRule("pairs", 9, both_ways=True),
}


def batch_for(name, rows, refs, normalize=True, width=5):
    x, labels = torch.randn(rows, width), torch.randint(rows // 3, (rows,))
    batch = Batch(x, labels=labels, metric="dot", normalize=normalize)
    if name in ("angular", "both_ways"):
        return batch._replace(refs=torch.randn(refs or rows, width), labels=torch.arange(rows))
    if refs:
        others, own = torch.randint(rows // 3, (refs,)), torch.randint(-1, refs, (rows,))
        return batch._replace(refs=torch.randn(refs, width), ref_labels=others, self_indices=own)
    return batch


def sums_like_the_cpus(batch, rule, tolerance=2e-5):
    weights = torch.linspace(-1, 2, len(batch.rows))
    request = Request(True, batch.refs is not None, True, weights, True)
    result = backend.softmax_sums(
        moved(batch), rule, request._replace(anchor_weights=weights.to(DEVICE))
    )
    refs = None if batch.refs is None else batch.refs.double()
    doubled = batch._replace(rows=batch.rows.double(), refs=refs)
    expected = cpu.softmax_sums(doubled, rule, request._replace(anchor_weights=weights.double()))
    assert result.counts.tolist() == expected.counts.tolist()
    torch.testing.assert_close(result.sums.cpu(), expected.sums, rtol=tolerance, atol=0)
    for part, expected_part in zip(
        result.tensors().values(), expected.tensors().values(), strict=True
    ):
        if expected_part is not None:
            assert_near(part, expected_part, tolerance)
    return result


@pytest.mark.parametrize(
    "name,refs,normalize",
    [
        ("pairs", None, True),
        ("mean", None, False),
        ("separate", 131, False),
        ("self_paced", None, True),
        ("angular", 131, True),
        ("both_ways", 131, False),
    ],
)
def test_several_tiles_and_splits(monkeypatch, name, refs, normalize):
    monkeypatch.setattr(launch, "PROGRAMS", 8 if name == "both_ways" else 4)
    batch = batch_for(name, 67, refs, normalize)
    batch.rows[65] = 0
    sums_like_the_cpus(batch, RULES[name])


@pytest.mark.parametrize("rows,noise", [(20, 1e-4), (80, 0.05)], ids=["one tile", "two tiles"])
def test_supcon_in_very_tight_classes(rows, noise):
    """A positive's weight is then the small difference between its share and 1/P."""
    labels = torch.arange(rows) % 5
    x = torch.randn(5, 64)[labels] + noise * torch.randn(rows, 64)
    batch = Batch(x, labels=labels, metric="dot", normalize=True)
    request, rule = Request(grad=True), SoftmaxRule("mean", 250)
    expected = cpu.softmax_sums(batch._replace(rows=x.double()), rule, request)
    assert_near(backend.softmax_sums(moved(batch), rule, request).grad, expected.grad, 1e-4)


def test_dot_products_of_long_anchors_and_short_references():
    batch = batch_for("both_ways", 9, 11, normalize=False)
    batch = batch._replace(rows=1e4 * (batch.rows + 2), refs=1e-4 * batch.refs)
    sums_like_the_cpus(batch, SoftmaxRule(), 1e-4)


def test_deterministic_sums_do_not_depend_on_the_order_of_the_tiles(monkeypatch):
    batch, results = batch_for("both_ways", 9, 131, normalize=False), []
    torch.use_deterministic_algorithms(True)
    try:
        for order in (lambda tile: tile, lambda tile: 2 - tile):
            if DEVICE == "cpu":  # a GPU finds orders of its own
                tile_at = backend.tiles.tile_at
                monkeypatch.setattr(
                    backend.softmax,
                    "tile_at",
                    lambda frame, tile, *sizes, f=order, at=tile_at: at(frame, f(tile), *sizes),
                )
            results.append(sums_like_the_cpus(batch, RULES["both_ways"]).grad)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(*results)


@pytest.mark.parametrize("name", RULES)
def test_a_loss_takes_few_launches_and_no_other_work(launches, name):
    for rows, bank, normalize in itertools.product((64, 2048, 65_536), *[(False, True)] * 2):
        batch = batch_for(name, rows, rows * bank, normalize or name == "angular", width=1)
        launches.clear()
        with Operations() as operations:
            backend.softmax_sums(batch, RULES[name], Request(True, bank, bank, None, bank))
        assert len(launches) == (6 if name == "pairs" else 5)
        assert operations.names <= {"empty", "empty_like", "new_empty"}


def test_few_anchors_and_many_classes_fill_the_gpu(launches, monkeypatch):
    programs = []
    monkeypatch.setattr(launch.Kernel, "launch", lambda _, count, *__: programs.append(count))
    backend.softmax_sums(
        batch_for("angular", 512, 500_000, width=1), RULES["angular"], Request(True)
    )
    assert programs[1] == programs[3] == launch.PROGRAMS


def test_forward_and_backward_of_65536_rows_take_under_200_mb(launches):
    x = torch.zeros(65_536, 128, device=DEVICE, requires_grad=True)
    labels = torch.arange(len(x), device=DEVICE) % 2
    peak = peak_bytes(lambda: fastmine.ntxent_loss(x, labels, backend="triton").backward())
    print(f"NT-Xent: {peak / 1e6:.0f} MB")
    assert 16 * x.numel() <= peak < 200e6


def test_an_unknown_form_is_an_error():
    with pytest.raises(ValueError, match="unknown rule"):
        backend.softmax_sums(batch_for("pairs", 3, None), SoftmaxRule("sum"), Request())
