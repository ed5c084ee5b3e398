"""The losses as modules, which also describe the last batch that they saw."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .backends.protocol import PairRule
from .inputs import Listed
from .ops.loss import fused_loss
from .options import Options, contrastive_options, triplet_options
from .stats import Stats, read_stats


class _FusedLossModule(nn.Module):
    """Options are attributes, so a schedule may set `module.margin` between steps."""

    def __init__(self, parse: Callable[..., Options], **options: Any) -> None:
        super().__init__()
        parse(**options)
        self._parse = parse
        self._option_names = tuple(inspect.signature(parse).parameters)
        for name, value in options.items():
            setattr(self, name, value)
        self._last: list[Any] = [None, 1, None]  # totals, visits to each mined item, scores

    @property
    def stats(self) -> Stats | None:
        """The last batch's statistics. They stay on the device until this is read."""
        totals, visits, _ = self._last
        return None if totals is None else read_stats(totals, visits)

    @property
    def scores(self) -> Tensor | None:
        """‖∂L/∂embeddingᵢ‖ for the last batch; None if its forward pass made no gradient."""
        return self._last[2]

    def _loss(self, *tensors: Any) -> Tensor:
        options = self._parse(*[getattr(self, name) for name in self._option_names])
        batch, objective = options.bind(*tensors)
        loss, totals, scores = fused_loss(batch, objective)
        unordered = isinstance(objective.rule, PairRule) and batch.refs is None
        # In place, since setting a module's attribute is slow.
        self._last[:] = totals, 2 if unordered and batch.listed is None else 1, scores
        return loss

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._option_names)


class TripletLoss(_FusedLossModule):
    """`triplet_loss` as a module, with `stats` and `scores` for the last batch."""

    def __init__(
        self,
        *,
        mining: str = "hard",
        margin: float = 0.2,
        squared: bool = True,
        normalize: bool = True,
        soft: bool = False,
        swap: bool = False,
        reduction: str = "mean",
        backend: str | None = None,
    ) -> None:
        super().__init__(
            triplet_options,
            mining=mining,
            margin=margin,
            squared=squared,
            normalize=normalize,
            soft=soft,
            swap=swap,
            reduction=reduction,
            backend=backend,
        )

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor | None = None,
        *,
        triplets: Listed | None = None,
        ref_embeddings: Tensor | None = None,
        ref_labels: Tensor | None = None,
        self_indices: Tensor | None = None,
    ) -> Tensor:
        return self._loss(embeddings, labels, triplets, ref_embeddings, ref_labels, self_indices)


class ContrastiveLoss(_FusedLossModule):
    """`contrastive_loss` as a module, with `stats` and `scores` for the last batch."""

    def __init__(
        self,
        *,
        margin: float = 1.0,
        normalize: bool = False,
        reduction: str = "mean",
        backend: str | None = None,
    ) -> None:
        super().__init__(
            contrastive_options,
            margin=margin,
            normalize=normalize,
            reduction=reduction,
            backend=backend,
        )

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor | None = None,
        *,
        pairs: Listed | None = None,
        ref_embeddings: Tensor | None = None,
        ref_labels: Tensor | None = None,
        self_indices: Tensor | None = None,
    ) -> Tensor:
        return self._loss(embeddings, labels, pairs, ref_embeddings, ref_labels, self_indices)
