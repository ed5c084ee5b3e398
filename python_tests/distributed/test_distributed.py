from pathlib import Path

import pytest
import torch

import fastmine
from fastmine import ArcFaceLoss, distributed
from fastmine.distributed import GlobalBatchLoss, ShardedClassifierLoss
from python_tests.distributed import sharded_cases
from python_tests.ranks import in_new_process


def test_two_three_and_four_ranks_do_what_one_process_does():
    in_new_process("python_tests.distributed.on_ranks")


def test_without_ranks_it_is_the_ordinary_loss():
    x, labels = torch.randn(12, 4), torch.arange(12) % 3
    assert distributed.triplet_loss(x, labels) == fastmine.triplet_loss(x, labels)
    assert distributed.contrastive_loss(x, labels) == fastmine.contrastive_loss(x, labels)
    compiled = torch.compile(
        GlobalBatchLoss(fastmine.InfoNCELoss()), fullgraph=True, backend="eager"
    )
    assert compiled(x, x, targets=labels) == fastmine.info_nce_loss(x, x, targets=labels)


@pytest.mark.parametrize(
    "name", [name for name in vars(sharded_cases) if name.startswith("check_")]
)
def test_the_sharded_head_without_ranks(name):
    torch.manual_seed(0)
    getattr(sharded_cases, name)()


@pytest.mark.parametrize(
    ("loss", "options", "cause"),
    [
        (ArcFaceLoss(3, 4), {}, "must be the class ArcFaceLoss or CosFaceLoss"),
        (fastmine.ProxyAnchorLoss, {}, "must be the class"),
        (ArcFaceLoss, {"sample": 0}, "sample must be above 0"),
        (ArcFaceLoss, {"sample": 10}, "at most 1"),
        (ArcFaceLoss, {"backend": "cpu"}, "choose from None, 'chunked'"),
        (ArcFaceLoss, {"temperature": 1}, "has no option 'temperature'"),
    ],
)
def test_a_bad_head_is_refused(loss, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        ShardedClassifierLoss(loss, 3, 4, **options)


def test_a_wrapper_that_0_3_0_pickled_on_two_ranks_loads_with_its_last_batch():
    stored = Path(__file__).parents[1] / "stored" / "global-batch-loss-0.3.0.pt"
    for then in torch.load(stored, weights_only=False):
        assert then["module"].stats[:-1] == then["stats"]
        torch.testing.assert_close(then["module"](*then["arguments"]), then["loss"])
        assert then["module"].stats[:-1] == pytest.approx(then["stats"], 1e-4)
