"""The losses that own a weight for each class, in the library's layout, on the softmax kernel."""

from typing import Any

import torch
from pytorch_metric_learning import losses as original
from pytorch_metric_learning.reducers import DivisorReducer
from pytorch_metric_learning.utils import common_functions
from torch import Tensor
from torch.nn.functional import softplus

from ...backends.autocast import without_autocast
from ...losses.arcface import arcface_options
from ...losses.cosface import cosface_options
from ...losses.proxy_anchor import proxy_anchor_options
from ...losses.similarity import similarity_loss
from ...ops.loss import fused_loss
from ...torch_private import has_forward_hooks
from ..paths import FUSED, Path, Unfusable, parsed
from . import records
from .batches import geometry_of
from .loss_base import FusedLoss
from .row_weights import row_weights
from .terms import Term

_WEIGHTED = Path(True, "the mined indices weight the rows")


class _FusedWeightLoss(FusedLoss):
    """The library casts the weight to the rows' type for good, which can stop it from learning."""

    def _weight(self) -> Tensor:
        """With a row for each class, or for each sub-centre."""
        raise NotImplementedError

    def _on_classes(self, rows: Tensor, labels: Tensor, indices: Any) -> Tensor:
        raise NotImplementedError

    def _fused(self, rows: Tensor, labels: Any, indices: Any, refs: Any, ref_labels: Any) -> Tensor:
        self._require_fusable(rows)
        if geometry_of(self.distance) != ("cosine", True):
            raise Unfusable("the distance is not the cosine")
        common_functions.check_shapes(rows, labels)
        common_functions.labels_required(labels)
        if refs is not None:
            raise Unfusable("ref_emb is given")
        self.cast_types(rows.dtype, rows.device)
        labels = common_functions.to_device(labels, rows)
        _require_class_numbers(labels, self.num_classes)
        loss = self._on_classes(rows, labels, indices)
        self._took(FUSED if indices is None else _WEIGHTED)
        records.record_norms(self.distance, rows, self._weight())
        penalties: dict[str, Any] = {}
        self.add_weight_regularization_to_loss_dict(penalties, self._weight())
        return self._with_penalties(loss, penalties, rows, labels)

    def cast_types(self, dtype: torch.dtype, device: torch.device) -> None:
        """Only moves the weight to the device. The library's code is given rows of its type."""
        super().cast_types(self._weight().dtype, device)

    def compute_loss(
        self, embeddings: Tensor, labels: Any, indices_tuple: Any, ref_emb: Any, ref_labels: Any
    ) -> dict[str, Any]:
        rows = embeddings.to(self._weight().dtype)
        refs = rows if ref_emb is embeddings else ref_emb
        return super().compute_loss(rows, labels, indices_tuple, refs, ref_labels)

    def weight_regularization_loss(self, weights: Tensor) -> dict[str, Any]:
        # The library's regularisers expect their products to have the weight's type.
        with without_autocast(weights.device):
            return super().weight_regularization_loss(weights)

    def get_logits(self, embeddings: Tensor) -> Tensor:
        return super().get_logits(embeddings.to(self._weight().dtype))


def _require_class_numbers(labels: Tensor, classes: int) -> None:
    """The original may pass over a label of −100, and its error names any other wrong one."""
    if labels.dtype is not torch.int64:
        raise Unfusable(f"the labels are {labels.dtype}")
    low, high = torch.stack(labels.aminmax()).tolist() if labels.numel() else (0, 0)
    if low < 0 or high >= classes:
        raise Unfusable(f"the label {low if low < 0 else high} is not a class number")


class _FusedClassifierLoss(_FusedWeightLoss):
    _bypassed = (
        "compute_loss",
        "get_cosine",
        "get_angles",
        "get_target_mask",
        "modify_cosine_of_target_classes",
        "scale_logits",
    )
    _parse: Any  # fastmine's own options, from a margin and a scale

    def _weight(self) -> Tensor:
        return self.W.t()

    def _centres(self) -> Tensor:
        """The weight as fastmine's own losses take it."""
        return self._weight()

    def _on_classes(self, rows: Tensor, labels: Tensor, indices: Any) -> Tensor:
        term, count, centres = Term(self._reducer_of("loss")), rows.shape[0], self._centres()
        if term.is_bounded:
            term.refuse()
        named = {
            "label_smoothing": self._smoothing(),
            "reduction": "sum" if indices is None else "none",
        }
        options = parsed(type(self)._parse, self.margin, self.scale, **named)
        shares = None if indices is None else row_weights(indices, rows)
        costs = fused_loss(*options.bind_classes(rows, labels, centres))[0]
        if self.collect_stats:
            own = centres.detach()[labels].reshape(count, -1, rows.shape[1])
            self.get_angles(torch.cosine_similarity(rows.detach()[:, None], own, 2).amax(1))
        if shares is None:
            return term.reduce(costs, count, count)
        return term.reduce((costs * shares).sum(), count, int(shares.count_nonzero()))

    def _smoothing(self) -> float:
        """Label smoothing and class weights are set by putting another module in its place."""
        given = self.cross_entropy
        if (
            type(given) is not torch.nn.CrossEntropyLoss
            or given.weight is not None
            or given.reduction != "none"
            or given.ignore_index >= 0
            or has_forward_hooks(given)
        ):
            raise Unfusable("cross_entropy has been changed")
        return given.label_smoothing


class ArcFaceLoss(_FusedClassifierLoss, original.ArcFaceLoss):
    """Cross-entropy with a margin on the angle to the true class."""

    _parse = arcface_options


class CosFaceLoss(_FusedClassifierLoss, original.CosFaceLoss):
    """Cross-entropy with a margin on the cosine of the true class."""

    _parse = cosface_options


class SubCenterArcFaceLoss(ArcFaceLoss, original.SubCenterArcFaceLoss):
    """ArcFace on the nearest of each class's sub-centres."""

    def _centres(self) -> Tensor:
        return self._weight().unflatten(0, (self.num_classes, self.sub_centers))

    def get_outliers(self, embeddings: Tensor, *arguments: Any, **named: Any) -> Any:
        return super().get_outliers(embeddings.to(self.W.dtype), *arguments, **named)


class ProxyAnchorLoss(_FusedWeightLoss, original.ProxyAnchorLoss):
    """Each class's proxy against the rows of that class, and against all the others."""

    _bypassed = ("compute_loss", "get_logits")

    def _weight(self) -> Tensor:
        return self.proxies

    def _on_classes(self, rows: Tensor, labels: Tensor, indices: Any) -> Tensor:
        near, far = self._reducer_of("pos_loss"), self._reducer_of("neg_loss")
        for reducer in (near, far):
            if type(reducer) is not DivisorReducer or has_forward_hooks(reducer):
                raise Unfusable(f"the reducer {type(reducer).__name__} has no kernel here")
        options = parsed(proxy_anchor_options, self.margin, self.alpha, "sum")
        if near.collect_stats:
            near.divisor, near.losses_size = len(labels.unique()), self.num_classes
        if far.collect_stats:
            far.divisor = far.losses_size = self.num_classes
        if indices is not None and len(rows):
            return self._weighted(rows, labels, row_weights(indices, rows))
        return fused_loss(*options.bind_classes(rows, labels, self.proxies))[0] / self.num_classes

    def _weighted(self, rows: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """The library adds each row's weight, less 1, to its logits."""
        present = labels.new_zeros(self.num_classes).scatter_(0, labels, 1).sum()

        def cost(s: Tensor, classes: Tensor, alpha: Tensor, margin: Tensor) -> Tensor:
            own, lowest = classes[:, None] == labels, torch.finfo(s.dtype).min
            logits = alpha * (margin + s.where(~own, -s)) + (weights - 1)
            near, far = (logits.where(kept, lowest).logsumexp(1) for kept in (own, ~own))
            return (
                softplus(near, threshold=40) / present
                + softplus(far, threshold=40) / self.num_classes
            )

        numbers = (
            torch.as_tensor(x, dtype=weights.dtype).to(rows.device)
            for x in (self.alpha, self.margin)
        )
        return similarity_loss(cost, self.proxies, rows, *numbers, reduction="sum")
