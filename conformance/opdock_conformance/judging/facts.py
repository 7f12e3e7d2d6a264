"""What one wrong case says of its fault: how severe it is, and which inputs it needs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opdock import Array, Symptom
from opdock.extend.testing import numbers
from opdock_conformance import faults
from opdock_conformance.results import Identity, Needs, Severity
from opdock_conformance.sampling.cases import Case

ORDINARY_FLOATS, ORDINARY_INTEGERS = (1e-3, 16.0), 100
"""Where a check asks for hard values, those outside of these magnitudes are extreme."""
LARGE_BY_CHANCE = 1e4
"""No check draws a larger float unless it asks for hard values."""
LARGEST_SIZE = 2**26
"""A larger integer is no size or index of a case, and is there to reach a limit."""
_RANDOM_BITS = ("seed", "key", "counter")
"""Inputs for which any integer is ordinary."""
_HARD_VALUES = ("tiny", "large", "extreme", "special", "sweep")


class Facts(NamedTuple):
    """These are fields of a result."""

    severity: Severity
    needs: Needs
    relative_error: float | None
    absolute_error: float | None


def facts_of(task: Identity, symptom: Symptom, of_inputs: Needs) -> Facts:
    """The symptom's inputs are those of the wrong element alone, if the op is elementwise."""
    arrays = _arrays(symptom.inputs)
    relative, absolute = _errors(symptom)
    needs = "special" if absolute == 0 else of_inputs
    epsilon = _epsilon(task)
    is_float = isinstance(symptom.got, float | complex) and relative is not None
    error = (relative or 0.0) if is_float else math.inf
    severity = faults.severity_of(symptom.kind, error, symptom.tolerance, epsilon)
    if is_float and needs == "ordinary" and _is_rounding_of(arrays, absolute, epsilon):
        severity = "inexact"
    return Facts(severity, needs, relative, absolute)


def barely_overflows(task: Identity, symptom: Symptom) -> bool:
    """Whether a small error is enough to turn the right value into this infinity."""
    if symptom.kind != "infinity" or not numbers.is_inexact(task.dtype):
        return False
    return bool(np.inf > np.abs(symptom.expected) > numbers.float_format(task.dtype).largest / 4)


def without_special_values(case: Case) -> Case:
    """With a number that nearly every domain holds in place of each NaN and infinity."""

    def replaced(array: Array) -> Array:
        if not numbers.is_inexact(array.dtype):
            return array
        wide = numbers.widen(array)
        plain = np.linspace(0.55, 0.95, array.size).reshape(array.shape)
        return np.where(np.isfinite(wide), wide, plain).astype(array.dtype)

    return case.mapped(replaced)


def _epsilon(task: Identity) -> float:
    return faults.epsilon_of([task.dtype, *task.types.values()])


def _arrays(inputs: Mapping[str, Any]) -> list[Array]:
    values = [value for name, value in inputs.items() if name not in _RANDOM_BITS]
    return [np.asarray(a) for v in values for a in (v if isinstance(v, list) else [v])]


def _errors(symptom: Symptom) -> tuple[float | None, float | None]:
    """The relative and the absolute error, where they are finite."""
    got, expected = symptom.got, symptom.expected
    if symptom.kind != "value" or type(got) is bool or not isinstance(got, int | float | complex):
        return None, None
    if got == expected:  # Two zeros differ in their sign.
        return 0.0, 0.0
    with np.errstate(all="ignore"):
        distance = float(np.abs(got - expected))
    return _rounded(symptom.error), _rounded(distance)


def _rounded(error: float) -> float | None:
    rounded = float(f"{error:.3g}")
    return rounded if math.isfinite(rounded) else None


def _is_rounding_of(arrays: Sequence[Array], error: float | None, epsilon: float) -> bool:
    """Near a zero of a function, such as the cosine's, the last digit of the input is all of it."""
    if error is None or len(arrays) != 1 or arrays[0].size != 1:
        return False
    if not numbers.is_inexact(arrays[0].dtype):
        return False
    return error <= 2 * epsilon * min(1.0, float(np.abs(numbers.widen(arrays[0])).item()))


def needs_of(task: Identity, case: Case | None, inputs: Mapping[str, Any]) -> Needs:
    """The kind of these inputs, which are the case's own or those of its wrong element."""
    arrays = _arrays(inputs)
    if task.family == "inputs" or (case and case.mistake):
        return "mistaken"
    if case is None:
        return "ordinary"
    empty = [array for array in arrays if array.size == 0]
    if task.check.endswith(".empty") and (empty or 0 in case.request.sizes.values()):
        return "empty"
    # An empty list of axes or sizes is an ordinary thing.
    if any(array.ndim > 1 or not numbers.is_integer(array.dtype) for array in empty):
        return "empty"

    sizes = [np.abs(numbers.widen(a)) for a in arrays if numbers.is_inexact(a.dtype) and a.size]
    is_special = task.check == "values.special"
    if any(not np.isfinite(a).all() or (is_special and a.size == 1 and a == 0) for a in sizes):
        return "special"
    if case.request.values == "rows":
        return "extreme"
    integers = [np.abs(a.astype(float)) for a in arrays if numbers.is_integer(a.dtype)]
    if case.request.values not in _HARD_VALUES and task.check != "values.edges":
        is_far = any((a > LARGE_BY_CHANCE).any() for a in sizes)
        is_far |= any((a > LARGEST_SIZE).any() for a in integers)
        return "extreme" if is_far else "ordinary"
    low, high = ORDINARY_FLOATS
    is_far = any(((a > high) | ((a > 0) & (a < low))).any() for a in sizes)
    is_far |= any((a > ORDINARY_INTEGERS).any() for a in integers)
    return "extreme" if is_far else "ordinary"
