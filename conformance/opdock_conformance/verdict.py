"""Judges a kernel's results in one case, with the comparison that the op's spec chose."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from opdock import Array, Tolerance
from opdock.extend.testing import Expectation, numbers, show
from opdock.testing import EXACT, Comparison, Random
from opdock_conformance.compare import (
    Failure,
    KitError,
    Observation,
    allowance,
    arg_name,
    check_shape,
    compare_within,
    result_of,
)
from opdock_conformance.oracle import Oracle

_SHORT_AXIS = 64
"""Past this length, the default tolerance grows as the rounding error of a sum does."""


def check_results(oracle: Oracle, got: Observation) -> None:
    """Raise `Failure` unless the outputs and the variables are right."""
    failures = _failures(oracle, got)
    try:
        if first := next(failures, None):
            first.others = itertools.chain(first.others, _flattened(failures))
            raise first
    except Failure as failure:
        failure.case = failure.case or oracle.case
        raise


def _flattened(failures: Iterator[Failure]) -> Iterator[Failure]:
    for failure in failures:
        yield failure
        yield from failure.others


def _failures(oracle: Oracle, got: Observation) -> Iterator[Failure]:
    chosen = oracle.subject.spec.compare
    for label, expected in oracle.expected.items():
        check_shape(label, result_of(got, label), expected)
    if isinstance(chosen, Random) or callable(chosen):
        _check_with_function(oracle, got, chosen.check if isinstance(chosen, Random) else chosen)
        return
    for label in oracle.expected:
        comparison = chosen.get(arg_name(label), EXACT) if isinstance(chosen, Mapping) else chosen
        try:
            oracle.subject.slack_elements += _compare(oracle, label, got[label], comparison)
        except Failure as failure:
            yield _with_inputs(oracle, failure) if oracle.case.is_elementwise else failure


def _compare(oracle: Oracle, label: str, got: Array, comparison: Comparison | None) -> int:
    """Compare one result, and give the number of elements that passed only through slack."""
    expected, dtype = oracle.expected[label], numbers.name_of(got.dtype)
    if not numbers.is_inexact(dtype):
        return compare_within(label, got, expected, 0.0)
    slack = functools.partial(oracle.slack, label)
    if comparison is None:
        allowed = allowance(expected, _default_tolerance(oracle, label, dtype))
        return compare_within(label, got, _lenient(oracle, got, expected), allowed, slack=slack)
    if declared := oracle.subject.declared_tolerance(dtype):
        return compare_within(label, got, expected, allowance(expected, declared))
    expectation = Expectation(
        numbers.widen(np.asarray(np.ma.filled(expected, 0))),
        dtype,
        oracle.arguments(),
        lambda arguments: oracle.results_of(arguments)[label],
    )
    with np.errstate(all="ignore"):
        allowed = np.asarray(comparison.allowed_error(expectation))
    return compare_within(
        label,
        got,
        expected,
        allowed,
        # A wrong sign of zero is a fault in special values, and should be reported as one.
        signed_zeros=comparison.signed_zeros and oracle.case.recipe.flavor == "special",
        slack=slack if comparison.slack else None,
    )


def _default_tolerance(oracle: Oracle, label: str, dtype: str) -> Tolerance:
    """The tolerance of an op that chose no comparison."""
    if declared := oracle.subject.declared_tolerance(dtype):
        return declared
    rtol, atol = oracle.subject.tolerance(dtype)
    if oracle.case.recipe.flavor == "tiny":  # The absolute tolerance would hide any result.
        atol *= min(1.0, numbers.root_mean_square(np.ma.filled(oracle.expected[label], 0)))
    longest = max((size for array in oracle.inputs.values() for size in array.shape), default=1)
    growth = 1 if numbers.is_low_precision(dtype) else max(1, math.sqrt(longest / _SHORT_AXIS))
    return Tolerance(growth * rtol, growth * atol)


def _lenient(oracle: Oracle, got: Array, expected: Array) -> Array:
    """The expected array, masked where a special input leaves the answer to the formula.

    Of two right ways to write a formula, one may multiply a NaN or an infinity by a zero, as a
    mask does, where the other leaves the term out. With an infinite input, they may also give
    infinity and NaN, or NaN and a limit.
    """
    flavor = oracle.case.recipe.flavor
    if flavor not in ("nan", "inf", "special"):
        return expected
    data, is_nan = np.ma.getdata(expected), np.isnan(numbers.widen(got))
    is_open = is_nan & (flavor != "special")
    if any(np.isinf(a).any() for a in oracle.inputs.values() if numbers.is_inexact(a.dtype)):
        is_open |= np.isnan(data) | (np.isinf(data) & is_nan)
    return np.ma.masked_array(data, np.ma.getmaskarray(expected) | is_open)


def _check_with_function(oracle: Oracle, got: Observation, compare: Callable[..., None]) -> None:
    try:
        with np.errstate(all="ignore"):
            outputs = _structured(oracle, got), _structured(oracle, oracle.expected)
            oracle.arguments().pass_to(compare, *outputs)
    except AssertionError as error:
        raise Failure(str(error) or "the op's comparison function refused the result") from None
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


def _with_inputs(oracle: Oracle, failure: Failure) -> Failure:
    """The failure of an elementwise op, with the values that the inputs have at its position."""
    if failure.worst is None or failure.shape is None:
        return failure
    try:
        element = oracle.case.element(failure.shape, tuple(failure.worst.index))
    except ValueError:  # The output has another shape than its inputs, as a scalar loss has.
        return Failure(str(failure), failure.worst)
    values = ", ".join(
        f"{label} is {show(numbers.widen(array).item())}"
        for name, arg in oracle.subject.schema.input_args.items()
        for label, array in arg.labelled(element.inputs[name])
    )
    named = Failure(f"{failure}; {values}", failure.worst, failure.shape)
    named.case = element
    named.others = (_with_inputs(oracle, other) for other in failure.others)
    return named
