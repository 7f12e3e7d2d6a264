"""Compares a kernel's results in one case with the reference's, as the op's spec says."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opdock import Array
from opdock.extend.testing import Expectation, excess, numbers, show
from opdock.testing import EXACT, Close, Comparison, Random
from opdock_conformance import junk
from opdock_conformance.oracle.arrays import Observation, arg_name, check_shape, wrong_elements
from opdock_conformance.oracle.conditioning import (
    allowed_by_conditioning,
    integers_as_numbers,
    magnified_rounding,
    zero_settings,
)
from opdock_conformance.oracle.failures import Failure, KitError, raise_first
from opdock_conformance.oracle.reference import Oracle
from opdock_conformance.oracle.ulps import is_lenient, working_epsilon, worst_ulps

MAX_SLACK = 8.0
"""Slack adds at most this many times the allowed error, and in 16 bits at most once."""

_WITH_EXACT_ZEROS = ("zeros", "ties", "extreme")


@junk.paused()
def check_results(oracle: Oracle, got: Observation) -> None:
    """Raise `Failure` unless the outputs and the variables are right."""
    chosen = oracle.subject.spec.compare
    labels = list(oracle.expected)
    if oracle.subject.kernel.is_runtime:  # It need not have those that no converted model reads.
        labels[1:] = [label for label in labels[1:] if label in got or "[" in label]
    try:
        for label in labels:
            check_shape(label, got, oracle.expected[label])
        if isinstance(chosen, Random) or callable(chosen):
            _check_with_function(
                oracle, got, chosen.check if isinstance(chosen, Random) else chosen
            )
        else:
            raise_first(f for label in labels for f in _failures(oracle, label, got[label]))
    except Failure as failure:
        failure.case = failure.case or oracle.case
        raise


def _failures(oracle: Oracle, label: str, got: Array) -> Iterator[Failure]:
    expected, dtype = oracle.expected[label], numbers.name_of(got.dtype)
    if numbers.is_inexact(dtype):
        comparison = oracle.subject.comparison(arg_name(label), dtype)
        allowed, errors = _errors(oracle, label, got, comparison)
    else:
        comparison, allowed, errors = EXACT, np.zeros(()), excess(got, expected, 0.0)
        errors = _unless_also_right(oracle, label, got, errors)
    case = oracle.case
    for failure in itertools.chain(
        wrong_elements(label, got, expected, allowed, errors, case.is_elementwise),
        _outside_of_the_range(label, got, comparison),
    ):
        failure.case = case
        yield _at_its_element(oracle, failure, got.shape) if case.is_elementwise else failure


def _expectation(oracle: Oracle, label: str, got: Array) -> Expectation:
    return Expectation(
        numbers.widen(np.asarray(np.ma.filled(oracle.expected[label], 0))),
        numbers.name_of(got.dtype),
        oracle.shared_arguments,
        # A copy, since a reference changes its variables.
        lambda arguments: oracle.results_of(arguments.mapped(np.asarray))[label],
        oracle.case.request.values,
    )


def _unless_also_right(oracle: Oracle, label: str, got: Array, errors: Array) -> Array:
    if not errors.any():
        return errors
    also_right = oracle.subject.comparison(arg_name(label), numbers.name_of(got.dtype)).also_right
    if also_right is None:
        return errors
    with np.errstate(all="ignore"):
        return np.where(also_right(got, _expectation(oracle, label, got)), 0, errors)


def _errors(oracle: Oracle, label: str, got: Array, comparison: Comparison) -> tuple[Array, Array]:
    """The allowed errors, and by how much each wrong element exceeds its own."""
    expected, drawn = oracle.expected[label], oracle.case.request.values
    expectation = _expectation(oracle, label, got)
    with np.errstate(all="ignore"):
        allowed = np.asarray(comparison.allowed_error(expectation))
    if comparison.any_formula:
        allowed = allowed + magnified_rounding(oracle, expectation.dtype)
    # A wrong sign of zero is a fault in special values, and should be reported as one.
    signed_zeros = comparison.signed_zeros and drawn == "special"
    errors = excess(got, expected, allowed, signed_zeros)
    errors = _unless_also_right(oracle, label, got, errors)
    if errors.any() and comparison.any_formula:
        errors = np.where(_left_open(oracle, label, got), 0, errors)
    is_open = np.zeros((), bool)
    if errors.any() and (moved := _rounded_inputs(oracle, label, comparison)):
        epsilon = _rounding_of(moved, oracle, expectation.dtype, comparison)
        extra, overflows = allowed_by_conditioning(oracle, label, expectation.dtype, moved, epsilon)
        is_open, allowed = errors > 0, allowed + extra
        errors = np.where(is_open & ~overflows, excess(got, expected, allowed, signed_zeros), 0)
        is_open &= errors == 0
    if errors.any() and comparison.slack:
        cap = 1.0 if numbers.is_low_precision(got.dtype) else MAX_SLACK
        allowed = allowed + np.minimum(oracle.slack(label), cap * allowed)
        is_wrong = errors > 0
        errors = np.where(is_wrong, excess(got, expected, allowed, signed_zeros), 0)
        oracle.subject.tally.slack_elements += int(np.count_nonzero(is_wrong & (errors == 0)))
    if drawn != "rows" or errors.any():  # Their errors show their conditioning, not the kernel.
        if oracle.case.is_elementwise and not isinstance(comparison, Close):
            is_open = is_open | (is_lenient(allowed, expectation) & (errors == 0))
        ulps = worst_ulps(got, expected, oracle.case.is_elementwise, is_open)
        oracle.subject.tally.note_ulps(ulps)
    return allowed, errors


def _rounded_inputs(oracle: Oracle, label: str, comparison: Comparison) -> Observation:
    """The inputs that are so far from ordinary that their rounding may decide the result."""
    drawn = oracle.case.request.values
    is_far = (drawn == "rows" and type(comparison) is not Comparison) or (
        drawn in ("sweep", "large") and comparison.slack
    )
    always = integers_as_numbers(oracle, label) | zero_settings(oracle) if comparison.slack else {}
    return {**oracle.inexact_inputs, **always} if is_far else always


def _rounding_of(moved: Observation, oracle: Oracle, dtype: str, comparison: Comparison) -> float:
    """A right kernel converts an integer to float32 at least, whatever its results' dtype is."""
    floats = [oracle.inputs[name].dtype for name in moved if name in oracle.inexact_inputs]
    of_integers = working_epsilon(dtype)
    declared = comparison.tolerance if isinstance(comparison, Close) else None
    return max(*map(numbers.epsilon, floats), of_integers, declared.rtol / 16 if declared else 0)


def _outside_of_the_range(label: str, got: Array, comparison: Comparison) -> Iterator[Failure]:
    if comparison.within is None or numbers.is_complex(got.dtype) or not got.size:
        return
    (low, high), wide = comparison.within, numbers.widen(got)
    inside = np.clip(wide, low, high)
    with np.errstate(invalid="ignore"):
        beyond = np.nan_to_num(np.abs(wide - inside))
    for failure in wrong_elements(label, got, inside, 0.0, beyond, is_elementwise=True):
        yield failure.reworded(f"{{}}; the function's range is {low:g} to {high:g}")


def _left_open(oracle: Oracle, label: str, got: Array) -> Array:
    """The elements on which two right ways to write a formula may differ.

    One may guard a division by an exact zero, which is tested only among the special values. With
    an infinite input, one may give NaN where the other gives an infinity or a limit. But -inf is
    how masks are written, so a finite answer to it must be finite.
    """
    expected = numbers.widen(np.asarray(np.ma.getdata(oracle.expected[label])))
    if oracle.case.request.values in _WITH_EXACT_ZEROS:
        return np.asarray(~np.isfinite(expected))
    is_nan = np.isnan(numbers.widen(got))
    is_open = is_nan & oracle.dependents(label, lambda a: ~np.isfinite(a) & (a != -np.inf))
    if any(np.isinf(a).any() for a in oracle.inexact_inputs.values()):
        is_open |= np.isnan(expected) & oracle.dependents(label, np.isinf)
        is_open |= np.isinf(expected) & is_nan
    return np.asarray(is_open)


def _check_with_function(oracle: Oracle, got: Observation, compare: Callable[..., None]) -> None:
    try:
        with np.errstate(all="ignore"), oracle.subject.with_declared_tolerance():
            outputs = _structured(oracle, got), _structured(oracle, oracle.expected)
            oracle.arguments().pass_to(compare, *outputs)
    except AssertionError as error:
        raise Failure.of_assertion(error) from None
    except Exception as error:
        raise KitError(f"the comparison raised {type(error).__name__}: {error}") from error


def _structured(oracle: Oracle, results: Observation) -> Any:
    """The one result, or a named tuple of the outputs. An op with none gives its variable."""
    schema = oracle.subject.schema
    if not schema.output_args:
        return next(iter(results.values()))
    outputs = []
    for name, arg in schema.output_args.items():
        own = [array for label, array in results.items() if arg_name(label) == name]
        outputs.append(own if arg.count else next(iter(own), None))
    return outputs[0] if len(outputs) == 1 else schema.result_type._make(outputs)


def _at_its_element(oracle: Oracle, failure: Failure, shape: tuple[int, ...]) -> Failure:
    """The failure of an elementwise op, with the values that the inputs have at its position."""
    assert failure.worst is not None
    try:
        failure.case = element = oracle.case.element(shape, tuple(failure.worst.index))
    except ValueError:  # The output has another shape than its inputs, as a scalar loss has.
        return failure
    values = ", ".join(
        f"{label} is {show(numbers.widen(array).item())}"
        for name, arg in oracle.subject.schema.input_args.items()
        for label, array in arg.labelled(element.inputs[name])
    )
    return failure.reworded(f"{{}}; {values}")
