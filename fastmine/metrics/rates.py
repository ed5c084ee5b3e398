"""Error rates that a caller asks for, and the threshold that keeps to one."""

import numbers
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

Rates = float | Iterable[float]


class CheckedRates(NamedTuple):
    values: list[float]
    several: bool

    def shaped(self, figures: list[Any]) -> Any:
        """A figure for each rate, as the rates were given: in a list, or alone."""
        return figures if self.several else figures[0]


def checked_rates(name: str, rates: Any) -> CheckedRates:
    if hasattr(rates, "tolist") and not isinstance(rates, np.generic):
        rates = rates.tolist()
    several = isinstance(rates, Iterable) and not isinstance(rates, str)
    values = list(rates) if several else [rates]
    if not values:
        raise ValueError(f"{name} is empty; give one rate or more")
    for rate in values:
        _check_rate(name, rate)
    return CheckedRates(values, several)


def _check_rate(name: str, rate: Any) -> None:
    if not isinstance(rate, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(rate).__name__}")
    if not 0 < float(rate) < 1:
        raise ValueError(f"{name} is {rate} but must be above 0 and below 1")


def allowed_accepts(far: float, impostors: int) -> int:
    """The most false accepts within a rate of `far`. With none, the trials cannot show it."""
    _check_rate("far", far)
    return int(Fraction(str(far)) * impostors)


def between(low: float, high: float) -> float:
    """A short decimal near the middle, so that neither printing nor rounding moves a pair."""
    decimals = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18))
    near = (value for value in decimals if abs(value - (low + high) / 2) <= (high - low) / 8)
    return next((value for value in near if value < high), low)


def threshold_between(taken: float, refused: float, dtype: Any) -> float:
    """Accepts the one distance and not the other, also when it is rounded to their `dtype`."""
    if refused <= 0:
        return -1.0
    middle = between(taken, refused)
    return middle if np.asarray(middle, dtype) < refused else taken


def loosest_threshold(wrong: np.ndarray, right: np.ndarray, allowed: int) -> float:
    """Accepts at most `allowed` of the `wrong` distances, and all the `right` ones that it can."""
    refused = np.partition(wrong, allowed)[allowed]
    taken = max(side[side < refused].max(initial=0) for side in (wrong, right))
    return threshold_between(float(taken), float(refused), wrong.dtype)


class OperatingPoint(NamedTuple):
    """Both are None for a rate that the trials are too few to show."""

    threshold: float | None = None
    true_rate: float | None = None


def operating_point(
    wrong: np.ndarray, right: np.ndarray, genuine: int, rate: float
) -> OperatingPoint:
    """Where at most `rate` of `wrong` is accepted. `right` are among `genuine` trials."""
    if not (allowed := allowed_accepts(rate, len(wrong))):
        return OperatingPoint()
    threshold = loosest_threshold(wrong, right, allowed)
    return OperatingPoint(threshold, int((right <= threshold).sum()) / genuine if genuine else None)
