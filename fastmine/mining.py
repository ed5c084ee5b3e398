"""Mining on its own: the triplets that a rule picks, as indices."""

import torch
from torch import Tensor

from .arguments.batches import Labels
from .arguments.values import check_count
from .backends.protocol import Batch, Progress, TripletRule
from .losses.triplet import triplet_options
from .ops import search
from .ops.objective import with_numbers
from .progress import reporting


def mine_triplets(
    embeddings: Tensor,
    labels: Labels,
    *,
    mining: str = "hard",
    margin: float | Tensor = 0.2,
    squared: bool = True,
    normalize: bool = True,
    cosine: bool = False,
    ref_embeddings: Tensor | None = None,
    ref_labels: Labels | None = None,
    self_indices: Tensor | None = None,
    subset: int | None = None,
    generator: torch.Generator | None = None,
    max_triplets: int = 50_000_000,
    progress: bool | Progress = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The (anchors, positives, negatives) that `triplet_loss` would use, in ascending order.

    It streams, so `embeddings` may be a whole data set. Non-finite input gives a warning and no
    triplets, and a loss over them is NaN.

    Args:
        subset: mine among this many rows of `embeddings`, drawn at random with `generator`. The
            indices still refer to all the rows. References, if given, are all used.
        max_triplets: a longer listing, at 24 bytes a triplet, is refused before it is made. For
            "window" and multi-hot labels, counting it takes a pass over the pairs.
        progress: True for a bar (which needs tqdm), or a function that is told the share done.
    """
    options = triplet_options(mining, margin, squared, normalize, cosine, backend=backend)
    batch, objective = options.bind(
        embeddings, labels, None, ref_embeddings, ref_labels, self_indices
    )
    assert isinstance(objective.rule, TripletRule)
    limit = check_count("max_triplets", max_triplets, least=0)
    chosen = None
    if subset is not None:
        chosen = _draw(len(embeddings), check_count("subset", subset), generator)
        chosen = chosen.to(embeddings.device)
        batch = _restrict(batch, chosen)
    with reporting(progress, "mining") as report:
        triplets = search.triplets(batch, with_numbers(objective.rule), limit, backend, report)
    if chosen is not None:
        for column in triplets if ref_embeddings is None else triplets[:1]:
            column.copy_(chosen[column])
    anchors, positives, negatives = triplets.unbind()
    return anchors, positives, negatives


def _draw(total: int, count: int, generator: torch.Generator | None) -> Tensor:
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
    device = "cpu" if generator is None else generator.device
    # Sorted, so that ties still go to the lowest index.
    return torch.randperm(total, generator=generator, device=device)[:count].sort().values


def _restrict(batch: Batch, chosen: Tensor) -> Batch:
    assert batch.labels is not None
    return batch._replace(
        rows=batch.rows.detach()[chosen],
        labels=batch.labels[chosen],
        self_indices=None if batch.self_indices is None else batch.self_indices[chosen],
    )
