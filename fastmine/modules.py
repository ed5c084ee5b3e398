"""The losses as modules, which also describe the last batch that they saw."""

import inspect
import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .arguments.batches import Labels, Listed
from .arguments.options import Options
from .arguments.values import check_count, check_flag, check_number
from .backends.protocol import Batch, LossSums
from .losses.arcface import arcface_options
from .losses.circle import circle_options
from .losses.contrastive import contrastive_options
from .losses.cosface import cosface_options
from .losses.info_nce import info_nce_options
from .losses.multi_similarity import multi_similarity_options
from .losses.ntxent import ntxent_options
from .losses.proxy_anchor import proxy_anchor_options
from .losses.sigmoid import sigmoid_options
from .losses.supcon import supcon_options
from .losses.triplet import triplet_options
from .ops.loss import fused_loss
from .ops.objective import Objective
from .stats import Stats, read_stats

_LARGEST_SCALE = 100  # CLIP's, for a learnt one


class FusedLossModule(nn.Module):
    """The constructor takes the options of the loss's function, with the same defaults.

    They become attributes, so a schedule may set `module.margin` between steps, and an
    `nn.Parameter` is learnt. `stats` and `scores` describe the last batch.
    """

    parse: ClassVar[Callable[..., Options]]

    def __init__(self, **options: Any) -> None:
        super().__init__()
        parameters = inspect.signature(type(self).parse).parameters
        if unknown := options.keys() - parameters:
            raise TypeError(
                f"{type(self).__name__} has no option {min(unknown)!r}; "
                f"it takes {', '.join(parameters)}"
            )
        self._option_names = tuple(parameters)
        for name, parameter in parameters.items():
            setattr(self, name, options.get(name, parameter.default))
        self.options()
        self._last: list[LossSums] = []  # a list, since setting a module's attribute is slow

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Options that an earlier release lacked get their defaults. 0.2.0's last batch is lost."""
        parameters = inspect.signature(type(self).parse).parameters
        if "_parse" in state:
            state = {name: x for name, x in state.items() if name != "_parse"} | {"_last": []}
        super().__setstate__(state | {"_option_names": tuple(parameters)})
        for name, parameter in parameters.items():
            if not hasattr(self, name):
                setattr(self, name, parameter.default)

    @property
    def report(self) -> LossSums | None:
        return self._last[0] if self._last else None

    @property
    def stats(self) -> Stats | None:
        """The last batch's statistics. They stay on the device until this is read."""
        return None if self.report is None else read_stats(self.report)

    @property
    def scores(self) -> Tensor | None:
        """‖∂L/∂embeddingᵢ‖ for the last batch; None if its forward pass made no gradient."""
        return None if self.report is None else self.report.scores

    def options(self, **changes: Any) -> Options:
        own = {name: getattr(self, name) for name in self._option_names}
        return type(self).parse(**own | changes)

    def compute(self, batch: Batch, objective: Objective) -> Tensor:
        loss, report = fused_loss(batch, objective)
        self._last[:] = [report]
        return loss

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._option_names)


class TripletLoss(FusedLossModule):
    """`triplet_loss` as a module."""

    parse = triplet_options

    def forward(
        self,
        embeddings: Tensor,
        labels: Labels | None = None,
        *,
        triplets: Listed | None = None,
        ref_embeddings: Tensor | None = None,
        ref_labels: Labels | None = None,
        self_indices: Tensor | None = None,
    ) -> Tensor:
        tensors = embeddings, labels, triplets, ref_embeddings, ref_labels, self_indices
        return self.compute(*self.options().bind(*tensors))


class ContrastiveLoss(FusedLossModule):
    """`contrastive_loss` as a module."""

    parse = contrastive_options

    def forward(
        self,
        embeddings: Tensor,
        labels: Labels | None = None,
        *,
        pairs: Listed | None = None,
        ref_embeddings: Tensor | None = None,
        ref_labels: Labels | None = None,
        self_indices: Tensor | None = None,
    ) -> Tensor:
        tensors = embeddings, labels, pairs, ref_embeddings, ref_labels, self_indices
        return self.compute(*self.options().bind(*tensors))


class KeyedLoss(FusedLossModule):
    """A loss of queries and keys. Its scores are the queries'."""

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        *,
        targets: Labels | None = None,
        key_ids: Labels | None = None,
        ref_embeddings: Tensor | None = None,
    ) -> Tensor:
        tensors = queries, keys, targets, key_ids, ref_embeddings
        return self.compute(*self.options().bind_keys(*tensors))

    def _start_of(self, name: str) -> float:
        """Takes an option's number, for which a parameter will stand from now on."""
        start = check_number(f"with learn=True, {name}", getattr(self, name), "finite")
        delattr(self, name)
        return start

    def _is_learnt(self, name: str) -> bool:
        """Whether that option follows from `log_scale`."""
        return (
            name in ("temperature", "scale")
            and hasattr(self, "log_scale")
            and name in self._option_names
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_learnt(name):
            raise AttributeError(f"{name} is learnt, so change log_scale instead")
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if not self._is_learnt(name):
            return super().__getattr__(name)
        log_scale = self.log_scale.to(torch.promote_types(self.log_scale.dtype, torch.float32))
        return log_scale.exp() if name == "scale" else (-_Capped.apply(log_scale)).exp()


class _Capped(torch.autograd.Function):
    """CLIP's cap on the log of the scale. Unlike a clamp, it lets the scale come down again."""

    @staticmethod
    def forward(ctx: Any, log_scale: Tensor) -> Tensor:
        ctx.save_for_backward(log_scale > math.log(_LARGEST_SCALE))
        return log_scale.clamp(max=math.log(_LARGEST_SCALE))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        [is_capped] = ctx.saved_tensors
        return upstream.masked_fill(is_capped & (upstream < 0), 0)


class InfoNCELoss(KeyedLoss):
    """`info_nce_loss` as a module.

    With `learn`, it owns the parameter `log_scale`, which starts at −log temperature. As in CLIP,
    the scale is capped at 100. `temperature` then gives the current value.
    """

    parse = info_nce_options

    def __init__(self, *, learn: bool = False, **options: Any) -> None:
        super().__init__(**options)
        check_flag("learn", learn)
        if learn:
            if (start := self._start_of("temperature")) < 1 / _LARGEST_SCALE:
                raise ValueError(f"a learnt temperature must start at 0.01 or more, not {start}")
            self.log_scale = nn.Parameter(torch.tensor(-math.log(start)))


class SigmoidLoss(KeyedLoss):
    """`sigmoid_loss` as a module.

    With `learn`, it owns the parameters `log_scale` and `bias`. `scale` gives the current value.
    """

    parse = sigmoid_options

    def __init__(self, *, learn: bool = False, **options: Any) -> None:
        super().__init__(**options)
        check_flag("learn", learn)
        if learn:
            self.log_scale = nn.Parameter(torch.tensor(math.log(self._start_of("scale"))))
            self.bias = nn.Parameter(torch.tensor(self._start_of("bias")))


class LabelledSoftmaxLoss(FusedLossModule):
    def forward(
        self,
        embeddings: Tensor,
        labels: Labels,
        *,
        ref_embeddings: Tensor | None = None,
        ref_labels: Labels | None = None,
        self_indices: Tensor | None = None,
    ) -> Tensor:
        tensors = embeddings, labels, None, ref_embeddings, ref_labels, self_indices
        return self.compute(*self.options().bind(*tensors))


class NTXentLoss(LabelledSoftmaxLoss):
    """`ntxent_loss` as a module."""

    parse = ntxent_options


class SupConLoss(LabelledSoftmaxLoss):
    """`supcon_loss` as a module."""

    parse = supcon_options


class MultiSimilarityLoss(LabelledSoftmaxLoss):
    """`multi_similarity_loss` as a module."""

    parse = multi_similarity_options


class CircleLoss(LabelledSoftmaxLoss):
    """`circle_loss` as a module."""

    parse = circle_options


class ClassifierLoss(FusedLossModule):
    """Owns `weight`, a row for each class, which the optimiser must be given too."""

    def __init__(
        self, num_classes: int, embedding_size: int, *, sub_centers: int = 1, **options: Any
    ) -> None:
        super().__init__(**options)
        shape = (
            check_count("num_classes", num_classes),
            *([sub_centers] if check_count("sub_centers", sub_centers) > 1 else []),
            check_count("embedding_size", embedding_size),
        )
        # Only a row's direction counts. Rows of about unit length turn at a usual learning rate.
        self.weight = nn.Parameter(torch.empty(shape).normal_(std=embedding_size**-0.5))

    def forward(self, embeddings: Tensor, labels: Labels, **options: Any) -> Tensor:
        """`options` hold for this call alone, such as a `margin` for each row."""
        return self.compute(*self.options(**options).bind_classes(embeddings, labels, self.weight))


class ProxyAnchorLoss(ClassifierLoss):
    """`proxy_anchor_loss` as a module."""

    parse = proxy_anchor_options

    def __init__(self, num_classes: int, embedding_size: int, **options: Any) -> None:
        super().__init__(num_classes, embedding_size, sub_centers=1, **options)


class ArcFaceLoss(ClassifierLoss):
    """`arcface_loss` as a module. With `sub_centers`, its weight is C×K×D."""

    parse = arcface_options


class CosFaceLoss(ClassifierLoss):
    """`cosface_loss` as a module."""

    parse = cosface_options


# By the name of the function, less "_loss".
LOSSES: dict[str, type[FusedLossModule]] = {
    "triplet": TripletLoss,
    "contrastive": ContrastiveLoss,
    "info_nce": InfoNCELoss,
    "ntxent": NTXentLoss,
    "supcon": SupConLoss,
    "multi_similarity": MultiSimilarityLoss,
    "circle": CircleLoss,
    "arcface": ArcFaceLoss,
    "cosface": CosFaceLoss,
    "sigmoid": SigmoidLoss,
    "proxy_anchor": ProxyAnchorLoss,
}
