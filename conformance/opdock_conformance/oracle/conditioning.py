"""How far a result moves when its inputs are rounded, where they are far from ordinary.

`Oracle.slack` goes by the slope, and is capped. Here the inputs really move, by a few units in the
last place, so that an element which any right kernel gets wrong is found and left open.
"""

import math
from collections.abc import Mapping

import numpy as np

from opdock import Array
from opdock.extend.testing import numbers
from opdock_conformance.oracle.failures import KitError
from opdock_conformance.oracle.reference import NUDGES, Oracle
from opdock_conformance.oracle.ulps import working_epsilon

ROUNDINGS = 4
MOVE_FACTOR = 2.0
CHAOTIC_SHARE = 0.25
"""An element that moves by this share of its size has no right digit, and must only be finite."""
_TINY_STEP = 1e-6


def allowed_by_conditioning(
    oracle: Oracle, label: str, dtype: str, moved: Mapping[str, Array], epsilon: float
) -> tuple[Array, Array]:
    """The extra error that each element may have, and those whose terms overflow the dtype.

    `moved` has the inputs that are rounded, in float64, and `epsilon` is their relative rounding.
    """
    centre = numbers.widen(np.asarray(np.ma.filled(oracle.expected[label], 0)))
    step, move = ROUNDINGS * epsilon, np.zeros(centre.shape)
    with np.errstate(all="ignore"):
        for trial in range(NUDGES):
            rng = oracle.case.rng(200 + trial)
            nudged = {name: _nudged(rng, array, step) for name, array in moved.items()}
            change = np.abs(np.ma.filled(oracle.evaluate(nudged)[label], 0) - centre)
            move = np.maximum(move, np.nan_to_num(change, nan=np.inf))
        largest = numbers.float_format(dtype).largest
        size = np.abs(centre)
        if not oracle.case.is_elementwise:
            size = np.fmax(size, numbers.root_mean_square(centre))
            if move.ndim:  # A row's shared terms, such as its mean, are rounded too.
                move = np.maximum(move, np.median(move, axis=-1, keepdims=True))
        is_chaotic = move > CHAOTIC_SHARE * size
        extra = np.where(is_chaotic, largest / 4, MOVE_FACTOR * move)
        return extra, np.asarray(move / step > largest / 2)


def magnified_rounding(oracle: Oracle, dtype: str) -> float:
    """The error of a rounded value of order 1, once two large inputs have multiplied it.

    A gate's slope is such a value, when it is computed from the rounded gate. No input shows that.
    """
    if oracle.case.request.values not in ("large", "rows"):
        return 0.0
    sizes = sorted(max(_largest(array), 1.0) for array in oracle.inexact_inputs.values())
    return working_epsilon(dtype) / 2 * math.prod(sizes[-2:])


def zero_settings(oracle: Oracle) -> dict[str, Array]:
    """The scalars of 0 that a check has set. A formula with `1 - rate` rounds them as it does 1."""
    inputs, filled = oracle.inexact_inputs.items(), oracle.case.request.filled
    return {name: array for name, array in inputs if name in filled and _is_a_zero_setting(array)}


def integers_as_numbers(oracle: Oracle, label: str) -> dict[str, Array]:
    """In float64, the integer inputs that a kernel converts to floats, as it does a position.

    They are those on which the result depends smoothly, unlike an index, a flag or packed bits.
    """
    args = oracle.subject.schema.input_args.values() if oracle.subject.is_declared else ()
    return {
        name: array.astype(np.float64)
        for arg in args
        if not (arg.size or arg.resource)
        for name, array in arg.labelled(oracle.case.inputs[arg.name])
        if numbers.is_integer(array.dtype) and _is_a_number(oracle, label, name)
    }


def _is_a_number(oracle: Oracle, label: str, name: str) -> bool:
    small = np.clip(oracle.inputs[name].astype(np.float64), -100, 100)
    has_moved = False
    for start in (small, np.zeros_like(small)):
        try:
            below, centre, above = (
                np.ma.filled(oracle.evaluate({name: start + by})[label], 0)
                for by in (-_TINY_STEP, 0, _TINY_STEP)
            )
        except KitError:
            return False
        with np.errstate(all="ignore"):
            bend, rise = (_largest(a) for a in (above + below - 2 * centre, above - below))
        if bend > 0.1 * rise + _TINY_STEP**1.5 * _largest(centre):
            return False
        has_moved |= rise > 0
    return has_moved


def _largest(array: Array) -> float:
    sizes = np.abs(np.asarray(array))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def _nudged(rng: np.random.Generator, array: Array, step: float) -> Array:
    steps = step * rng.uniform(0.5, 1, array.shape)
    if _is_a_zero_setting(array):
        return np.asarray(array + steps)
    return np.asarray(array * (1 + steps * rng.choice([-1, 1], array.shape)))


def _is_a_zero_setting(array: Array) -> bool:
    return bool(array.ndim == 0 and array == 0)
