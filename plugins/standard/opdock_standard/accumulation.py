"""Sums, means and products over groups of elements, for reductions, scans and segments."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opdock import Array
from opdock.extend.testing import numbers
from opdock.testing import Accumulates, epsilon
from opdock_standard.arithmetic import masked, may_leave_range, truncating_divide

Reduce = Callable[[np.ufunc, Array], Array]
"""Combines each group of an array's elements with a function such as `np.add`."""

_FACTORS = 4
"""About this many factors of a product are more than a sign."""


def mean(reduce: Reduce, values: Array, *, sum_dtype: str | None = None) -> Array:
    """Each group's mean. That of integers is rounded towards zero, and 0 for an empty group.

    It is masked where the integers' sum may overflow `sum_dtype`, by default one of 64 bits.
    """
    counts = reduce(np.add, np.ones(values.shape))
    if not numbers.is_integer(values.dtype):
        return np.asarray(reduce(np.add, values) / counts)
    wide = values.astype(np.uint64 if values.dtype.kind == "u" else np.int64)
    result = truncating_divide(reduce(np.add, wide), np.maximum(counts, 1).astype(wide.dtype))
    magnitude = reduce(np.add, np.abs(values.astype(np.float64)))
    return masked(result, magnitude >= np.iinfo(sum_dtype or wide.dtype).max)


def product(reduce: Reduce, values: Array, dtype: str) -> Array:
    """Each group's product, masked where it may overflow or underflow on the way."""
    result = reduce(np.multiply, values)
    if values.dtype.kind == "u":
        return result
    if values.dtype.kind == "i":
        magnitude = reduce(np.multiply, np.abs(values.astype(np.float64)))
        return masked(result, magnitude >= np.iinfo(dtype).max)
    is_open = may_leave_range(values, dtype, lambda exponents: reduce(np.add, exponents))
    if values.dtype.kind == "c":
        is_open |= reduce(np.add, np.isinf(values).astype(np.float64)) > 0
    return masked(result, is_open)


def as_factors(values: Array, count: int, rng: np.random.Generator) -> Array:
    """The values with so many replaced by signs that a product of `count` of them fits the dtype.

    Factors that are merely near 1 would not do: their rounding errors do not cancel.
    """
    signs = np.array({"u": [1], "c": [1, -1, 1j, -1j]}.get(values.dtype.kind, [1, -1]))
    is_kept = (rng.random(values.shape) * count < _FACTORS) | ~np.isfinite(values)
    return np.where(is_kept, values, rng.choice(signs, values.shape).astype(values.dtype))


def like_a_product(sum_reference: Callable[..., Any]) -> Accumulates:
    """The comparison of a product whose factors are the terms of this sum.

    Each factor counts as four terms, since a complex multiplication rounds four real products.
    """

    @functools.wraps(sum_reference)
    def terms(**arguments: Any) -> Any:
        return 4 * sum_reference(**arguments)

    return Accumulates(terms=terms)


def error_growth(terms: int, dtype: str) -> float:
    """How the error of a sum grows. One in 16 bits must be accumulated in a wider type."""
    return 1 if epsilon(dtype) > 1e-4 else 1 + math.sqrt(terms) / 8
