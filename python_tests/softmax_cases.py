"""Calls of the softmax losses, and their comparison with the brute-force ones."""

import torch

import fastmine
from python_tests import softmax_brute_force
from python_tests.cases import assert_near

LABELLED = ("ntxent", "supcon", "multi_similarity", "circle")
KEYED = ("info_nce", "sigmoid")
CLASSIFIERS = ("arcface", "cosface", "proxy_anchor")
SOFTMAX_LOSSES = (*LABELLED, *KEYED, *CLASSIFIERS)
# Usual values of each loss's numbers, and those that make its largest scale 250.
NUMBERS = {
    "info_nce": ({"temperature": 0.05}, {"temperature": 0.004}),
    "ntxent": ({"temperature": 0.07}, {"temperature": 0.004}),
    "supcon": ({"temperature": 0.1}, {"temperature": 0.004}),
    "multi_similarity": ({"alpha": 2.0, "beta": 50.0, "base": 0.5}, {"beta": 250.0}),
    "circle": ({"margin": 0.4, "gamma": 80.0}, {"gamma": 250.0, "margin": 0.25}),
    "arcface": ({"margin": 0.5, "scale": 64.0}, {"scale": 250.0}),
    "cosface": ({"margin": 0.35, "scale": 64.0}, {"scale": 250.0}),
    "sigmoid": ({"scale": 10.0, "bias": -10.0}, {"scale": 250.0, "bias": -60.0}),
    "proxy_anchor": ({"margin": 0.1, "alpha": 32.0}, {"alpha": 250.0}),
}


def arguments_for(name, x, labels, others):
    """`others` has a row for each row of x, and more. It gives the keys, or the classes' weight."""
    if name in KEYED:
        return x, others
    return (x, labels, others) if name in CLASSIFIERS else (x, labels)


def value_and_gradients(function, arguments, options, dtype=None):
    """Differentiates a weighted sum of the result by every tensor of floats."""
    leaves = []

    def leaf(value):
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            return value
        leaves.append(value.detach().to(dtype or value.dtype).requires_grad_())
        return leaves[-1]

    arguments = [leaf(value) for value in arguments]
    value = function(*arguments, **{k: leaf(v) for k, v in options.items()}).cpu()
    weights = torch.linspace(0.5, 2, value.numel()).view_as(value)
    return value.detach(), torch.autograd.grad((value * weights).sum(), leaves)


def assert_softmax_matches(backend, name, arguments, options, floor=0.0):
    """The promise: 1e-4 of float64's, relative to each result's own norm."""
    function = getattr(fastmine, f"{name}_loss")
    value, gradients = value_and_gradients(
        lambda *a, **o: backend(function, *a, **o), arguments, options
    )
    expected, expected_gradients = value_and_gradients(
        getattr(softmax_brute_force, f"{name}_loss"), arguments, options, torch.float64
    )
    tolerance = 1e-9 if arguments[0].dtype is torch.float64 else 1e-4
    if backend.has_tensor_cores and arguments[0].dtype.itemsize == 2:
        tolerance = 5e-3
    assert value.dtype is torch.promote_types(arguments[0].dtype, torch.float32)
    assert_near(value, expected, tolerance, floor * tolerance)
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        allowed = max(tolerance, torch.finfo(gradient.dtype).eps)
        assert_near(gradient, expected_gradient, allowed, floor * allowed)
