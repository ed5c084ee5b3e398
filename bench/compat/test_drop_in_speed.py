"""Times each stand-in beside its library, and alone on large batches.

    MALLOC_ARENA_MAX=1 pytest -q bench/compat

A whole run takes 8 GB, and rewrites the tables of docs/migration.md. A part (-k, -s) prints them.
"""

import statistics
import timeit
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bench.compat.steps import (
    AT_LARGEST,
    INPUTS,
    LARGEST,
    LIBRARY,
    STAND_IN,
    STEPS,
    TENFOLD,
    USUAL,
)
from bench.memory import peak_megabytes
from bench.report import ROOT, figure, rewrite, rows

SECONDS = 0.05  # for each measurement, unless three calls take longer
ONCE = 0.3  # a call of this many seconds is timed once

# At the usual size a join would take the library 200 GB.
RACES = [(s, i) for s in STEPS for i in INPUTS if not (STEPS[s].joins and i == USUAL)]
GROWTH = [(s, i) for s in STEPS for i in (USUAL, TENFOLD) if STEPS[s].is_linear]
GROWTH += [(s, LARGEST) for s in AT_LARGEST]


def _prepared(step, source, library):
    torch.set_num_threads(source.threads)
    return STEPS[step].build(library, *source.make())


def _median_seconds(call, first):
    """`first` is the time of a first call, which is the warm-up unless it is long."""
    if first > ONCE:
        return first
    times = []
    while len(times) < 3 or sum(times) < SECONDS:
        times.append(timeit.timeit(call, number=1))
    return statistics.median(times)


def _table(cells, columns):
    steps = dict.fromkeys(step for step, _ in cells)
    body = [[step, *(cells.get((step, column), "") for column in columns)] for step in steps]
    return rows([["Step", *(column.name for column in columns)], *body])


@pytest.fixture(scope="module")
def cells():
    ratios, growth = {}, {}
    yield {"ratios": ratios, "growth": growth}
    parts = {"ratios": _table(ratios, INPUTS), "growth": _table(growth, [USUAL, TENFOLD, LARGEST])}
    if len(ratios) + len(growth) == len(RACES) + len(GROWTH):
        rewrite(ROOT / "docs" / "migration.md", parts)
    else:
        print("", *parts.values(), sep="\n\n")


def _id(value):
    return getattr(value, "name", value).replace("×", "x").replace(",", "")


@pytest.mark.parametrize(("step", "source"), RACES, ids=_id)
def test_beside_the_library(cells, step, source):
    def seconds(library):
        call = _prepared(step, source, library)
        return _median_seconds(call, timeit.timeit(call, number=1))

    ours = seconds(STAND_IN)
    cells["ratios"][step, source] = figure(seconds(LIBRARY) / ours)


@pytest.mark.parametrize(("step", "source"), GROWTH, ids=_id)
def test_alone(cells, step, source):
    call, first = _prepared(step, source, STAND_IN), []
    with ThreadPoolExecutor(1) as fresh:  # a new thread has no scratch memory kept from before
        peak = fresh.submit(peak_megabytes, lambda: first.append(timeit.timeit(call, number=1)))
    milliseconds = 1e3 * _median_seconds(call, *first)
    cells["growth"][step, source] = f"{figure(milliseconds)} ms, {peak.result():,.0f} MB"
