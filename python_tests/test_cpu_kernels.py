"""The CPU kernels on batches of many tiles and blocks, which take each fast path and fallback."""

import functools

import pytest
import torch

import fastmine
from fastmine.backends.cpu import instruction_sets
from python_tests import brute_force
from python_tests.cases import (
    LAYOUTS,
    RULES,
    assert_loss_matches,
    assert_near,
    labels_for,
    value_and_gradients,
)
from python_tests.conftest import BackendUnderTest

SHAPES = {
    "random": lambda noise, centres: noise,
    "grid": lambda noise, centres: noise.round() * (torch.arange(noise.shape[1]) < 4),
    "two_clusters": lambda noise, centres: pick(centres[:2], len(noise)) + 1e-4 * noise,
    "many_clusters": lambda noise, centres: pick(centres, len(noise)) + 1e-4 * noise,
    "nested_clusters": lambda noise, centres: (
        pick(centres[:3], len(noise)) + 0.1 * pick(centres[3:6], len(noise)) + 1e-4 * noise
    ),
    # A tight cluster, and the rest strewn along a line through it, at every distance from it.
    "cluster_on_a_line": lambda noise, centres: (
        centres[0] * torch.where(noise[:, :1] > 0.5, 3, 2 * noise[:, 1:2]) + 1e-3 * noise
    ),
    "three_points": lambda noise, centres: pick(centres[:3], len(noise)),
    "equal": lambda noise, centres: pick(centres[:1], len(noise)),
    "outlier": lambda noise, centres: torch.cat([1e5 * noise[:1], noise[1:]]),
}
ON_CPU = BackendUnderTest("cpu", "cpu")
EVERY_SHAPE = pytest.mark.parametrize("shape", SHAPES)


@pytest.fixture(params=instruction_sets.supported(), autouse=True)
def instruction_set(request):
    with instruction_sets.forced(request.param):
        yield


def pick(rows, count):
    return rows[torch.randint(len(rows), (count,))]


def points(shape, rows, width=19):
    return SHAPES[shape](torch.randn(rows, width), torch.randn(30, width))


def exact_squares(x, y):
    return torch.cdist(x.double(), y.double(), compute_mode="donot_use_mm_for_euclid_dist") ** 2


def assert_as_good(d, picked, best, exact_ties):
    torch.testing.assert_close(d.gather(1, picked), d.gather(1, best), rtol=1e-5, atol=0)
    assert not exact_ties or torch.equal(picked, best)


def has_exact_ties(shape):
    return shape in ("grid", "three_points", "equal")


@pytest.mark.parametrize("form", ["uneven", "two", "bank"])
@EVERY_SHAPE
def test_hardest_picks(shape, form):
    rows, bank = points(shape, 1001 if form == "bank" else 803), {}
    labels = labels_for("two" if form == "two" else "uneven", len(rows))
    if form == "bank":
        own = torch.randint(-1, len(rows), (203,))
        bank = {"ref_embeddings": rows, "ref_labels": labels, "self_indices": own}
        rows, labels = rows[:203], labels[:203]
    _, p, n = fastmine.mine_triplets(rows, labels, normalize=False, **bank)
    d = exact_squares(rows, bank.get("ref_embeddings", rows))
    same, other = brute_force.relations(labels, bank.get("ref_labels"), bank.get("self_indices"))
    assert same.gather(1, p[:, None]).all() and other.gather(1, n[:, None]).all()
    assert_as_good(d, p[:, None], d.where(same, -1).argmax(1, True), has_exact_ties(shape))
    assert_as_good(d, n[:, None], d.where(other, torch.inf).argmin(1, True), has_exact_ties(shape))


@pytest.mark.parametrize("bank", [False, True], ids=["alone", "bank"])
@pytest.mark.parametrize("noise", [1e-2, 1e-4, 0])
def test_hardest_picks_between_tight_classes(noise, bank):
    """Class 0 is long and has two others at nearly one distance, so that its members disagree."""
    labels, centres = torch.randint(5, (900,)), 0.2 * torch.randn(5, 19)
    centres[:3] = torch.eye(19)[0] * torch.tensor([[0], [0.3], [-0.3 - noise]]) + 1
    x = centres[labels] + noise * torch.randn(900, 19) * torch.where(labels == 0, 1, 0.02)[:, None]
    own, options = torch.arange(700 if bank else 900), {"normalize": False}
    if bank:
        options |= {"ref_embeddings": x, "ref_labels": labels, "self_indices": own}
    _, p, n = fastmine.mine_triplets(x[own], labels[own], **options)
    d = exact_squares(x[own], x)
    same, other = brute_force.relations(labels[own], labels, own)
    assert_as_good(d, p[:, None], d.where(same, -1).argmax(1, True), noise == 0)
    assert_as_good(d, n[:, None], d.where(other, torch.inf).argmin(1, True), noise == 0)


@pytest.mark.parametrize("rows", [5, 100], ids=["thin", "tiled"])
def test_rows_at_right_angles_are_at_a_cosine_distance_of_exactly_one(rows):
    x = torch.block_diag(torch.rand(rows, 20), torch.rand(rows, 20))
    assert (fastmine.pairwise_distances(x, cosine=True)[:rows, rows:] == 1).all()


def test_a_zero_row_does_not_blur_the_gradient_of_a_collapsed_batch():
    x, labels = torch.randn(32) + 1e-3 * torch.randn(200, 32), torch.arange(200) // 4
    x[77] = 0
    loss = functools.partial(fastmine.contrastive_loss, cosine=True, margin=1.0)
    [found], [expected] = (value_and_gradients(loss, rows, labels)[1] for rows in (x, x.double()))
    assert_near(found, expected, 3e-6)


def test_a_small_hinge_is_accurate_relative_to_itself():
    x = points("random", 300)
    triplets = torch.arange(300).view(3, 100)
    d = exact_squares(x, x)
    for a, p, n in triplets.T[:10]:
        options = {"margin": abs(float(d[a, n] - d[a, p])) + 0.01, "normalize": False}
        p, n = (p, n) if d[a, p] < d[a, n] else (n, p)
        loss = fastmine.triplet_loss(x, triplets=(a[None], p[None], n[None]), **options)
        assert float(loss) == pytest.approx(0.01, rel=1e-6)


@functools.lru_cache(maxsize=1)
def ranked(shape):
    torch.manual_seed(0)
    x = points(shape, 1601, 250)  # wide enough that the filter serves k = 20
    d = exact_squares(x, x).fill_diagonal_(torch.inf)
    return x, d, d.argsort(dim=1, stable=True)


@pytest.mark.parametrize("shape", SHAPES, scope="module")
def test_neighbours(shape):
    x, d, order = ranked(shape)
    for k in (1, 3, 20, 300):
        found, indices = fastmine.nearest_neighbors(x, k=k)
        assert_as_good(d, indices, order[:, :k], has_exact_ties(shape))
        torch.testing.assert_close(found.double(), d.gather(1, indices), rtol=1e-5, atol=0)
    _, indices = fastmine.nearest_neighbors(x[:77], x, k=7, self_indices=torch.arange(77))
    assert_as_good(d[:77], indices, order[:77, :7], has_exact_ties(shape))


@pytest.mark.parametrize("normalize", [True, False], ids=["unit", "raw"])
@pytest.mark.parametrize("width", [3, 37])
@EVERY_SHAPE
def test_a_few_queries_in_a_gallery(shape, width, normalize):
    gallery = points(shape, 3001, width)
    rows = torch.nn.functional.normalize(gallery.double()) if normalize else gallery
    own = torch.randperm(len(gallery))[:70]
    d = exact_squares(rows[own], rows).scatter_(1, own[:, None], torch.inf)
    order = d.argsort(dim=1, stable=True)
    close = {"rtol": 1e-5, "atol": 1e-20 * normalize}
    for queries, k in [(1, 1), (3, 40), (9, 1), (17, 7), (70, 3)]:
        found, indices = fastmine.nearest_neighbors(
            gallery[own[:queries]], gallery, k=k, normalize=normalize, self_indices=own[:queries]
        )
        best = d[:queries].gather(1, order[:queries, :k])
        torch.testing.assert_close(found.double(), best, **close)
        torch.testing.assert_close(d[:queries].gather(1, indices), best, **close)
        assert normalize or not has_exact_ties(shape) or torch.equal(indices, order[:queries, :k])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["f16", "bf16"])
def test_half_precision_is_read_exactly(dtype):
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    for origin in (every_value[2**15 :][:1], torch.ones(1, 1, dtype=dtype)):
        found, expected = (
            fastmine.pairwise_distances(origin.to(type_), every_value.to(type_), squared=False)
            for type_ in (dtype, torch.float32)
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    x = points("random", 2001).to(dtype)
    for queries in (3, 20, 200):
        found, expected = (fastmine.nearest_neighbors(r[:queries], r, k=3) for r in (x, x.float()))
        assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("queries", [2, 20, 200])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_row_deep_in_a_gallery_is_named(queries, value):
    gallery = points("random", 5000)
    gallery[4321, 7] = value
    with pytest.raises(ValueError, match="row 4321 of references"):
        fastmine.nearest_neighbors(points("random", queries), gallery, k=2)


@pytest.mark.parametrize("normalize", [True, False], ids=["unit", "raw"])
@pytest.mark.parametrize("size", [1e-41, 1e-30, 1e-19, 1e-13, 1e-10, 1e10, 1e14, 1e21, 1e36])
def test_magnitudes_where_floats_give_way_to_doubles(size, normalize):
    x, labels = size * points("random", 1500), labels_for("shuffled", 70)
    for queries in (2, 20, 200):
        search = functools.partial(
            fastmine.nearest_neighbors, k=3, squared=False, normalize=normalize
        )
        found, indices = search(x[:queries], x[200:])
        expected, expected_indices = search(x[:queries].double(), x[200:].double())
        torch.testing.assert_close(found, expected.float(), rtol=1e-5, atol=2e-45)
        assert torch.equal(indices, expected_indices)
    if size > 1e-35:  # or a unit row's gradient overflows
        margin = 1 if normalize else size
        options = {"squared": False, "normalize": normalize, "margin": margin, "floor": 0}
        for mining in ("hard", "semihard"):
            assert_loss_matches(ON_CPU, "triplet_loss", x[:70], labels, mining=mining, **options)


@pytest.mark.parametrize("noise", [0.3, 0.1, 0.05, 0.03, 0.01, 1e-3, 1e-4])
def test_each_pair_of_unit_rows_on_either_side_of_close(noise):
    first = points("random", 200, 128)
    x = torch.cat([first, 3 * (first + noise * torch.randn_like(first))])
    pairs = torch.arange(200), torch.arange(200, 400), torch.ones(200, dtype=torch.bool)
    options = {"pairs": pairs, "normalize": True, "reduction": "none"}
    value, [gradient] = value_and_gradients(fastmine.contrastive_loss, x, None, **options)
    expected, [wanted] = value_and_gradients(fastmine.contrastive_loss, x.double(), None, **options)
    torch.testing.assert_close(value.double(), expected, rtol=4e-6, atol=0)
    assert ((gradient - wanted).norm(dim=1) <= 4e-6 * wanted.norm(dim=1)).all()


@pytest.mark.parametrize("rows", [4, 34], ids=["thin", "tiled"])
def test_very_wide_rows_do_not_pile_up_rounding(rows):
    levels = torch.rand(rows, 1)
    d = fastmine.pairwise_distances(levels.repeat(1, 2**18))
    torch.testing.assert_close(d.double(), exact_squares(levels, levels) * 2**18, rtol=5e-6, atol=0)


@pytest.mark.parametrize("width", [5, 64])
@pytest.mark.parametrize("beside_ones", [False, True], ids=["alone", "beside_ones"])
def test_tiny_repeated_rows_keep_their_distances(width, beside_ones):
    x = 1e-25 * points("three_points", 300, width)
    x = torch.cat([x, torch.ones(400, width)]) if beside_ones else x
    d = fastmine.pairwise_distances(x, squared=False)
    torch.testing.assert_close(d.double(), exact_squares(x, x).sqrt(), rtol=1e-5, atol=0)


def test_ties_and_corners_between_scaled_codes_are_not_rounded_apart():
    signs, labels = torch.randn(600, 32).sign(), torch.arange(600) // 4
    x, hamming = (0.1 * signs).requires_grad_(), 32 - signs @ signs.T
    negatives = fastmine.mine_triplets(x, labels, normalize=False)[2]
    assert torch.equal(negatives, hamming.masked_fill(labels[:, None] == labels, 99).argmin(1))
    for queries in (3, 50):
        indices = fastmine.nearest_neighbors(x[:queries], x.repeat(5, 1)[50:], k=7)[1]
        assert torch.equal(
            indices, hamming[:queries].repeat(1, 5)[:, 50:].argsort(stable=True)[:, :7]
        )
    a, p, n = listed = torch.randint(600, (3, 20_000))
    at_corner = tuple(listed[:, hamming[a, p] == hamming[a, n]])
    loss = fastmine.triplet_loss(x, triplets=at_corner, margin=0, normalize=False)
    assert len(at_corner[0]) > 1000 and not torch.autograd.grad(loss, x)[0].any()


@pytest.mark.parametrize(("size", "weight"), [(1e-11, 1e29), (1e12, 1e-30)])
def test_extreme_anchor_weights(size, weight):
    x, labels = size * points("random", 40), torch.arange(40) // 4

    def loss(x, labels):
        options = {"squared": False, "normalize": False, "margin": size, "reduction": "none"}
        return weight * fastmine.triplet_loss(x, labels, **options)

    [found], [expected] = (value_and_gradients(loss, rows, labels)[1] for rows in (x, x.double()))
    assert_near(found, expected, 1e-6)


@pytest.mark.parametrize("form", ["alone", "few_rows", "few_columns"])
@pytest.mark.parametrize("width", [1, 3, 15, 17, 2500])
@pytest.mark.parametrize("shape", ["random", "nested_clusters", "three_points"])
def test_thin_matrices(shape, width, form):
    x = points(shape, 203, width)
    sides = {"alone": (x[:29],) * 2, "few_rows": (x[:5], x), "few_columns": (x, x[:5])}[form]
    d = fastmine.pairwise_distances(*sides[: 1 if form == "alone" else 2])
    torch.testing.assert_close(d.double(), exact_squares(*sides), rtol=1e-5, atol=0)
    assert form != "alone" or torch.equal(d, d.T)


@pytest.mark.parametrize("reduction", ["mean_active", "none"])
@pytest.mark.parametrize("layout", ["uneven", "singletons", "multi_hot"])
@pytest.mark.parametrize("width", [5, 90], ids=["narrow", "wide"])
def test_symmetry_is_used_rightly_across_blocks(width, layout, reduction):
    x, labels = points("grid", 150, width), labels_for(layout, 150)
    options = {"oracle": fastmine, "normalize": False, "margin": 2, "reduction": reduction}
    assert_loss_matches(ON_CPU, "contrastive_loss", x, labels, **options)
    for mining in ("semihard", "window"):
        assert_loss_matches(ON_CPU, "triplet_loss", x, labels, mining=mining, **options)


@pytest.mark.parametrize("reduction", ["mean_active", "none"])
def test_a_batch_whose_matrix_is_not_kept(reduction):
    x, labels = torch.randint(50, (420, 1)).float(), labels_for("shuffled", 420)
    options = {"oracle": fastmine, "normalize": False, "margin": 4, "reduction": reduction}
    assert_loss_matches(ON_CPU, "contrastive_loss", x, labels, **options)
    assert_loss_matches(ON_CPU, "triplet_loss", x, labels, mining="window", **options)


@pytest.mark.parametrize("squared", [True, False], ids=["squared", "euclidean"])
@EVERY_SHAPE
def test_a_kept_matrix_gives_what_streamed_rows_do(shape, squared):
    """A batch alone keeps its symmetric matrix. As its own references, it is streamed."""
    x, labels = points(shape, 203, 37), labels_for("uneven", 203)
    own = torch.arange(len(x))

    def streamed(x, labels, **options):
        bank = {"ref_embeddings": x, "ref_labels": labels, "self_indices": own}
        return fastmine.triplet_loss(x, labels, **bank, **options)

    # The small margin leaves only the close pairs of the clustered shapes.
    for mining, margin in [("all", 1.0), ("window", 1e-3), ("semihard", 1.0)]:
        options = {"mining": mining, "margin": margin, "squared": squared, "normalize": False}
        value, [gradient] = value_and_gradients(fastmine.triplet_loss, x, labels, **options)
        expected, [wanted] = value_and_gradients(streamed, x, labels, **options)
        assert_near(value, expected, 1e-5)
        assert_near(gradient, wanted, 1e-5)


@functools.cache
def ranking_problem(mining):
    """Anchors with few or many positives, in a long row whose last part is past all of them."""
    torch.manual_seed(0)
    sizes = torch.tensor([1, 2, 3, 7, 8, 9, 24, 25, 31, 32, 40, 48, 49, 63, 64, 96, 97, 150, 300])
    labels = torch.arange(len(sizes))
    ref_labels = torch.cat([labels.repeat_interleave(sizes), torch.full((8000,), -1)])
    refs = torch.randint(-20, 21, (len(ref_labels), 2)).float()
    refs[-500:] += 100
    x = torch.randint(-3, 4, (len(sizes), 2)).float()
    options = {"mining": mining, "normalize": False, "margin": 40, "reduction": "none"}
    options |= {"ref_embeddings": refs, "ref_labels": ref_labels}
    exact = options | {"ref_embeddings": refs.double(), "backend": "reference"}
    return (
        x,
        labels,
        options,
        value_and_gradients(fastmine.triplet_loss, x.double(), labels, **exact),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])
@pytest.mark.parametrize("mining", ["semihard", "window", "all"])
def test_ranks_among_any_number_of_positives(mining, dtype):
    x, labels, options, (expected, expected_gradients) = ranking_problem(mining)
    value, gradients = value_and_gradients(fastmine.triplet_loss, x.to(dtype), labels, **options)
    torch.testing.assert_close(value.double(), expected, rtol=1e-6, atol=0)
    for part, wanted in zip(gradients, expected_gradients, strict=True):
        assert_near(part, wanted, 1e-5)


def test_a_semihard_tie_goes_to_the_lowest_row_in_any_tile():
    """Row 0 has a label that no anchor has, so the kernel meets it last."""
    refs, ref_labels = torch.full((200, 1), 5.0), torch.ones(200, dtype=torch.int64)
    refs[1], ref_labels[:2] = 1, torch.tensor([7, 0])
    bank = {"ref_embeddings": refs, "ref_labels": ref_labels, "normalize": False}
    found = fastmine.mine_triplets(torch.zeros(2, 1), [0, 1], mining="semihard", **bank)
    assert [int(column[0]) for column in found] == [0, 1, 0]


@pytest.mark.parametrize("wanted", ["x", "y", "xy"])
@pytest.mark.parametrize("sizes", [(7, 500), (500, 7), (70, 400), (110, 130)], ids=str)
@pytest.mark.parametrize("width", [3, 70])
def test_the_gradient_of_a_matrix_of_any_proportions(width, sizes, wanted):
    sides = points("nested_clusters", sum(sizes), width).split(sizes)
    upstream = torch.randn(sizes)

    def gradients(distances, dtype):
        x, y = (
            s.to(dtype).detach().requires_grad_(n in wanted)
            for n, s in zip("xy", sides, strict=True)
        )
        return torch.autograd.grad(
            distances(x, y, squared=False),
            [s for s in (x, y) if s.requires_grad],
            upstream.to(dtype),
        )

    expected = gradients(brute_force.distances, torch.float64)
    for found, part in zip(
        gradients(fastmine.pairwise_distances, torch.float32), expected, strict=True
    ):
        assert_near(found, part, 1e-5)


@pytest.mark.parametrize("kind", ["triplets", "swapped", "pairs"])
@pytest.mark.parametrize("ordered", [True, False], ids=["ordered", "shuffled"])
@pytest.mark.parametrize("width", [5, 90], ids=["narrow", "wide"])
def test_a_long_list_is_the_sum_of_its_short_parts(width, ordered, kind):
    x, listed = points("grid", 110, width), torch.randint(3, 107, (3, 6000))
    listed = listed[:, listed[0].argsort()] if ordered else listed

    def loss(x, part):
        options = {"normalize": False, "margin": 2, "reduction": "none"}
        if kind == "pairs":
            return fastmine.contrastive_loss(x, pairs=(*part[:2], part[2] % 2), **options)
        return fastmine.triplet_loss(x, triplets=tuple(part), swap=kind == "swapped", **options)

    value, [gradient] = value_and_gradients(loss, x, listed)
    expected, [wanted] = value_and_gradients(
        lambda x, listed: sum(loss(x, part) for part in listed.split(200, 1)), x.double(), listed
    )
    assert_near(value, expected, 1e-6)
    assert_near(gradient, wanted, 1e-5)


@pytest.mark.parametrize("squared", [True, False], ids=["squared", "euclidean"])
@pytest.mark.parametrize("alone", [True, False], ids=["alone", "two_sides"])
@EVERY_SHAPE
def test_distances_and_the_pull_of_each_scale(shape, alone, squared):
    x = points(shape, 333, 70).requires_grad_()
    wide = x.detach().double().requires_grad_()
    sides = (lambda x: (x, None)) if alone else (lambda x: (x[:130], x[100:]))
    d = fastmine.pairwise_distances(*sides(x), squared=squared)
    expected = brute_force.distances(*((wide, wide) if alone else sides(wide)), squared)
    torch.testing.assert_close(d.double(), expected, rtol=1e-5, atol=0)
    weights = torch.randn_like(d)
    for mask in (expected >= 0, expected < 1e-2, torch.rand_like(d) < 0.02):
        [gradient] = torch.autograd.grad(d, x, weights * mask, retain_graph=True)
        [wanted] = torch.autograd.grad(expected, wide, weights.double() * mask, retain_graph=True)
        assert_near(gradient, wanted, 1e-5)


@functools.lru_cache(maxsize=1)
def grid_problem(layout, mining):
    torch.manual_seed(0)
    x, labels = points("grid", 600 if layout == "two" else 170), labels_for(layout, 600)
    options = {"mining": mining, "normalize": False, "margin": 2, "reduction": "none"}
    if layout == "two":  # few anchors, each with more positives than fit in registers
        options |= {"ref_embeddings": x, "ref_labels": labels}
        x = x[:9]
    if layout in ("sorted", "multi_hot"):
        options |= {"swap": True, "soft": layout == "sorted"}
    labels = labels[: len(x)]
    expected = value_and_gradients(fastmine.triplet_loss, x, labels, **options, backend="reference")
    return x, labels, options, expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])
@pytest.mark.parametrize("mining", RULES, scope="module")
@pytest.mark.parametrize("layout", LAYOUTS, scope="module")
def test_rules_across_blocks(layout, mining, dtype):
    x, labels, options, (expected, expected_gradients) = grid_problem(layout, mining)
    value, gradients = value_and_gradients(fastmine.triplet_loss, x.to(dtype), labels, **options)
    for part, wanted in zip((value, *gradients), (expected, *expected_gradients), strict=True):
        assert_near(part, wanted, 1e-5)


@pytest.mark.parametrize("shape", ["random", "nested_clusters", "many_clusters"])
def test_results_are_bit_identical_for_any_number_of_threads(shape):
    x, labels = points(shape, 1601, 40), labels_for("uneven", 1601)
    losses = [functools.partial(fastmine.triplet_loss, mining=mining) for mining in RULES]
    losses += [lambda x, _: fastmine.pairwise_distances(x[:60], x).flatten()]
    losses += [fastmine.contrastive_loss, lambda x, _: fastmine.pairwise_distances(x)]

    def results(threads):
        torch.set_num_threads(threads)
        found = [*fastmine.nearest_neighbors(x, k=5), *fastmine.mine_triplets(x, labels)]
        for queries in (2, 30):
            found += fastmine.nearest_neighbors(x[:queries], x.repeat(9, 1), k=12)
        for loss in losses:
            value, gradients = value_and_gradients(loss, x[:500], labels[:500])
            found += [value, *gradients]
            found += value_and_gradients(loss, x[:200].repeat(1, 3), labels[:200])[1]
            found += value_and_gradients(loss, x[:500, :1], labels[:500])[1]  # streamed
        return found

    before = torch.get_num_threads()
    try:
        alone = results(1)
        for threads in (2, 5):
            assert all(map(torch.equal, alone, results(threads)))
    finally:
        torch.set_num_threads(before)
