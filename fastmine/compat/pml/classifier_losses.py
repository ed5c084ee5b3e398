"""ArcFace and CosFace on the softmax kernel, with the library's D×C weight `W`."""

from typing import Any

import torch
from pytorch_metric_learning import losses as original
from pytorch_metric_learning.utils import common_functions
from torch import Tensor

from ...arguments.batches import class_batch
from ...backends.protocol import Batch, working_type
from ...losses.arcface import arcface_options
from ...losses.cosface import cosface_options
from ...ops.loss import fused_loss
from ...ops.objective import Objective
from ...torch_private import has_forward_hooks
from ..paths import FUSED, Path, Unfusable, parsed
from . import records
from .batches import geometry_of
from .indices_tuple import index_columns
from .loss_base import FusedLoss
from .terms import Term

_WEIGHTED = Path(True, "on listed indices: they weight the rows")


def _shares(indices: Any, batch: Batch) -> Tensor:
    """How often each row is listed, over the largest such count; all 1 for an empty list."""
    rows = batch.rows
    columns = [column.bincount(minlength=rows.shape[0]) for column in index_columns(indices, batch)]
    counts = torch.stack(columns).sum(0).to(working_type(rows))
    return counts / counts.max() if counts.any() else counts + 1


class _FusedClassifierLoss(FusedLoss):
    _bypassed = (
        "compute_loss",
        "get_cosine",
        "get_angles",
        "get_target_mask",
        "modify_cosine_of_target_classes",
        "scale_logits",
    )
    _parse: Any  # fastmine's own options, from a margin and a scale

    def _fused(self, rows: Tensor, labels: Any, indices: Any, refs: Any, ref_labels: Any) -> Tensor:
        self._require_fusable(rows)
        term = Term(self._reducer_of("loss"))
        if term.is_bounded:
            term.refuse()
        if geometry_of(self.distance) != ("dot", True):
            raise Unfusable("the distance is not the cosine")
        self._require_plain_cross_entropy()
        rule = parsed(type(self)._parse, self.margin, self.scale).objective.rule
        common_functions.check_shapes(rows, labels)
        common_functions.labels_required(labels)
        if refs is not None:
            raise Unfusable("ref_emb is given")
        self.cast_types(rows.dtype, rows.device)
        weight, labels = self.W.t(), common_functions.to_device(labels, rows)
        self._require_class_numbers(labels, weight.shape[0])

        batch, count = class_batch(rows, labels, weight, "dot", True), rows.shape[0]
        if indices is None:
            loss = term.reduce(fused_loss(batch, Objective(rule, "sum"))[0], count, count)
        else:
            shares = _shares(indices, Batch(rows))
            costs = fused_loss(batch, Objective(rule, "none"))[0]
            loss = term.reduce((costs * shares).sum(), count, int(shares.count_nonzero()))
        self._took(FUSED if indices is None else _WEIGHTED)
        records.record_norms(self.distance, rows, weight)
        if self.collect_stats:
            self.get_angles(torch.cosine_similarity(rows.detach(), weight.detach()[labels]))
        penalties: dict[str, Any] = {}
        self.add_weight_regularization_to_loss_dict(penalties, weight)
        return self._with_penalties(loss, penalties, rows, labels)

    def _require_plain_cross_entropy(self) -> None:
        """Label smoothing and class weights are set by putting another module in its place."""
        given = self.cross_entropy
        if (
            type(given) is not torch.nn.CrossEntropyLoss
            or given.weight is not None
            or (given.reduction, given.label_smoothing) != ("none", 0)
            or given.ignore_index >= 0
            or has_forward_hooks(given)
        ):
            raise Unfusable("cross_entropy has been changed")

    @staticmethod
    def _require_class_numbers(labels: Tensor, classes: int) -> None:
        """The original passes over a label of −100, and its error names any other wrong one."""
        if labels.dtype is not torch.int64:
            raise Unfusable(f"the labels are {labels.dtype}")
        low, high = map(int, labels.aminmax()) if labels.numel() else (0, 0)
        if low < 0 or high >= classes:
            raise Unfusable(f"the label {low if low < 0 else high} is not a class number")


class ArcFaceLoss(_FusedClassifierLoss, original.ArcFaceLoss):
    """Cross-entropy with a margin on the angle to the true class."""

    _parse = arcface_options


class CosFaceLoss(_FusedClassifierLoss, original.CosFaceLoss):
    """Cross-entropy with a margin on the cosine of the true class."""

    _parse = cosface_options
