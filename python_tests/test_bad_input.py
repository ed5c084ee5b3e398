"""Every wrong argument gets an error that names it."""

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import fastmine
from fastmine import contrastive_loss, mine_triplets, nearest_neighbors, triplet_loss

X, Y = torch.arange(24.0).view(6, 4), torch.arange(6) // 2
INDEX = torch.tensor([0, 1])
BANK = {"ref_embeddings": X, "ref_labels": Y}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"embeddings": X.numpy()}, TypeError, "embeddings must be a torch.Tensor, not ndarray"),
        ({"embeddings": X[0]}, ValueError, r"embeddings must be 2-d.*\(4,\)"),
        ({"embeddings": X[:, :0]}, ValueError, "at least one column"),
        ({"embeddings": X.long()}, TypeError, "embeddings has dtype torch.int64"),
        ({"embeddings": X.to_sparse()}, TypeError, "embeddings must be a dense"),
        ({"embeddings": X.to("meta"), "labels": Y.to("meta")}, ValueError, "on the meta device"),
        ({"embeddings": X[:1].expand(2**31, 4)}, ValueError, "the limits are"),
        ({"labels": None}, ValueError, "labels is missing"),
        ({"labels": Y[:5]}, ValueError, "labels has 5 rows but embeddings has 6"),
        ({"labels": set(range(6))}, TypeError, "labels must be a torch.Tensor"),
        ({"labels": list("aabbcc")}, TypeError, "labels must hold integers"),
        ({"labels": np.array(list("aabbcc"))}, TypeError, "labels must hold integers"),
        ({"labels": [2**70] * 6}, TypeError, "labels must hold integers of at most 64 bits"),
        ({"labels": [0.5] * 6}, TypeError, "class labels must be integers"),
        ({"labels": Y.float()}, TypeError, "labels has dtype torch.float32"),
        ({"labels": Y[:, None]}, ValueError, r"labels has shape \(6, 1\)"),
        ({"labels": Y[:, None].repeat(1, 2)}, ValueError, "must be multi-hot"),
        ({"labels": Y.to("meta")}, ValueError, "labels is on meta but"),
        ({"mining": "semi-hard"}, ValueError, "'hard', 'semihard', 'window', 'all'"),
        ({"reduction": None}, ValueError, "reduction is None"),
        ({"backend": "gpu"}, ValueError, "backend is 'gpu'"),
        ({"margin": -1}, ValueError, "margin must be finite and at least 0"),
        ({"margin": float("nan")}, ValueError, "margin must be finite"),
        ({"margin": torch.ones(6)}, TypeError, "margin must be a number or a tensor of one float"),
        ({"margin": torch.tensor(-1.0)}, ValueError, "margin must be finite and at least 0"),
        ({"cosine": 1}, TypeError, "cosine must be True or False"),
        ({"soft": "no"}, TypeError, "soft must be True or False"),
        ({"ref_embeddings": X}, ValueError, "must be given together"),
        (BANK | {"ref_embeddings": X[:, :3]}, ValueError, "ref_embeddings has 3 columns"),
        (BANK | {"ref_labels": Y[:2]}, ValueError, "ref_labels has 2 rows"),
        (BANK | {"ref_labels": torch.eye(6)}, ValueError, "both must be 1-d, or multi-hot"),
        ({"self_indices": Y}, ValueError, "ref_embeddings, which was not given"),
        (BANK | {"self_indices": Y + 4}, IndexError, "self_indices holds 6"),
        (BANK | {"self_indices": Y - 2}, IndexError, "self_indices holds -2"),
        ({"triplets": (INDEX, INDEX)}, TypeError, "triplets must be a tuple"),
        ({"triplets": (INDEX, INDEX, INDEX[:1])}, ValueError, r"triplets\[2\] has 1 rows"),
        ({"triplets": (INDEX, INDEX.float(), INDEX)}, TypeError, r"triplets\[1\] has dtype"),
        ({"triplets": (INDEX, INDEX, INDEX + 5)}, IndexError, "triplets holds 6"),
        ({"triplets": (INDEX - 1, INDEX, INDEX)}, IndexError, "triplets holds -1"),
    ],
)
def test_triplet_loss(change, error, message):
    with pytest.raises(error, match=message):
        triplet_loss(**{"embeddings": X, "labels": Y} | change)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: contrastive_loss(X, pairs=(INDEX, INDEX)), ValueError, "pairs needs labels"),
        (lambda: contrastive_loss(X, Y, pairs=(INDEX, INDEX + 9)), IndexError, "pairs holds 10"),
        (lambda: contrastive_loss(X, pairs=(INDEX, INDEX, 2 * INDEX - 1)), ValueError, "0 or 1"),
        (lambda: contrastive_loss(X, pairs=(INDEX, INDEX, INDEX / 2)), ValueError, "0 or 1"),
        (lambda: fastmine.TripletLoss(mining="easy"), ValueError, "mining is 'easy'"),
        (lambda: fastmine.pairwise_distances(X, X.T), ValueError, "y has 6 columns but x has 4"),
        (lambda: nearest_neighbors(X, k=6), ValueError, "only 5 other rows"),
        (lambda: nearest_neighbors(X, X[:0]), ValueError, "only 0 other rows"),
        (lambda: nearest_neighbors(X, k=0), ValueError, "k must be at least 1"),
        (lambda: nearest_neighbors(X, X / X), ValueError, "row 0 of references holds NaN"),
        (lambda: nearest_neighbors(X.double() * 1e200), OverflowError, "overflow float64"),
        (lambda: nearest_neighbors(X, progress="yes"), TypeError, "progress must be"),
        (lambda: mine_triplets(X, Y, subset=0.5), TypeError, "subset must be an integer"),
        (lambda: mine_triplets(X, Y, mining="all", max_triplets=23), ValueError, "24 triplets"),
        (lambda: fastmine.importance_scores(X, Y, marjin=1), TypeError, "no option 'marjin'"),
    ],
)
def test_other_functions(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_large_label_matrix_is_packed_and_checked_to_its_last_row():
    x, classes = torch.randn(700, 4, requires_grad=True), torch.randint(2900, 3001, (700,))
    labels = torch.nn.functional.one_hot(classes, 3001).to(torch.int8)
    found, expected = triplet_loss(x, labels), triplet_loss(x, classes)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, x), torch.autograd.grad(expected, x))
    labels[-1, 0] = 2
    with pytest.raises(ValueError, match="must be multi-hot"):
        triplet_loss(x, labels)


def test_a_listing_that_cannot_fit_is_refused_before_any_distance_is_taken(monkeypatch):
    monkeypatch.delattr("fastmine.backends.cpu.list_triplets")
    with pytest.raises(ValueError, match=r"249,999,500,000,000,000 triplets.*triplet_loss"):
        mine_triplets(torch.zeros(10**6, 1), torch.arange(10**6) % 2, mining="all")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_naming_an_absent_back_end_is_an_error():
    assert "cuda" not in fastmine.available_backends()
    with pytest.raises(RuntimeError, match="backend='cuda' is not available"):
        triplet_loss(X, Y, backend="cuda")


@pytest.mark.parametrize("name", ["embeddings", "labels"])
def test_a_tensor_that_only_wraps_others_is_refused(name):
    arguments = {"embeddings": X, "labels": Y}
    arguments[name] = TwoTensor(arguments[name], arguments[name].clone())
    with pytest.raises(TypeError, match=r"a TwoTensor of shape .* has no memory of its own"):
        triplet_loss(**arguments)
