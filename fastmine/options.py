"""Parses a loss's options, once, into the frozen value that travels inward."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

import torch
from torch import Tensor

from .backends.protocol import Batch, Metric, PairRule, TripletRule
from .checks import check_choice, check_flag, check_margin
from .inputs import Listed, labelled_batch, listed_batch
from .ops.dispatch import BACKENDS
from .ops.loss import Objective

MINING_RULES = ("hard", "semihard", "window", "all")
REDUCTIONS = ("mean", "mean_active", "sum", "none")
_BACKEND_CHOICES = (None, *BACKENDS)
_P = ParamSpec("_P")


class Options(NamedTuple):
    objective: Objective
    metric: Metric
    normalize: bool

    def bind(
        self,
        embeddings: Tensor,
        labels: Tensor | None,
        listed: Listed | None = None,
        ref_embeddings: Tensor | None = None,
        ref_labels: Tensor | None = None,
        self_indices: Tensor | None = None,
    ) -> tuple[Batch, Objective]:
        """The checked batch of one call, and what to compute on it."""
        objective, metric, normalize = self
        tensors = (embeddings, labels, ref_embeddings, ref_labels, self_indices)
        rule, reduction, backend = objective
        if listed is not None:
            name = "pairs" if isinstance(rule, PairRule) else "triplets"
            return listed_batch(name, listed, *tensors, metric, normalize), objective
        batch = labelled_batch(*tensors, metric, normalize)
        if isinstance(rule, PairRule) and ref_embeddings is None and reduction in ("sum", "none"):
            # The kernels visit each pair in both orders; a mean is unchanged by that.
            objective = Objective(PairRule(*rule[:3], rule.weight / 2), reduction, backend)
        return batch, objective


def _remembered(parse: Callable[_P, Options]) -> Callable[_P, Options]:
    """A training loop passes the same options at every step, so they are parsed only once."""
    cached = functools.lru_cache(typed=True)(parse)

    @functools.wraps(parse)
    def lookup(*values: Any, **named: Any) -> Options:
        if not torch.compiler.is_compiling():
            try:
                return cached(*values, **named)
            except TypeError:
                pass  # perhaps a value with no hash, which parsing will name
        return parse(*values, **named)

    return lookup


def check_backend(backend: Any) -> None:
    check_choice("backend", backend, _BACKEND_CHOICES)


def parse_metric(squared: Any) -> Metric:
    check_flag("squared", squared)
    return "squared" if squared else "euclidean"


@_remembered
def triplet_options(
    mining: str = "hard",
    margin: float = 0.2,
    squared: bool = True,
    normalize: bool = True,
    soft: bool = False,
    swap: bool = False,
    reduction: Any = "mean",
    backend: str | None = None,
) -> Options:
    check_choice("mining", mining, MINING_RULES)
    check_flag("soft", soft)
    check_flag("swap", swap)
    margin = check_margin("margin", margin)
    low, high = (0.0, margin) if mining == "window" else (-math.inf, math.inf)
    kind = "band" if mining in ("window", "all") else mining
    rule = TripletRule(kind, margin, soft, swap, low, high)
    return _options(rule, parse_metric(squared), normalize, reduction, backend)


@_remembered
def contrastive_options(
    margin: float = 1.0,
    normalize: bool = False,
    reduction: Any = "mean",
    backend: str | None = None,
) -> Options:
    rule = PairRule(0.0, check_margin("margin", margin), 2, 0.5)
    return _options(rule, "euclidean", normalize, reduction, backend)


def _options(
    rule: TripletRule | PairRule, metric: Metric, normalize: Any, reduction: Any, backend: Any
) -> Options:
    check_flag("normalize", normalize)
    check_choice("reduction", reduction, REDUCTIONS)
    check_backend(backend)
    return Options(Objective(rule, reduction, backend), metric, normalize)
