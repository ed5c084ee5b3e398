"""`GlobalBatchLoss`. Every rank runs each `check_` function."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fastmine
from fastmine import (
    ArcFaceLoss,
    ContrastiveLoss,
    InfoNCELoss,
    SigmoidLoss,
    TripletLoss,
    distributed,
)
from fastmine.distributed import GlobalBatchLoss, ShardedClassifierLoss
from fastmine.modules import LOSSES, ClassifierLoss, KeyedLoss

from .comparing import (
    ROWS,
    SIZES,
    compare,
    compare_training,
    leaf,
    own,
    rank,
    ranks,
    traffic,
    with_sizes,
)

REDUCTIONS = "mean", "none", "sum"
random = torch.Generator().manual_seed(0)
X, KEYS, BANK = (torch.randn(n, 5, generator=random).double() for n in (ROWS, 2 * ROWS, 7))
KEYS[::2] += X  # so that the accuracy is neither 0 nor 1
LABELS, MULTI_HOT = torch.randint(6, (ROWS,), generator=random), KEYS[:ROWS] > 0.7
IDS = torch.randint(12, (2 * ROWS + 7,), generator=random)


def both(loss):
    alone = copy.deepcopy(loss).double()
    return GlobalBatchLoss(copy.deepcopy(alone)), alone


def learnt(value):
    return nn.Parameter(torch.tensor(value))


def compare_labelled(loss, labels, sizes, x=X, **same):
    (shared, alone), rows = both(loss), own(sizes)
    ours, theirs = leaf(x[rows]), leaf(x)
    found, expected = shared(ours, labels[rows], **same), alone(theirs, labels, **same)
    anchors = slice(None) if isinstance(loss, fastmine.ProxyAnchorLoss) else rows
    compare(shared, found, alone, expected, anchors, [(ours, theirs, rows)])


def check_every_labelled_loss():
    kinds = [k for k in LOSSES.values() if not issubclass(k, (KeyedLoss, ClassifierLoss))]
    labels = itertools.cycle([LABELS + 2**62, MULTI_HOT, LABELS.byte(), torch.arange(ROWS)])
    losses = [kind(reduction=reduction) for reduction in REDUCTIONS for kind in kinds]
    losses += [ContrastiveLoss(margin=learnt(2.0), reduction="mean_active")]
    losses += [
        TripletLoss(mining=mining, margin=0.5, swap=swap, normalize=swap, reduction="mean_active")
        for mining, swap in (("semihard", True), ("window", False), ("all", True))
    ]
    for loss, sizes in with_sizes(losses):
        compare_labelled(loss, next(labels), sizes)
    with_zero_row = X * (torch.arange(ROWS) != 3)[:, None]
    for loss in (TripletLoss(cosine=True), TripletLoss(), fastmine.SupConLoss()):
        compare_labelled(loss, LABELS, SIZES[ranks()][0], with_zero_row)


def check_every_classifier():
    kinds = [kind for kind in LOSSES.values() if issubclass(kind, ClassifierLoss)]
    losses = [kind(7, 5, margin=learnt(0.3), reduction=r) for r in REDUCTIONS for kind in kinds]
    losses.append(ArcFaceLoss(7, 5, sub_centers=2, label_smoothing=0.1))
    for loss, sizes in with_sizes(losses):
        compare_labelled(loss, LABELS, sizes)

    (shared, alone), rows = both(ArcFaceLoss(7, 5)), own(SIZES[ranks()][1])
    ours, theirs = leaf(X[rows, 0] / 9), leaf(X[:, 0] / 9)
    found, expected = shared(X[rows], LABELS[rows], margin=ours), alone(X, LABELS, margin=theirs)
    compare(shared, found, alone, expected, rows, [(ours, theirs, rows)])


def check_queries_with_two_keys_each():
    losses = [SigmoidLoss(learn=True, reduction=reduction) for reduction in REDUCTIONS]
    for symmetric in (False, True):
        losses += [InfoNCELoss(learn=True, symmetric=symmetric, reduction=r) for r in REDUCTIONS]
        losses.append(InfoNCELoss(symmetric=symmetric, ignore_above=0.1, label_smoothing=0.1))
    extras = itertools.cycle([(False, 0), (True, 0), (True, 7), (False, 7), (True, 7)])
    for loss, sizes in with_sizes(losses):
        (shared, alone), (has_ids, queue) = both(loss), next(extras)
        rows, keys = own(sizes), own([2 * size for size in sizes])

        def call(criterion, queries, keys, ids, queue=queue, has_ids=has_ids):
            return criterion(
                queries,
                keys,
                targets=2 * torch.arange(len(queries)),
                key_ids=torch.cat([ids, IDS[2 * ROWS :][:queue]]) if has_ids else None,
                ref_embeddings=BANK if queue else None,
            )

        sides = [(leaf(X[rows]), leaf(X), rows), (leaf(KEYS[keys]), leaf(KEYS), keys)]
        ours, theirs, _ = zip(*sides, strict=True)
        found, expected = call(shared, *ours, IDS[keys]), call(alone, *theirs, IDS[: 2 * ROWS])
        compare(shared, found, alone, expected, rows, sides)


def check_further_keys_on_the_last_rank():
    for symmetric, sizes in with_sizes([False, True]):
        (shared, alone), rows = both(InfoNCELoss(symmetric=symmetric)), own(sizes)
        keys = own([*sizes[:-1], sizes[-1] + ROWS])
        sides = [(leaf(X[rows]), leaf(X), rows), (leaf(KEYS[keys]), leaf(KEYS), keys)]
        ours, theirs, _ = zip(*sides, strict=True)
        compare(shared, shared(*ours), alone, alone(*theirs), rows, sides)


def check_a_bank_that_all_ranks_have_counts_once():
    for loss, sizes in with_sizes(
        [TripletLoss(mining="all"), ContrastiveLoss(), LOSSES["supcon"]()]
    ):
        compare_labelled(loss, LABELS, sizes, ref_embeddings=BANK, ref_labels=LABELS[:7])


def check_each_rank_may_have_its_own_queue():
    rows, queries = own([4] * ranks()), X[: 4 * ranks()]
    found = GlobalBatchLoss(InfoNCELoss(reduction="none"))(
        X[rows], KEYS[rows], ref_embeddings=BANK[: rank()]
    )
    expected = InfoNCELoss(reduction="none")(
        queries, KEYS[: len(queries)], ref_embeddings=BANK[: rank()]
    )
    torch.testing.assert_close(found, expected[rows])


def check_lists_index_a_ranks_own_rows():
    rows, count = own([4] * ranks()), 4 * ranks()
    for loss, name, step in (
        (TripletLoss(margin=2), "triplets", 3),
        (ContrastiveLoss(), "pairs", 2),
    ):
        (shared, alone), ours, theirs = both(loss), leaf(X[rows]), leaf(X[:count])
        listed = torch.tensor([[0, 3], [1, 2], [2, 0]])[:step]
        every = torch.cat([listed + first for first in range(0, count, 4)], 1)
        found = shared(ours, LABELS[rows], **{name: tuple(listed)})
        expected = alone(theirs, LABELS[:count], **{name: tuple(every)})
        compare(shared, found, alone, expected, rows, [(ours, theirs, rows)])


def check_training_under_ddp():
    compare_training(*both(InfoNCELoss(learn=True, symmetric=True)), X, KEYS[::2])
    compare_training(*both(ArcFaceLoss(6, 4, scale=8)), X, LABELS)


def check_a_case_worked_by_hand_in_a_group_of_two():
    group = dist.new_group([ranks() - 2, ranks() - 1])
    if (place := rank() - ranks() + 2) < 0:
        return
    line = torch.tensor([[0, 1, 0.4], [1.3, 1.7, 5]])[place, :, None]
    pairs = torch.tensor([[0, 0, 1], [1, 2, 2]])[place]
    options = {"squared": False, "normalize": False, "margin": 1.0, "group": group}
    # The six anchors cost 1.6, 1.7, 1.5, 1.6, 3.9 and 0.6.
    assert distributed.triplet_loss(line, pairs, **options) == pytest.approx(10.9 / 6)
    line[0] = torch.nan if place else 0
    assert distributed.contrastive_loss(line, pairs, group=group).isnan()


def check_compiled():
    for sizes in SIZES[ranks()][:2]:
        (shared, alone), rows = both(InfoNCELoss(learn=True)), own(sizes)
        ours, theirs = leaf(X[rows]), leaf(X)
        found = torch.compile(shared, backend="eager")(ours, KEYS[rows])
        compare(shared, found, alone, alone(theirs, KEYS[:ROWS]), rows, [(ours, theirs, rows)])


def check_each_side_that_is_needed_travels_once():
    rows = torch.randn(256, 64, requires_grad=True)
    side = rows.nbytes * (ranks() + 1)  # what goes in, and what comes out
    for symmetric, sides in ((False, 1), (True, 2)):
        with traffic() as (calls, sent):
            GlobalBatchLoss(InfoNCELoss(symmetric=symmetric))(rows, rows + 1).backward()
        assert calls == {"all_gather": sides + 2, "reduce_scatter": sides}
        assert sent["reduce_scatter"] == sides * side < sent["all_gather"] < (sides + 0.02) * side


def check_the_host_waits_once():
    """No value can be read from the meta device, so the other ranks' headers are made up."""

    def exchange(agreement, header, failed=None):
        waits.append(1)
        return type(header)(*([x] * ranks() for x in header))

    x, labels = torch.empty(8, 5, device="meta", requires_grad=True), LABELS[:8].to("meta")
    sharded = ShardedClassifierLoss(ArcFaceLoss, 9, 5, sub_centers=2, label_smoothing=0.1)
    sharded.to("meta")
    calls = [
        lambda: GlobalBatchLoss(InfoNCELoss(symmetric=True))(x, x, targets=labels, key_ids=labels),
        lambda: GlobalBatchLoss(LOSSES["supcon"]())(x, labels),
        lambda: sharded(x, labels),
    ]
    for call in calls:
        waits = []
        with (
            mock.patch("fastmine.distributed.agreement.Agreement._exchange", exchange),
            mock.patch("fastmine.distributed.collectives.dist", get_rank=lambda _: rank()) as fake,
        ):
            fake.get_world_size.return_value = ranks()
            call().backward()
        assert waits == [1]


def check_a_bad_batch_on_one_rank_raises_on_all():
    x, labels, is_bad = X[:4], LABELS[:4], rank() == ranks() - 1
    triplet, keyed = GlobalBatchLoss(TripletLoss()), GlobalBatchLoss(InfoNCELoss())
    head = ShardedClassifierLoss(ArcFaceLoss, 6, 5).double()
    index = torch.arange(4) + is_bad
    for cause, call in {
        "labels has 3 rows": lambda: triplet(x, labels[: 4 - is_bad]),
        "must be a torch.Tensor": lambda: triplet(None if is_bad else x, labels),
        "more than 0 and 1": lambda: triplet(x, MULTI_HOT[:4] * (1 + is_bad)),
        "triplets holds 4": lambda: triplet(x, triplets=(index, index, index)),
        "targets holds 4": lambda: keyed(x, x, targets=index),
        "unexpected keyword": lambda: keyed(x, x, **({"margin": 1} if is_bad else {})),
        "labels holds 6": lambda: head(x, index + 2),
        "margin must be": lambda: head(x, labels, margin=-1.0 * is_bad),
        r"embedding width, but have \[5, .*4\]": lambda: triplet(x[:, is_bad:], labels),
        "agree in dtype": lambda: triplet(x.float() if is_bad else x, labels),
        "agree in requires_grad": lambda: head(leaf(x) if is_bad else x, labels),
        "agree in label columns": lambda: triplet(x, MULTI_HOT[:4] if is_bad else labels),
        "agree in having key_ids": lambda: keyed(x, x, key_ids=index if is_bad else None),
        "agree in the keys' requires_grad": lambda: keyed(x, leaf(x) if is_bad else x),
    }.items():
        with pytest.raises((ValueError, TypeError, IndexError, RuntimeError), match=cause) as error:
            call()
        assert is_bad or "agree" in str(error.value) or f"rank {ranks() - 1}" in str(error.value)
    assert keyed(x, x).isfinite()  # and the ranks are still in step
