"""Every rule and option, on drawn batches, in value and gradient."""

import pytest
import torch

import fastmine
from python_tests import brute_force
from python_tests.cases import LAYOUTS, REDUCTIONS, RULES, assert_loss_matches, labels_for

DTYPES = (torch.float32, torch.float64, torch.float32, torch.float16, torch.bfloat16)


def draw_problem(pick, most_rows, plain):
    """Rows, labels and options. Points on a grid give exact ties and hinge corners."""
    rows, width = int(torch.randint(1, most_rows, ())), pick(3, 2, 16, 37, 130)
    on_grid, dtype = pick(False, True), pick(*DTYPES)
    layout = pick(*(LAYOUTS[:-1] if plain else LAYOUTS))

    def points(count):
        if on_grid:
            return torch.randint(-2, 3, (count, min(width, 3))).to(dtype)
        return (torch.randn(count, width) / width**0.5).to(dtype)

    options = {
        "normalize": not on_grid and pick(False, True),
        "margin": pick(1, 2, 0) if on_grid else pick(0.2, 1.5, 0.0),
    }
    options["cosine"] = not on_grid and pick(False, False, True)
    if pick(False, False, True):
        options["margin"] = torch.tensor(options["margin"], dtype=torch.float64)
    if not plain and pick(False, True):
        refs = int(torch.randint(1, most_rows, ()))
        options |= {"ref_embeddings": points(refs), "ref_labels": labels_for(layout, refs)}
        if pick(False, True):
            options["self_indices"] = torch.randint(-1, refs, (rows,))
    return points(rows), labels_for(layout, rows), options


def for_drawn_problems(backend, check):
    # The seeds are fixed, as one problem in thousands has a near tie that float32 is allowed to
    # settle either way.
    def pick(*choices):
        return choices[torch.randint(len(choices), ())]

    for seed in range(12 if backend.slow else 60):
        print("seed", seed)
        torch.default_generator.manual_seed(seed)
        check(*draw_problem(pick, 18 if backend.slow else 75, backend.name == "cuda"), pick)


@pytest.mark.pairwise
@pytest.mark.parametrize("swap", [False, True], ids=["", "swap"])
@pytest.mark.parametrize("soft", [False, True], ids=["hinge", "soft"])
@pytest.mark.parametrize("mining", RULES)
def test_triplet_loss(backend, mining, soft, swap):
    def check(x, labels, options, pick):
        options |= {"squared": pick(True, False), "reduction": pick(*REDUCTIONS)}
        assert_loss_matches(
            backend, "triplet_loss", x, labels, mining=mining, soft=soft, swap=swap, **options
        )

    for_drawn_problems(backend, check)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_contrastive_loss(backend, reduction):
    def check(x, labels, options, pick):
        assert_loss_matches(backend, "contrastive_loss", x, labels, reduction=reduction, **options)

    for_drawn_problems(backend, check)


def draw_indices(x, options, count):
    options.pop("self_indices", None)
    options.pop("ref_labels", None)
    refs = len(options.get("ref_embeddings", x))
    return tuple(torch.randint(limit, (count,)) for limit in (len(x), refs, refs))


def test_listed_triplets(backend):
    def check(x, labels, options, pick):
        options |= {name: pick(False, True) for name in ("soft", "swap", "squared")}
        options["triplets"] = draw_indices(x, options, pick(40, 1, 0, 300))
        assert_loss_matches(
            backend, "triplet_loss", x, None, reduction=pick(*REDUCTIONS), **options
        )

    for_drawn_problems(backend, check)


def test_listed_pairs(backend):
    def check(x, labels, options, pick):
        first, second, third = draw_indices(x, options, pick(40, 1, 0, 300))
        options |= {"pairs": (first, second, third % 2 == 0), "reduction": pick(*REDUCTIONS)}
        assert_loss_matches(backend, "contrastive_loss", x, None, **options)

    for_drawn_problems(backend, check)


@pytest.mark.parametrize("mining", RULES)
def test_mined_triplets(backend, mining):
    def check(x, labels, options, pick):
        options |= {"mining": mining, "squared": pick(True, False)}
        mined = backend(fastmine.mine_triplets, x, labels, **options)
        expected = brute_force.mine_triplets(x, labels, **options)
        assert torch.equal(torch.stack(mined).cpu(), torch.stack(expected))

    for_drawn_problems(backend, check)


def test_nearest_neighbors(backend):
    def check(x, labels, options, pick):
        refs, own = options.get("ref_embeddings"), options.get("self_indices")
        geometry = {name: options[name] for name in ("normalize", "cosine")}
        geometry["squared"] = pick(True, False)
        d = brute_force.distances(x, x if refs is None else refs, **geometry)
        allowed = torch.logical_or(*brute_force.relations(labels, options.get("ref_labels"), own))
        if (k := min(pick(1, 2, 10, 100), int(allowed.sum(1).min()))) == 0:
            return
        found, indices = backend(
            fastmine.nearest_neighbors, x, refs, k=k, self_indices=own, **geometry
        )
        expected = d.where(allowed, torch.inf).sort(dim=1, stable=True)
        assert torch.equal(indices.cpu(), expected.indices[:, :k])
        torch.testing.assert_close(found.cpu().double(), expected.values[:, :k], rtol=1e-5, atol=0)

    for_drawn_problems(backend, check)


@pytest.mark.parametrize("mining", RULES)
def test_stats(backend, mining):
    x, labels = torch.randn(21, 5), labels_for("uneven", 21)
    labels[0] = 99
    module = fastmine.TripletLoss(mining=mining, backend=backend.name)
    backend(lambda *tensors, backend: module(*tensors), x, labels, beyond_cuda=mining != "hard")
    a, p, n = brute_force.mine_triplets(x, labels, mining)
    d = brute_force.distances(x, x, normalize=True)
    active = (d[a, n] - d[a, p] < 0.2).sum()
    left_out = (~brute_force.relations(labels)[0].any(1)).sum()
    expected = len(a), active, left_out, d[a, p].mean(), d[a, n].mean(), (d.mean() / 2).sqrt()
    assert module.stats[:-1] == pytest.approx([float(value) for value in expected], rel=1e-5)


def test_contrastive_stats_count_each_pair_once(backend):
    x, labels = torch.randn(21, 3), labels_for("shuffled", 21)
    module = fastmine.ContrastiveLoss(margin=2, backend=backend.name)
    backend(lambda *tensors, backend: module(*tensors), x, labels, beyond_cuda=True)
    d = brute_force.distances(x, x, squared=False)
    positive, negative = (d[mask.triu()] for mask in brute_force.relations(labels))
    expected = 210, len(positive) + (negative < 2).sum(), 0, positive.mean(), negative.mean()
    assert module.stats[:5] == pytest.approx([float(value) for value in expected], rel=1e-5)
