"""Times each drop-in beside its library, and alone on large batches.

    MALLOC_ARENA_MAX=1 pytest -q -s bench/compat

A whole run takes 8 GB. The tables are printed at the end.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bench.compat.steps import (
    AT_LARGEST,
    DROP_IN,
    INPUTS,
    LARGEST,
    LIBRARY,
    STEPS,
    TENFOLD,
    UNTRAINED,
    USUAL,
)
from bench.memory import peak_megabytes
from bench.report import figure, rows
from bench.timing import milliseconds

SECONDS = 0.05  # for each measurement

RACES = [(s, i) for s in STEPS for i in INPUTS if STEPS[s].fits(i)]
GROWTH = [(s, i) for s in STEPS for i in (USUAL, UNTRAINED, TENFOLD) if STEPS[s].is_linear]
GROWTH += [(s, LARGEST) for s in AT_LARGEST]


def _prepared(step, source, library):
    torch.set_num_threads(source.threads)
    return STEPS[step].build(library, *source.make())


def _table(cells, columns):
    steps = dict.fromkeys(step for step, _ in cells)
    body = [[step, *(cells.get((step, column), "") for column in columns)] for step in steps]
    return rows([["Step", *(column.name for column in columns)], *body])


@pytest.fixture(scope="module")
def cells():
    ratios, growth = {}, {}
    yield {"ratios": ratios, "growth": growth}
    print("\n\nThe library's time ÷ the drop-in's:", _table(ratios, INPUTS), sep="\n\n")
    print("\nThe drop-in alone:", _table(growth, [USUAL, UNTRAINED, TENFOLD, LARGEST]), sep="\n\n")


def _id(value):
    return getattr(value, "name", value).replace("×", "x").replace(",", "")


@pytest.mark.parametrize(("step", "source"), RACES, ids=_id)
def test_beside_the_library(cells, step, source):
    calls = {"ours": _prepared(step, source, DROP_IN), "theirs": _prepared(step, source, LIBRARY)}
    times = milliseconds(calls, SECONDS)
    cells["ratios"][step, source] = figure(times["theirs"] / times["ours"])


@pytest.mark.parametrize(("step", "source"), GROWTH, ids=_id)
def test_alone(cells, step, source):
    call = _prepared(step, source, DROP_IN)
    with ThreadPoolExecutor(1) as fresh:  # a new thread has no scratch memory kept from before
        peak = fresh.submit(peak_megabytes, call).result()
    [time] = milliseconds({"ours": call}, SECONDS).values()
    cells["growth"][step, source] = f"{figure(time)} ms, {peak:,.0f} MB"
