"""What a loss computes: a rule, and the reduction of its costs."""

import math
from typing import Any, Literal, NamedTuple, TypeVar, cast, get_args

from torch import Tensor

from ..backends.protocol import SLOPES, Count, Request, Rule, SoftmaxRule

Reduction = Literal["mean", "mean_active", "sum", "none"]
REDUCTIONS = get_args(Reduction)
# The count that each reduction divides by.
MEAN_OVER = {"mean": int(Count.MINED), "mean_active": int(Count.ACTIVE), "sum": None, "none": None}
AnyRule = TypeVar("AnyRule", bound=Rule)


class Objective(NamedTuple):
    """Here a number of the rule may still be a scalar tensor, which gets a gradient."""

    rule: Rule
    reduction: Reduction = "mean"
    backend: str | None = None
    repeats: int = 1  # how often the kernels meet each item: 2 for a pair that has no order

    def request(
        self,
        rows: bool = False,
        refs: bool = False,
        slopes: bool = False,
        anchor_weights: Tensor | None = None,
    ) -> Request:
        """What to ask of a back end, given the gradients that are needed."""
        return Request(
            grad=rows or refs,
            ref_grad=refs,
            per_anchor=self.reduction == "none",
            anchor_weights=anchor_weights,
            slopes=slopes,
            mean_over=MEAN_OVER[self.reduction],
            hits=isinstance(self.rule, SoftmaxRule),
        )

    def divisor(self, counts: Tensor | list[int]) -> Tensor | int:
        """What the summed costs are divided by. A mean over nothing is 0."""
        if (entry := MEAN_OVER[self.reduction]) is None:
            return self.repeats
        count = counts[entry]
        return max(count, 1) if isinstance(count, int) else count.clamp(min=1)


def tensor_fields(rule: Any) -> dict[str, Tensor]:
    return {name: x for name, x in zip(rule._fields, rule, strict=True) if isinstance(x, Tensor)}


def with_numbers(rule: AnyRule) -> AnyRule:
    """The rule as a kernel takes it. Reading a scalar that is on a GPU makes the host wait."""
    numbers: Any = {name: x.item() for name, x in tensor_fields(rule).items() if not x.dim()}
    for name, number in numbers.items():
        if math.isnan(number):  # which is how a GPU marks a number that is out of range
            raise ValueError(f"the loss's {name} is a tensor whose value is out of range")
    return cast(AnyRule, rule._replace(**numbers)) if numbers else rule


def slope_names(rule: Rule) -> tuple[str, ...]:
    """The rule's numbers that have a gradient. Any other only decides what is mined."""
    return SLOPES if isinstance(rule, SoftmaxRule) else ("margin",)
