"""The softmax losses against pytorch-metric-learning itself, and where they differ on purpose."""

import contextlib
import math
from unittest import mock

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pytorch_metric_learning import distances, reducers, regularizers
from pytorch_metric_learning import losses as their_losses
from pytorch_metric_learning import miners as their_miners
from pytorch_metric_learning.utils import common_functions
from torch.overrides import TorchFunctionMode

from fastmine.compat.pml import losses, miners, softmax_losses, strips
from fastmine.compat.pml.selections import Selection

from .comparing import assert_same, batches, random_batch, value_and_gradients
from .test_pml_differential import (
    FUSED_REDUCERS,
    MEMORY_MINERS,
    MINERS,
    both,
    build,
    named,
    recorded,
    step,
)

ON_PAIRS = ["NTXentLoss", "SupConLoss", "MultiSimilarityLoss", "CircleLoss"]
CROSS_ENTROPIES = ["ArcFaceLoss", "CosFaceLoss", "SubCenterArcFaceLoss"]
ON_CLASSES = [*CROSS_ENTROPIES, "ProxyAnchorLoss"]
COSINE, DOT = ("CosineSimilarity", {}), ("DotProductSimilarity", {"normalize_embeddings": False})
ROWS, LABELS = random_batch(18, 4, 3)
each_pair_loss = pytest.mark.parametrize("name", ON_PAIRS)
each_classifier = pytest.mark.parametrize("name", ON_CLASSES)


def one_of(*values):
    return st.sampled_from(values)


# Dot products get gentle scales, since the library rounds a tiny term to 0 and then drops it.
WARM = one_of(2, 3.5)
SETUPS = st.one_of(
    st.tuples(named("NTXentLoss", temperature=one_of(0.07, 0.5)), st.just(COSINE)),
    st.tuples(named("SupConLoss", temperature=one_of(0.1, 0.5)), st.just(COSINE)),
    st.tuples(
        named("NTXentLoss", temperature=WARM) | named("SupConLoss", temperature=WARM), st.just(DOT)
    ),
    st.tuples(
        named("MultiSimilarityLoss", alpha=one_of(2, 0.7), beta=one_of(3, 9), base=one_of(0.5, -1)),
        st.just(COSINE),
    ),
    st.tuples(named("CircleLoss", m=one_of(0.4, 0.25, 0), gamma=one_of(80, 3)), st.just(COSINE)),
)
CLASSIFIERS = st.one_of(
    named("ArcFaceLoss", margin=one_of(28.6, 0, 100), scale=one_of(8, 3)),
    named("CosFaceLoss", margin=one_of(0.35, 0), scale=one_of(8, 3)),
    named("SubCenterArcFaceLoss", margin=one_of(28.6, 100), scale=WARM, sub_centers=one_of(1, 3)),
)


@contextlib.contextmanager
def comparable():
    """Skips a case in which the original drops a lone pair."""
    original, dropped = their_losses.GenericPairLoss.compute_loss, []

    def noting(self, rows, labels, indices, refs, ref_labels):
        pairs = their_losses.generic_pair_loss.lmu.convert_to_pairs(indices, labels, ref_labels)
        dropped.append(max(map(len, pairs)) == 1)
        return original(self, rows, labels, indices, refs, ref_labels)

    with mock.patch.object(their_losses.GenericPairLoss, "compute_loss", noting):
        try:
            yield
        finally:
            assume(not any(dropped))


def in_strips(wanted):
    return mock.patch.multiple(strips, _STRIP_ENTRIES=1, _STRIP_ROWS=4 if wanted else 99)


def classifiers(name, classes=3, width=4, **options):
    """Ours and theirs, with the same weight."""
    ours, theirs = (
        getattr(library, name)(num_classes=classes, embedding_size=width, **options).double()
        for library in (losses, their_losses)
    )
    (weight,) = theirs.parameters()
    weight.data = random_batch(*weight.shape, 1, seed=1000)[0]
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def pair_of(name, **options):
    if name in ON_CLASSES:
        return classifiers(name, **options)
    return [getattr(library, name)(**options) for library in (losses, their_losses)]


def assert_same_steps(ours, theirs, rows, *arguments):
    """Also compares the gradients of whatever the two losses own."""

    def outcome(loss):
        leaves = [rows.clone().requires_grad_(), *loss.parameters()]
        value = loss(leaves[0], *arguments)
        return value, *torch.autograd.grad(value, leaves)

    torch.testing.assert_close(outcome(ours), outcome(theirs))


@settings(max_examples=120)
@given(batches(), SETUPS, st.none() | MINERS, FUSED_REDUCERS)
def test_pair_losses_match(batch, setup, miner, reducer):
    rows, labels = batch[0][:20], batch[1][:20]  # the original's NT-Xent squares the list
    ours, theirs = both(setup[0], miner, setup[1], reducer)
    with comparable():
        assert_same(step(*ours, labels), step(*theirs, labels), rows)
    assert ours[0].last_path.fused


@settings(max_examples=50)
@given(batches(5), batches(5), SETUPS, st.none() | MEMORY_MINERS, FUSED_REDUCERS)
def test_references_match(batch, references, setup, miner, reducer):
    (rows, labels), (refs, ref_labels) = ([x[:14] for x in side] for side in (batch, references))
    ours, theirs = both(setup[0], miner, setup[1], reducer)
    with comparable():
        steps = (step(*side, labels, ref_labels) for side in (ours, theirs))
        assert_same(*steps, rows, 1.1 * refs + 0.1)
    assert ours[0].last_path.fused


@each_pair_loss
@pytest.mark.parametrize("reducer", [None, ("MeanReducer", {}), ("ThresholdReducer", {"low": 0})])
@pytest.mark.parametrize("ref_labels", [[0] * 5, [1, 2, 2, 2, 2], [9] * 5])
@pytest.mark.parametrize("labels", [[0, 0, 0], [0, 1, 0]])
def test_anchors_that_lack_a_side_count_as_in_the_original(name, reducer, labels, ref_labels):
    sides = both((name, {}), None, COSINE, reducer)
    steps = (step(*side, torch.tensor(labels), torch.tensor(ref_labels)) for side in sides)
    assert_same(*steps, ROWS[:3], ROWS[3:8])


@settings(max_examples=50)
@given(SETUPS, FUSED_REDUCERS, one_of(6, 40), st.integers(0, 999), st.booleans())
def test_listed_pairs_match_with_repeats_and_in_strips(setup, reducer, size, seed, cut):
    torch.manual_seed(seed)
    rows, (p, n) = random_batch(size, 5, 1)[0], (torch.randint(size // 2, (k,)) for k in (20, 9))
    # Positives are even rows and negatives odd ones, and some are counted from the end.
    pairs = torch.randint(size, p.shape), 2 * p - size, torch.randint(size, n.shape), 2 * n + 1
    (ours, _), (theirs, _) = both(setup[0], None, setup[1], reducer)
    with in_strips(cut):
        assert_same(
            *(lambda x, y, loss=loss: loss(x, None, pairs, y) for loss in (ours, theirs)),
            rows,
            rows.flip(1),
        )
    assert ours.last_path.fused


@each_pair_loss
@pytest.mark.parametrize("miner", ["MultiSimilarityMiner", "PairMarginMiner"])
def test_pairs_are_mined_in_strips_and_not_listed(name, miner):
    ours, theirs = both((name, {}), (miner, {}), COSINE)
    with in_strips(True), mock.patch.object(Selection, "columns", side_effect=AssertionError):
        assert_same(step(*ours, LABELS), step(*theirs, LABELS), ROWS)


@settings(max_examples=30)
@given(SETUPS, MEMORY_MINERS, st.integers(10, 20), st.booleans(), st.booleans())
def test_memory_matches_as_it_fills_and_wraps(setup, miner, slots, masked, cut):
    ours, theirs = (
        library.CrossBatchMemory(inner, 4, slots, mining)
        for library, (inner, mining) in zip(
            (losses, their_losses), both(setup[0], miner, COSINE), strict=True
        )
    )
    mask = torch.arange(6) % 2 == 0 if masked else None

    def four_steps(memory):  # which share one backward pass
        return lambda x: sum(memory(x[i::4], LABELS[i::3][:6], None, mask) for i in (0, 1, 2, 0))

    rows = random_batch(24, 4, 1, seed=slots)[0]
    with comparable(), in_strips(cut):
        assert_same(four_steps(ours), four_steps(theirs), rows)
    assert ours.last_path.fused


@each_pair_loss
@pytest.mark.parametrize("symmetric", [True, False])
def test_two_views_and_a_memory_list_nothing(name, symmetric):
    def wrapped(library, loss):
        views = library.SelfSupervisedLoss(loss, symmetric)
        memory = library.CrossBatchMemory(loss, 4, 30)
        return lambda x: views(x[:9], x[9:]) + memory(x, LABELS)

    ours, theirs = pair_of(name)
    with mock.patch.object(Selection, "columns", side_effect=AssertionError("listed")):
        assert_same(wrapped(losses, ours), wrapped(their_losses, theirs), ROWS)
    assert ours.last_path == (True, "every option has a kernel")


@settings(max_examples=60)
@given(batches(), CLASSIFIERS, st.none() | MINERS, FUSED_REDUCERS)
def test_classifiers_match(batch, loss, miner, reducer):
    rows, labels = batch
    ours, theirs = classifiers(
        loss[0], 9, rows.shape[1], reducer=build(reducers, reducer), **loss[1]
    )
    assert_same_steps(ours, theirs, rows, labels, miner and build(miners, miner)(rows, labels))
    assert ours.last_path.fused


@settings(max_examples=40)
@given(batches(), one_of(0.1, 0, 0.5), one_of(32, 2.5), st.none() | MINERS, one_of(9, 40))
def test_proxy_anchor_matches(batch, margin, alpha, miner, classes):
    rows, labels = batch
    ours, theirs = classifiers(
        "ProxyAnchorLoss", classes, rows.shape[1], margin=margin, alpha=alpha
    )
    assert_same_steps(ours, theirs, rows, labels, miner and build(miners, miner)(rows, labels))
    assert ours.last_path.fused


@pytest.mark.parametrize("name", CROSS_ENTROPIES)
def test_smoothed_labels_stay_fused(name):
    ours, theirs = classifiers(name)
    for loss in (ours, theirs):
        loss.cross_entropy = torch.nn.CrossEntropyLoss(reduction="none", label_smoothing=0.1)
    assert_same_steps(ours, theirs, ROWS, LABELS)
    assert ours.last_path.fused


def test_the_outliers_of_sub_centres_are_the_originals():
    ours, theirs = classifiers("SubCenterArcFaceLoss")
    rows = ROWS.float()
    found, expected = ours.get_outliers(rows, LABELS), theirs.get_outliers(rows.double(), LABELS)
    torch.testing.assert_close(found, expected)
    assert len(found[0]) and ours.W.dtype == torch.float64


@pytest.mark.parametrize("name", ON_PAIRS + ON_CLASSES)
@pytest.mark.parametrize("miner", [None, "MultiSimilarityMiner"])
def test_defaults_match_in_float32_and_autocast_changes_nothing(name, miner):
    rows, labels = random_batch(24, 4, 3, dtype=torch.float32)
    ours, theirs = (
        step(loss.float(), miner and getattr(library, miner)(), labels)
        for loss, library in zip(pair_of(name), (miners, their_miners), strict=True)
    )
    assert_same(ours, theirs, rows, tolerance=1e-4)
    assert_same(torch.autocast("cpu")(ours), ours, rows)


@pytest.mark.parametrize("name", ON_PAIRS + ON_CLASSES)
@pytest.mark.parametrize("miner", [None, "BatchHardMiner"])
def test_regularizers_and_statistics_match(name, miner):
    options = {"embedding_regularizer": regularizers.LpRegularizer(), "embedding_reg_weight": 0.3}
    if name in ON_CLASSES:
        options["weight_regularizer"] = regularizers.RegularFaceRegularizer()
    labels = LABELS.index_fill(0, torch.arange(1, 18), 0).index_fill(0, torch.arange(9, 18), 1)
    labels[0] = 2  # which has no positive
    with mock.patch.object(common_functions, "COLLECT_STATS", True):
        ours, theirs = pair_of(name, **options)
    assert_same_steps(ours, theirs, ROWS, labels, miner and miners.BatchHardMiner()(ROWS, labels))
    assert ours.last_path.fused
    assert recorded(ours) == pytest.approx(recorded(theirs))


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("NTXentLoss", "temperature"),
        ("MultiSimilarityLoss", "base"),
        ("ArcFaceLoss", "scale"),
        ("ProxyAnchorLoss", "alpha"),
        ("ProxyAnchorLoss", "margin"),
    ],
)
@pytest.mark.parametrize("miner", [None, miners.MultiSimilarityMiner()], ids=["all", "mined"])
def test_a_learnt_number_stays_fused_and_gets_its_gradient(name, option, miner):
    ours, theirs = pair_of(name)
    for loss in (ours, theirs):
        setattr(loss, option, torch.nn.Parameter(torch.tensor(0.3, dtype=torch.float64)))
    assert_same_steps(ours, theirs, ROWS, LABELS, miner and miner(ROWS, LABELS))
    assert ours.last_path.fused


@pytest.mark.parametrize(
    ("name", "attribute", "value", "words"),
    [
        ("NTXentLoss", "distance", distances.LpDistance(), "LpDistance"),
        ("SupConLoss", "reducer", reducers.ThresholdReducer(high=9), "ThresholdReducer"),
        ("SupConLoss", "temperature", torch.linspace(0.1, 1, 18)[:, None], "temperature"),
        ("MultiSimilarityLoss", "alpha", -1, "alpha"),
        ("CircleLoss", "op", 1.1, "one margin"),
        ("CircleLoss", "soft_plus", torch.nn.ReLU(), "soft_plus"),
        ("ArcFaceLoss", "margin", -0.1, "margin"),
        ("ArcFaceLoss", "reducer", reducers.ThresholdReducer(low=50), "ThresholdReducer"),
        ("ProxyAnchorLoss", "distance", distances.LpDistance(), "cosine"),
        ("ProxyAnchorLoss", "reducer", reducers.MultipleReducers({}), "MeanReducer"),
        ("CosFaceLoss", "distance", distances.LpDistance(), "cosine"),
        ("CosFaceLoss", "cross_entropy", torch.nn.CrossEntropyLoss(), "entropy"),
    ],
)
def test_other_options_run_the_original_and_say_why(name, attribute, value, words):
    ours, theirs = pair_of(name)
    for loss in (ours, theirs):
        setattr(loss, attribute, value)
    assert_same_steps(ours, theirs, ROWS, LABELS)
    assert not ours.last_path.fused and words in ours.last_path.reason


def test_what_a_subclass_redefines_is_used():
    def doubled(library):
        class Doubled(library.ArcFaceLoss):
            def scale_logits(self, logits, *_):
                return 2 * logits

        torch.manual_seed(0)
        return Doubled(3, 4).double()

    assert_same_steps(doubled(losses), doubled(their_losses), ROWS, LABELS)


@each_classifier
def test_the_weight_is_drawn_and_stored_as_the_originals(name):
    def used(library):
        torch.manual_seed(0)
        loss = getattr(library, name)(num_classes=3, embedding_size=4)
        loss(ROWS.float(), LABELS).backward()
        return loss.state_dict(), next(loss.parameters()).grad, loss.get_logits(ROWS.float())

    torch.testing.assert_close(used(losses), used(their_losses), check_stride=True)


@each_classifier
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("autocast", [True, False])
def test_the_weight_keeps_its_type_and_learns_from_rows_of_another(name, dtype, fused, autocast):
    torch.manual_seed(0)
    loss, rows = getattr(losses, name)(num_classes=3, embedding_size=4), ROWS.to(dtype)
    if not fused:
        loss.distance.register_forward_hook(lambda *_: None)
    (weight,) = loss.parameters()
    before, optimizer = weight.detach().clone(), torch.optim.Adam([weight], 1e-4)
    for _ in range(5):
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=autocast):
            value = loss(rows, LABELS)
        value.backward()
        optimizer.step()
    assert loss.last_path.fused == fused and loss.get_logits(rows).shape == (18, 3)
    assert weight.dtype == torch.float32 and (weight != before).float().mean() > 0.8


@each_classifier
@pytest.mark.parametrize("fused", [True, False])
def test_autocast_leaves_the_weights_penalty_as_it_is(name, fused):
    penalty, found = regularizers.RegularFaceRegularizer(), []
    loss = getattr(losses, name)(num_classes=3, embedding_size=4, weight_regularizer=penalty)
    if not fused:
        loss.distance.register_forward_hook(lambda *_: None)
    penalty.register_forward_hook(lambda *call: found.append(call[2]))
    for autocast in (False, True):
        with torch.autocast("cpu", enabled=autocast):
            loss(ROWS.bfloat16(), LABELS)
    assert loss.last_path.fused == fused
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("name", CROSS_ENTROPIES)
def test_wrong_classes_are_treated_as_in_the_original(name):
    ours, theirs = classifiers(name, classes=100)
    assert_same_steps(ours, theirs, ROWS, LABELS.masked_fill(LABELS == 0, -100))
    with pytest.raises(IndexError, match="102"):
        ours(ROWS, LABELS.masked_fill(LABELS == 0, 102))
    with pytest.raises(ValueError, match="ref_emb is not supported"):
        ours(ROWS, LABELS, ref_emb=ROWS.clone(), ref_labels=LABELS)


@each_pair_loss
def test_without_a_miner_no_value_is_read_before_the_kernel(name):
    """On a GPU, each reading would make the host wait."""
    called = []

    class Recording(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            called.append(function.__name__)
            return function(*args, **kwargs or {})

    kernel = mock.Mock(return_value=(ROWS.sum(), None))
    with mock.patch.object(softmax_losses, "fused_loss", kernel), Recording():
        getattr(losses, name)()(ROWS, LABELS)
    assert kernel.called and called
    assert not {"__bool__", "__int__", "item", "tolist", "equal", "nonzero"} & set(called)


def test_a_pair_on_both_sides_fails_as_in_the_original():
    with pytest.raises(AssertionError, match="either be positive or negative"):
        losses.SupConLoss()(ROWS, None, tuple(torch.tensor([[0, 0], [1, 2], [0, 0], [3, 2]])))


@pytest.mark.parametrize("name", ["NTXentLoss", "SupConLoss"])
def test_a_temperature_that_is_not_positive_is_refused(name):
    with pytest.raises(ValueError, match="temperature must be positive"):
        getattr(losses, name)(temperature=0)(ROWS, LABELS)


@pytest.mark.parametrize("name", ["NTXentLoss", "SupConLoss"])
@pytest.mark.parametrize("reducer", [None, reducers.ThresholdReducer(0, 999)], ids=bool)
def test_one_pair_on_each_side_counts(name, reducer):
    rows, triplet = torch.tensor([[1.0, 0], [0, 1], [1, 0]]), tuple(torch.arange(3)[:, None])
    loss = getattr(losses, name)(temperature=1, reducer=reducer)
    assert loss(rows, None, triplet).item() == pytest.approx(math.log1p(math.e))


def test_a_large_term_is_not_capped():
    rows, labels = torch.tensor([[1.0, 0], [-1, 0], [1, 0], [-1, 0]]), torch.tensor([0, 0, 1, 1])
    ours, theirs = pair_of("NTXentLoss", temperature=0.01)
    assert ours(rows, labels).item() == pytest.approx(200) and theirs(rows, labels) < 88


def test_a_row_on_its_own_class_has_a_finite_gradient():
    ours, theirs = classifiers("ArcFaceLoss")
    ours.W.data = theirs.W.data = torch.eye(4, 3)
    rows, labels = torch.eye(3, 4), torch.arange(3)
    found, expected = (value_and_gradients(step(x, None, labels), rows) for x in (ours, theirs))
    assert found[1].isfinite().all() and not expected[1].isfinite().all()
    torch.testing.assert_close(found[0], expected[0])


@pytest.mark.parametrize("name", ON_PAIRS + ON_CLASSES)
@pytest.mark.parametrize("miner", [None, miners.MultiSimilarityMiner()], ids=["all", "mined"])
def test_a_non_finite_row_gives_nan_and_no_rows_give_zero(name, miner):
    loss = pair_of(name)[0]
    assert step(loss, miner, LABELS)(ROWS.index_fill(0, torch.tensor(3), math.inf)).isnan()
    assert value_and_gradients(step(loss, miner, LABELS[:0]), ROWS[:0])[0] == 0
