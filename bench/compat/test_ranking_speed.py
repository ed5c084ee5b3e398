"""Times each mode of the ranking loss beside the same loss, written by hand and compiled.

MALLOC_ARENA_MAX=1 pytest -q -s bench/compat/test_ranking_speed.py
"""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

from bench.memory import peak_megabytes
from bench.report import figure, rows
from bench.timing import keep_freed_memory, milliseconds
from fastmine.compat.sentence_transformers import MultipleNegativesRankingLoss

QUERIES, LARGE, WIDTHS, SECONDS = 2048, 10_000, (128, 512), 0.5
SCALE, STRENGTH = 20.0, 5.0
OTHER_DIRECTIONS = ("doc_to_query", "query_to_query", "doc_to_doc")
HARDNESS = ("in_batch_negatives", "hard_negatives", "all_negatives")

MODES = {name: {"directions": ("query_to_doc", name)} for name in OTHER_DIRECTIONS}
MODES["all four directions"] = {"directions": ("query_to_doc", *OTHER_DIRECTIONS)}
MODES |= {name: {"hardness_mode": name, "hardness_strength": STRENGTH} for name in HARDNESS}


def by_hand(columns, directions=(), hardness_mode=None, hardness_strength=0):
    """Unlike the library, it reads `doc_to_query` from the matrix that it has already."""
    queries, *documents = (F.normalize(column) for column in columns)
    pool, count = torch.cat(documents), len(queries)
    own = torch.arange(count)[:, None] == torch.arange(len(pool)) % count
    logits = SCALE * queries @ pool.T
    hard, is_negative = logits, torch.arange(len(pool)) >= count
    if hardness_mode:
        chosen = dict(zip(HARDNESS, (~own, own & is_negative, ~own | is_negative), strict=True))
        hard = logits + hardness_strength / SCALE * logits.detach() * chosen[hardness_mode]
    sums = [hard.logsumexp(1)]
    if "doc_to_query" in directions:
        sums.append(logits[:, :count].logsumexp(0))
    if "query_to_query" in directions:
        among = SCALE * queries @ queries.T
        sums.append(among.masked_fill(own[:, :count], -math.inf).logsumexp(1))
    if "doc_to_doc" in directions:
        sums.append((SCALE * documents[0] @ pool.T).masked_fill(own, -math.inf).logsumexp(1))
    return (
        functools.reduce(torch.logaddexp, sums) - SCALE * (queries * documents[0]).sum(1)
    ).mean()


def _columns(mode, count, width):
    """Queries and their positives, and a column of negatives where the mode is about those."""
    torch.manual_seed(0)
    queries = torch.randn(count, width)
    documents = [queries + 3 * torch.randn_like(queries) for _ in range(1 + (mode in HARDNESS))]
    return [column.requires_grad_() for column in (queries, *documents)]


def _drop_in(mode, columns):
    loss = MultipleNegativesRankingLoss(None, SCALE, **MODES[mode])
    return lambda: torch.autograd.grad(loss.compute_loss_from_embeddings(columns, None), columns)


@pytest.fixture(scope="module")
def cells():
    found = {}
    yield found
    heads = [f"{QUERIES:,}×{width}" for width in WIDTHS] + [f"MB at {LARGE:,}×{WIDTHS[0]}"]
    body = [[mode, *(found.get((mode, key), "") for key in (*WIDTHS, "MB"))] for mode in MODES]
    print(
        "\n\nThe drop-in's time ÷ the compiled loss's:", rows([["Mode", *heads], *body]), sep="\n\n"
    )


@pytest.mark.parametrize("mode", MODES)
def test_memory(cells, mode):
    megabytes = peak_megabytes(_drop_in(mode, _columns(mode, LARGE, WIDTHS[0])))
    cells[mode, "MB"] = f"{megabytes:,.0f}"


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("mode", MODES)
def test_beside_the_compiled_loss(cells, mode, width):
    keep_freed_memory()
    torch.compiler.reset()
    columns, compiled = _columns(mode, QUERIES, width), torch.compile(by_hand, dynamic=False)
    calls = {
        "ours": _drop_in(mode, columns),
        "theirs": lambda: torch.autograd.grad(compiled(columns, **MODES[mode]), columns),
    }
    torch.testing.assert_close(*(call() for call in calls.values()), rtol=1e-3, atol=1e-7)
    times = milliseconds(calls, SECONDS)
    cells[mode, width] = figure(times["ours"] / times["theirs"])
