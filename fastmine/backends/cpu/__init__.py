"""The CPU back end: SIMD kernels on torch's threads. It also serves devices without kernels."""

from ..protocol import Job
from .importance import classifier_scores, outer_product_norms
from .metric import (
    distances,
    distances_gradient,
    extremes,
    hinge_sums,
    list_triplets,
    match_ranks,
    nearest,
    softmax_sums,
)
from .scan import scan_match_ranks, scan_nearest, scans

__all__ = [
    "classifier_scores",
    "distances",
    "distances_gradient",
    "extremes",
    "hinge_sums",
    "list_triplets",
    "match_ranks",
    "nearest",
    "outer_product_norms",
    "scan_match_ranks",
    "scan_nearest",
    "scans",
    "softmax_sums",
]

CHECKS_VALUES = True


def refusal(job: Job | None) -> None:
    return None
