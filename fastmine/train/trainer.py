"""The model, its optimiser, and one training step."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

import fastmine
from fastmine.distributed import GlobalBatchLoss
from fastmine.importance.cached import cached_backward
from fastmine.sampler import IdentitySampler
from fastmine.train.augment import apply_warps
from fastmine.train.batches import Batch, Batches
from fastmine.train.dataset import LabelledImages
from fastmine.train.embedder import DIVERGED, Embedder
from fastmine.train.metrics import paired_distances
from fastmine.train.optimizer import Optimizer
from fastmine.train.ranks import Ranks
from fastmine.train.recipe import Recipe


def even_chunk_size(count: int, limit: int, batch_norm: bool) -> int:
    """For batch norm, whose statistics need rows, the last chunk is also at least half full."""
    even = math.ceil(count / math.ceil(count / limit))
    sizes = [*range(even, 1, -1), *range(even + 1, count + 1)] if batch_norm else []
    return next((size for size in sizes if (count % size or size) >= max(size / 2, 2)), even)


class Trainer:
    def __init__(self, recipe: Recipe, data: LabelledImages, ranks: Ranks) -> None:
        self.recipe, self.data, self.ranks = recipe, data, ranks
        self.batches = Batches(data, recipe, ranks)
        if self.batches.size < 3 * ranks.size:
            raise ValueError(f"A batch of {self.batches.size} is too small for {ranks.size} ranks")
        torch.manual_seed(recipe.seed)
        self.model = Embedder(recipe).to(ranks.device)
        self.model.standardise_on(data)
        self.optimizer = Optimizer(self.model.parameters(), recipe)
        self.criterion = GlobalBatchLoss(
            fastmine.TripletLoss(mining=recipe.mining, margin=recipe.margin, soft=recipe.soft)
        )

    def load(self, steps: range, workers: int = 0) -> Iterator[Batch]:
        """The batches of `steps`. Offline mining uses the model as it is when each is due."""
        every, start = self.recipe.offline_every, steps.start
        while start < steps.stop:
            stop = min(steps.stop, start - start % every + every) if every else steps.stop
            if every and start % every == 0:
                self.batches.offline = self._mine_offline(start)
            numbers = range(start, stop)
            if workers:
                yield from DataLoader(self.batches, None, sampler=numbers, num_workers=workers)
            else:
                yield from map(self.batches.__getitem__, numbers)
            start = stop

    def prepare(self, batch: Batch) -> Batch:
        """The batch on the device, augmented."""
        pixels, labels = (part.to(self.ranks.device) for part in batch[:2])
        if batch.warps is not None:
            apply_warps(pixels, batch.warps)
        return Batch(pixels, labels, None, batch.listed)

    def step(self, batch: Batch, number: int, progress: float) -> float:
        """Trains on a prepared batch, at the learning rate for that share of the run."""
        recipe = self.recipe
        self.model.zero_grad()
        loss = self._backward(batch, number).item()
        if not math.isfinite(loss):
            raise ValueError(f"The loss became {loss} at step {number + 1}. {DIVERGED}")
        self.ranks.average(p.grad for p in self.model.parameters() if p.grad is not None)
        if recipe.batch_norm:
            self.ranks.average(b for b in self.model.network.buffers() if b.is_floating_point())
        self.optimizer.step(recipe.rate_at(progress))
        return loss

    def _backward(self, batch: Batch, number: int) -> Tensor:
        recipe, device, count = self.recipe, self.ranks.device, len(batch.labels)
        triplets = (
            torch.arange(count, device=device).view(-1, 3).unbind(1) if batch.listed else None
        )
        loss_of = partial(self.criterion, labels=batch.labels, triplets=triplets)
        with torch.autocast(device.type, torch.bfloat16, enabled=recipe.mixed_precision):
            if count > recipe.chunk_size or recipe.keep < 1:
                seed = np.random.default_rng([recipe.seed, number, 3, self.ranks.rank])
                return cached_backward(
                    self.model,
                    batch.pixels,
                    loss_of,
                    chunk_size=even_chunk_size(count, recipe.chunk_size, recipe.batch_norm),
                    keep=recipe.keep,
                    labels=batch.labels,
                    generator=torch.Generator().manual_seed(int(seed.integers(2**63))),
                )
            loss = loss_of(self.model(batch.pixels))
        loss.backward()
        return loss

    def _mine_offline(self, step: int) -> np.ndarray:
        """Triplets for the next steps: those in a subset that cost something, else any mined."""
        recipe = self.recipe
        rows = IdentitySampler(
            self.data.labels, recipe.offline_subset, recipe.per_identity, seed=recipe.seed
        ).batch(step)
        shares = self.ranks.gather(self.model.embed(self.data[self.ranks.share(rows)]))
        embeddings, labels = torch.cat(shares), torch.from_numpy(self.data.labels[rows])
        a, p, n = fastmine.mine_triplets(embeddings, labels, mining=recipe.mining)
        gaps = paired_distances(embeddings, a, n) - paired_distances(embeddings, a, p)
        triplets, costly = torch.stack([a, p, n], 1), gaps < recipe.margin
        pool = (triplets[costly] if costly.any() else triplets).numpy()
        random = np.random.default_rng([recipe.seed, step, 2])
        needed = min(recipe.offline_every * (self.batches.size // 3), len(pool))
        return rows[pool[random.permutation(len(pool))[:needed]]]

    def state(self) -> dict[str, dict[str, Tensor]]:
        """All that a resumed run needs, as named tensors."""
        offline = self.batches.offline
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state(),
            "offline": {} if offline is None else {"triplets": torch.from_numpy(offline)},
        }

    def restore(self, state: dict[str, dict[str, Tensor]]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.restore(state["optimizer"])
        if state["offline"]:
            self.batches.offline = state["offline"]["triplets"].numpy().reshape(-1, 3)
