"""Values, gradients, indices and recorded statistics against pytorch-metric-learning itself."""

import contextlib
from unittest import mock

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pytorch_metric_learning import distances, reducers, regularizers
from pytorch_metric_learning import losses as their_losses
from pytorch_metric_learning import miners as their_miners
from pytorch_metric_learning.utils import common_functions, loss_and_miner_utils

from fastmine.compat.pml import losses, miners, strips

from .comparing import assert_same, batches, random_batch

FUSED_DISTANCES = st.sampled_from(
    [
        ("LpDistance", {}),
        ("LpDistance", {"power": 2}),
        ("LpDistance", {"normalize_embeddings": False}),
        ("LpDistance", {"normalize_embeddings": False, "power": 2}),
        ("CosineSimilarity", {}),
        ("DotProductSimilarity", {}),
        ("DotProductSimilarity", {"normalize_embeddings": False}),
    ]
)
OTHER_DISTANCES = st.sampled_from(
    [("LpDistance", {"p": 3}), ("LpDistance", {"power": 3}), ("SNRDistance", {})]
)
FUSED_REDUCERS = st.sampled_from(
    [None, ("MeanReducer", {}), ("SumReducer", {}), ("ThresholdReducer", {"low": 0})]
)
OTHER_REDUCERS = st.sampled_from(
    [("ThresholdReducer", {"high": 0}), ("ClassWeightedReducer", {"weights": torch.arange(9.0)})]
)
MARGINS = st.sampled_from([-0.15, 0, 0.05, 0.3, 0.9, 3])
RANGES = st.sampled_from([None, None, (0.3, 1.4), (-0.5, 0.6), (1, 30)])
SIDES = ("hard", "easy", "all", "semihard")
STRATEGIES = [
    (positive, negative)
    for positive in SIDES
    for negative in SIDES
    if {positive, negative} not in ({"semihard"}, {"semihard", "all"})
]


def named(name, **options):
    return st.tuples(st.just(name), st.fixed_dictionaries(options))


def triplet_losses(swap):
    draws = st.sampled_from(["all", "all", "all", "all", 1, 3, None])
    options = {"margin": MARGINS, "smooth_loss": st.booleans(), "triplets_per_anchor": draws}
    return named("TripletMarginLoss", swap=st.booleans() if swap else st.just(False), **options)


def any_loss(swap):
    return triplet_losses(swap) | named("ContrastiveLoss", pos_margin=MARGINS, neg_margin=MARGINS)


@st.composite
def easy_hard_miners(draw, strategies=STRATEGIES):
    positive, negative = draw(st.sampled_from(strategies))
    ranges = {"allowed_pos_range": draw(RANGES), "allowed_neg_range": draw(RANGES)}
    return "BatchEasyHardMiner", {"pos_strategy": positive, "neg_strategy": negative, **ranges}


KINDS = st.sampled_from(["all", "hard", "semihard", "easy"])
MARGIN_MINERS = named("TripletMarginMiner", margin=MARGINS, type_of_triplets=KINDS) | named(
    "PairMarginMiner", pos_margin=MARGINS, neg_margin=MARGINS
)
OVERLAP_MINERS = named("MultiSimilarityMiner", epsilon=st.sampled_from([-0.1, 0.02, 0.1, 0.7]))
MINERS = named("BatchHardMiner") | MARGIN_MINERS | OVERLAP_MINERS | easy_hard_miners()


def build(module, recipe, **parts):
    return None if recipe is None else getattr(module, recipe[0])(**recipe[1], **parts)


def build_pair(libraries, loss, miner, distance, reducer=None, miner_distance=None):
    parts = {"distance": build(distances, distance), "reducer": build(reducers, reducer)}
    mining = build(libraries[1], miner, distance=build(distances, miner_distance or distance))
    return build(libraries[0], loss, **parts), mining


def step(loss, miner, labels, ref_labels=None):
    def run(rows, refs=None):
        mined = miner and miner(rows, labels, refs, ref_labels)
        return loss(rows, labels, mined, refs, ref_labels)

    return run


def both(*recipe):
    return build_pair((losses, miners), *recipe), build_pair((their_losses, their_miners), *recipe)


@contextlib.contextmanager
def comparable():
    """Skips a case in which the original's ContrastiveLoss drops a lone pair on each side."""
    dropped = []
    original = their_losses.ContrastiveLoss.zero_losses

    def noting(self):
        dropped.append(self)
        return original(self)

    with mock.patch.object(their_losses.ContrastiveLoss, "zero_losses", noting):
        try:
            yield
        finally:
            assume(not dropped)


def in_index_order(anchors, others):
    order = (anchors * 10_000 + others).argsort()
    return anchors[order], others[order]


def recorded(module):
    return {
        f"{path}.{name}": getattr(part, name)
        for path, part in module.named_modules()
        for name in getattr(part, "_record_these", []) + getattr(part, "_record_these_stats", [])
    }


@settings(max_examples=250)
@given(batches(), any_loss(swap=True), st.none() | MINERS, FUSED_DISTANCES, FUSED_REDUCERS)
def test_fused_options_match(batch, loss, miner, distance, reducer):
    rows, labels = batch
    ours, theirs = both(loss, miner, distance, reducer)
    with comparable():
        assert_same(step(*ours, labels), step(*theirs, labels), rows)
    assert ours[0].last_path.fused
    if miner:
        for name in ("num_triplets", "num_pos_pairs", "num_neg_pairs"):
            assert getattr(ours[1], name, None) == getattr(theirs[1], name, None)


@settings(max_examples=120)
@given(
    batches(5), batches(5), any_loss(swap=False), st.none() | MINERS, FUSED_DISTANCES, st.booleans()
)
def test_references_match(batch, references, loss, miner, distance, shared_labels):
    (rows, labels), (refs, ref_labels) = batch, references
    if shared_labels:
        refs, ref_labels = random_batch(len(rows), 5, 1, seed=1000)[0], labels
    ours, theirs = both(loss, miner, distance)
    with comparable():
        steps = (step(*side, labels, ref_labels) for side in (ours, theirs))
        # The two may share a seed; a shift alone would put each row at the margin from its copy.
        assert_same(*steps, rows, 1.1 * refs + 0.1)
    assert ours[0].last_path.fused


@settings(max_examples=50)
@given(batches(), any_loss(swap=True), MINERS, FUSED_DISTANCES, FUSED_DISTANCES | OTHER_DISTANCES)
def test_a_miner_keeps_its_own_distance(batch, loss, miner, distance, miner_distance):
    rows, labels = batch
    ours, theirs = both(loss, miner, distance, None, miner_distance)
    with comparable():
        assert_same(step(*ours, labels), step(*theirs, labels), rows)


@settings(max_examples=60)
@given(
    batches(),
    any_loss(swap=True),
    st.none() | MINERS,
    st.tuples(OTHER_DISTANCES, FUSED_REDUCERS) | st.tuples(FUSED_DISTANCES, OTHER_REDUCERS),
)
def test_other_options_match_and_say_why(batch, loss, miner, options):
    rows, labels = batch
    ours, theirs = both(loss, miner, *options)
    with comparable():
        assert_same(step(*ours, labels), step(*theirs, labels), rows)
    fused, reason = ours[0].last_path
    assert not fused
    assert any(option and option[0] in reason for option in options)


@settings(max_examples=150)
@given(batches(4), st.none() | batches(4), MINERS, FUSED_DISTANCES)
def test_miners_give_the_same_indices_and_statistics(batch, references, miner, distance):
    references = () if references is None else (references[0] + 0.1, references[1])
    with mock.patch.object(common_functions, "COLLECT_STATS", True):
        ours, theirs = (
            build(library, miner, distance=build(distances, distance))
            for library in (miners, their_miners)
        )
    found, expected = ours(*batch, *references), theirs(*batch, *references)
    assert recorded(ours) == pytest.approx(recorded(theirs), abs=1e-7, nan_ok=True)
    if miner[0] == "MultiSimilarityMiner":
        expected = *expected[:2], *in_index_order(*expected[2:])
    torch.testing.assert_close(tuple(found), expected)
    assert ours.last_path.fused


@settings(max_examples=60)
@given(batches(least=12), any_loss(swap=True), FUSED_DISTANCES, FUSED_REDUCERS)
def test_losses_record_the_same_statistics(batch, loss, distance, reducer):
    rows, labels = batch
    assume(len(labels.unique()) > 1)
    with mock.patch.object(common_functions, "COLLECT_STATS", True):
        ours, theirs = both(loss, None, distance, reducer)
    assert_same(step(*ours, labels), step(*theirs, labels), rows)
    assert ours[0].last_path.fused
    assert recorded(ours[0]) == pytest.approx(recorded(theirs[0]), abs=1e-7)


@settings(max_examples=60)
@given(batches(least=2), any_loss(swap=True), FUSED_DISTANCES, st.sampled_from([3, 4]), st.data())
def test_explicit_tuples_match_with_repeats_and_negative_indices(
    batch, loss, distance, width, data
):
    rows, size = batch[0], len(batch[0])
    lengths = [data.draw(st.integers(0, 30)) for _ in range(2)]
    anchors = [torch.randint(size, (length,)) for length in lengths]
    # An offset of 1 to size − 1 never pairs a row with itself, where the original is inexact.
    a1, a2 = anchors if width == 4 else anchors[:1] * 2
    p, n = (a - torch.randint(1, size, a.shape) for a in (a1, a2))
    assume(not loss[1].get("swap") or width == 3)
    keep = (p - n) % size != 0 if width == 3 else None
    indices = (a1, p, a2, n) if keep is None else (a1[keep], p[keep], n[keep])
    (ours, _), (theirs, _) = both(loss, None, distance, ("MeanReducer", {}))
    with comparable():
        assert_same(lambda x: ours(x, None, indices), lambda x: theirs(x, None, indices), rows)
    assert ours.last_path.fused


@settings(max_examples=12)
@given(FUSED_DISTANCES, FUSED_REDUCERS, MARGINS, MARGINS)
def test_a_list_of_every_pair_matches(distance, reducer, positive, negative):
    rows, labels = random_batch(200, 6, 9)
    pairs = loss_and_miner_utils.get_all_pairs_indices(labels)
    loss = "ContrastiveLoss", {"pos_margin": positive, "neg_margin": negative}
    (ours, _), (theirs, _) = both(loss, None, distance, reducer)
    assert_same(lambda x: ours(x, None, pairs), lambda x: theirs(x, None, pairs), rows)
    rows[3] = torch.nan
    assert ours(rows, None, pairs).isnan() and ours.last_path.fused


@pytest.mark.parametrize("name", ["TripletMarginLoss", "ContrastiveLoss"])
def test_a_regularizer_and_a_reducer_per_term_stay_fused(name):
    rows, labels = random_batch(20, 5, 3)
    options = {
        "embedding_regularizer": regularizers.LpRegularizer(),
        "embedding_reg_weight": 0.3,
        "reducer": reducers.MultipleReducers({"pos_loss": reducers.SumReducer()}),
    }
    ours, theirs = getattr(losses, name)(**options), getattr(their_losses, name)(**options)
    assert_same(lambda x: ours(x, labels), lambda x: theirs(x, labels), rows)
    assert ours.last_path.fused


@settings(max_examples=200)
@given(
    batches(),
    any_loss(swap=True),
    st.none() | MINERS,
    FUSED_DISTANCES,
    st.sampled_from([(None, 0.35), (0, 0.35), (-1, 0.35), (0.12, None), (0.12, 1.1), (-1, None)]),
)
def test_thresholds_match(batch, loss, miner, distance, bounds):
    rows, labels = batch
    reducer = "ThresholdReducer", dict(zip(("low", "high"), bounds, strict=True))
    ours, theirs = both(loss, miner, distance, reducer)
    with comparable():
        assert_same(step(*ours, labels), step(*theirs, labels), rows)
    assert getattr(ours[1], "num_triplets", 0) == getattr(theirs[1], "num_triplets", 0)


@pytest.mark.parametrize(
    ("loss", "bounds"),
    [
        ("TripletMarginLoss", {"high": 0.3}),
        ("TripletMarginLoss", {"low": 0.1, "high": 0.3}),
        ("ContrastiveLoss", {"low": 0.1}),
    ],
)
def test_usual_thresholds_are_fused(loss, bounds):
    rows, labels = random_batch(30, 4, 4)
    ours, theirs = both((loss, {}), None, ("LpDistance", {}), ("ThresholdReducer", bounds))
    assert_same(step(*ours, labels), step(*theirs, labels), rows)
    assert ours[0].last_path == (True, "every option has a kernel")


@settings(max_examples=150)
@given(batches(3), MARGINS, OVERLAP_MINERS, FUSED_DISTANCES, FUSED_REDUCERS, st.booleans())
def test_triplets_after_the_multi_similarity_miner_match(
    batch, margin, miner, distance, reducer, zero_row
):
    rows, labels = batch
    if zero_row:  # which is nearer to a unit row than its cosine of 0 says
        rows[0] = 0
    loss = "TripletMarginLoss", {"margin": margin}
    ours, theirs = both(loss, miner, distance, reducer, ("CosineSimilarity", {}))
    found, expected = (step(*side, labels)(rows) for side in (ours, theirs))
    if not (zero_row and margin == 0):  # the zero row's own triplets all tie
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["NTXentLoss", "ContrastiveLoss", "TripletMarginLoss"])
@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(
    "miner",
    [
        ("PairMarginMiner", {}),
        ("MultiSimilarityMiner", {}),
        ("TripletMarginMiner", {}),
        ("BatchEasyHardMiner", {"pos_strategy": "all", "neg_strategy": "hard"}),
    ],
)
def test_lists_made_in_strips_match(monkeypatch, miner, name, in_memory):
    monkeypatch.setattr(strips, "_STRIP_ENTRIES", 1)
    monkeypatch.setattr(strips, "_STRIP_ROWS", 7)
    rows, labels = random_batch(23, 3, 4)

    def run(loss_library, miner_library):
        loss, mining = getattr(loss_library, name)(), build(miner_library, miner)
        if not in_memory:
            return step(loss, mining, labels)
        return lambda x: loss_library.CrossBatchMemory(loss, 3, 30, mining)(x, labels)

    assert_same(run(losses, miners), run(their_losses, their_miners), rows)


# In these an anchor's own copy never displaces another pick, so the original is right.
MEMORY_MINERS = st.none() | named("BatchHardMiner") | MARGIN_MINERS | OVERLAP_MINERS


@settings(max_examples=60)
@given(any_loss(swap=False), MEMORY_MINERS, FUSED_DISTANCES, st.integers(12, 40), st.data())
def test_memory_matches_as_it_fills_and_wraps(loss, miner, distance, slots, data):
    ours, theirs = (
        library.CrossBatchMemory(inner, 4, slots, mining)
        for library, (inner, mining) in zip(
            (losses, their_losses), both(loss, miner, distance), strict=True
        )
    )
    for seed in range(5):
        rows, labels = random_batch(data.draw(st.integers(6, 12)), 4, 3, seed)
        extra = data.draw(
            st.sampled_from(
                [
                    {},
                    {"enqueue_mask": torch.arange(len(rows)) % 2 == 0},
                    {"indices_tuple": tuple(torch.tensor([[5, 4], [1, 0], [2, 2]]))},
                ]
            )
        )
        with comparable():
            steps = (
                lambda x, memory=memory, y=labels, extra=extra: memory(x, y, **extra)
                for memory in (ours, theirs)
            )
            assert_same(*steps, rows)
        assert ours.last_path.fused
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))


@pytest.mark.parametrize("miner", [None, "BatchHardMiner", "TripletMarginMiner", "PairMarginMiner"])
@pytest.mark.parametrize("loss", ["TripletMarginLoss", "ContrastiveLoss"])
def test_float32_matches(loss, miner):
    rows, labels = random_batch(24, 16, 4, dtype=torch.float32)
    ours, theirs = both((loss, {}), miner and (miner, {}), ("LpDistance", {}))
    assert_same(step(*ours, labels), step(*theirs, labels), rows, tolerance=1e-5)


@pytest.mark.parametrize("name", ["TripletMarginLoss", "ContrastiveLoss"])
@pytest.mark.parametrize("miner", [None, "TripletMarginMiner", "MultiSimilarityMiner"])
def test_autocast_changes_nothing(name, miner):
    rows, labels = random_batch(24, 16, 4, dtype=torch.float32)
    ours, _ = both((name, {}), miner and (miner, {}), ("CosineSimilarity", {}))
    plain = step(*ours, labels)
    assert_same(torch.autocast("cpu")(plain), plain, rows)
