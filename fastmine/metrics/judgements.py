"""Ranking: how well a search orders the rows that were judged relevant, as trec_eval scores it."""

import math
import numbers
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

import torch

from ..arguments.arrays import Rows
from ..arguments.batches import unlabelled_batch
from ..arguments.options import check_backend
from ..backends.protocol import Progress
from ..distances import parse_measure
from ..ops import search
from ..progress import reporting
from .arrays import checked_depths, some_rows


def ranking(
    queries: Rows,
    corpus: Rows,
    qrels: Mapping[int, Mapping[int, int]],
    *,
    k: int | Iterable[int] = 10,
    cosine: bool = False,
    dot: bool = False,
    progress: bool | Progress = False,
    backend: str | None = None,
) -> dict[str, float]:
    """`ndcg_at_10`, `mrr_at_10` and `recall_at_10`, and so on for each k, and how many `queries`.

    `qrels` is {query's row: {corpus row: grade}}, in integers. A row with a grade of 1 or more is
    relevant, and its grade is its gain. Recall is the share of a query's relevant rows among its
    first k. The figures are means over the queries with any judgement, and one with no relevant
    row scores 0. The corpus is ordered as by `nearest_neighbors`, with ties to the lowest index.
    """
    check_backend(backend)
    depths, measure = checked_depths(k), parse_measure(cosine=cosine, dot=dot)
    sides = some_rows("queries", queries), some_rows("corpus", corpus)
    batch = unlabelled_batch(("queries", "corpus"), *sides, None, *measure)
    search.refuse_non_finite("queries", batch.rows)
    judged = _checked_qrels(qrels, len(batch.rows), len(batch.references))
    batch = batch._replace(rows=batch.rows[torch.tensor(list(judged), device=batch.rows.device)])
    deepest = min(max(depths, default=1), len(batch.references))
    with reporting(progress, "ranking") as report:
        _, found = search.nearest(batch, deepest, backend, report, "corpus")

    scores = defaultdict(list)
    for gains, rows in zip(judged.values(), found.cpu(), strict=True):
        hits = {rank: gains[row] for rank, row in enumerate(rows.tolist(), 1) if row in gains}
        ideal = dict(enumerate(sorted(gains.values(), reverse=True), 1))
        for depth in depths:
            ranks = [rank for rank in hits if rank <= depth]
            scores[f"ndcg_at_{depth}"].append(
                _dcg(hits, depth) / _dcg(ideal, depth) if ranks else 0
            )
            scores[f"mrr_at_{depth}"].append(1 / ranks[0] if ranks else 0)
            scores[f"recall_at_{depth}"].append(len(ranks) / len(gains) if ranks else 0)
    return {name: fmean(values) for name, values in scores.items()} | {"queries": len(judged)}


def _dcg(gains_by_rank: dict[int, int], depth: int) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in gains_by_rank.items() if rank <= depth)


def _checked_qrels(qrels: Any, queries: int, rows: int) -> dict[int, dict[int, int]]:
    """For each query with any judgement, the gains of its relevant rows."""
    if not isinstance(qrels, Mapping):
        raise TypeError(
            f"qrels must map each query's row to a dict, not be a {type(qrels).__name__}"
        )
    judged = {}
    for query, grades in qrels.items():
        _check_row("qrels", query, "queries", queries)
        if not isinstance(grades, Mapping):
            raise TypeError(
                f"qrels[{query}] must map corpus rows to grades, not be a {type(grades).__name__}"
            )
        for row, grade in grades.items():
            _check_row(f"qrels[{query}]", row, "corpus", rows)
            if not isinstance(grade, numbers.Integral):
                raise TypeError(f"qrels[{query}][{row}] is {grade!r}, but a grade is an integer")
        if grades:
            judged[int(query)] = {
                int(row): int(grade) for row, grade in grades.items() if grade > 0
            }
    if not judged:
        raise ValueError("qrels holds no judgement")
    return judged


def _check_row(name: str, row: Any, rows_name: str, count: int) -> None:
    if not isinstance(row, numbers.Integral):
        raise TypeError(f"{name} has the key {row!r}; use row numbers of {rows_name}, not IDs")
    if not 0 <= int(row) < count:
        raise IndexError(f"{name} has the key {row}, but {rows_name} has rows 0 to {count - 1}")
