"""Ops on strings."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opdock import Array
from opdock.extend.testing import numbers
from opdock.testing import EXACT, Draw, Sample, unary, with_arguments
from opdock_standard.family import Family

family = Family("Strings")


def each(function: Callable[[Any], Any], array: Array, dtype: Any = object) -> Array:
    return np.array([function(item) for item in array.ravel().tolist()], dtype).reshape(array.shape)


def formats(draw: Draw) -> Sample:
    """A tensor of rank 0 to 6, with each notation, precision, width and fill that its dtype has."""
    sample = {**unary()(draw), "scientific": False, "shortest": False}
    if numbers.is_inexact(draw.dtype):
        notation = draw.choice(["fixed", "scientific", "shortest"])
        sample |= {"scientific": notation == "scientific", "shortest": notation == "shortest"}
        sample["precision"] = draw.choice([-1, 0, 2, 17])
    if draw.dtype != "bool" and draw.boolean():
        sample["width"] = draw.choice([1, 5, 12, 40])
        sample["fill"] = "" if draw.dtype == "string" else draw.choice(["", "0", " "])
    return sample


@family.spec("AsString", samples=formats, compare=EXACT)
def as_string(
    input: Array, *, precision: int, scientific: bool, shortest: bool, width: int, fill: str
) -> Array:
    notation = "e" if scientific else "g" if shortest else "f"

    def text(value: Any) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, complex):
            return f"({text(value.real)},{text(value.imag)})"
        digits = (
            "d" if isinstance(value, int) else f".{6 if precision < 0 else precision}{notation}"
        )
        # As in C's printf, infinities and NaN get no leading zeros.
        zeros = "0" if fill == "0" and math.isfinite(value) else ""
        return format(value, f"{zeros}{max(width, 1)}{digits}")

    if input.dtype == object:
        return each(lambda value: value.rjust(width), input)
    return each(lambda value: text(value).encode(), input)


def to_join(draw: Draw) -> Sample:
    """Up to 9 tensors of one shape, with scalars among them, and a separator."""
    shape, count = draw.shape(), draw.choice([1, 2, 3, 9])
    inputs = [draw.array("inputs", [] if draw.boolean(0.25) else shape) for _ in range(count)]
    return {"inputs": inputs, "separator": draw.choice(["", " ", ", ", "→"])}


@family.spec("StringJoin", samples=to_join, compare=EXACT)
def string_join(inputs: list[Array], *, separator: str) -> Any:
    if len({array.shape for array in inputs} - {()}) > 1:
        raise ValueError("the inputs must be scalars or have one shape")
    join = np.frompyfunc(lambda left, right: left + separator.encode() + right, 2, 1)
    return functools.reduce(join, inputs)


@family.spec("StringLength", samples=unary(), compare=EXACT)
def string_length(input: Array, *, unit: str) -> Array:
    return each(lambda value: len(value if unit == "BYTE" else value.decode()), input, np.int32)


ENCODED = with_arguments(unary(), encoding=["", "utf-8"])


@family.spec("StringLower", samples=ENCODED, compare=EXACT)
def string_lower(input: Array, *, encoding: str) -> Array:
    return each(lambda value: value.decode().lower().encode() if encoding else value.lower(), input)


@family.spec("StringUpper", samples=ENCODED, compare=EXACT)
def string_upper(input: Array, *, encoding: str) -> Array:
    return each(lambda value: value.decode().upper().encode() if encoding else value.upper(), input)
