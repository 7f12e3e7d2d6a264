"""The defects of TensorFlow's CPU kernels. Each module lists its own in `DEFECTS`."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from opdock import Example, ExpectedFailure, Symptom
from opdock.extend.testing import numbers

T = TypeVar("T")
Values = Mapping[str, Any]
"""A call's attributes, or its inputs."""

VALUES = "values* shapes.empty modes.*"
"""The checks that compare outputs with the reference's."""
GRADIENTS = "gradients.* modes.*"
"""The checks that run a backward pass."""
BACKWARD = f"{GRADIENTS} state.overlap values.shared"
"""As `GRADIENTS`, for a backward pass that raises or is not repeatable."""
EVERY_CHECK = "*"
ANY_NUMBER = "value nan infinity finite"
"""The kinds of failure that a wrong element can be."""
LOW_PRECISION = "float16 bfloat16"
SHORT_SUM = 24
"""Up to this many terms, even a sum in 16 bits must be right."""
NEARS_FLOAT16_OVERFLOW = 6e4
"""A sum of this size may round to infinity."""
EVERY_BACKEND = "*"
"""For a defect of a shape function or of a gradient function, which no vendor's kernel can fix."""


def defect(
    ops: str, reason: str, *, checks: str, dtypes: str = "*", backend: str = "cpu", **facts: Any
) -> ExpectedFailure:
    """A defect of TensorFlow's own kernels. `facts` are the fields of `ExpectedFailure`."""
    return ExpectedFailure(ops, "native", checks, reason, backend=backend, dtype=dtypes, **facts)


def examples(ops: str, arguments: Values, dtypes: str = "float32", **rest: Any) -> list[Example]:
    """One call as an example for each of these ops in each dtype. No ops means the record's."""
    return [
        Example(arguments, op=op, dtype=dtype, **rest)
        for op in ops.split() or [""]
        for dtype in dtypes.split()
    ]


def only(is_the_known_result: Callable[[Symptom], object]) -> Callable[[Symptom], float]:
    """The `max_error` of a defect whose wrong result is known, however far off that is."""
    return lambda symptom: math.inf if is_the_known_result(symptom) else 0.0


def off_by_at_most(bound: Callable[[Values, Values], float]) -> Callable[[Symptom], float]:
    """The `max_error` of a defect whose absolute error is bounded by the attributes and inputs."""
    return only(lambda seen: abs(seen.got - seen.expected) <= bound(seen.attrs, seen.inputs))


def once_for_each_call(fact: Callable[[Values, Values], T]) -> Callable[[Values, Values], T]:
    """The kit asks again for each of a call's many wrong elements."""
    latest: tuple[Values, Values, T] | None = None

    def remembered(attrs: Values, inputs: Values) -> T:
        nonlocal latest
        if latest is None or latest[1] is not inputs or latest[0] != attrs:
            latest = attrs, inputs, fact(attrs, inputs)
        return latest[2]

    return remembered


def stalled_sum(
    terms: Callable[[Values, Values], int], dtype: str = ""
) -> Callable[[Symptom], float]:
    """The `max_error` of a sum that is rounded to the dtype after each term.

    `terms` counts those of the longest sum, from the attributes and inputs. Each may cost one
    rounding. A sum that has stopped growing keeps what it has, so the error stays below 1.
    `dtype` is that of the sum, if it is not the op's main one.
    """
    terms = once_for_each_call(terms)

    def max_error(symptom: Symptom) -> float:
        attrs = symptom.attrs
        main = (attrs[name] for name in ("T", "Tparams", "Tvalues", "dtype") if name in attrs)
        summed_in = dtype or next(main)
        drift = terms(attrs, symptom.inputs) * numbers.epsilon(summed_in) / 2
        return max(drift / (1 + drift), 2 * symptom.tolerance)

    return max_error


def long_sums(terms: Callable[[Values, Values], int]) -> dict[str, Any]:
    """The facts of a defect that shows where `terms` counts more than a short sum has."""
    terms = once_for_each_call(terms)
    return {
        "failure": "value",
        "when": lambda attrs, inputs: terms(attrs, inputs) > SHORT_SUM,
        "max_error": stalled_sum(terms),
    }
