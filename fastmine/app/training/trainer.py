"""The model, its optimiser, and one training step."""

import math
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

import fastmine
from fastmine.app.data.dataset import LabelledImages
from fastmine.app.data.statistics import mean_and_deviation
from fastmine.app.ranks import Ranks
from fastmine.app.runs.embedder import DIVERGED, Embedder
from fastmine.app.runs.recipe import Recipe, takes_pairs
from fastmine.app.runs.storage import restore_optimizer
from fastmine.app.training.augment import apply_warps
from fastmine.app.training.batches import Batch, Batches, Stream
from fastmine.distributed import GlobalBatchLoss
from fastmine.metrics.pairs import paired_distances
from fastmine.sampler import IdentitySampler

# The classes' rows start at random, even under a pretrained network that needs only small steps.
CLASS_RATE_FACTOR = 500
GPU_WORKERS = 4
TIMED_PIXELS = 2**18


def even_chunk_size(count: int, limit: int, batch_norm: bool) -> int:
    """The size of chunks that are about equal. For batch norm, the last is at least half full."""
    even = math.ceil(count / math.ceil(count / limit))
    if not batch_norm:
        return even
    for size in (*range(even, 1, -1), *range(even + 1, count + 1)):
        last = count % size or size
        if last >= max(size / 2, 2):
            return size
    return even


class Trainer:
    def __init__(self, recipe: Recipe, data: LabelledImages, ranks: Ranks, new: bool = True):
        self.recipe, self.data, self.ranks = recipe, data, ranks
        self.batches = Batches(data, recipe, ranks)
        if self.batches.size < 3 * ranks.size:
            raise ValueError(f"A batch of {self.batches.size} is too small for {ranks.size} ranks")
        torch.manual_seed(recipe.seed)
        self.model = Embedder(recipe).to(ranks.device)
        if new:  # otherwise the weights come from a checkpoint
            self._initialise_model()
        loss = recipe.criterion(classes=int(data.labels.max()) + 1, width=self.model.width)
        self.criterion = GlobalBatchLoss(loss).to(ranks.device)
        self.weights = [*self.model.parameters(), *loss.parameters()]
        groups = [{"params": self.model.parameters()}, {"params": loss.parameters()}]
        self.optimizer: torch.optim.Optimizer
        if recipe.optimizer == "adam":
            self.optimizer = torch.optim.Adam(groups)
        else:
            start = recipe.accumulator
            self.optimizer = torch.optim.Adagrad(groups, initial_accumulator_value=start)

    def _initialise_model(self) -> None:
        model, recipe = self.model, self.recipe
        if recipe.backbone:
            model.network.load_backbone(recipe.model)
            model.mean.view(-1).copy_(torch.tensor(recipe.backbone["mean"]))
            model.deviation.view(-1).copy_(torch.tensor(recipe.backbone["deviation"]))
        else:
            mean, deviation = mean_and_deviation(self.data, recipe.preprocess)
            model.mean.fill_(mean)
            model.deviation.fill_(max(deviation, 1.0))

    def load(self, steps: range, workers: int | None = None) -> Iterator[Batch]:
        """The batches, augmented on the device. Offline mining uses the model when each is due."""
        every, start, device = self.recipe.offline_every, steps.start, self.ranks.device
        if workers is None:  # on a CPU, workers would only take cores from the network
            workers = GPU_WORKERS if device.type != "cpu" and self.gains_from_workers() else 0
        while start < steps.stop:
            stop = min(steps.stop, start - start % every + every) if every else steps.stop
            if every and start % every == 0:
                self.batches.offline = self._mine_offline(start)
            loader = DataLoader(self.batches, None, sampler=range(start, stop), num_workers=workers)
            for pixels, labels, warps in loader:
                batch = Batch(pixels.to(device), labels.to(device), None)
                if warps is not None:
                    apply_warps(batch.pixels, warps)
                yield batch
            start = stop

    def gains_from_workers(self) -> bool:
        """Unless it is forked, each copies the data and imports torch, again after each mining."""
        if self.data.is_preprocessed(self.recipe.preprocess):
            return False
        starts_quickly = self.data.images.ndim == 1 and not self.recipe.offline_every
        return starts_quickly or multiprocessing.get_start_method() == "fork"

    def step(self, batch: Batch, number: int, progress: float) -> float:
        """Trains on a batch, at the learning rate for that share of the run."""
        recipe = self.recipe
        self.optimizer.zero_grad()
        loss = self._backward(batch, number).item()
        if not math.isfinite(loss):
            raise ValueError(f"The loss became {loss} at step {number + 1}. {DIVERGED}")
        self.ranks.average(p.grad for p in self.weights if p.grad is not None)
        if recipe.batch_norm:
            self.ranks.average(b for b in self.model.network.buffers() if b.is_floating_point())
        network, classes = self.optimizer.param_groups
        network["lr"] = recipe.rate_at(progress)
        classes["lr"] = network["lr"] * (CLASS_RATE_FACTOR if recipe.backbone else 1)
        self.optimizer.step()
        return loss

    def seconds_per_step(self) -> float:
        """Timed on a few blank images, since a whole step can take minutes. It changes nothing."""
        recipe, device, rows = self.recipe, self.ranks.device, self.batches.size // self.ranks.size
        few = TIMED_PIXELS // math.prod(recipe.image_size) if device.type == "cpu" else rows
        count = max(min(few, rows, recipe.chunk_size), 2)
        pixels = torch.zeros(count, *recipe.preprocess.shape, device=device).permute(0, 3, 1, 2)
        before = [buffer.clone() for buffer in self.model.buffers()]
        for _ in range(2):  # the first pass also sets up the libraries
            started = time.perf_counter()
            with self._precision():
                total = self.model(pixels).sum()
            gradients = torch.autograd.grad(total, [*self.model.parameters()], allow_unused=True)
            next(x for x in gradients if x is not None).cpu()  # waits for the device
            seconds = time.perf_counter() - started
        for buffer, saved in zip(self.model.buffers(), before, strict=True):
            buffer.copy_(saved)
        # A chunked step runs the forward pass, a third of the work, once more.
        again = rows > recipe.chunk_size or recipe.keep < 1
        return seconds * rows / count * (recipe.keep + again / 3)

    def _precision(self) -> AbstractContextManager:
        autocast = partial(torch.autocast, self.ranks.device.type, torch.bfloat16)
        return autocast() if self.recipe.mixed_precision else nullcontext()

    def _backward(self, batch: Batch, number: int) -> Tensor:
        recipe, device, count = self.recipe, self.ranks.device, len(batch.labels)
        # The rows of an offline triplet are neighbours in the batch, as are a query and its key.
        rows = torch.arange(count, device=device)
        triplets = rows.view(-1, 3).unbind(1) if recipe.offline_every else None

        def loss_of(embeddings: Tensor) -> Tensor:
            if takes_pairs(recipe.loss):
                return self.criterion(embeddings[::2], embeddings[1::2])
            return self.criterion(embeddings, labels=batch.labels, triplets=triplets)

        with self._precision():
            if count > recipe.chunk_size or recipe.keep < 1:
                seed = np.random.default_rng([recipe.seed, number, Stream.KEEP, self.ranks.rank])
                return fastmine.cached_backward(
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
        """Triplets for the next steps, from a subset: those with a loss, or all if none has."""
        recipe = self.recipe
        rows = IdentitySampler(
            self.data.labels, recipe.offline_subset, recipe.per_identity, seed=recipe.seed
        ).batch(step)
        shares = self.ranks.gather(self.model.embed(self.data[self.ranks.share(rows)]))
        embeddings, labels = torch.cat(shares), torch.from_numpy(self.data.labels[rows])
        anchors, positives, negatives = fastmine.mine_triplets(
            embeddings, labels, mining=recipe.mining
        )
        near = paired_distances(embeddings, anchors, positives)
        far = paired_distances(embeddings, anchors, negatives)
        triplets = torch.stack([anchors, positives, negatives], 1)
        active = far - near < (recipe.margin or 0)
        pool = (triplets[active] if active.any() else triplets).numpy()
        random = np.random.default_rng([recipe.seed, step, Stream.OFFLINE])
        needed = min(recipe.offline_every * (self.batches.size // 3), len(pool))
        return rows[pool[random.permutation(len(pool))[:needed]]]

    def state(self) -> dict[str, dict[str, Tensor]]:
        """All that a resumed run needs, as named tensors."""
        offline, states = self.batches.offline, self.optimizer.state_dict()["state"]
        return {
            "model": self.model.state_dict(),
            "loss": self.criterion.state_dict(),
            "optimizer": {f"{i}/{name}": states[i][name] for i in states for name in states[i]},
            "offline": {} if offline is None else {"triplets": torch.from_numpy(offline)},
        }

    def restore(self, state: dict[str, dict[str, Tensor]]) -> None:
        self.model.load_state_dict(state["model"])
        self.criterion.load_state_dict(state["loss"])
        states: list[dict[str, Tensor]] = [{} for _ in self.weights]
        for key, value in state["optimizer"].items():
            number, name = key.split("/")
            states[int(number)][name] = value
        restore_optimizer(self.optimizer, states)
        if state["offline"]:
            self.batches.offline = state["offline"]["triplets"].numpy().reshape(-1, 3)
