"""Defects of special functions. A condition gets only the inputs of the wrong element."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy

from opdock import Example, Symptom
from opdock.extend.testing import numbers
from opdock_standard.defects import (
    ANY_NUMBER,
    BACKWARD,
    EVERY_BACKEND,
    VALUES,
    Values,
    defect,
    examples,
    only,
)
from opdock_standard.ops.special import (
    MAX_TERMS,
    logarithms_of_beta,
    logarithms_of_gamma,
    roundings,
)

_defect = functools.partial(defect, checks=VALUES)


def _numbers(inputs: Values) -> list[Any]:
    return [np.float64(array.item()) for array in inputs.values()]


def where(holds: Callable[..., Any]) -> Callable[[Values, Values], bool]:
    """The condition that the dtype's format and the inputs, in their order, pass the test."""
    return lambda attrs, inputs: bool(holds(numbers.float_format(attrs["T"]), *_numbers(inputs)))


def _roundings(attrs: Values, inputs: Values) -> float:
    logarithms = logarithms_of_beta if "b" in inputs else logarithms_of_gamma
    return float(roundings(logarithms(*_numbers(inputs)), attrs["T"], math.inf))


def _error_of_the_exponent(symptom: Symptom) -> float:
    exponent = 8 * numbers.epsilon(symptom.attrs["T"]) * _roundings(symptom.attrs, symptom.inputs)
    return float(np.expm1(exponent))


def _error_of_the_other_share(symptom: Symptom) -> float:
    return float(np.divide(_error_of_the_exponent(symptom), abs(symptom.expected)))


def _has_tiny_factor(limits: numbers.FloatFormat, a: Any, x: Any) -> Any:
    power, decay, gamma = logarithms_of_gamma(a, x)
    return power - decay - gamma - np.log(max(a, 1)) < np.log(2 * limits.smallest_normal)


def _power_and_shift(inputs: Values) -> tuple[Any, Any]:
    """The arguments of the zeta function, of which Polygamma is a multiple."""
    first, shift = _numbers(inputs)
    return first + ("a" in inputs), shift


def _room_below_the_terms(attrs: Values, inputs: Values) -> float:
    """How often the tenth term can be divided by its base, as the corrections for the rest are."""
    power, shift = _power_and_shift(inputs)
    smallest = numbers.float_format(attrs["T"]).smallest_normal
    return float(-np.log(smallest) / np.log(abs(shift) + 9) - power)


def _flushed_terms(symptom: Symptom) -> float:
    power, shift = _power_and_shift(symptom.inputs)
    base, room = abs(shift) + 9, _room_below_the_terms(symptom.attrs, symptom.inputs)
    # Each correction is the one before it times about (power / 2 pi) / base.
    lost = numbers.float_format(symptom.attrs["T"]).smallest_normal * base * power / (power - 1)
    lost *= 2 * (2 + power / 6) ** max(room, 0)
    factor = scipy.special.gamma(power) if "a" in symptom.inputs else 1
    return float(symptom.tolerance + min(1, lost * factor / abs(symptom.expected)))


def _dropped_tail(symptom: Symptom) -> float:
    power, _ = _power_and_shift(symptom.inputs)
    return float(symptom.tolerance + 10 * numbers.epsilon(symptom.attrs["T"]) / (power - 1))


DEFECTS = [
    _defect(
        "BesselI0 BesselI1",
        "It multiplies by exp(|x|), which overflows before the result does.",
        when=where(lambda limits, x: 0 < abs(x) - np.log(limits.largest) < 5),
        failure="infinity",
        examples=[Example({"x": 90}), Example({"x": 711}, dtype="float64")],
    ),
    _defect(
        "BesselI0 BesselI1",
        "It gives NaN for an infinity, where the function is infinite.",
        when=where(lambda _, x: np.isinf(x)),
        failure="nan",
        examples=examples("", {"x": math.inf}, "float16 float32 float64"),
    ),
    _defect(
        "Igamma Betainc",
        "At an end of x's range, it loses a NaN in another input.",
        when=where(lambda _, *all: np.isnan(all[:-1]).any() and all[-1] in (0, 1)),
        failure="finite",
        examples=[
            Example({"a": math.nan, "x": 0}, op="Igamma"),
            Example({"a": math.nan, "b": 1, "x": 0}, op="Betainc"),
        ],
    ),
    _defect(
        "Igamma Igammac",
        "It flushes a factor that is subnormal, though the result is not.",
        when=where(_has_tiny_factor),
        failure="value",
        max_error=only(lambda symptom: symptom.got in (0, 1)),
        examples=[Example({"a": 2.0**-126, "x": 0.5}, op="Igamma")],
    ),
    _defect(
        "Igammac",
        "For x below 1 it subtracts Igamma from 1, which loses the digits of a small result.",
        when=where(lambda _, a, x: a < 1 and x < 1),
        failure="value",
        max_error=_error_of_the_other_share,
        examples=examples("", {"a": 1e-20, "x": 0.5}, "float32 float64"),
    ),
    _defect(
        "Betainc",
        "It subtracts the other share from 1, which loses the digits of a small result, and "
        "adds two shares, which can pass 1.",
        when=where(lambda _, a, b, x: min(a, b) <= 1),
        failure="value",
        max_error=_error_of_the_other_share,
        examples=examples("", {"a": 2, "b": 1e-8, "x": 1 - 1e-9}, "float64"),
    ),
    _defect(
        "Igamma Igammac Betainc",
        "For large parameters it subtracts huge logarithms, and loses some or all digits.",
        when=lambda attrs, inputs: _roundings(attrs, inputs) > MAX_TERMS,
        failure="value nan infinity",
        max_error=_error_of_the_other_share,
        examples=[
            *examples("Igamma Igammac", {"a": 1e8, "x": 1e8}),
            *examples("Betainc", {"a": 1e8, "b": 1e8, "x": 0.5}),
        ],
    ),
    defect(
        "Betainc",
        "Its gradient takes the result's shape from a and x, and raises if only b is no scalar.",
        checks=f"{BACKWARD} placement.*",
        backend=EVERY_BACKEND,
        when=lambda _, inputs: inputs["a"].ndim == inputs["x"].ndim == 0 < inputs["b"].ndim,
        failure="error",
        message="reshape",
        examples=[Example({"a": 1, "b": [1, 2], "x": 0.5}, check="gradients.z")],
    ),
    _defect(
        "Zeta Polygamma",
        "It adds ten terms and expands the rest, which holds only where their bases are large and "
        "positive.",
        dtypes="float32",
        when=where(lambda _, first, shift: shift < -2),
        failure=ANY_NUMBER,
        max_error=math.inf,
        examples=[
            Example({"x": 2, "q": -20.5}, op="Zeta"),
            Example({"a": 1, "x": -20.5}, op="Polygamma"),
        ],
    ),
    _defect(
        "Zeta Polygamma",
        "It flushes terms that are subnormal, though their sum is not.",
        when=lambda attrs, inputs: _room_below_the_terms(attrs, inputs) < 12,
        failure="value",
        max_error=_flushed_terms,
        examples=[
            Example({"x": 2, "q": 1e20}, op="Zeta"),
            Example({"a": 1, "x": 1e20}, op="Polygamma"),
        ],
    ),
    _defect(
        "Zeta",
        "After a huge first term it stops at a negligible one, though the rest adds up to more.",
        when=where(lambda _, x, q: x < 2 and 0 < q < 1e-3),
        failure="value",
        max_error=_dropped_tail,
        examples=[Example({"x": 1.001, "q": 1e-8})],
    ),
    _defect(
        "Polygamma",
        "From the order 35 on, its factorial overflows, though the result need not.",
        dtypes="float32",
        when=where(lambda _, a, x: a >= 35),
        failure="infinity nan",
        examples=[Example({"a": 35, "x": 10})],
    ),
]
