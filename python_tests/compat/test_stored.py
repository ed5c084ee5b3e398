"""Drop-ins that were used for a step and then pickled whole."""

import pickle
from pathlib import Path

import pytest
import torch

from fastmine.compat.pml import miners


@pytest.fixture
def stored():
    """Made by 0.3.0: each object after a call on `rows`, and the value of its next such call."""
    return torch.load(Path(__file__).parent / "stored" / "drop-ins-0.3.0.pt", weights_only=False)


def counts(miner):
    names = ("num_triplets", "num_pos_pairs", "num_neg_pairs")
    return [getattr(miner, name, None) for name in names]


def test_losses_and_miners_that_0_3_0_pickled_go_on(stored):
    rows, labels = stored["rows"], stored["labels"]
    for step in stored["pml"]:
        loss, miner = step["loss"], step["miner"]
        assert loss.last_path.fused
        before, mined = counts(miner), miner and miner(rows, labels)
        assert loss(rows, labels, mined).item() == pytest.approx(step["value"], rel=1e-5)
        assert before == counts(miner)


def test_a_used_miner_is_pickled_with_its_counts_but_without_its_batch():
    miner = miners.MultiSimilarityMiner()
    miner(torch.randn(64, 64), torch.arange(64) % 4)
    pickled = pickle.dumps(miner)
    assert counts(pickle.loads(pickled)) == counts(miner) and len(pickled) < 64 * 64


def test_text_losses_that_0_3_0_pickled_go_on(stored):
    rows, labels = stored["rows"], stored["labels"]
    for step in stored["text"]:
        loss = step["loss"]
        if hasattr(loss, "calculate_loss"):
            value = loss.calculate_loss([[rows], [rows.flip(1)]])
        else:
            columns = [rows, rows.flip(1)] if hasattr(loss, "directions") else [rows]
            value = loss.compute_loss_from_embeddings(columns, labels)
        assert value.item() == pytest.approx(step["value"], rel=1e-5)
