"""The CUDA sources on the CPU shim, under ThreadSanitizer and AddressSanitizer."""

import functools
import os
import re
import subprocess

import pytest
import torch

from fastmine.backends import reference
from fastmine.backends.protocol import Batch, LossSums, Request, TripletRule, working_type
from python_tests.cases import hard_batch, labels_for
from python_tests.gpu.cuda_cases import DTYPES, assert_same_result, expected_scores, hub_batch
from python_tests.gpu.shim import build

driver = functools.cache(build.driver)


def barriers():
    for path in sorted([*build.KERNELS.glob("*.cu"), *build.KERNELS.glob("*.cuh")]):
        for number, line in enumerate(path.read_text("utf-8").splitlines(), 1):
            if re.search(r"__sync(threads|warp)\(", line):
                yield pytest.param(path, number, id=f"{path.name}:{number}")


def run(sanitizer, task, matrix, labels, **variables):
    shape = map(str, (DTYPES.index(matrix.dtype), *matrix.shape))
    options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
    return subprocess.run(
        [driver(sanitizer), task, *shape],
        input=b"".join(part.view(torch.uint8).numpy().tobytes() for part in (matrix, labels)),
        env=os.environ | options | variables,
        capture_output=True,
        timeout=60,
    )


def output(*arguments, **variables):
    done = run(*arguments, **variables)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return done.stdout


def unpack(data, like):
    parts = []
    for part in like:
        if isinstance(part, torch.Tensor):
            own, data = data[: part.nbytes], data[part.nbytes :]
            part = torch.frombuffer(bytearray(own), dtype=part.dtype).view(part.shape)
        parts.append(part)
    return parts


def batch_of(kind):
    if kind == "hub":
        return hub_batch(75, 70, torch.float16)
    if kind == "clusters":
        rows, labels, _ = hard_batch("mixed_clusters", 40, 7)
    elif kind == "two_chunks":
        rows, labels = torch.randn(515, 5), labels_for("shuffled", 515)
    elif kind == "one_row":
        rows, labels = torch.randn(1, 1).bfloat16(), labels_for("two", 1)
    else:
        rows, labels = torch.randn(37, 3, dtype=torch.float64), labels_for("shuffled", 37)
        rows[36, 2] = torch.nan
    return Batch(rows, None, labels, normalize=True)


def logits_of(classes, dtype):
    targets = torch.tensor([0, classes - 1, -100, -1, classes, 2**40, 1, 2, 3])
    return torch.randn(len(targets), classes).to(dtype), targets


@pytest.mark.parametrize("sanitizer", build.SANITIZERS)
@pytest.mark.parametrize("kind", ["hub", "clusters", "one_row", "two_chunks", "non_finite"])
def test_loss_is_clean_and_right(sanitizer, kind):
    batch = batch_of(kind)
    request = Request(grad=True, per_anchor=True)
    expected = reference.hinge_sums(batch, TripletRule(), request)
    data = output(sanitizer, "loss", batch.rows, batch.labels)
    result = LossSums(*unpack(data, LossSums.allocate(batch, request)))
    assert_same_result(result, expected, batch.rows.dtype)


@pytest.mark.parametrize("sanitizer", build.SANITIZERS)
@pytest.mark.parametrize("classes,dtype", [(5, torch.float64), (2100, torch.bfloat16)], ids=str)
def test_classifier_scores_are_clean_and_right(sanitizer, classes, dtype):
    logits, targets = logits_of(classes, dtype)
    expected = expected_scores(logits, targets).to(working_type(logits))
    [scores] = unpack(output(sanitizer, "scores", logits, targets), [expected])
    torch.testing.assert_close(scores, expected, equal_nan=True)


def test_the_order_of_blocks_and_threads_changes_no_bit():
    batch = hub_batch(75, 70, torch.float64)
    arguments = "address", "loss", batch.rows, batch.labels
    assert output(*arguments) == output(*arguments, FASTMINE_SHIM_BACKWARDS="1")


@pytest.mark.parametrize("path,line", list(barriers()))
def test_a_removed_barrier_is_caught(path, line):
    if path.name == "classifier.cu":
        arguments = "scores", *logits_of(2100, torch.float32)
    else:
        batch = batch_of("two_chunks" if path.name == "search.cuh" else "hub")
        arguments = "loss", batch.rows, batch.labels
    done = run("thread", *arguments, FASTMINE_SHIM_REMOVE=f"{path}:{line}")
    assert b"ThreadSanitizer: data race" in done.stderr
