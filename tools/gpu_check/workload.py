"""A short run of a back end's kernels on ragged shapes, for compute-sanitizer to watch."""

import argparse
from unittest import mock

import torch

import fastmine
from fastmine import classifier_scores, per_sample_grad_norms
from fastmine.models import SmallCNN


def require_both() -> None:
    """Naming a back end that is absent raises, with the cause. Its tests would only be skipped."""
    for backend in ("cuda", "triton"):
        if backend not in fastmine.available_backends():
            fastmine.triplet_loss(torch.ones(2, 2), torch.arange(2), backend=backend)


def exercise(backend: str, device: str) -> None:
    def batch(rows: int, width: int, dtype: torch.dtype, noise: float) -> tuple[torch.Tensor, ...]:
        rows = rows if device == "cuda" else min(rows, 20)
        labels = torch.randperm(rows) // 5
        x = torch.randn(3, width)[labels % 3] + noise * torch.randn(rows, width)
        return x.to(dtype).to(device).requires_grad_(), labels.to(device)

    batches = [batch(333, 130, torch.float32, 1), batch(333, 130, torch.float32, 1e-5)]
    if backend == "cuda":  # Triton would spend the time compiling
        batches += [batch(1, 1, torch.float16, 1), batch(37, 7, torch.float64, 1)]
        batches.append(batch(2100, 16, torch.bfloat16, 1))
    for x, labels in batches:
        fastmine.triplet_loss(x, labels, backend=backend).backward()
        fastmine.mine_triplets(x, labels, backend=backend)
        classifier_scores(x, labels % x.shape[1], backend=backend)
    classifier_scores(*batch(9, 2100, torch.float32, 1), backend=backend)

    if backend == "triton":
        exercise_rules(*batches[0])
        for x, labels in batches:
            exercise_sieve(x, labels)
        images = torch.randn(5 if device == "cuda" else 1, 1, 28, 28, device=device)
        per_sample_grad_norms(SmallCNN().to(device), images, torch.sum, backend=backend)
    if device == "cuda":
        torch.cuda.synchronize()


@mock.patch("fastmine.backends.triton.stripe.STRIPE_ENTRIES", 1)  # many stripes, as if large
def exercise_rules(x: torch.Tensor, labels: torch.Tensor) -> None:
    for mining in ("semihard", "window"):
        fastmine.mine_triplets(x, labels, mining=mining, backend="triton")
        for swap in (False, True):
            fastmine.triplet_loss(x, labels, mining=mining, swap=swap, backend="triton").backward()
    fastmine.contrastive_loss(x, labels, backend="triton").backward()
    fastmine.pairwise_distances(x, backend="triton").sum().backward()
    fastmine.nearest_neighbors(x, k=5, backend="triton")


@mock.patch("fastmine.backends.triton.search.SIEVE_FROM", {True: 0, False: 0})
def exercise_sieve(x: torch.Tensor, labels: torch.Tensor) -> None:
    fastmine.triplet_loss(x, labels, backend="triton").backward()
    fastmine.nearest_neighbors(x, k=5, backend="triton")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=("present", "cuda", "triton"))
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.task == "present":
        require_both()
    else:
        exercise(options.task, options.device)
    print(f"{options.task}: done")
