"""Elementwise ops of several inputs that broadcast together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opdock import Array
from opdock.extend.testing import Expectation, numbers
from opdock.testing import (
    ANY,
    EXACT,
    IDENTICAL,
    NONZERO,
    TIES,
    WIDE,
    Accumulates,
    Comparison,
    Draw,
    Sample,
    Samples,
    Ulps,
    between,
    broadcast,
    masking_overflow,
    same_shape,
)
from opdock_standard.arithmetic import (
    AWAY_FROM_ZERO,
    COMPLEX_INFINITIES,
    ExactIfReal,
    complex_of,
    divide,
    masked,
    masking_complex_infinities,
    truncating_divide,
    without_nan,
)
from opdock_standard.family import OVERFLOW, Family
from opdock_standard.ops.unary import log1p

family = Family("Broadcasting")


def arithmetic(op: str, reference: Callable[..., Any], samples: Samples, compare: Any) -> None:
    """Add an op of integers, real and complex numbers."""
    reference = masking_overflow(masking_complex_infinities(reference))
    family.add(op, reference, samples, compare, unspecified=f"{OVERFLOW} {COMPLEX_INFINITIES}")


def guarded(op: str, reference: Callable[..., Any], samples: Samples) -> None:
    """Add an op of real and complex numbers that gives zero where one operand is zero."""
    reference = masking_complex_infinities(reference)
    family.add(op, reference, samples, Ulps(4), unspecified=COMPLEX_INFINITIES)


# Sums and products.

family.add("Add", masking_overflow(np.add), broadcast(), IDENTICAL, unspecified=OVERFLOW)
family.add("AddV2", masking_overflow(np.add), broadcast(), IDENTICAL, unspecified=OVERFLOW)
family.add("Sub", masking_overflow(np.subtract), broadcast(), IDENTICAL, unspecified=OVERFLOW)
arithmetic("Mul", np.multiply, broadcast(), ExactIfReal(signed_zeros=True))
arithmetic("SquaredDifference", lambda x, y: np.conj(x - y) * (x - y), broadcast(), Ulps(3))
guarded("MulNoNan", lambda x, y: np.where(y == 0, 0, x * y), broadcast())


@family.spec("AddN", samples=same_shape(ANY), compare=Accumulates(), unspecified=OVERFLOW)
@masking_overflow
def add_n(inputs: list[Array]) -> Array:
    return np.asarray(np.stack(inputs).sum(axis=0))


# Quotients and remainders.


def divisions(draw: Draw) -> Sample:
    """Two tensors of rank 0 to 5 that broadcast together. An integer divisor is never zero."""
    return broadcast(y=NONZERO if numbers.is_integer(draw.dtype) else AWAY_FROM_ZERO)(draw)


@dataclass(frozen=True)
class WholeQuotient(Comparison):
    """For x / y as a whole number: both 1 // 0.1 = 9 and floor(1 / 0.1) = 10 are right."""

    def allowed_error(self, expected: Expectation) -> Array:
        x, y = expected.arguments.inputs.values()
        epsilon, smallest, _ = numbers.float_format(expected.dtype)
        size = np.abs(x / y)
        spread = np.floor(size * (1 + 2 * epsilon)) - np.floor(size * (1 - 2 * epsilon))
        is_exact = (np.fmod(x, y) == 0) & (size < 0.25 / epsilon)
        return np.where(is_exact, 0, np.where(size < smallest, 1, spread))

    def __str__(self) -> str:
        return "Exactly equal, but an inexact quotient may be rounded before it is made whole."


def div(x: Array, y: Array) -> Array:
    return truncating_divide(x, y) if numbers.is_integer(x.dtype) else divide(x, y)


def whole_quotient(op: str, of_integers: Callable[..., Any], rounding: np.ufunc) -> None:
    @family.spec(op, samples=divisions, compare=WholeQuotient(), unspecified=OVERFLOW)
    @masking_overflow
    def reference(x: Array, y: Array) -> Any:
        return of_integers(x, y) if numbers.is_integer(x.dtype) else rounding(x / y)


# Graphics APIs allow a division 2.5 ULPs.
arithmetic("Div", div, divisions, Ulps(3, signed_zeros=True))
arithmetic("RealDiv", div, divisions, Ulps(3, signed_zeros=True))
whole_quotient("FloorDiv", np.floor_divide, np.floor)
whole_quotient("TruncateDiv", truncating_divide, np.trunc)
family.add("FloorMod", np.mod, divisions, EXACT)
family.add("Mod", np.fmod, divisions, IDENTICAL)
family.add("TruncateMod", np.fmod, divisions, IDENTICAL)
guarded("DivNoNan", lambda x, y: np.where(y == 0, 0, divide(x, y)), divisions)
guarded("Xdivy", lambda x, y: np.where(x == 0, 0, divide(x, y)), divisions)

# Powers, logarithms and angles.


def powers(draw: Draw) -> Sample:
    """Two tensors of rank 0 to 5 that broadcast together. An integer exponent is not negative."""
    if numbers.is_integer(draw.dtype):
        return broadcast(y=between(0, 70))(draw)
    return broadcast(x=WIDE.mostly(0.2, 3.1))(draw)


def terms_of_power(x: Array, y: Array) -> Array:
    """A complex power is exp(y log x), which turns the exponent's error into a relative one."""
    return np.asarray(x**y * np.abs(y * np.log(x)) if np.iscomplexobj(x) else 0)


@family.spec(
    "Pow",
    samples=powers,
    compare=Ulps(8, scale=terms_of_power),
    unspecified=f"{OVERFLOW} Complex powers of zero, of infinities and of NaN, and those whose "
    "exponent y log x is so large that it loses the phase or nearly overflows float64.",
)
@masking_overflow
def power(x: Array, y: Array) -> Array:
    if not np.iscomplexobj(x):
        return np.asarray(np.power(x, y))
    exponent = y * np.log(x)
    return masked(np.exp(exponent), ~(np.abs(exponent) < 1e5) | (exponent.real > 700))


guarded("Xlogy", lambda x, y: np.where(x == 0, 0, x * np.log(y)), broadcast(y=WIDE.mostly(0.2, 3)))
guarded(
    "Xlog1py", lambda x, y: np.where(x == 0, 0, x * log1p(y)), broadcast(y=WIDE.mostly(-0.8, 3))
)
family.add("Atan2", np.arctan2, broadcast(AWAY_FROM_ZERO), Ulps(4, signed_zeros=True))

# Bits and logic.

family.add("BitwiseAnd", np.bitwise_and, broadcast(), EXACT)
family.add("BitwiseOr", np.bitwise_or, broadcast(), EXACT)
family.add("BitwiseXor", np.bitwise_xor, broadcast(), EXACT)
family.add("LogicalAnd", np.logical_and, broadcast(), EXACT)
family.add("LogicalOr", np.logical_or, broadcast(), EXACT)


def shifts(draw: Draw) -> Sample:
    """Two tensors of rank 0 to 5 that broadcast together, with shifts up to the dtype's width."""
    sample = broadcast()(draw)
    sample["y"] = draw.indices("y", sample["y"].shape, np.iinfo(draw.dtype).bits + 1)
    return sample


def shift(op: str, function: np.ufunc) -> None:
    unspecified = "Shifts by a negative count, or by the dtype's width or more."

    @family.spec(op, samples=shifts, compare=EXACT, unspecified=unspecified)
    def reference(x: Array, y: Array) -> Array:
        return masked(function(x, y), (y < 0) | (y >= np.iinfo(x.dtype).bits))


shift("LeftShift", np.left_shift)
shift("RightShift", np.right_shift)

# Comparisons.

family.add("Greater", np.greater, broadcast(TIES), EXACT)
family.add("GreaterEqual", np.greater_equal, broadcast(TIES), EXACT)
family.add("Less", np.less, broadcast(TIES), EXACT)
family.add("LessEqual", np.less_equal, broadcast(TIES), EXACT)


def equalities(draw: Draw) -> Sample:
    """Two tensors with many equal values. Their shapes may clash if that is no error."""
    is_error = not draw.boolean()
    if not is_error and draw.boolean(0.2):
        size = draw.size(2)
        sample = {"x": draw.array("x", [size], TIES), "y": draw.array("y", [size + 1], TIES)}
    else:
        sample = broadcast(TIES)(draw)
    return {**sample, "incompatible_shape_error": is_error}


@family.spec("Equal", samples=equalities, compare=EXACT)
def equal(x: Array, y: Array, *, incompatible_shape_error: bool) -> Array:
    try:
        return np.asarray(np.equal(x, y))
    except ValueError:
        if incompatible_shape_error:
            raise
        return np.array(False)


@family.spec("NotEqual", samples=equalities, compare=EXACT)
def not_equal(x: Array, y: Array, *, incompatible_shape_error: bool) -> Array:
    return np.asarray(~equal(x, y, incompatible_shape_error=incompatible_shape_error))


def near_pairs(draw: Draw) -> Sample:
    """Two tensors of one shape, many of whose elements differ by about the tolerance."""
    sample, tolerance = same_shape()(draw), draw.choice([1e-5, 0.5, 0.0, 1e-3, 100.0])
    x, y = sample["x"], sample["y"]
    near = x + tolerance * draw.rng.choice([0, 0.5, -0.9, 1, -1.1, 2], x.shape)
    return {"x": x, "y": np.where(draw.rng.random(x.shape) < 0.7, near, y), "tolerance": tolerance}


@family.spec(
    "ApproximateEqual",
    samples=near_pairs,
    compare=EXACT,
    unspecified="Differences that equal the tolerance only once they are rounded.",
)
def approximate_equal(x: Array, y: Array, *, tolerance: float, T: str) -> Array:
    distance = np.abs(np.subtract(*np.stack([x, y])))
    rounds_to_it = (distance != tolerance) & (distance.astype(T) == tolerance)
    return masked(distance < tolerance, rounds_to_it)


# Choices.

family.add("Maximum", np.maximum, broadcast(), EXACT)
family.add("Minimum", np.minimum, broadcast(), EXACT)
family.add("SelectV2", lambda condition, t, e: np.where(condition, t, e), broadcast(), IDENTICAL)


def selections(draw: Draw) -> Sample:
    """Two tensors of one shape, and a condition for each element, each row or the whole."""
    shape = draw.shape()
    condition = draw.array("condition", draw.choice([shape, shape[:1], shape, []]))
    t, e = (draw.array(name, shape, WIDE) for name in ("t", "e"))
    return {"condition": condition, "t": t, "e": e}


@family.spec("Select", samples=selections, compare=IDENTICAL)
def select(condition: Array, t: Array, e: Array) -> Array:
    if t.shape != e.shape or condition.shape not in (t.shape, t.shape[:1], ()):
        raise ValueError("the shapes do not fit")
    return np.where(condition.reshape(condition.shape + (1,) * (t.ndim - condition.ndim)), t, e)


def clippings(draw: Draw) -> Sample:
    """A tensor, and ordered bounds that each are a scalar or have its shape."""
    draw.elementwise()
    shape = draw.shape()
    low = without_nan(draw.array("clip_value_min", draw.choice([[], shape]), WIDE.mostly(-2, 0)))
    high = without_nan(draw.array("clip_value_max", draw.choice([[], shape]), WIDE.mostly(0.5, 2)))
    if low.ndim:
        low = _part_by_part(np.minimum, low, high)
    else:
        high = _part_by_part(np.maximum, low, high)
    return {"t": draw.array("t", shape, WIDE), "clip_value_min": low, "clip_value_max": high}


@family.spec(
    "ClipByValue",
    samples=clippings,
    compare=EXACT,
    unspecified="Bounds that are NaN or in the wrong order, which are not drawn.",
)
def clip_by_value(t: Array, clip_value_min: Array, clip_value_max: Array) -> Array:
    if {clip_value_min.shape, clip_value_max.shape} - {(), t.shape}:
        raise ValueError("a bound must be a scalar or have the shape of t")
    return _part_by_part(np.maximum, _part_by_part(np.minimum, t, clip_value_max), clip_value_min)


def _part_by_part(function: np.ufunc, x: Array, y: Array) -> Array:
    """Complex numbers have no order, so their real and imaginary parts are taken separately."""
    if np.iscomplexobj(x):
        return complex_of(function(x.real, y.real), function(x.imag, y.imag))
    return np.asarray(function(x, y))
