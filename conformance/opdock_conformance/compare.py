"""Compares arrays with the expected ones, and says which element is worst."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from opdock import Array, Tolerance
from opdock.extend.testing import Mismatch, excess, mismatch_at, numbers, show
from opdock_conformance.results import Worst
from opdock_conformance.sampling.cases import Case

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

MAX_SLACK = 8.0
"""Slack adds at most this many times the allowed error, and in 16 bits at most once."""
MAX_OTHER_ELEMENTS = 200


class Failure(AssertionError):
    """A kernel is wrong in one case."""

    def __init__(
        self, message: str, worst: Worst | None = None, shape: tuple[int, ...] | None = None
    ) -> None:
        super().__init__(message)
        self.worst = worst
        self.shape = shape
        """Of the output in which `worst` is, if one value is all that is wrong."""
        self.others: Iterable[Failure] = ()
        """What else is wrong in the case, which a narrow expected failure must not hide."""
        self.case: Case | None = None
        """The call whose result is wrong, of the several that a check may make.

        For an elementwise op, it is cut down to the wrong element.
        """

    def prefixed(self, text: str) -> "Failure":
        """The same failure, with words on when it happened."""
        failure = Failure(f"{text}, {self}", self.worst)
        failure.case = self.case
        failure.others = (other.prefixed(text) for other in self.others)
        return failure


class KitError(Failure):
    """The op's reference or samples are at fault, and not the kernel."""


def arg_name(label: str) -> str:
    """The input or output that a label belongs to: `weights` for `weights[2]`."""
    return label.partition("[")[0]


def allowance(expected: Array, tolerance: Tolerance) -> Array:
    """The allowed errors. An element that is small by cancellation gets its neighbours' size."""
    size = np.abs(np.ma.filled(expected, 0))
    typical = numbers.root_mean_square(size)
    with np.errstate(invalid="ignore"):  # No tolerance times an infinity, which must be equal.
        return np.asarray(tolerance.atol + tolerance.rtol * np.fmax(size, typical))


def compare_all(
    got: Observation, expected: Mapping[str, Array], tolerance_of: Callable[[str], Tolerance]
) -> None:
    """Compare each expected array with the tolerance of its dtype."""
    for label, wanted in expected.items():
        array = result_of(got, label)
        compare(label, array, wanted, tolerance_of(numbers.name_of(array.dtype)))


def result_of(got: Observation, label: str) -> Array:
    if label not in got:
        raise Failure(f"{label} is missing; the kernel gave {', '.join(got) or 'nothing'}")
    return got[label]


def compare(label: str, got: Array, expected: Array, tolerance: Tolerance) -> None:
    allowed = allowance(numbers.widen(expected), tolerance) if numbers.is_inexact(got.dtype) else 0
    compare_within(label, got, expected, allowed)


def compare_within(
    label: str,
    got: Array,
    expected: Array,
    allowed: Array | float,
    *,
    signed_zeros: bool = False,
    slack: Callable[[], Array] | None = None,
) -> int:
    """Raise `Failure` for the worst element, or give the number that passed only through slack.

    `slack` is asked, only where it is needed, how far rounding the inputs moves each element.
    """
    check_shape(label, got, expected)
    errors = excess(got, expected, allowed, signed_zeros)
    wrong = int(np.count_nonzero(errors))
    if wrong and slack and numbers.is_inexact(got.dtype):
        cap = 1.0 if numbers.is_low_precision(got.dtype) else MAX_SLACK
        allowed = allowed + np.minimum(slack(), cap * allowed)
        errors = excess(got, expected, allowed, signed_zeros)
    if not errors.any():
        return wrong
    failures = _failures(label, got, expected, allowed, errors)
    worst = next(failures)
    worst.others = itertools.islice(failures, MAX_OTHER_ELEMENTS)
    raise worst


def check_shape(label: str, got: Array, expected: Array) -> None:
    if got.shape != expected.shape:
        raise Failure(f"{label} has shape {got.shape}, expected {expected.shape}")


def failure_of(mismatch: Mismatch, shape: tuple[int, ...] | None = None) -> Failure:
    worst = Worst(
        tensor=mismatch.name,
        index=list(mismatch.position),
        got=show(mismatch.got),
        expected=show(mismatch.expected),
        error=mismatch.error,
        tolerance=f"{mismatch.allowed:.3g}",
    )
    return Failure(str(mismatch), worst, shape)


def _failures(
    label: str, got: Array, expected: Array, allowed: Array | float, errors: Array
) -> Iterator[Failure]:
    """The worst element first, then the other wrong ones in their order."""
    worst = int(np.argmax(errors))
    others = (int(flat) for flat in np.flatnonzero(errors) if flat != worst)
    for flat in itertools.chain([worst], others):
        yield failure_of(mismatch_at(label, flat, got, expected, allowed), got.shape)
