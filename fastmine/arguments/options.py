"""The frozen value that a loss's options are parsed into, and the checks that the losses share."""

from typing import Any, NamedTuple

from torch import Tensor

from ..backends.protocol import Batch, Metric, PairRule, Rule, SoftmaxRule
from ..ops.dispatch import BACKENDS
from ..ops.objective import REDUCTIONS, Objective
from .batches import Labels, Listed, class_batch, keyed_batch, labelled_batch, listed_batch
from .values import check_choice, check_flag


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

    def bind_keys(self, queries: Tensor, keys: Any) -> tuple[Batch, Objective]:
        """The same for queries whose positives are the keys of their own numbers."""
        objective, rule = self.objective, self.objective.rule
        if isinstance(rule, SoftmaxRule) and rule.both_ways:  # a pair has a term for each way
            objective = Objective(rule, objective.reduction, objective.backend, repeats=2)
        return keyed_batch(queries, keys, *self.distance), objective

    def bind_classes(self, embeddings: Tensor, labels: Any, weight: Any) -> tuple[Batch, Objective]:
        """The same for rows whose positives are their classes' rows of a weight."""
        return class_batch(embeddings, labels, weight, *self.distance), self.objective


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
