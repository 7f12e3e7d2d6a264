"""Elementwise functions of one tensor."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from opdock import Array
from opdock.testing import EXACT, IDENTICAL, WIDE, Domain, Ulps, masking_overflow, unary
from opdock_standard.arithmetic import (
    AWAY_FROM_ZERO,
    COMPLEX_INFINITIES,
    ExactIfReal,
    complex_of,
    divide,
    masked,
    masking_complex_infinities,
    normalised,
)
from opdock_standard.family import OVERFLOW, Family

family = Family("Unary")

# The domains differ only in their ordinary values, at which gradients are measured.
MOSTLY_POSITIVE = WIDE.mostly(0.2, 3.1)
MOSTLY_BELOW_ONE = WIDE.mostly(-0.85, 0.9)

# CUDA's and OpenCL's libraries promise 2 to 5 ULPs for the elementary functions.
ELEMENTARY = Ulps(4, signed_zeros=True)
UP_TO_ONE, NOT_NEGATIVE = (-1.0, 1.0), (0.0, math.inf)


def elementary(
    op: str, reference: Callable[..., Any], domain: Domain = WIDE, compare: Ulps = ELEMENTARY
) -> None:
    """Add a function of real and of complex numbers."""
    reference = masking_complex_infinities(reference)
    family.add(op, reference, unary(domain), compare, unspecified=COMPLEX_INFINITIES)


# Signs, rounding and bits.

family.add("Abs", masking_overflow(np.abs), unary(), IDENTICAL, unspecified=OVERFLOW)
family.add("Neg", masking_overflow(np.negative), unary(), IDENTICAL, unspecified=OVERFLOW)
family.add("Ceil", np.ceil, unary(), IDENTICAL)
family.add("Floor", np.floor, unary(), IDENTICAL)
family.add("Rint", np.rint, unary(), IDENTICAL)
family.add("Round", lambda x: np.round(x), unary(), IDENTICAL)
family.add("IsFinite", np.isfinite, unary(), EXACT)
family.add("IsInf", np.isinf, unary(), EXACT)
family.add("IsNan", np.isnan, unary(), EXACT)
family.add("Invert", np.invert, unary(), EXACT)
family.add("LogicalNot", np.logical_not, unary(), EXACT)


@family.spec("PopulationCount", samples=unary(), compare=EXACT)
def population_count(x: Array) -> Array:
    return np.asarray(np.unpackbits(x[..., np.newaxis].view(np.uint8), axis=-1).sum(axis=-1))


@family.spec(
    "Sign", samples=unary(AWAY_FROM_ZERO), compare=ExactIfReal(), unspecified=COMPLEX_INFINITIES
)
@masking_complex_infinities
def sign(x: Array) -> Array:
    if not np.iscomplexobj(x):
        return np.asarray(np.sign(x))
    direction, _ = normalised(x)
    return np.where(x == 0, 0, direction / np.abs(direction))


# Powers, exponentials and logarithms.

family.add(
    "Square",
    masking_overflow(masking_complex_infinities(np.square)),
    unary(),
    ExactIfReal(),
    unspecified=f"{OVERFLOW} {COMPLEX_INFINITIES}",
)


def expm1(x: Array) -> Array:
    """numpy's own overflows on the way to a large complex result."""
    return np.where(x.real > 100, np.exp(x), np.expm1(x))


def log1p(x: Array) -> Array:
    """numpy's own loses a small complex number's real part."""
    if not np.iscomplexobj(x):
        return np.asarray(np.log1p(x))
    return np.where(np.abs(x) < 0.5, scipy.special.log1p(x), np.log(complex_of(1 + x.real, x.imag)))


def sigmoid(x: Array) -> Array:
    is_negative = x.real < 0
    small = np.exp(np.where(is_negative, x, -x))
    return np.asarray(np.where(is_negative, small, 1) / (1 + small))


elementary("Inv", lambda x: divide(1, x), AWAY_FROM_ZERO)
elementary("Reciprocal", lambda x: divide(1, x), AWAY_FROM_ZERO)
elementary("Sqrt", np.sqrt, MOSTLY_POSITIVE)
elementary("Rsqrt", lambda x: divide(1, np.sqrt(x)), MOSTLY_POSITIVE)
elementary("Exp", np.exp, compare=replace(ELEMENTARY, within=NOT_NEGATIVE))
elementary("Expm1", expm1, compare=replace(ELEMENTARY, within=(-1.0, math.inf)))
elementary("Log", np.log, MOSTLY_POSITIVE)
elementary("Log1p", log1p, WIDE.mostly(-0.8, 3.1))
# Near a complex pole, the denominator cancels.
elementary(
    "Sigmoid", sigmoid, compare=Ulps(4, scale=lambda x: sigmoid(x) * sigmoid(-x), within=(0.0, 1.0))
)

# Trigonometric and hyperbolic functions.

elementary("Sin", np.sin, compare=replace(ELEMENTARY, within=UP_TO_ONE))
elementary("Cos", np.cos, compare=replace(ELEMENTARY, within=UP_TO_ONE))
elementary("Tan", np.tan, WIDE.mostly(-1.2, 1.3), Ulps(5, signed_zeros=True))
elementary("Asin", np.arcsin, MOSTLY_BELOW_ONE)
elementary("Acos", np.arccos, MOSTLY_BELOW_ONE)
elementary("Atan", np.arctan)
elementary("Sinh", np.sinh)
elementary("Cosh", np.cosh, compare=replace(ELEMENTARY, within=(1.0, math.inf)))
elementary("Tanh", np.tanh, compare=Ulps(5, signed_zeros=True, within=UP_TO_ONE))
elementary("Asinh", np.arcsinh)
elementary("Acosh", np.arccosh, WIDE.mostly(1.2, 4.1))
elementary("Atanh", np.arctanh, MOSTLY_BELOW_ONE)

# Special functions.

family.add(
    "Erf", lambda x: scipy.special.erf(x), unary(), Ulps(8, signed_zeros=True, within=UP_TO_ONE)
)
family.add("Erfinv", lambda x: scipy.special.erfinv(x), unary(MOSTLY_BELOW_ONE), Ulps(8))


@family.spec("Erfc", samples=unary(), compare=Ulps(8, within=(0.0, 2.0)))
def erfc(x: Array) -> Array:
    """scipy's own rounds the square of x, which costs hundreds of ULPs in the tail."""
    return np.asarray(np.vectorize(math.erfc, otypes=[float])(x))


def terms_of_lgamma(x: Array) -> Array:
    """It has roots at 1 and 2, and the reflection formula subtracts."""
    return np.asarray(1 + np.where(x < 0, np.abs(scipy.special.gammaln(1 - x)), 0))


@family.spec("Lgamma", samples=unary(MOSTLY_POSITIVE), compare=Ulps(8, scale=terms_of_lgamma))
def lgamma(x: Array) -> Array:
    return np.where(np.isinf(x), np.inf, scipy.special.gammaln(x))


@family.spec(
    "Digamma",
    samples=unary(MOSTLY_POSITIVE),
    compare=Ulps(8, scale=lambda x: np.log(10 + np.abs(x))),
    unspecified="The poles at zero and at the negative integers.",
)
def digamma(x: Array) -> Array:
    # scipy's own reflection loses precision just above a pole.
    fraction = x - np.round(x)
    result = scipy.special.digamma(np.where(x < 0, 1 - x, x))
    result = np.where(x < 0, result - np.pi / np.tan(np.pi * fraction), result)
    return masked(result, (x <= 0) & (x == np.round(x)))
