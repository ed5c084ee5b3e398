"""The frozen value that a loss's options are parsed into, and the checks that the losses share."""

from typing import Any, NamedTuple

from torch import Tensor

from ..backends.protocol import Batch, Metric, PairRule, Rule, SoftmaxRule, row_numbers
from ..ops.dispatch import BACKENDS
from ..ops.objective import REDUCTIONS, Objective
from .batches import Labels, Listed, class_batch, keyed_batch, labelled_batch, listed_batch
from .learnable import learnable
from .values import check_choice, check_count, check_flag, check_length, check_tensor


class Distance(NamedTuple):
    metric: Metric
    normalize: bool


class Options(NamedTuple):
    objective: Objective
    distance: Distance

    def bind(
        self,
        embeddings: Tensor,
        labels: Labels | None,
        listed: Listed | None = None,
        ref_embeddings: Tensor | None = None,
        ref_labels: Labels | None = None,
        self_indices: Tensor | None = None,
    ) -> tuple[Batch, Objective]:
        """The checked batch of one call, and what to compute on it."""
        objective, (metric, normalize) = self
        tensors = embeddings, labels, ref_embeddings, ref_labels, self_indices
        pairs = isinstance(objective.rule, PairRule)
        if listed is not None:
            name = "pairs" if pairs else "triplets"
            return listed_batch(name, listed, *tensors, metric, normalize), objective
        if pairs and ref_embeddings is None:  # the kernels meet such a pair from both of its ends
            objective = Objective(objective.rule, objective.reduction, objective.backend, repeats=2)
        return labelled_batch(*tensors, metric, normalize), objective

    def bind_keys(
        self,
        queries: Tensor,
        keys: Any,
        targets: Labels | None = None,
        key_ids: Labels | None = None,
        ref_embeddings: Tensor | None = None,
    ) -> tuple[Batch, Objective]:
        """The same for queries whose positives are among the keys."""
        batch = keyed_batch(queries, keys, *self.distance, targets, key_ids, ref_embeddings)
        rule = self.objective.rule
        assert isinstance(rule, SoftmaxRule)
        queue = 0 if ref_embeddings is None else ref_embeddings.shape[0]
        rule = rule._replace(has_targets=targets is not None, in_range=targets is None, queue=queue)
        # A pair has a term for each way.
        return batch, self.objective._replace(rule=rule, repeats=2 if rule.both_ways else 1)

    def bind_classes(self, embeddings: Tensor, labels: Any, weight: Any) -> tuple[Batch, Objective]:
        """The same for rows whose positives are their classes' rows of a weight."""
        rule = self.objective.rule
        assert isinstance(rule, SoftmaxRule)
        if isinstance(weight, Tensor) and weight.dim() == 3 and rule.form == "pairs":
            rule = rule._replace(sub_centers=check_count("weight's sub-centres", weight.shape[1]))
            weight = weight.transpose(0, 1).flatten(0, 1)
        batch = class_batch(embeddings, labels, weight, *self.distance)
        for name, margins in row_numbers(rule).items():
            if margins.shape[0] == 1 and embeddings.shape[0] != 1:  # one for all of the rows
                kind = "angle" if name == "angle" else "not negative"
                rule = rule._replace(**{name: learnable("margin", margins, kind)})
            else:
                check_tensor("margin", margins, embeddings.device)
                check_length("margin", margins, "embeddings", embeddings)
        return batch, self.objective._replace(rule=rule)


def parse_options(rule: Rule, distance: Distance, reduction: Any, backend: Any) -> Options:
    check_choice("reduction", reduction, REDUCTIONS)
    check_backend(backend)
    return Options(Objective(rule, reduction, backend), distance)


def parse_distance(squared: Any, normalize: Any, cosine: Any) -> Distance:
    check_flag("squared", squared)
    check_flag("normalize", normalize)
    check_flag("cosine", cosine)
    if cosine:
        return Distance("cosine", True)
    return Distance("squared" if squared else "euclidean", normalize)


def parse_similarity(normalize: Any) -> Distance:
    check_flag("normalize", normalize)
    return Distance("dot", normalize)


def check_backend(backend: Any) -> None:
    check_choice("backend", backend, (None, *BACKENDS))
