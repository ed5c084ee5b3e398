"""ArcFace and CosFace on the softmax kernel, with the library's D×C weight `W`."""

from collections.abc import Sequence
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
from .lazy_tuple import MinedTuple
from .loss_base import FusedLoss
from .selections import Selection
from .strips import strips
from .terms import Term

_WEIGHTED = Path(True, "the mined indices weight the rows")


def _shares(indices: Any, batch: Batch) -> Tensor:
    """How often each row is listed, over the largest such count; all 1 for an empty list."""
    rows = batch.rows
    if isinstance(indices, MinedTuple) and indices.selection.fits(batch):
        columns: Sequence[Tensor] | None = indices.selection.short_list()
    else:
        columns = index_columns(indices, batch)
    if columns is None:
        counts = _counts_in_strips(indices.selection)
    else:
        counts = torch.stack([column.bincount(minlength=len(rows)) for column in columns]).sum(0)
    counts = counts.to(working_type(rows))
    return counts / counts.max() if counts.any() else counts + 1


def _counts_in_strips(selection: Selection) -> Tensor:
    rows = selection.batch.rows
    counts = rows.new_zeros(len(rows), dtype=torch.int64)
    for strip in strips(selection.batch):
        mined = selection.mine(strip)
        repeats = mined.positive_counts().long()
        counts.index_add_(0, mined.anchors + strip.start, repeats)
        counts.index_add_(0, mined.positives, repeats)
        counts += mined.negatives.sum(0).long()
        if selection.width == 4:  # a triplet names its anchor only once
            counts[strip] += mined.negatives.sum(1).long()
    return counts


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
        if geometry_of(self.distance) != ("cosine", True):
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

    def cast_types(self, dtype: torch.dtype, device: torch.device) -> None:
        """Only moves the weight. Rounded to the rows' type, it would lose every small update."""
        super().cast_types(self.W.dtype, device)

    def compute_loss(
        self, embeddings: Tensor, labels: Any, indices_tuple: Any, ref_emb: Any, ref_labels: Any
    ) -> dict[str, Any]:
        rows = embeddings.to(self.W.dtype)
        refs = rows if ref_emb is embeddings else ref_emb
        return super().compute_loss(rows, labels, indices_tuple, refs, ref_labels)

    def get_logits(self, embeddings: Tensor) -> Tensor:
        return super().get_logits(embeddings.to(self.W.dtype))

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
