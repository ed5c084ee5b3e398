"""Runs the chunked back end's float16 products on a CPU, which has none that give float32."""

import contextlib
from unittest import mock

import torch

from fastmine.backends.chunked import points, products

STEP = 8  # terms between two truncations; the T4's, and half of later cards'


def exact_product(left, right):
    assert left.dtype is right.dtype is torch.float16
    return left.float() @ right.float()


def truncating_product(left, right):
    """Adds a few exact terms at a time, and then cuts the sum to float32, toward zero."""
    assert left.dtype is right.dtype is torch.float16
    total = torch.zeros(*left.shape[:-1], right.shape[-1], dtype=torch.float64)
    for x, y in zip(left.double().split(STEP, -1), right.double().split(STEP, -2), strict=True):
        total += x @ y
        total.view(torch.int64).bitwise_and_(-(1 << 29))
    return total.float()


@contextlib.contextmanager
def emulated(product=truncating_product):
    with (
        mock.patch.object(products, "has_half_products", lambda device: True),
        mock.patch.object(products, "half_product", product),
        mock.patch.object(points, "_is_origin", lambda centre: False),  # which a GPU cannot see
    ):
        yield
