"""Finds the elements of a result that are further from the expected ones than is allowed."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from opdock.contracts.judging import Array
from opdock.testing import numbers

Allowance = Callable[[Array, Array], Array | float]
"""From a result and the expected one, the error that a declared tolerance allows."""

_DECLARED: contextvars.ContextVar[Allowance | None] = contextvars.ContextVar(
    "declared", default=None
)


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


class NotClose(AssertionError):
    """What `assert_close` raises, so that the kit learns how wrong the element is."""

    def __init__(self, mismatch: Mismatch, typical: float) -> None:
        super().__init__(str(mismatch))
        self.mismatch, self.typical = mismatch, typical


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
            return np.where(is_defined & (got != _in_dtype_of(got, wanted)), np.inf, 0.0)
        actual = numbers.widen(got)
        if not signed_zeros:
            is_plainly_close = (np.abs(actual - wanted) <= allowed) & np.isfinite(allowed)
            if is_plainly_close.all():
                return np.zeros(got.shape)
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
    actual, wanted = (np.ma.getdata(a).flat[flat : flat + 1] for a in (got, expected))
    if not numbers.is_inexact(got.dtype):
        with np.errstate(all="ignore"):
            return Mismatch(name, position, actual.item(), _in_dtype_of(got, wanted).item(), 0.0)
    limit = float(np.broadcast_to(allowed, got.shape)[position])
    return Mismatch(
        name, position, numbers.widen(actual).item(), numbers.widen(wanted).item(), limit
    )


def assert_close(name: str, got: Array, expected: Array, allowed: Array | float = 0.0) -> None:
    """Raise `AssertionError`, naming the worst element, unless all errors are at most `allowed`.

    It is for comparison functions and plugins' own checks. NaN equals NaN. In a run of the kit, a
    tolerance that the user or the kernel declares counts too, where it allows more.
    """
    got, expected = np.asarray(got), np.asanyarray(expected)
    if got.shape != expected.shape:
        raise AssertionError(f"{name} has shape {got.shape}, expected {expected.shape}")
    if (declared := _DECLARED.get()) and numbers.is_inexact(got.dtype):
        allowed = np.fmax(allowed, declared(got, expected))
    errors = excess(got, expected, allowed)
    if errors.any():
        mismatch = mismatch_at(name, int(np.argmax(errors)), got, expected, allowed)
        raise NotClose(mismatch, typical_size(expected))


@contextlib.contextmanager
def allowing(declared: Allowance) -> Iterator[None]:
    """Make every `assert_close` allow at least this much."""
    token = _DECLARED.set(declared)
    try:
        yield
    finally:
        _DECLARED.reset(token)


def typical_size(array: Array) -> float:
    """The root mean square of an array of numbers, and 0 for any other."""
    if array.dtype.kind in "OSUb":
        return 0.0
    return numbers.root_mean_square(numbers.widen(np.asarray(np.ma.filled(array, 0))))


def _in_dtype_of(got: Array, wanted: Array) -> Array:
    """Strings keep their own length, since that of `got` would cut a longer one down to a match."""
    return wanted.astype(got.dtype.kind if got.dtype.kind in "SU" else got.dtype)


def _same(actual: Array, rounded: Array, signed_zeros: bool) -> Array:
    is_equal = actual == rounded
    if signed_zeros:
        is_equal &= np.signbit(actual) == np.signbit(rounded)
    return np.asarray(is_equal | (np.isnan(actual) & np.isnan(rounded)))


def _near(actual: Array, wanted: Array, rounded: Array, allowed: Array, dtype: object) -> Array:
    """Where a result is within the allowed error, or is what its dtype's range leaves of one."""
    limits = numbers.float_format(numbers.name_of(dtype))
    near = _near_complex if actual.dtype.kind == "c" else _near_real
    return near(actual, wanted, rounded, allowed, limits)


def _near_real(
    actual: Array, wanted: Array, rounded: Array, allowed: Array, limits: numbers.FloatFormat
) -> Array:
    may_overflow = (allowed > 0) & (np.abs(wanted) + allowed > limits.largest)
    overflows = may_overflow & (actual == np.sign(wanted) * np.inf)
    return np.asarray(_close_or_flushed(actual, wanted, rounded, allowed, limits) | overflows)


def _near_complex(
    actual: Array, wanted: Array, rounded: Array, allowed: Array, limits: numbers.FloatFormat
) -> Array:
    # The real products that make up a complex one may be subnormal, and so flushed.
    allowed = np.where(allowed > 0, allowed + 4 * limits.smallest_normal, 0)
    real, imaginary = (
        _close_or_flushed(part(actual), part(wanted), part(rounded), allowed, limits)
        for part in (np.real, np.imag)
    )
    # Libraries disagree on which part of a result is infinite and which is NaN.
    are_both_lost = ~np.isfinite(actual) & ~np.isfinite(rounded)
    overflows = np.isinf(actual) & (np.abs(wanted) + allowed > limits.largest)
    is_computed = (allowed > 0) | ~np.isfinite(wanted)
    return np.asarray((real & imaginary) | ((are_both_lost | overflows) & is_computed))


def _close_or_flushed(
    actual: Array, wanted: Array, rounded: Array, allowed: Array, limits: numbers.FloatFormat
) -> Array:
    is_close = (np.abs(actual - wanted) <= allowed) | (actual == rounded)
    are_subnormal = np.maximum(np.abs(wanted), np.abs(actual)) <= limits.smallest_normal
    return np.asarray(is_close | (are_subnormal & (wanted != 0)))
