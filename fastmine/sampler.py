"""Batches of several samples per identity, which is what triplet mining needs."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor
from torch.utils.data import Sampler

from .arguments.values import check_flag

# Batches are drawn about this many rows at a time, which spreads the cost of numpy's calls.
BLOCK_ROWS = 2**14


class IdentitySampler(Sampler[list[int]]):
    """FaceNet's batches: up to `per_identity` rows of some identities, plus random negatives.

    Give it to a `DataLoader` as `batch_sampler`. No row repeats within a batch, so a batch is
    smaller than `batch_size` when the data cannot fill it. The `random_negatives` rows (a tenth
    of the batch by default) come from other identities, those with a single row included.

    `exact=True` gives re-identification's P×K batches instead: `batch_size` ÷ `per_identity`
    identities, with `per_identity` rows each. An identity that has too few repeats its rows.

    Batch number n depends only on the seed and n. Each pass over the sampler moves on to the next
    `batches` numbers; by default a pass draws about as many rows as there are. With `rank` and
    `world_size`, every rank draws the same batch and keeps its own share.
    """

    exact = False  # also for a sampler that was pickled without it

    def __init__(
        self,
        labels: Sequence[int] | Sequence[str] | np.ndarray | Tensor,
        batch_size: int = 1800,
        per_identity: int = 40,
        *,
        exact: bool = False,
        random_negatives: int | None = None,
        batches: int | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        labels = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
        check_flag("exact", exact)
        usual = 0 if exact else batch_size // 10
        negatives = usual if random_negatives is None else random_negatives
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
        ordered = labels[self._rows]
        self._starts = np.flatnonzero(np.r_[len(labels) > 0, ordered[1:] != ordered[:-1]])
        self._counts = np.diff(self._starts, append=len(labels))
        self._paired = np.flatnonzero(self._counts > 1)
        if len(self._counts) < 2 or not len(self._paired):
            raise ValueError(
                "a triplet needs two identities, one of them with two samples, but labels has "
                f"{len(self._counts)} identities, {len(self._paired)} with two samples or more"
            )
        if exact:
            _check_exact(batch_size, per_identity, negatives, len(self._counts))
        self._fewest = int(self._counts[self._paired].min())
        self.batch_size, self.per_identity = batch_size, per_identity
        self.exact, self.random_negatives = exact, negatives
        self.seed, self.rank, self.world_size = seed, rank, world_size
        self.epoch = 0
        self._drawn: tuple[tuple[int, ...], np.ndarray, list[int]] | None = None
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
        rows = self._whole_batch(number)
        each, extra = divmod(len(rows), self.world_size)
        start = self.rank * each + min(self.rank, extra)
        return rows[start : start + each + (self.rank < extra)].copy()

    def _whole_batch(self, number: int) -> np.ndarray:
        count = max(BLOCK_ROWS // self.batch_size, 1)
        block, place = divmod(number, count)
        key = self.seed, block, self.batch_size, self.per_identity, self.random_negatives
        if (drawn := self._drawn) is None or drawn[0] != key:
            random = np.random.default_rng([self.seed, block])
            draw = self._draw_exact_batches if self.exact else self._draw_batches
            drawn = self._drawn = key, *draw(random, count)
        _, rows, starts = drawn
        return rows[starts[place] : starts[place + 1]]

    def _draw_exact_batches(
        self, random: np.random.Generator, count: int
    ) -> tuple[np.ndarray, list[int]]:
        """As `_draw_batches`, for P×K batches."""
        total, each = len(self._counts), self.per_identity
        people = self.batch_size // each
        picks = _draw_distinct(random, np.full(count, total), np.full(count, people))
        identities = random.permuted(picks.reshape(count, people) % total, axis=1).ravel()
        sizes = self._counts[identities]
        # Every row comes as often as all can, and then some distinct ones come once more.
        extra = each % sizes
        places = np.arange(each) % sizes[:, None]
        drawn = _draw_distinct(random, sizes, extra) - np.repeat(sizes.cumsum() - sizes, extra)
        places[np.arange(each) >= each - extra[:, None]] = drawn
        rows = self._rows[self._starts[identities, None] + places].ravel()
        return rows, list(range(0, len(rows) + 1, self.batch_size))

    def _draw_batches(
        self, random: np.random.Generator, count: int
    ) -> tuple[np.ndarray, list[int]]:
        """The rows of `count` batches end to end, and where each batch starts."""
        total, paired = len(self._rows), self._paired
        room = min(self.batch_size - self.random_negatives, total)
        most = min(self.per_identity, total)
        enough = min(-(-room // min(most, self._fewest)), len(paired))
        picks = _draw_distinct(random, np.full(count, len(paired)), np.full(count, enough))
        identities = paired[random.permuted(picks.reshape(count, enough) % len(paired), axis=1)]
        sizes = self._counts[identities]
        wanted = np.minimum(sizes, most)
        takes = np.minimum(wanted, room - (wanted.cumsum(1) - wanted))
        used = takes >= 2

        # Each batch draws from its own copy of the rows sorted by label, laid end to end.
        starts = (self._starts[identities] + total * np.arange(count)[:, None])[used]
        lengths = sizes[used]
        shifts = np.repeat(starts - (lengths.cumsum() - lengths), takes[used])
        grouped = _draw_distinct(random, lengths, takes[used]) + shifts

        # The negatives are numbered among the rows that remain, then moved past the used ones.
        remaining, filled = total - (sizes * used).sum(1), (takes * used).sum(1)
        missing = np.minimum(min(self.batch_size, total) - filled, remaining)
        negatives = _draw_distinct(random, remaining, missing)
        order = starts.argsort()
        skipped = np.r_[0, lengths[order].cumsum()]
        negatives += skipped[np.searchsorted(starts[order] - skipped[:-1], negatives, "right")]

        is_grouped = np.repeat(np.tile([True, False], count), np.c_[filled, missing].ravel())
        places = np.empty(len(is_grouped), np.int64)
        places[is_grouped], places[~is_grouped] = grouped, negatives
        return self._rows[places % total], [0, *(filled + missing).cumsum().tolist()]


def _check_exact(batch_size: int, per_identity: int, negatives: int, identities: int) -> None:
    if negatives:
        raise ValueError(f"random_negatives is {negatives}, but an exact batch has none")
    if batch_size % per_identity:
        raise ValueError(
            f"batch_size is {batch_size}, but with exact=True it must be a multiple of "
            f"per_identity, {per_identity}"
        )
    if identities < batch_size // per_identity:
        raise ValueError(
            f"an exact batch needs {batch_size // per_identity} identities, but labels has "
            f"{identities}"
        )


def _draw_distinct(random: np.random.Generator, sizes: np.ndarray, takes: np.ndarray) -> np.ndarray:
    """In order, a uniform choice of `takes[i]` from the i-th stretch of `sizes[i]` integers."""
    # Repeats are drawn again. Where that would take long, those to leave out are drawn instead.
    inverted = 2 * takes > sizes
    draws = np.where(inverted, sizes - takes, takes)
    starts = sizes.cumsum() - sizes
    lows, spans = np.repeat(starts, draws), np.repeat(sizes, draws)
    drawn, again = lows.copy(), np.arange(len(lows))
    while len(again):
        drawn[again] = lows[again] + random.integers(spans[again])
        drawn.sort()
        again = np.flatnonzero(drawn[1:] == drawn[:-1])
    whole = sizes * inverted
    stretches = np.repeat(starts - (whole.cumsum() - whole), whole) + np.arange(whole.sum())
    return np.setxor1d(drawn, stretches, assume_unique=True) if len(stretches) else drawn
