"""Batches of several samples per identity, which is what triplet mining needs."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor
from torch.utils.data import Sampler


class IdentitySampler(Sampler[list[int]]):
    """FaceNet's batches: up to `per_identity` rows of some identities, plus random negatives.

    Give it to a `DataLoader` as `batch_sampler`. No row repeats within a batch, so a batch is
    smaller than `batch_size` when the data cannot fill it. The `random_negatives` rows (a tenth
    of the batch by default) come from other identities, those with a single row included.

    Batch number n depends only on the seed and n. Each pass over the sampler moves on to the next
    `batches` numbers; by default a pass draws about as many rows as there are. With `rank` and
    `world_size`, every rank draws the same batch and keeps its own share.
    """

    def __init__(
        self,
        labels: Sequence[int] | Sequence[str] | np.ndarray | Tensor,
        batch_size: int = 1800,
        per_identity: int = 40,
        *,
        random_negatives: int | None = None,
        batches: int | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        labels = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
        negatives = batch_size // 10 if random_negatives is None else random_negatives
        if labels.ndim != 1:
            raise ValueError(f"labels has shape {labels.shape} but must have one entry a row")
        if not 2 <= per_identity < batch_size:
            raise ValueError(
                f"per_identity is {per_identity} but must be at least 2 (a positive pair) and "
                f"below batch_size, {batch_size} (room for a negative)"
            )
        if not 0 <= negatives <= batch_size - 2:
            raise ValueError(f"random_negatives is {negatives} but must be 0 to {batch_size - 2}")
        if not 0 <= rank < world_size:
            raise ValueError(f"rank is {rank} but must be 0 to {world_size - 1}")
        if seed < 0:
            raise ValueError(f"seed is {seed} but must not be negative")
        if batches is not None and batches < 1:
            raise ValueError(f"batches is {batches} but must be at least 1")
        self._rows = np.argsort(labels, kind="stable")
        _, self._starts, self._counts = np.unique(
            labels[self._rows], return_index=True, return_counts=True
        )
        self._paired = np.flatnonzero(self._counts > 1)
        if len(self._counts) < 2 or not len(self._paired):
            raise ValueError(
                "a triplet needs two identities, one of them with two samples, but labels has "
                f"{len(self._counts)} identities, {len(self._paired)} with two samples or more"
            )
        self.batch_size, self.per_identity = batch_size, per_identity
        self.random_negatives = negatives
        self.seed, self.rank, self.world_size = seed, rank, world_size
        self.epoch = 0
        self.batches = batches or -(-len(labels) // len(self._whole_batch(0)))

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[list[int]]:
        first = self.epoch * self.batches
        self.epoch += 1
        for number in range(first, first + self.batches):
            yield self.batch(number).tolist()

    def set_epoch(self, epoch: int) -> None:
        """Chooses which pass comes next, as when resuming."""
        self.epoch = epoch

    def batch(self, number: int) -> np.ndarray:
        """This rank's rows of batch `number`. Rows of one identity are neighbours."""
        return np.array_split(self._whole_batch(number), self.world_size)[self.rank]

    def _whole_batch(self, number: int) -> np.ndarray:
        random = np.random.default_rng([self.seed, number])
        room = self.batch_size - self.random_negatives
        unused = self._counts.copy()
        places = []
        for identity in random.choice(self._paired, min(len(self._paired), room), replace=False):
            take = min(self.per_identity, int(unused[identity]), room)
            if take < 2:
                break
            chosen = random.choice(unused[identity], take, replace=False)
            places.append(self._starts[identity] + chosen)
            unused[identity] = 0
            room -= take

        # Number the other identities' rows consecutively, so that no pass over all rows is needed.
        ends = np.cumsum(unused)
        wanted = min(room + self.random_negatives, ends[-1])
        drawn = np.sort(random.choice(ends[-1], wanted, replace=False))
        owners = np.searchsorted(ends, drawn, side="right")
        places.append(self._starts[owners] + drawn - (ends - unused)[owners])
        return self._rows[np.concatenate(places)]
