"""Holds arrays against what is expected, and says which element is worst."""

from collections.abc import Callable, Mapping

import numpy as np

from opdock import Array, Tolerance
from opdock_conformance.results import Worst

Observation = dict[str, Array]
"""Arrays by label: `h`, or `weights[2]` for a list's element."""

TOLERANCES = {
    "float16": Tolerance(rtol=4e-3, atol=1e-3),
    "bfloat16": Tolerance(rtol=3.2e-2, atol=8e-3),
    "float32": Tolerance(rtol=1e-5, atol=2e-6),
    "float64": Tolerance(rtol=1e-10, atol=1e-11),
    "complex64": Tolerance(rtol=1e-5, atol=2e-6),
    "complex128": Tolerance(rtol=1e-10, atol=1e-11),
}
EXACT = Tolerance(0.0, 0.0)


class Failure(AssertionError):
    """A kernel is wrong in one case."""

    def __init__(self, message: str, worst: Worst | None = None) -> None:
        super().__init__(message)
        self.worst = worst


def is_inexact(dtype: object) -> bool:
    return str(dtype) in TOLERANCES


def epsilon(dtype: object) -> float:
    import ml_dtypes  # Deferred: it takes a second, which every command would pay.

    return float(ml_dtypes.finfo(np.dtype(str(dtype))).eps)  # type: ignore[no-untyped-call]


def widen(array: Array) -> Array:
    """A copy, in float64 or complex128 if it is inexact."""
    if not is_inexact(array.dtype):
        return array.copy()
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def allowance(expected: Array, tolerance: Tolerance, typical: float | None = None) -> Array:
    """An element that is small by cancellation is held to the size of its neighbours."""
    size = np.abs(np.where(np.isfinite(expected), expected, 0))
    if typical is None:
        typical = root_mean_square(size)
    return np.asarray(tolerance.atol + tolerance.rtol * np.maximum(size, typical))


def root_mean_square(array: Array) -> float:
    return float(np.sqrt(np.mean(np.square(np.abs(array))))) if array.size else 0.0


def compare_all(
    got: Observation,
    expected: Mapping[str, Array],
    tolerance_of: Callable[[str], Tolerance],
    slack: Callable[[str], Array] | None = None,
) -> None:
    """`slack` is asked, only where needed, how far rounding the inputs moves each element."""
    for label, wanted in expected.items():
        if label not in got:
            raise Failure(f"{label} is missing; the kernel gave {', '.join(got) or 'nothing'}")
        compare(label, got[label], wanted, tolerance_of(str(got[label].dtype)), slack)


def compare(
    label: str,
    got: Array,
    expected: Array,
    tolerance: Tolerance,
    slack: Callable[[str], Array] | None = None,
) -> None:
    if got.shape != expected.shape:
        raise Failure(f"{label} has shape {got.shape}, expected {expected.shape}")
    defined = ~np.ma.getmaskarray(expected)
    wanted = np.asarray(np.ma.getdata(expected))
    if not is_inexact(got.dtype):
        for index in map(tuple, np.argwhere(defined & (got != wanted.astype(got.dtype)))[:1]):
            raise mismatch(label, index, got[index], wanted[index], 0.0)
        return
    with np.errstate(all="ignore"):
        actual, wanted = widen(got), np.where(defined, widen(wanted), 0)
        # A result too large for the dtype is right as infinity.
        same = (actual == widen(wanted.astype(got.dtype))) | (np.isnan(actual) & np.isnan(wanted))
        error = np.where(same | ~defined, 0, np.abs(actual - wanted))
        error = np.where(np.isnan(error), np.inf, error)
        allowed = allowance(wanted, tolerance)
        if slack and (error > allowed).any():
            allowed = allowed + slack(label)
        excess = np.where(error > allowed, error / np.maximum(allowed, 1e-300), 0)
    if excess.any():
        index = np.unravel_index(np.argmax(excess), excess.shape)
        raise mismatch(label, index, actual[index], wanted[index], float(allowed[index]))


def mismatch(
    label: str, index: tuple[int | np.integer, ...], got: object, expected: object, allowed: float
) -> Failure:
    pair = np.array([got, expected])
    is_number = pair.dtype.kind in "iufc"
    with np.errstate(all="ignore"):
        worst = Worst(
            tensor=label,
            index=[int(i) for i in index],
            got=f"{got:.9g}" if is_number else str(got),
            expected=f"{expected:.9g}" if is_number else str(expected),
            error=f"{abs(pair[0] - pair[1]):.3g}" if is_number else "unequal",
            tolerance=f"{allowed:.3g}",
        )
    return Failure(
        f"{label}{f' at {worst.index}' if index else ''} is {worst.got}, expected "
        f"{worst.expected}: error {worst.error}, tolerance {worst.tolerance}",
        worst,
    )
