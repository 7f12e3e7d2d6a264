"""Reductions and scans."""

import math
from typing import Any

import numpy as np

from opdock import Array
from opdock.extend.testing import numbers
from opdock.testing import (
    ANY,
    EXACT,
    TIES,
    WIDE,
    Accumulates,
    Draw,
    Normwise,
    Sample,
    masking_overflow,
    reduction,
)
from opdock_standard import accumulation
from opdock_standard.accumulation import Reduce, as_factors, like_a_product
from opdock_standard.arithmetic import PARTIAL_PRODUCTS, limits_of, masked
from opdock_standard.family import OVERFLOW, Family

family = Family("Reductions and scans")


def over(axes: Array, keep_dims: bool, **options: Any) -> Reduce:
    def reduce(function: np.ufunc, values: Array) -> Array:
        return np.asarray(function.reduce(values, tuple(axes.flat), keepdims=keep_dims, **options))

    return reduce


# Sums and products.


def sum_(input: Array, reduction_indices: Array, *, keep_dims: bool) -> Array:
    return over(reduction_indices, keep_dims)(np.add, input)


family.add(
    "Sum",
    masking_overflow(sum_, "reduction_indices"),
    reduction(),
    Accumulates(),
    unspecified=OVERFLOW,
)


@family.spec(
    "Mean",
    samples=reduction(),
    compare=Accumulates(),
    unspecified="The mean of no integers, and of integers whose sum overflows 64 bits.",
)
def mean(input: Array, reduction_indices: Array, *, keep_dims: bool) -> Array:
    result = accumulation.mean(over(reduction_indices, keep_dims), input)
    return masked(result, input.size == 0 and numbers.is_integer(input.dtype))


def factors(draw: Draw) -> Sample:
    """A tensor of rank 0 to 6 with values whose product fits, and one axis or a list of them."""
    sample = reduction()(draw)
    values = sample["input"]
    count = math.prod(values.shape[axis] for axis in np.ravel(sample["reduction_indices"]))
    return {**sample, "input": as_factors(values, count, draw.rng)}


@family.spec("Prod", samples=factors, compare=like_a_product(sum_), unspecified=PARTIAL_PRODUCTS)
def prod(input: Array, reduction_indices: Array, *, keep_dims: bool, T: str) -> Array:
    return accumulation.product(over(reduction_indices, keep_dims), input, T)


@family.spec(
    "EuclideanNorm",
    samples=reduction(),
    compare=Accumulates(),
    unspecified="The norm of integers whose squares add up to more than their dtype holds.",
)
def euclidean_norm(input: Array, reduction_indices: Array, *, keep_dims: bool, T: str) -> Array:
    # Squaring numpy's absolute value of a complex number would be off by more than a kernel may be.
    squares = (input.real * 1.0) ** 2 + (input.imag * 1.0) ** 2
    squares = sum_(squares, reduction_indices, keep_dims=keep_dims)
    if not numbers.is_integer(T):
        return np.asarray(np.sqrt(squares).astype(input.dtype))
    return masked(np.floor(np.sqrt(squares)), squares > min(limits_of(T)[1], 2**52))


def one_tensor(draw: Draw) -> Sample:
    """One tensor of rank 0 to 6."""
    return {"t": draw.array("t", draw.shape())}


family.add("L2Loss", lambda t: np.square(t).sum() / 2, one_tensor, Accumulates())

# Extremes.


def to_order(draw: Draw) -> Sample:
    """A tensor of rank 0 to 6 over the dtype's whole range, and one axis or a list of them."""
    # Among the special values of WIDE, nearly every slice has a NaN.
    return reduction(domain=ANY if draw.values == "special" else WIDE)(draw)


def _bounds(dtype: str) -> tuple[Any, Any]:
    return limits_of(dtype) if numbers.is_integer(dtype) else (-np.inf, np.inf)


@family.spec("Max", samples=to_order, compare=EXACT)
def max_(input: Array, reduction_indices: Array, *, keep_dims: bool, T: str) -> Array:
    return over(reduction_indices, keep_dims, initial=_bounds(T)[0])(np.maximum, input)


@family.spec("Min", samples=to_order, compare=EXACT)
def min_(input: Array, reduction_indices: Array, *, keep_dims: bool, T: str) -> Array:
    return over(reduction_indices, keep_dims, initial=_bounds(T)[1])(np.minimum, input)


@family.spec("All", samples=reduction(), compare=EXACT)
def all_(input: Array, reduction_indices: Array, *, keep_dims: bool) -> Array:
    return over(reduction_indices, keep_dims)(np.logical_and, input)


@family.spec("Any", samples=reduction(), compare=EXACT)
def any_(input: Array, reduction_indices: Array, *, keep_dims: bool) -> Array:
    return over(reduction_indices, keep_dims)(np.logical_or, input)


def to_search(draw: Draw) -> Sample:
    """A tensor of rank 1 to 6, often with ties, and an axis that is not empty."""
    rank = draw.rank(1)
    axis = draw.axis(rank)
    longest = limits_of(draw.types["output_type"])[1]
    shape = [draw.size(1, longest) if i == axis % rank else draw.size() for i in range(rank)]
    domain = ANY if draw.values == "special" else draw.choice([WIDE, TIES])
    return {"input": draw.array("input", shape, domain), "dimension": axis}


WITH_NAN = "The index in a slice that holds NaN."


@family.spec("ArgMax", samples=to_search, compare=EXACT, unspecified=WITH_NAN)
def arg_max(input: Array, dimension: Array) -> Array:
    return masked(input.argmax(dimension.item()), np.isnan(input).any(dimension.item()))


@family.spec("ArgMin", samples=to_search, compare=EXACT, unspecified=WITH_NAN)
def arg_min(input: Array, dimension: Array) -> Array:
    return masked(input.argmin(dimension.item()), np.isnan(input).any(dimension.item()))


# Scans.


def scans(draw: Draw) -> Sample:
    """A tensor of rank 1 to 6 and one of its axes, in both directions, inclusive and exclusive."""
    shape = draw.shape(min_rank=1)
    return {"x": draw.array("x", shape), "axis": draw.axis(len(shape))}


def scans_of_factors(draw: Draw) -> Sample:
    """A tensor of rank 1 to 6 with values whose product fits, and one of its axes."""
    sample = scans(draw)
    return {**sample, "x": as_factors(sample["x"], sample["x"].shape[sample["axis"]], draw.rng)}


def along(axis: Array, exclusive: bool, reverse: bool) -> Reduce:
    def scan(function: np.ufunc, values: Array) -> Array:
        direction = -1 if reverse else 1
        result = function.accumulate(np.moveaxis(values, axis.item(), 0)[::direction])
        if exclusive:
            result = np.roll(result, 1, axis=0)
            result[:1] = function.identity
        return np.moveaxis(result[::direction], 0, axis.item())

    return scan


def cumsum(x: Array, axis: Array, *, exclusive: bool, reverse: bool) -> Array:
    return along(axis, exclusive, reverse)(np.add, x)


family.add("Cumsum", masking_overflow(cumsum, "axis"), scans, Accumulates(), unspecified=OVERFLOW)


@family.spec(
    "Cumprod",
    samples=scans_of_factors,
    compare=like_a_product(cumsum),
    unspecified=PARTIAL_PRODUCTS,
)
def cumprod(x: Array, axis: Array, *, exclusive: bool, reverse: bool, T: str) -> Array:
    return accumulation.product(along(axis, exclusive, reverse), x, T)


@family.spec(
    "CumulativeLogsumexp",
    samples=scans,
    compare=Normwise(4, scale=lambda: 1.0),
    unspecified="Whether the logarithm of an empty sum is -inf or the dtype's lowest number.",
)
def cumulative_logsumexp(x: Array, axis: Array, *, exclusive: bool, reverse: bool) -> Array:
    result = along(axis, exclusive, reverse)(np.logaddexp, x)
    return masked(result, result == -np.inf)
