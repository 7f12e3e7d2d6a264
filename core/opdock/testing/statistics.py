"""Comparisons for random ops, which are judged by statistics at a fixed seed."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from opdock.contracts.judging import Array
from opdock.testing import numbers

FALSE_ALARM_RATE = 1e-9
"""The chance that a right generator fails one test."""

_SIGMAS = math.sqrt(2 * math.log(2 / FALSE_ALARM_RATE))
_LAGS = (1, 2, 3, 4, 8, 16)


@dataclass(frozen=True)
class Random:
    """The comparison of a random op. Its reference gives only the shapes of the outputs.

    `check` is a comparison function. The kit also checks that a seed repeats its numbers and that
    another seed gives others. A `stateful` op must give new numbers in each call.
    """

    check: Callable[..., None]
    _: KW_ONLY
    seeds: tuple[str, ...] = ("seed", "seed2")
    """The attributes or inputs that hold the seed."""
    stateful: bool = True

    def __str__(self) -> str:
        return "By statistics at a fixed seed: range, distribution, independence and repeatability."


def distributed(
    distribution: Callable[..., Any], *, open_above: bool = False
) -> Callable[..., None]:
    """A comparison function for one output of independent draws.

    `distribution` takes the call's arguments by keyword, and gives an object with `cdf` and
    `support`, as `scipy.stats.norm()` is. With `open_above`, its upper end may not be drawn.
    """

    def check(got: Array, expected: Array, /, **call: Any) -> None:
        assert_distributed("the output", got, distribution(**call), open_above=open_above)

    return check


def assert_distributed(
    name: str, draws: Array, distribution: Any, *, open_above: bool = False
) -> None:
    """Raise `AssertionError` unless these look like independent draws from the distribution."""
    values = numbers.widen(draws).ravel()
    low, high = distribution.support()
    is_inside = (low <= values) & (values < high if open_above else values <= high)
    is_inside &= np.isfinite(values)
    if not is_inside.all():
        bracket = ")" if open_above else "]"
        raise AssertionError(
            f"{name} holds {values[~is_inside][0]}, expected values in [{low}, {high}{bracket}"
        )
    if values.size > 1:
        _assert_fits(name, values, distribution, draws.dtype)
        _assert_independent(name, values)
    if numbers.is_inexact(draws.dtype):
        _assert_varied(name, values, draws.dtype)


def _assert_fits(name: str, values: Array, distribution: Any, dtype: Any) -> None:
    """The Kolmogorov-Smirnov test, with the Dvoretzky-Kiefer-Wolfowitz bound."""
    points, counts = np.unique(values, return_counts=True)
    shares = np.cumsum(counts) / values.size
    just_below = points if numbers.is_inexact(dtype) else points - 1
    distance = max(
        np.abs(shares - distribution.cdf(points)).max(),
        np.abs(shares - counts / values.size - distribution.cdf(just_below)).max(),
    )
    allowed = _SIGMAS / 2 / math.sqrt(values.size)
    if numbers.is_inexact(dtype):
        allowed += numbers.epsilon(dtype)
    if distance > allowed:
        raise AssertionError(
            f"the distribution function of {name} is off by {distance:.3g} in {values.size} draws, "
            f"expected at most {allowed:.3g}"
        )


def _assert_independent(name: str, values: Array) -> None:
    """The sign test of serial correlation, at short lags and between the two halves."""
    signs = np.where(values > np.median(values), 1.0, -1.0)
    signs -= signs.mean()
    for lag in (*_LAGS, values.size // 2):
        pairs = values.size - lag
        if pairs >= 64 and abs(np.dot(signs[:-lag], signs[lag:])) > _SIGMAS * math.sqrt(pairs):
            raise AssertionError(f"draws of {name} that are {lag} apart are correlated")


def _assert_varied(name: str, values: Array, dtype: Any) -> None:
    """A generator with a short period, or with few random bits, repeats its numbers."""
    at_least = min(values.size, 0.25 / numbers.epsilon(dtype)) / 2
    distinct = np.unique(values).size
    if values.size >= 32 and distinct < at_least:
        raise AssertionError(
            f"{name} has {distinct} distinct values in {values.size} draws, "
            f"expected at least {at_least:.0f}"
        )
