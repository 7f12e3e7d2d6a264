"""Defects of elementwise ops. A condition gets only the inputs of the wrong element."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opdock import Example, Symptom
from opdock.extend.testing import numbers
from opdock_standard.defects import (
    BACKWARD,
    EVERY_BACKEND,
    VALUES,
    Values,
    defect,
    examples,
    only,
)

COMPLEX = "complex64 complex128"
VECTOR = 16
"""So many elements take the CPU's vector code. What that gives depends on the instruction set."""
REAL_FORMULA = (
    "Its gradient has the formula for real numbers, which is wrong for complex ones. "
    "A model trains on the wrong numbers with no error."
)


def where(name: str, holds: Callable[[Any], Any]) -> Callable[[Values, Values], bool]:
    """The condition that this input's value, as a float64 or a complex128, passes the test."""
    return lambda attrs, inputs: bool(np.all(holds(numbers.widen(inputs[name]))))


def has_an_imaginary_part(_: Values, inputs: Values) -> bool:
    return any(array.imag.any() for array in inputs.values())


def rounded_beside_one(symptom: Symptom) -> float:
    """The error of a small result that was worked out as the difference from a number near 1."""
    return float(symptom.tolerance + 2 * _epsilon(symptom) / abs(symptom.expected))


def is_next_to_one(attrs: Values, inputs: Values) -> bool:
    return bool(0 < abs(inputs["x"].item() - 1) <= numbers.epsilon(attrs["T"]))


def _epsilon(symptom: Symptom) -> float:
    return numbers.epsilon(symptom.attrs["T"])


def _smallest_normal(attrs: Values) -> float:
    _, smallest, _ = numbers.float_format(attrs["T"])
    return smallest


def _logarithm_rounded_beside_one(symptom: Symptom) -> float:
    factor = symptom.inputs["x"].item() if "y" in symptom.inputs else 1
    return float(symptom.tolerance + 2 * _epsilon(symptom) * abs(factor / symptom.expected))


def one_digit_of_the_argument(symptom: Symptom) -> float:
    slope = math.exp(symptom.expected**2)  # A little more than Erfinv's.
    return float(symptom.tolerance + _epsilon(symptom) * slope / abs(symptom.expected))


def _flushed_term(symptom: Symptom) -> float:
    return float(symptom.tolerance + _smallest_normal(symptom.attrs) / abs(symptom.expected))


def _has_subnormal_remainder(attrs: Values, inputs: Values) -> bool:
    remainder = np.fmod(numbers.widen(inputs["x"]), numbers.widen(inputs["y"]))
    return bool(0 < abs(remainder) < _smallest_normal(attrs))


def _has_extreme_part(attrs: Values, inputs: Values) -> bool:
    """Whether the square of some real or imaginary part is no normal number."""
    _, smallest, largest = numbers.float_format(attrs["T"])
    parts = np.abs([(z.item().real, z.item().imag) for z in inputs.values()])
    parts = parts[np.isfinite(parts) & (parts > 0)]
    return bool(np.any((parts > largest**0.5 / 2) | (parts < 2 * smallest**0.5)))


def _exponential_nears_overflow(attrs: Values, inputs: Values) -> bool:
    return bool(np.any(inputs["x"].real > math.log(numbers.float_format(attrs["T"]).largest) - 1.5))


def _has_large_exponent(_: Values, inputs: Values) -> bool:
    number = inputs["input"].item()
    return any(part and not 1e-10 < abs(part) < 1e30 for part in (number.real, number.imag))


def _differs_only_in(character: bytes) -> Callable[[Symptom], float]:
    return only(lambda s: s.got.replace(character, b"") == s.expected.replace(character, b""))


_REAL_FUNCTIONS = [
    defect(
        "Erf",
        "It gives NaN for infinities, and for numbers whose square overflows.",
        checks=VALUES,
        dtypes="float64",
        failure="nan",
        when=where("x", lambda x: np.isinf(x * x)),
        examples=[Example({"x": 1e200}, dtype="float64")],
    ),
    defect(
        "Erfinv",
        "It loses the digits of a small argument, by adding 1 to it.",
        checks=VALUES,
        dtypes="float64",
        failure="value",
        max_error=rounded_beside_one,
        when=where("x", lambda x: abs(x) < 0.125),
        examples=[Example({"x": 1e-20}, dtype="float64")],
    ),
    defect(
        "Erfinv",
        "It loses the last digit of its argument, which counts most next to 1.",
        checks=VALUES,
        dtypes="float64",
        failure="value",
        max_error=one_digit_of_the_argument,
        when=where("x", lambda x: (abs(x) > 0.99) & (abs(x) < 1)),
        examples=[Example({"x": 1 - 3 * 2**-53}, dtype="float64")],
    ),
    defect(
        "Erfinv",
        "It takes the two neighbours of 1 for 1, and gives infinity.",
        checks=VALUES,
        dtypes="float64",
        failure="infinity",
        when=is_next_to_one,
        examples=[Example({"x": x}, dtype="float64") for x in (1 - 2**-53, 1 + 2**-52)],
    ),
    defect(
        "Elu Selu",
        "It computes exp(x) - 1, which loses the digits of a small negative argument.",
        checks=VALUES,
        failure="value",
        max_error=rounded_beside_one,
        when=where("features", lambda x: (x > -0.7) & (x < 0)),
        examples=[
            *examples("", {"features": -1e-20}, "float32 float64"),
            *examples("", {"features": -1e-4}, "float16 bfloat16"),
        ],
    ),
    defect(
        "Softplus",
        "It takes its shortcuts for large arguments too early, and is 3% off near 3 and -3.",
        checks=VALUES,
        dtypes="bfloat16",
        failure="value",
        max_error=0.035,
        when=where("features", lambda x: (abs(x) > 2.8) & (abs(x) < 4)),
        examples=[Example({"features": -2.875}, dtype="bfloat16")],
    ),
    defect(
        "Inv Reciprocal",
        "The vector code flushes a correction term, so a tiny result has only four right digits.",
        checks=VALUES,
        dtypes="float32",
        failure="value",
        max_error=2**-11,  # That of the CPU's estimate, which the term should correct.
        when=where("x", lambda x: (abs(x) > 1e30) & np.isfinite(x)),
        examples=[Example({"x": np.full(VECTOR, 1.8674609e35)})],
        strict=False,  # It depends on the instruction set.
    ),
    defect(
        "Asin",
        "The vector code is more than 4 ULPs off just past 0.5, where it changes its formula.",
        checks=VALUES,
        dtypes="float32",
        failure="value",
        max_error=8 * 2**-23,
        when=where("x", lambda x: (abs(x) > 0.5) & (abs(x) < 0.55)),
        examples=[Example({"x": np.full(VECTOR, -0.50065625)})],
        strict=False,  # It depends on the instruction set.
    ),
    defect(
        "Sigmoid",
        "The vector code is a little more than 4 ULPs off for some negative arguments.",
        checks=VALUES,
        dtypes="float32",
        failure="value",
        max_error=6 * 2**-23,
        when=where("x", lambda x: x < 0),
        examples=[Example({"x": np.full(VECTOR, -13.089323)})],
        strict=False,  # It depends on the instruction set.
    ),
    defect(
        "Erfinv",
        "Next to 1 it is off by as much as the last digit of its argument makes.",
        checks=VALUES,
        dtypes="float32",
        failure="value",
        max_error=one_digit_of_the_argument,
        when=where("x", lambda x: (abs(x) > 0.99) & (abs(x) < 1)),
        examples=[Example({"x": 0.999820113})],
        strict=False,  # It depends on the instruction set.
    ),
    defect(
        "Lgamma",
        "For a subnormal number it gives about 104, which is neither its result nor that of 0.",
        checks=VALUES,
        dtypes="float32",
        failure="value",
        max_error=0.2,  # The right results lie between 87 and 104.
        when=where("x", lambda x: (x != 0) & (abs(x) < 2**-126)),
        examples=[Example({"x": 1e-38}, check="values.sweep")],
        strict=False,  # It depends on whether the CPU flushes subnormal numbers.
    ),
    defect(
        "Erfc",
        "The vector code loses digits where its result is nearly subnormal.",
        checks=VALUES,
        dtypes="float32 float64",
        failure="value",
        max_error=_flushed_term,
        when=lambda attrs, inputs: inputs["x"] > (8 if attrs["T"] == "float32" else 25),
        examples=[
            Example({"x": np.full(VECTOR, 8.899251)}),
            Example({"x": np.full(VECTOR, 26.4)}, dtype="float64"),
        ],
        strict=False,  # It depends on the instruction set.
    ),
    defect(
        "Pow",
        "The error of its vector code grows with the exponent, by up to one ULP for each unit.",
        checks=VALUES,
        dtypes="float64",
        failure="value",
        max_error=lambda symptom: abs(symptom.inputs["y"].item()) * _epsilon(symptom),
        when=where("y", lambda y: (abs(y) > 20) & np.isfinite(y)),
        examples=[
            Example({"x": np.full(VECTOR, 1.381), "y": -88}, dtype="float64"),
            Example({"x": np.full(VECTOR, 45.19236261950396), "y": -147.35}, dtype="float64"),
        ],
        strict=False,  # It depends on the instruction set.
    ),
    defect(
        "FloorMod",
        "It takes a subnormal remainder for zero, and so leaves it with the wrong sign.",
        checks=VALUES,
        dtypes="float32 float64 bfloat16",
        failure="value",
        max_error=only(lambda symptom: abs(symptom.got) < _smallest_normal(symptom.attrs)),
        when=_has_subnormal_remainder,
        examples=[
            *examples("", {"x": -2.55e-37, "y": 2.5e-37}, "float32 bfloat16"),
            Example({"x": -2.55e-307, "y": 2.5e-307}, dtype="float64"),
        ],
        strict=False,  # It depends on whether the CPU flushes subnormal numbers.
    ),
    defect(
        "ApproximateEqual",
        "It is true where the difference equals the tolerance, though its documentation says less.",
        checks=VALUES,
        failure="value",
        max_error=only(lambda symptom: symptom.got),
        when=lambda attrs, inputs: abs(inputs["x"] - inputs["y"]) == attrs["tolerance"],
        examples=examples("", {"x": 1.0, "y": 1.5, "tolerance": 0.5}, "float32 float64"),
    ),
    defect(
        "Digamma",
        "Its gradient calls Polygamma, which has no float16 kernel.",
        checks=BACKWARD,
        backend=EVERY_BACKEND,
        dtypes="float16",
        failure="error",
        raises="NotFoundError InvalidArgumentError TypeError",
        message="Polygamma",
        examples=[Example({"x": 1.0}, dtype="float16", check="gradients.y")],
    ),
]

_HUGE, _TINY = np.full(VECTOR, 3e38 + 3e38j), np.full(VECTOR, 1.3e-38 + 1.2e-38j)
_NEAR_ONE, _NEAR_ZERO = np.full(VECTOR, 1 + 1e-4j), np.full(VECTOR, 1e-4j)
_LOGARITHMS: list[tuple[str, Callable[[Values, Values], bool], Values]] = [
    ("Log", where("x", lambda z: abs(z - 1) < 0.5), {"x": _NEAR_ONE}),
    ("Log1p", where("x", lambda z: abs(z) < 0.5), {"x": _NEAR_ZERO}),
    ("Xlogy", where("y", lambda z: abs(z - 1) < 0.5), {"x": 1, "y": _NEAR_ONE}),
    ("Xlog1py", where("y", lambda z: abs(z) < 0.5), {"x": 1, "y": _NEAR_ZERO}),
]

_COMPLEX_FUNCTIONS = [
    defect(
        "Sign Sqrt Rsqrt Log Log1p Inv Reciprocal Div RealDiv DivNoNan Xdivy Xlogy Xlog1py "
        "SqrtGrad",
        "It overflows or underflows on the way where a real or imaginary part is huge or tiny.",
        checks=VALUES,
        dtypes=COMPLEX,
        failure="value nan infinity",
        max_error=lambda symptom: 1 + symptom.tolerance,  # A part, or all of it, becomes 0.
        when=_has_extreme_part,
        examples=[
            *examples("Sign Sqrt Rsqrt Log Log1p", {"x": _HUGE}, "complex64"),
            *examples("Inv Reciprocal", {"x": _TINY}, "complex64"),
            *examples("Div RealDiv DivNoNan Xdivy", {"x": _HUGE, "y": _HUGE}, "complex64"),
            *examples("Xlogy Xlog1py", {"x": 1, "y": _HUGE}, "complex64"),
            *examples("SqrtGrad", {"y": _TINY, "dy": np.ones(VECTOR)}, "complex64"),
        ],
        strict=False,  # It depends on the instruction set.
    ),
    *(
        defect(
            op,
            "It loses the real part of a logarithm that is near zero.",
            checks=VALUES,
            dtypes=COMPLEX,
            failure="value",
            max_error=_logarithm_rounded_beside_one,
            when=when,
            examples=examples("", arguments, COMPLEX),
            strict=False,  # It depends on the instruction set.
        )
        for op, when, arguments in _LOGARITHMS
    ),
    defect(
        "Expm1",
        "It overflows on the way to a result near the dtype's largest number.",
        checks=VALUES,
        dtypes=COMPLEX,
        failure="infinity nan",
        when=_exponential_nears_overflow,
        examples=[
            Example({"x": 88.2 + 1.8j}, dtype="complex64"),
            Example({"x": 709.3 + 1.8j}, dtype="complex128"),
        ],
    ),
    defect(
        "Sigmoid",
        "It may give NaN where the exponential of the real part overflows.",
        checks=f"{VALUES} gradients.rows",
        dtypes=COMPLEX,
        failure="nan",
        when=_exponential_nears_overflow,
        examples=[Example({"x": np.full(VECTOR, 90 + 1.5j)}, dtype="complex64")],
        strict=False,  # It depends on the instruction set.
    ),
    defect(
        "Sign",
        "Its gradient is 0, as for real numbers, though a complex number's sign turns with it.",
        checks="gradients.*",
        dtypes=COMPLEX,
        backend=EVERY_BACKEND,
        failure="value",
        tensor="gradient.x",
        max_error=only(lambda symptom: symptom.got == 0),
        examples=examples("", {"x": 1j}, COMPLEX, check="gradients.y"),
    ),
    defect(
        "SquaredDifference MulNoNan Xdivy Xlogy Xlog1py",
        REAL_FORMULA,
        checks="gradients.*",
        dtypes=COMPLEX,
        backend=EVERY_BACKEND,
        failure="value",
        tensor="gradient.x gradient.y",
        max_error=math.inf,
        when=has_an_imaginary_part,
        examples=examples("", {"x": 1, "y": 1j}, COMPLEX, check="gradients.z"),
    ),
    defect(
        "ClipByValue",
        "Its gradient compares with Less, which takes no complex numbers.",
        checks=BACKWARD,
        dtypes=COMPLEX,
        backend=EVERY_BACKEND,
        failure="error",
        raises="InvalidArgumentError TypeError",
        message="not in (the )?list of allowed values",
        examples=examples(
            "",
            {"t": 1, "clip_value_min": 0, "clip_value_max": 2},
            COMPLEX,
            check="gradients.output",
        ),
    ),
]

_SHAPES = [
    defect(
        "Equal NotEqual",
        "The shape function takes open sizes to broadcast, though the result is a scalar if they "
        "clash.",
        checks="shapes.inferred modes.function",
        backend=EVERY_BACKEND,
        attrs={"incompatible_shape_error": False},
        failure="shape",
        message=r"with open sizes.*expected \(\)",
        examples=[
            Example(
                {"x": [1, 2], "y": [1, 2, 3], "incompatible_shape_error": False},
                check="shapes.inferred",
            )
        ],
    ),
]

_CASTS = [
    defect(
        "Cast",
        "With Truncate, a float64 loses all its digits and the last bit of its exponent as a "
        "complex64, so 0.22 becomes 0.125.",
        checks=VALUES,
        dtypes="float64",
        attrs={"DstT": "complex64", "Truncate": True},
        failure="value",
        # A quarter of the number is left at least, unless that is subnormal and so flushed.
        max_error=lambda symptom: 0.75 if abs(symptom.expected) >= 2**-125 else 1.0,
        examples=[Example({"x": 0.22, "DstT": "complex64", "Truncate": True}, dtype="float64")],
    ),
]

_STRINGS = [
    defect(
        "AsString",
        "With a space as the fill, it puts one before a positive number that needs no padding.",
        checks=VALUES,
        attrs={"fill": " "},
        failure="value",
        max_error=_differs_only_in(b" "),
        examples=examples(
            "",
            {"input": 12, "width": 1, "fill": " "},
            f"float32 float64 float16 bfloat16 {COMPLEX} int8 int16 int32 int64",
        ),
    ),
    defect(
        "AsString",
        "It does not pad a number with zeros if its exponent is large.",
        checks=VALUES,
        tensorflow=">=2.21",
        attrs={"fill": "0"},
        failure="value",
        max_error=_differs_only_in(b"0"),
        when=_has_large_exponent,
        examples=[
            Example({"input": 7e-24, "width": 12, "fill": "0", "shortest": True, "precision": 0})
        ],
    ),
    defect(
        "StringLower StringUpper",
        "With UTF-8, it drops all that follows a NUL character.",
        checks=VALUES,
        attrs={"encoding": "utf-8"},
        failure="value",
        max_error=only(lambda symptom: symptom.got == symptom.expected.partition(b"\0")[0]),
        examples=[Example({"input": b"a\0B", "encoding": "utf-8"}, dtype="string")],
    ),
]

DEFECTS = [*_REAL_FUNCTIONS, *_COMPLEX_FUNCTIONS, *_SHAPES, *_CASTS, *_STRINGS]
