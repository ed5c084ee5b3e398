"""Names, laziness, wrappers and the deliberate differences from pytorch-metric-learning."""

import copy
import inspect
import io
import math
import pickle
from unittest import mock

import pytest
import torch
from pytorch_metric_learning import losses as their_losses
from pytorch_metric_learning import miners as their_miners
from pytorch_metric_learning.utils import common_functions
from pytorch_metric_learning.utils import distributed as their_distributed
from torch.utils._pytree import tree_map

from fastmine.compat.pml import distances, losses, miners, reducers
from fastmine.compat.pml.selections import Selection
from python_tests.ranks import on_two_ranks

from .comparing import LINE, LINE_LABELS, assert_same, random_batch, value_and_gradients

DROP_INS = {
    losses: (
        their_losses,
        {
            "TripletMarginLoss",
            "ContrastiveLoss",
            "CrossBatchMemory",
            "NTXentLoss",
            "SupConLoss",
            "MultiSimilarityLoss",
            "CircleLoss",
            "ArcFaceLoss",
            "CosFaceLoss",
            "SubCenterArcFaceLoss",
            "ProxyAnchorLoss",
        },
    ),
    miners: (
        their_miners,
        {
            "BatchHardMiner",
            "BatchEasyHardMiner",
            "TripletMarginMiner",
            "PairMarginMiner",
            "MultiSimilarityMiner",
        },
    ),
}
ROWS, LABELS = random_batch(18, 4, 3)


def raw(**options):
    return distances.LpDistance(normalize_embeddings=False, **options)


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


# On a line the 1-norm equals the 2-norm, but it has no kernel.
either_path = pytest.mark.parametrize("p", [2, 1], ids=["fused", "original"])


@pytest.fixture
def never_listed():
    with mock.patch.object(Selection, "columns", side_effect=AssertionError("listed")):
        yield


@pytest.mark.parametrize("module", DROP_INS)
def test_every_name_is_a_subclass_with_the_same_signatures_or_the_original(module):
    original, replaced = DROP_INS[module]

    def signature(function):
        parameters = inspect.signature(function).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]

    for name in (name for name in dir(original) if not name.startswith("_")):
        ours, theirs = getattr(module, name), getattr(original, name)
        assert name in module.__all__
        assert (ours is not theirs) == (name in replaced)
        if name in replaced:
            assert issubclass(ours, theirs) and ours.__name__ == name
            assert signature(ours.__init__) == signature(theirs.__init__)
            assert signature(ours.forward) == signature(theirs.forward)


def test_the_other_modules_pass_through():
    import pytorch_metric_learning.samplers

    from fastmine.compat.pml import samplers

    assert samplers is pytorch_metric_learning.samplers
    with pytest.raises(ImportError):
        from fastmine.compat.pml import minors  # noqa: F401


@pytest.mark.parametrize(
    ("loss", "miner", "euclidean", "squared"),
    [
        ({}, None, 1.561111, 3.75),
        ({"reducer": reducers.MeanReducer()}, None, 1.170833, 2.34375),
        ({"swap": True}, None, 2.23, 5.261),
        ({"smooth_loss": True}, None, 1.420146, 2.498865),
        ({}, ("TripletMarginMiner", 1, "hard"), 2.083333, 4.641667),
        ({}, ("TripletMarginMiner", 1, "semihard"), 0.516667, 0.183333),
        ({}, ("BatchHardMiner",), 1.816667, 3.77),
        ({}, ("BatchEasyHardMiner",), 0.625, 0.183333),
    ],
)
def test_known_values(loss, miner, euclidean, squared):
    for power, expected in ((1, euclidean), (2, squared)):
        mining = miner and getattr(miners, miner[0])(*miner[1:], distance=raw(power=power))
        criterion = losses.TripletMarginLoss(1, distance=raw(power=power), **loss)
        value = criterion(LINE, LINE_LABELS, mining and mining(LINE, LINE_LABELS))
        assert value.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("loss", "miner", "count"),
    [
        ("TripletMarginLoss", "BatchHardMiner", "num_triplets"),
        ("TripletMarginLoss", "TripletMarginMiner", "num_triplets"),
        ("ContrastiveLoss", "PairMarginMiner", "num_neg_pairs"),
    ],
)
def test_the_usual_step_and_its_counts_list_nothing(never_listed, loss, miner, count):
    theirs = getattr(their_miners, miner)()
    theirs(ROWS, LABELS)
    criterion, mining = getattr(losses, loss)(), getattr(miners, miner)()
    assert criterion.last_path is None
    criterion(ROWS, LABELS, mining(ROWS.clone(), LABELS))
    assert criterion.last_path == (True, "every option has a kernel")
    assert getattr(mining, count) == getattr(theirs, count) > 0
    mining(ROWS, LABELS)
    assert getattr(mining, count) == getattr(theirs, count)

    for memory_miner in (None, mining):
        memory = losses.CrossBatchMemory(criterion, 4, 30, memory_miner)
        assert memory(ROWS, LABELS) > 0


def test_the_default_triplet_loss_after_the_multi_similarity_miner_lists_nothing(never_listed):
    ours, theirs = (
        lambda x, loss=loss, miner=miner: loss.TripletMarginLoss()(
            x, LABELS, miner.MultiSimilarityMiner()(x, LABELS)
        )
        for loss, miner in ((losses, miners), (their_losses, their_miners))
    )
    assert_same(ours, theirs, ROWS)
    assert_same(ours, theirs, ROWS * (1 - torch.eye(*ROWS.shape)))  # a zero in every column


@pytest.mark.parametrize(
    "use",
    [
        tuple,
        list,
        torch.cat,
        lambda mined: torch.stack(tensors=mined),
        lambda mined: mined[1:],
        lambda mined: mined[-1],
        lambda mined: [*reversed(mined)],
        lambda mined: (LABELS,) + mined + mined,  # noqa: RUF005
        lambda mined: pickle.loads(pickle.dumps(mined)),
        copy.deepcopy,
        saved_and_loaded,
        lambda mined: type(mined)(column.cpu() for column in mined),
        lambda mined: tree_map(torch.neg, {"indices": mined}),
        lambda mined: len(repr(mined)),
        lambda mined: isinstance(mined, tuple) and len(mined),
        lambda mined: common_functions.shift_indices_tuple(mined, 5),
    ],
)
def test_a_result_behaves_as_the_tuple(use):
    found, expected = (m.TripletMarginMiner()(ROWS, LABELS) for m in (miners, their_miners))
    torch.testing.assert_close(use(found), use(expected))


def test_a_result_is_that_of_the_moment_of_mining():
    rows, labels = ROWS.clone(), LABELS.clone()
    found, expected = (m.BatchHardMiner()(rows, labels) for m in (miners, their_miners))
    rows.data.copy_(ROWS.flip(0))
    labels.zero_()
    criterion = losses.TripletMarginLoss()
    value = criterion(rows, labels, found)
    assert "other embeddings" in criterion.last_path.reason
    torch.testing.assert_close(value, their_losses.TripletMarginLoss()(rows, labels, expected))


@pytest.mark.parametrize("distance", [distances.LpDistance(), distances.CosineSimilarity()])
def test_a_few_evenly_spaced_points_give_the_original_triplets(distance):
    angles = torch.arange(16.0).deg2rad()
    rows, labels = torch.stack([angles.cos(), angles.sin()], dim=1), LABELS[:16]
    found, expected = (
        library.TripletMarginMiner(0.2, "semihard", distance=distance)(rows, labels)
        for library in (miners, their_miners)
    )
    torch.testing.assert_close(tuple(found), expected)


def test_edits_to_a_result_are_used():
    values = []
    for loss, miner in ((losses, miners), (their_losses, their_miners)):
        mined = miner.BatchHardMiner()(ROWS, LABELS)
        mined[2].copy_(mined[2].roll(1))
        values.append(loss.TripletMarginLoss()(ROWS, LABELS, mined))
    torch.testing.assert_close(*values)


@pytest.mark.parametrize(
    "name", ["ArcFaceLoss", "NTXentLoss", "NPairsLoss", "MarginLoss", "TripletMarginLoss"]
)
@pytest.mark.parametrize("miner", ["BatchHardMiner", "PairMarginMiner", "MultiSimilarityMiner"])
def test_the_original_losses_take_our_results(name, miner):
    loss = getattr(their_losses, name)(*((3, 4) if name == "ArcFaceLoss" else ()))
    ours, theirs = (getattr(library, miner)() for library in (miners, their_miners))
    steps = (lambda x, m=m: loss(x, LABELS, m(x, LABELS)) for m in (ours, theirs))
    assert_same(*steps, ROWS)


def test_multiple_losses_stays_fused(never_listed):
    def combined(loss, miner):
        parts = [loss.TripletMarginLoss(), loss.ContrastiveLoss()]
        multiple = loss.MultipleLosses(parts, [miner.BatchHardMiner(), None], [1, 0.5])
        return lambda rows: multiple(rows, LABELS)

    assert_same(combined(losses, miners), combined(their_losses, their_miners), ROWS)


@pytest.mark.parametrize("name", ["TripletMarginLoss", "ContrastiveLoss"])
def test_the_original_wrappers_take_our_losses(name):
    def wrapped(library):
        memory = their_losses.CrossBatchMemory(getattr(library, name)(), 4, 30)
        views = their_losses.SelfSupervisedLoss(getattr(library, name)())
        return lambda x: memory(x[:9], LABELS[:9]) + memory(x, LABELS) + views(x[:9], x[9:])

    assert_same(wrapped(losses), wrapped(their_losses), ROWS)


def _one_rank(rank):
    rows, labels = ROWS.chunk(2)[rank], LABELS.chunk(2)[rank]

    def wrapped(loss, miner, efficient):
        loss = their_distributed.DistributedLossWrapper(loss, efficient)
        miner = miner and their_distributed.DistributedMinerWrapper(miner, efficient)
        return lambda x: loss(x, labels, miner and miner(x, labels))

    def setups(loss, miner):
        for efficient in (False, True):
            yield loss.TripletMarginLoss(), None, efficient
            yield loss.TripletMarginLoss(), miner.BatchHardMiner(), efficient
            yield loss.ContrastiveLoss(), miner.PairMarginMiner(), efficient
            yield loss.SupConLoss(), None, efficient
        yield loss.CrossBatchMemory(loss.ContrastiveLoss(), 4, 30), None, False

    for ours, theirs in zip(
        setups(losses, miners), setups(their_losses, their_miners), strict=True
    ):
        assert_same(wrapped(*ours), wrapped(*theirs), rows)
        assert ours[0].last_path.fused
        assert ours[2] or "listed" not in ours[0].last_path.reason


def test_distributed_wrappers_match_on_two_ranks():
    on_two_ranks(_one_rank)


@pytest.mark.parametrize("miner", [None, "MultiSimilarityMiner"])
@pytest.mark.parametrize("size", [9, 200])
def test_two_calls_of_a_memory_can_share_a_backward_pass(size, miner):
    rows, labels = random_batch(2 * size, 4, 3)

    def twice(loss, mining):
        mining = miner and getattr(mining, miner)()
        memory = loss.CrossBatchMemory(loss.ContrastiveLoss(), 4, size + 3, mining)
        return lambda x: memory(x[:size], labels[:size]) + memory(x[size:], labels[size:])

    assert_same(twice(losses, miners), twice(their_losses, their_miners), rows)


@pytest.mark.parametrize("miner", [None, "TripletMarginMiner", "MultiSimilarityMiner"])
def test_memory_serves_losses_without_kernels(miner):
    ours, theirs = (
        loss.CrossBatchMemory(loss.LiftedStructureLoss(), 4, 30, miner and getattr(mining, miner)())
        for loss, mining in ((losses, miners), (their_losses, their_miners))
    )
    for rows in (ROWS, ROWS + 1):
        assert_same(lambda x: ours(x, LABELS), lambda x: theirs(x, LABELS), rows)
    assert not ours.last_path.fused


def test_what_a_subclass_redefines_is_used():
    def squared(library):
        class Squared(library.ContrastiveLoss):
            def pos_calc(self, distances, margin):
                return distances**2

        return Squared()

    ours, theirs = squared(losses), squared(their_losses)
    assert_same(lambda x: ours(x, LABELS), lambda x: theirs(x, LABELS), ROWS)
    assert ours.last_path == (False, "Squared redefines pos_calc")


def test_a_learned_margin_gets_its_gradient():
    def with_margin(library):
        return lambda x, margin: library.TripletMarginLoss(margin)(x, LABELS)

    assert_same(with_margin(losses), with_margin(their_losses), ROWS, torch.tensor(0.3))


def test_options_set_between_steps_are_used():
    ours, theirs = losses.TripletMarginLoss(), their_losses.TripletMarginLoss()
    for loss in (ours, theirs):
        loss(ROWS, LABELS)
        loss.margin, loss.distance.power = 0.7, 2
    assert_same(lambda x: ours(x, LABELS), lambda x: theirs(x, LABELS), ROWS)


def test_unreduced_terms_match():
    ours, theirs = (
        library.TripletMarginLoss(reducer=reducers.DoNothingReducer())(ROWS, LABELS)["loss"]
        for library in (losses, their_losses)
    )
    assert ours.pop("reduction_type") == theirs.pop("reduction_type")
    torch.testing.assert_close(ours, theirs)


def test_float_labels_are_compared_exactly():
    labels = torch.tensor([0.0, -0.0, 0.25, 0.25, 0.5, 0.5])
    value = losses.TripletMarginLoss(1, distance=raw())(LINE, labels)
    assert value.item() == pytest.approx(1.561111)


@pytest.mark.parametrize("miner", [None, "BatchHardMiner", "PairMarginMiner"])
def test_nan_labels_match_nothing_as_in_the_original(miner):
    labels = LABELS.float().masked_fill(LABELS == 0, math.nan)
    ours, theirs = (
        lambda x, loss=loss, mining=mining: loss.ContrastiveLoss()(
            x, labels, miner and getattr(mining, miner)()(x, labels)
        )
        for loss, mining in ((losses, miners), (their_losses, their_miners))
    )
    assert_same(ours, theirs, ROWS)


@pytest.mark.parametrize("miner", ["BatchHardMiner", "BatchEasyHardMiner", "TripletMarginMiner"])
@pytest.mark.parametrize("name", ["TripletMarginLoss", "ContrastiveLoss"])
def test_a_functional_gradient_matches(name, miner):
    def gradient(loss, mining):
        loss, mining = getattr(loss, name)(), getattr(mining, miner)()
        return torch.func.grad(lambda x: loss(x, LABELS, mining(x, LABELS)))(ROWS)

    torch.testing.assert_close(gradient(losses, miners), gradient(their_losses, their_miners))


@pytest.mark.parametrize(
    "part",
    ["miner", "miner.distance", "loss.distance", "loss.reducer", "loss.reducer.reducers.neg_loss"],
)
def test_a_forward_hook_on_any_part_is_run(part):
    def halve(module, inputs, output):
        return tuple(column[::2] for column in output) if part == "miner" else output / 2

    def hooked(loss, miner):
        memory = loss.CrossBatchMemory(loss.ContrastiveLoss(), 4, 30, miner.PairMarginMiner())
        memory.get_submodule(part).register_forward_hook(halve)
        return lambda x: memory(x, LABELS)

    assert_same(hooked(losses, miners), hooked(their_losses, their_miners), ROWS)


def test_used_objects_can_be_saved():
    miner = miners.TripletMarginMiner()
    memory = losses.CrossBatchMemory(losses.TripletMarginLoss(), 4, 30, miner)
    memory(ROWS.clone().requires_grad_(), LABELS)
    for restored in (copy.deepcopy(memory), pickle.loads(pickle.dumps(memory))):
        assert restored.miner.num_triplets == miner.num_triplets > 0


def test_a_compiled_step_matches_and_stays_fused():
    loss, miner = losses.TripletMarginLoss(), miners.TripletMarginMiner()
    classifier = losses.ArcFaceLoss(3, 4)
    memory = losses.CrossBatchMemory(losses.ContrastiveLoss(), 4, len(ROWS))

    def step(rows):
        value = loss(rows * 2, LABELS, miner(rows * 2, LABELS)) + memory(rows, LABELS)
        anchors, _, _ = mined = miner(rows, LABELS)
        return value + classifier(rows, LABELS, mined) + len(anchors)

    assert_same(step, torch.compile(step, backend="eager"), ROWS)
    assert loss.last_path == (True, "every option has a kernel")


@pytest.mark.parametrize("name", ["TripletMarginLoss", "MarginLoss"])
def test_a_result_can_enter_and_leave_compiled_code(name):
    loss, miner = getattr(losses, name)(), miners.BatchHardMiner()
    compiled_loss, compiled_miner = (torch.compile(part, backend="eager") for part in (loss, miner))

    def theirs(x):
        return getattr(their_losses, name)()(x, LABELS, their_miners.BatchHardMiner()(x, LABELS))

    assert_same(lambda x: compiled_loss(x, LABELS, miner(x, LABELS)), theirs, ROWS)
    assert_same(lambda x: loss(x, LABELS, compiled_miner(x, LABELS)), theirs, ROWS)


def test_a_compiled_step_is_compiled_once_and_lists_nothing(never_listed):
    loss, miner = losses.TripletMarginLoss(), miners.TripletMarginMiner()
    step = torch.compile(lambda x: loss(x * 2, LABELS, miner(x * 2, LABELS)), backend="eager")
    step(ROWS)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert step(ROWS + 1) == loss((ROWS + 1) * 2, LABELS, miner((ROWS + 1) * 2, LABELS))


@pytest.mark.parametrize("inference", [False, True])
def test_a_result_can_be_first_read_in_another_mode(inference):
    def gradient(library):
        mined = library.BatchHardMiner()(ROWS, LABELS)
        if inference:
            with torch.inference_mode():
                tuple(mined)
            return value_and_gradients(lambda x: x[mined[1]].sum(), ROWS)
        return torch.func.grad(lambda x: x[mined[1]].sum())(ROWS)

    torch.testing.assert_close(gradient(miners), gradient(their_miners))


def test_bad_calls_raise_what_the_original_raises():
    loss = losses.TripletMarginLoss()
    with pytest.raises(ValueError, match="Number of embeddings must equal"):
        loss(ROWS, LABELS[1:])
    with pytest.raises(ValueError, match="cannot both be None"):
        loss(ROWS)
    with pytest.raises(ValueError, match="must be a 2D tensor"):
        loss(ROWS[:, None], LABELS)
    with pytest.raises(IndexError):
        loss(ROWS, None, tuple(torch.tensor([[0], [1], [18]])))


# The deliberate differences.


@either_path
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("mined", [False, True])
@pytest.mark.parametrize("name", ["TripletMarginLoss", "ContrastiveLoss"])
@pytest.mark.filterwarnings("ignore:no triplets were mined")
def test_a_non_finite_row_gives_a_nan_loss(name, mined, bad, p):
    rows = LINE.clone()
    rows[-1] = bad
    indices = miners.TripletMarginMiner(distance=raw(p=p))(rows, LINE_LABELS) if mined else None
    assert getattr(losses, name)(distance=raw(p=p))(rows, LINE_LABELS, indices).isnan()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(
    "distance", [raw(), distances.DotProductSimilarity(normalize_embeddings=False)]
)
@pytest.mark.parametrize("miner", ["PairMarginMiner", "MultiSimilarityMiner"])
@pytest.mark.filterwarnings("error")
def test_a_non_finite_row_gives_a_nan_loss_on_listed_pairs(miner, distance, bad):
    rows = ROWS.clone()
    rows[-1, 0] = bad
    pairs = tuple(getattr(miners, miner)(distance=distance)(rows, LABELS))
    assert losses.ContrastiveLoss(distance=distance)(rows, LABELS, pairs).isnan()


def test_a_zero_row_keeps_the_triplets_that_the_miner_left_out_from_counting():
    # The zero row is nearer to the anchor than the positive is, but its cosine is far lower.
    rows, labels = torch.tensor([[1.0, 0], [1, 2], [0, 0]]), torch.tensor([0, 0, 1])
    loss = losses.TripletMarginLoss()
    assert loss(rows, labels) > 0.1
    assert loss(rows, labels, miners.MultiSimilarityMiner()(rows, labels)) == 0


def test_a_misspelt_type_of_triplets_is_refused():
    with pytest.raises(ValueError, match=r"'semi-hard'; choose from .*'semihard'"):
        miners.TripletMarginMiner(type_of_triplets="semi-hard")


@either_path
def test_one_pair_on_each_side_counts(p):
    rows, pairs = torch.tensor([[0.0], [2.0], [0.5]]), tuple(torch.tensor([[0], [1], [0], [2]]))
    assert losses.ContrastiveLoss(distance=raw(p=p))(rows, None, pairs) == 2.5


@either_path
def test_swap_measures_among_the_references(p):
    memory = losses.CrossBatchMemory(losses.TripletMarginLoss(1, True, distance=raw(p=p)), 1, 12)
    memory(LINE, LINE_LABELS)
    line, labels = LINE[:, 0].tolist() * 2, LINE_LABELS.tolist() * 2
    costs = [
        1 + abs(line[a] - line[q]) - min(abs(line[a] - line[n]), abs(line[q] - line[n]))
        for a in range(6, 12)
        for q in range(12)
        for n in range(12)
        if a != q and labels[a] == labels[q] != labels[n]
    ]
    active = [cost for cost in costs if cost > 0]
    assert memory(LINE, LINE_LABELS).item() == pytest.approx(sum(active) / len(active))


def test_memory_leaves_out_the_own_copy_before_mining():
    miner = miners.BatchEasyHardMiner(distance=raw())
    memory = losses.CrossBatchMemory(losses.TripletMarginLoss(1, distance=raw()), 1, 12, miner)
    assert memory(LINE, LINE_LABELS).item() == pytest.approx(0.625)


@pytest.mark.parametrize("steps", [1, 3])
def test_memory_resumes_from_its_state_dict(steps):
    def memory():
        return torch.nn.Sequential(losses.CrossBatchMemory(losses.ContrastiveLoss(), 3, 20))

    batches = [random_batch(8, 3, 4, seed) for seed in range(steps + 1)]
    saved, restored = memory(), memory()
    for rows, labels in batches[:-1]:
        saved[0](rows, labels / 4)
    restored.load_state_dict(saved.state_dict())
    rows, labels = batches[-1]
    assert_same(lambda x: restored[0](x, labels / 4), lambda x: saved[0](x, labels / 4), rows)
    torch.testing.assert_close(restored.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_memory_loads_the_originals_state_as_the_original_does():
    saved, theirs, ours = (
        library.CrossBatchMemory(library.ContrastiveLoss(), 3, 20)
        for library in (their_losses, their_losses, losses)
    )
    saved(*random_batch(8, 3, 4))
    theirs.load_state_dict(saved.state_dict())
    ours.load_state_dict(saved.state_dict())
    assert torch.equal(ours.embedding_memory, saved.embedding_memory)
    rows, labels = random_batch(8, 3, 4, seed=1)
    assert_same(lambda x: ours(x, labels), lambda x: theirs(x, labels), rows)


def test_memory_never_pairs_a_batch_of_one_row_with_itself():
    memory = losses.CrossBatchMemory(losses.TripletMarginLoss(1, distance=raw()), 1, 12)
    memory(LINE[:2], LINE_LABELS[:2])
    assert memory(LINE[2:3], LINE_LABELS[2:3]) == 0


def test_a_zero_row_gets_no_gradient_where_the_original_explodes():
    rows = ROWS.clone()
    rows[0] = 0
    ours, theirs = (
        value_and_gradients(lambda x, library=library: library.ContrastiveLoss()(x, LABELS), rows)
        for library in (losses, their_losses)
    )
    assert not ours[1][0].any() and theirs[1][0].abs().max() > 1e9


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gives_the_float32_loss_of_the_same_rows(dtype):
    rows = ROWS.to(dtype)
    expected = their_losses.TripletMarginLoss()(rows.float(), LABELS)
    torch.testing.assert_close(losses.TripletMarginLoss()(rows, LABELS), expected)
