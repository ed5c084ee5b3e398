"""What the tests of the CUDA kernels share."""

import math

import torch

from fastmine.backends.protocol import Batch

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def hub_batch(rows, width, dtype=torch.float32):
    """For most anchors row 0 is the nearest negative, and row 1 or 2 the farthest positive."""
    x, labels = torch.randn(rows, width), torch.arange(rows) % 2
    x[:, 0] += 10
    x[0, 1:] = 0
    x[1:3, 0] = -10
    labels[0] = 2
    return Batch(x.to(dtype), None, labels, normalize=True)


def assert_same_result(result, expected, dtype):
    """Counts are equal, and each other part is right to the precision of the rows' working type."""
    tolerance = 1e-9 if dtype is torch.float64 else 2e-6
    assert result.tensors().keys() == expected.tensors().keys()
    for name, part in result.tensors().items():
        expected_part = getattr(expected, name)
        if part.dtype is torch.int64:
            assert torch.equal(part.cpu(), expected_part)
        else:
            # Each sum is held to itself, and each array to its largest entry.
            size = expected_part.double().abs().nan_to_num()
            size = (size if part is result.sums else size.max()).clamp(min=1e-300)
            torch.testing.assert_close(
                part.cpu().double() / size,
                expected_part.double() / size,
                rtol=0,
                atol=tolerance * (1 if part.dim() == 2 else 5),
                equal_nan=True,
            )


def expected_scores(logits, targets):
    known = (targets >= 0) & (targets < logits.shape[1])
    shares = logits.double().softmax(1)
    others = shares.scatter(1, targets.where(known, 0)[:, None], 0)
    scores = (others.sum(1).square() + others.square().sum(1)).sqrt() + 0 * shares.sum(1)
    return scores.where(known, math.nan).where(targets != -100, 0)
