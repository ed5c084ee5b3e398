import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastmine.metrics import ranking


def test_worked_on_paper():
    # The first query meets the grades 0, 2, none and 1. The second has nothing relevant.
    corpus = np.arange(1.0, 5)[:, None]
    qrels = {0: {0: 0, 1: 2, 3: 1}, 2: {0: 0}, 1: {}}
    found = ranking(np.zeros((3, 1)), corpus, qrels, k=(3, 100))
    ideal = 2 + 1 / math.log2(3)
    assert found == pytest.approx(
        {
            "ndcg_at_3": 2 / math.log2(3) / ideal / 2,
            "mrr_at_3": 1 / 2 / 2,
            "recall_at_3": 1 / 2 / 2,
            "ndcg_at_100": (2 / math.log2(3) + 1 / math.log2(5)) / ideal / 2,
            "mrr_at_100": 1 / 2 / 2,
            "recall_at_100": 1 / 2,
            "queries": 2,
        }
    )


@pytest.mark.parametrize("measure", ["distance", "cosine", "dot"])
@pytest.mark.parametrize("k", [1, 10, 70])
def test_equals_trec_eval(measure, k):
    pytrec_eval = pytest.importorskip("pytrec_eval")
    x, y, random = (
        torch.randn(40, 6).double(),
        torch.randn(90, 6).double(),
        np.random.default_rng(0),
    )
    scores = {
        "distance": -torch.cdist(x, y),
        "cosine": F.normalize(x) @ F.normalize(y).T,
        "dot": x @ y.T,
    }[measure]
    qrels = {
        query: {row: random.integers(-1, 4) for row in random.permutation(90)[: query % 25]}
        for query in random.permutation(40)[:35]
    }
    named = {str(q): {str(row): int(g) for row, g in grades.items()} for q, grades in qrels.items()}
    run = {
        str(query): {str(row): float(line[row]) for row in line.topk(k).indices.tolist()}
        for query, line in enumerate(scores)
    }
    names = {"ndcg": f"ndcg_cut_{k}", "mrr": "recip_rank", "recall": f"recall_{k}"}
    theirs = pytrec_eval.RelevanceEvaluator(named, set(names.values())).evaluate(run).values()
    means = {f"{ours}_at_{k}": np.mean([q[name] for q in theirs]) for ours, name in names.items()}
    found = ranking(x, y, qrels, k=k, **{measure: True} if measure != "distance" else {})
    assert found == pytest.approx(means | {"queries": len(theirs)}, rel=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"qrels": {"q1": {0: 1}}}, "use row numbers of queries, not IDs"),
        ({"qrels": {0: {-1: 1}}}, "corpus has rows 0 to 1"),
        ({"qrels": {2: {0: 1}}}, "queries has rows 0 to 1"),
        ({"qrels": {0: {0, 1}}}, "must map corpus rows to grades, not be a set"),
        ({"qrels": {0: {0: 0.5}}}, "a grade is an integer"),
        ({"qrels": [[0]]}, "qrels must map"),
        ({"qrels": {0: {}}}, "no judgement"),
        ({"corpus": torch.eye(2) / 0}, "row 0 of corpus holds NaN"),
        ({"corpus": torch.eye(3)}, "corpus has 3 columns"),
        ({"k": 0}, "k must be at least 1"),
    ],
)
def test_bad_input_is_named(options, message):
    arguments = {"queries": torch.eye(2), "corpus": torch.eye(2), "qrels": {0: {0: 1}}}
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        ranking(**arguments | options)
