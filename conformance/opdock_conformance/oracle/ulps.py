"""Errors in units in the last place."""

import numpy as np

from opdock import Array
from opdock.extend.testing import Expectation, numbers

MAX_ULPS = 1e300
"""JSON has no infinity."""
_MOST_USUAL_ULPS = 32


def unit_at(size: Array | float, dtype: str) -> Array:
    """The distance between neighbouring numbers of the dtype at this size."""
    epsilon, smallest, _ = numbers.float_format(dtype)
    return np.asarray(np.ldexp(epsilon, np.frexp(np.fmax(size, smallest))[1] - 1))


def is_lenient(allowed: Array, expected: Expectation) -> Array:
    """Where an op's own comparison allows for terms that cancel, or for a jump."""
    usual = _MOST_USUAL_ULPS * unit_at(np.abs(expected.values), expected.dtype)
    return np.asarray(allowed > usual)


def worst_ulps(got: Array, expected: Array, is_elementwise: bool, is_open: Array) -> float | None:
    """Over the finite, normal results. None if there is none.

    Where elements mix, one that is small by cancellation has the units of the typical element.
    """
    dtype = numbers.name_of(got.dtype)
    _, smallest, largest = numbers.float_format(dtype)
    actual, wanted = numbers.widen(got), np.ma.filled(expected, 0)
    with np.errstate(all="ignore"):
        size = np.asarray(np.abs(wanted), np.float64)
        counts = ~(np.ma.getmaskarray(expected) | is_open) & np.isfinite(actual) & (size <= largest)
        counts &= (size >= smallest) | (np.abs(actual) > smallest) | (actual == wanted)
        if not counts.any():
            return None
        errors, size = np.abs(actual - wanted)[counts], size[counts]
        if not errors.any():
            return 0.0
        if not is_elementwise:
            size = np.maximum(size, numbers.root_mean_square(size))
        # A unit is between a half and a whole epsilon of its number, so few can be the worst.
        relative = errors / np.maximum(size, smallest)
        may_be_worst = relative >= relative.max() / 2
        worst = (errors[may_be_worst] / unit_at(size[may_be_worst], dtype)).max()
    return min(float(worst), MAX_ULPS)


def working_epsilon(dtype: str) -> float:
    """The rounding of a right kernel's inner values, which it can hold in float32 at least."""
    return min(numbers.epsilon(dtype), numbers.epsilon("float32"))
