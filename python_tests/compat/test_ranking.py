"""The multiple-negatives ranking losses against sentence-transformers itself."""

import itertools

import pytest
import torch
from sentence_transformers import SentenceTransformer, util
from sentence_transformers.base.modules import Module
from sentence_transformers.sentence_transformer import losses as theirs

from fastmine.compat import sentence_transformers as ours
from python_tests.ranks import on_two_ranks

from .comparing import random_batch, value_and_gradients

PLAIN, CACHED = "MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss"
BOTH_WAYS = {"directions": ("query_to_doc", "doc_to_query"), "partition_mode": "per_direction"}
each_loss = pytest.mark.parametrize("name", [PLAIN, CACHED])


class Projection(Module):
    """Stands for a network; a text is a row of numbers."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(random_batch(5, 8, 1)[0] / 3)

    def forward(self, features):
        return {"sentence_embedding": features["input_ids"] @ self.weight}

    def save(self, *_, **__):
        raise NotImplementedError


def build(library, name, **options):
    model = SentenceTransformer(modules=[Projection()], device="cpu")
    return getattr(library, name)(
        model, **options, **{"mini_batch_size": 4} if name == CACHED else {}
    )


def outcome(loss, rows=10, columns=2, seed=0):
    texts = [{"input_ids": random_batch(rows, 5, 1, seed + i)[0]} for i in range(columns)]
    value = loss(texts, None)
    (3 * value).backward()
    with torch.no_grad():
        return value.detach(), loss(texts, None), [p.grad for p in loss.parameters()]


def compare(name, options, **sizes):
    fused, original = (build(library, name, **options) for library in (ours, theirs))
    torch.testing.assert_close(outcome(fused, **sizes), outcome(original, **sizes))
    assert fused.get_config_dict() == original.get_config_dict()
    assert fused.citation == original.citation
    assert list(fused.state_dict()) == list(original.state_dict())
    return fused.last_path


@each_loss
@pytest.mark.parametrize(("rows", "columns"), [(10, 2), (7, 4), (1, 2), (1, 3)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        BOTH_WAYS,
        {"similarity_fct": util.dot_score, "scale": 1, "partition_mode": "per_direction"},
        {"gather_across_devices": True, **BOTH_WAYS},
    ],
)
def test_values_and_gradients_match(name, options, rows, columns):
    assert compare(name, options, rows=rows, columns=columns).fused


OTHERS = ("doc_to_query", "query_to_query", "doc_to_doc")
DIRECTIONS = [
    {"directions": ("query_to_doc", *others)}
    for count in range(4)
    for others in itertools.combinations(OTHERS, count)
]
HARDNESS = [
    {"hardness_mode": mode, "hardness_strength": 3.0}
    for mode in ("in_batch_negatives", "hard_negatives", "all_negatives")
]
EVERYTHING = DIRECTIONS[-1] | HARDNESS[0]


def words(options):
    return " ".join(map(str, options.values()))


@pytest.mark.parametrize("directions", [*DIRECTIONS, BOTH_WAYS], ids=words)
@pytest.mark.parametrize("hardness", [{}, *HARDNESS], ids=words)
def test_every_direction_and_hardness_matches(directions, hardness):
    options = directions | hardness
    assert compare(PLAIN, options, rows=7, columns=4).fused
    assert compare(PLAIN, options, rows=1).fused
    assert compare(CACHED, options | {"similarity_fct": util.dot_score, "scale": 1}).fused


@pytest.mark.parametrize("options", [DIRECTIONS[-1], EVERYTHING], ids=words)
def test_odd_rows_are_treated_as_by_the_kernels(options):
    def value(*columns):
        return build(ours, PLAIN, **options).compute_loss_from_embeddings(columns, None)

    queries, documents = (random_batch(6, 4, 1, seed)[0].bfloat16() for seed in (0, 1))
    queries[0] = 0
    found, gradient, _ = value_and_gradients(value, queries, documents)
    expected = build(theirs, PLAIN, **options).compute_loss_from_embeddings(
        [queries.float(), documents.float()], None
    )
    torch.testing.assert_close(found, expected)
    assert not gradient[0].any() and gradient[1:].all()
    assert value(queries[:0], documents[:0]) == 0
    assert value(queries, documents / 0).isnan()


@pytest.mark.parametrize("options", [DIRECTIONS[3], EVERYTHING], ids=words)
@pytest.mark.parametrize(
    ("similarity", "scale", "noise"),
    [
        (util.cos_sim, 100, 9),
        (util.cos_sim, 20, 0.3),
        (util.dot_score, 1, 9),
        (util.dot_score, 9, -1),
    ],
)
def test_float32_holds_where_the_logits_are_far_apart(options, similarity, scale, noise):
    queries, *others = (random_batch(12, 64, 1, seed)[0].float() for seed in range(3))
    columns = [queries, *((queries + noise * other) * noise / abs(noise) for other in others)]

    def outcome(library, dtype):
        loss = build(library, PLAIN, scale=scale, similarity_fct=similarity, **options)
        value, *gradients = value_and_gradients(
            lambda *x: loss.compute_loss_from_embeddings(x, None), *(x.to(dtype) for x in columns)
        )
        return value, torch.cat(gradients)

    for found, expected in zip(
        outcome(ours, torch.float32), outcome(theirs, torch.float64), strict=True
    ):
        assert (found - expected).norm() <= 1e-4 * expected.norm()


@each_loss
def test_another_similarity_runs_the_original_and_says_why(name):
    fused, reason = compare(name, {"similarity_fct": util.manhattan_sim})
    assert not fused and "manhattan_sim" in reason


@each_loss
def test_matryoshka_matches_and_stays_fused(name):
    inner = [build(library, name) for library in (ours, theirs)]
    nested = [ours.MatryoshkaLoss(loss.model, loss, [8, 5, 2], [1, 0.5, 2]) for loss in inner]
    torch.testing.assert_close(*(outcome(loss, columns=3) for loss in nested))
    assert inner[0].last_path.fused
    assert nested[0].get_config_dict() == nested[1].get_config_dict()


@each_loss
@pytest.mark.parametrize("options", [{}, DIRECTIONS[1] | HARDNESS[0]], ids=words)
def test_a_learnt_scale_stays_fused_and_gets_its_gradient(name, options):
    both = [build(library, name, **options) for library in (ours, theirs)]
    for loss in both:
        loss.scale = torch.nn.Parameter(torch.tensor(7.0, dtype=torch.float64))
    torch.testing.assert_close(*map(outcome, both))
    assert both[0].last_path.fused and both[0].scale.grad != 0


def test_a_learnt_scale_has_a_finite_gradient_in_every_direction():
    """The library's is NaN, since it multiplies −∞ by the scale."""
    loss, columns = (
        build(ours, PLAIN, **DIRECTIONS[-1]),
        [random_batch(4, 3, 1, i)[0] for i in range(3)],
    )

    def value(scale):
        loss.scale = scale
        return loss.compute_loss_from_embeddings(columns, None)

    assert torch.autograd.gradcheck(
        value, torch.tensor(7.0, dtype=torch.float64, requires_grad=True)
    )


@each_loss
def test_the_model_card_has_the_same_tags_and_citations(name):
    def card(library):
        loss = build(library, name)
        loss.model.model_card_data.set_losses([loss])
        return loss.model.model_card_data.tags, loss.model.model_card_data.citations

    assert card(ours) == card(theirs)


@each_loss
def test_one_column_raises_the_original_error(name):
    with pytest.raises(ValueError, match="Expected at least 2"):
        outcome(build(ours, name), columns=1)


def _one_rank(rank):
    for name in (PLAIN, CACHED):
        for options in ({}, BOTH_WAYS, DIRECTIONS[-1], EVERYTHING):
            gathered = {"gather_across_devices": True, **options}
            assert compare(name, gathered, columns=3, seed=10 * rank).fused


def test_gathering_matches_on_two_ranks():
    on_two_ranks(_one_rank)
