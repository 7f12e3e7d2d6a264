"""Finds the elements of a result that are further from the expected ones than is allowed."""

from typing import NamedTuple

import numpy as np

from opdock.contracts.judging import Array
from opdock.testing import numbers


class Mismatch(NamedTuple):
    """One wrong element."""

    name: str
    position: tuple[int, ...]
    got: object
    expected: object
    allowed: float

    @property
    def error(self) -> str:
        pair = np.array([self.got, self.expected])
        if pair.dtype.kind not in "iufc":
            return "unequal"
        with np.errstate(all="ignore"):
            return f"{np.abs(pair.tolist()[0] - pair.tolist()[1]):.3g}"

    def __str__(self) -> str:
        where = f" at {list(self.position)}" if self.position else ""
        return (
            f"{self.name}{where} is {show(self.got)}, expected {show(self.expected)}: "
            f"error {self.error}, tolerance {self.allowed:.3g}"
        )


def show(value: object) -> str:
    return f"{value:.9g}" if isinstance(value, float | complex | np.inexact) else str(value)


def excess(
    got: Array, expected: Array, allowed: Array | float, signed_zeros: bool = False
) -> Array:
    """Each element's error divided by the allowed one where it is wrong, and 0 where it is right.

    Masked elements are right. So are a result that overflows the dtype as infinity, and one that
    is flushed to zero where it would be subnormal.
    """
    is_defined = ~np.ma.getmaskarray(expected)
    wanted = np.asarray(np.ma.getdata(expected))
    with np.errstate(all="ignore"):
        if not numbers.is_inexact(got.dtype):
            return np.where(is_defined & (got != wanted.astype(got.dtype)), np.inf, 0.0)
        actual = numbers.widen(got)
        rounded = numbers.widen(wanted.astype(got.dtype))
        is_right = _same(actual.real, rounded.real, signed_zeros)
        if actual.dtype.kind == "c":
            is_right &= _same(actual.imag, rounded.imag, signed_zeros)
        is_right |= ~is_defined
        if is_right.all():
            return np.zeros(got.shape)
        wanted = wanted.astype(actual.dtype)
        allowed = np.where(np.isfinite(allowed), allowed, 0)
        is_right |= _near(actual, wanted, rounded, allowed, got.dtype)
        # The signs of a complex zero depend on the formula.
        if signed_zeros and actual.dtype.kind != "c":
            has_other_sign = np.signbit(actual.real) != np.signbit(wanted.real)
            is_right &= ~(is_defined & (actual == 0) & (wanted == 0) & has_other_sign)
        ratio = np.abs(actual - wanted) / allowed
        return np.where(is_right, 0, np.where(ratio > 1, ratio, np.inf))


def mismatch_at(
    name: str, flat: int, got: Array, expected: Array, allowed: Array | float
) -> Mismatch:
    """The mismatch at this index of the flattened result."""
    position = tuple(int(i) for i in np.unravel_index(flat, got.shape))
    actual, wanted = (np.ravel(np.ma.getdata(a))[flat : flat + 1] for a in (got, expected))
    if not numbers.is_inexact(got.dtype):
        with np.errstate(all="ignore"):
            return Mismatch(name, position, actual.item(), wanted.astype(got.dtype).item(), 0.0)
    limit = float(np.broadcast_to(allowed, got.shape)[position])
    return Mismatch(
        name, position, numbers.widen(actual).item(), numbers.widen(wanted).item(), limit
    )


def assert_close(name: str, got: Array, expected: Array, allowed: Array | float = 0.0) -> None:
    """Raise `AssertionError`, naming the worst element, unless all errors are at most `allowed`.

    It is for comparison functions and plugins' own checks. NaN equals NaN.
    """
    got, expected = np.asarray(got), np.asanyarray(expected)
    if got.shape != expected.shape:
        raise AssertionError(f"{name} has shape {got.shape}, expected {expected.shape}")
    errors = excess(got, expected, allowed)
    if errors.any():
        raise AssertionError(str(mismatch_at(name, int(np.argmax(errors)), got, expected, allowed)))


def _same(actual: Array, rounded: Array, signed_zeros: bool) -> Array:
    is_equal = actual == rounded
    if signed_zeros:
        is_equal &= np.signbit(actual) == np.signbit(rounded)
    return np.asarray(is_equal | (np.isnan(actual) & np.isnan(rounded)))


def _near(actual: Array, wanted: Array, rounded: Array, allowed: Array, dtype: object) -> Array:
    _, smallest_normal, largest = numbers.float_format(numbers.name_of(dtype))
    if actual.dtype.kind == "c":
        # The real products that make up a complex one may be subnormal, and so flushed.
        allowed = np.where(allowed > 0, allowed + 4 * smallest_normal, 0)
    is_near = np.abs(actual - wanted) <= allowed
    flushes = np.ones(actual.shape, bool)
    for part in (np.real, np.imag) if actual.dtype.kind == "c" else (np.real,):
        got, want = part(actual), part(wanted)
        are_subnormal = (np.abs(want) <= smallest_normal) & (np.abs(got) <= smallest_normal)
        is_close = (np.abs(got - want) <= allowed) | (got == part(rounded))
        flushes &= is_close | (are_subnormal & (want != 0))
    overflows = np.isinf(actual) & (np.abs(wanted) + allowed > largest)
    if actual.dtype.kind == "c":
        # Libraries disagree on which part of a complex result is infinite and which is NaN.
        is_lost = ~np.isfinite(actual) & ~np.isfinite(rounded)
        is_computed = (allowed > 0) | ~np.isfinite(wanted)
        return np.asarray(is_near | flushes | ((is_lost | overflows) & is_computed))
    overflows &= np.sign(actual) == np.sign(wanted)
    return np.asarray(is_near | flushes | (overflows & (allowed > 0)))
