"""A short run of a back end's kernels on ragged shapes, for compute-sanitizer to watch."""

import argparse

import torch

import fastmine
from fastmine.importance.classifier import classifier_scores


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
        x, labels = batches[0]
        for mining in ("semihard", "window", "all"):
            fastmine.triplet_loss(x, labels, mining=mining, backend=backend).backward()
        fastmine.contrastive_loss(x, labels, backend=backend).backward()
        fastmine.pairwise_distances(x, backend=backend).sum().backward()
        fastmine.nearest_neighbors(x, k=5, backend=backend)
    if device == "cuda":
        torch.cuda.synchronize()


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
