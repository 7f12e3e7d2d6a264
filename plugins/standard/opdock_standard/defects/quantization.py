"""Defects of the quantization ops."""

import functools
from typing import Any

import numpy as np

from opdock import Example, Symptom
from opdock_standard.arithmetic import limits_of
from opdock_standard.defects import (
    EVERY_BACKEND,
    EVERY_CHECK,
    VALUES,
    Values,
    defect,
    examples,
    only,
)
from opdock_standard.levels import per_slice

_LOWEST, _HIGHEST = limits_of("qint32")
_FLOAT_SPACING = 128
"""Between the float32 numbers just below the highest qint32."""
_UNIT_RANGE = {"min_range": -1, "max_range": 1}
_SCALED = {**_UNIT_RANGE, "mode": "SCALED"}
_TO_EVEN = {**_SCALED, "round_mode": "HALF_TO_EVEN"}
_ROUND_TRIP = {"input_min": -1, "input_max": 1, "num_bits": 8}


def _limits(dtype: str, prefix: str = "") -> dict[str, int]:
    first, last = limits_of(dtype)
    return {f"{prefix}quantization_min_val": first, f"{prefix}quantization_max_val": last}


def _half_a_step(symptom: Symptom) -> float:
    first, last = limits_of(symptom.attrs["T"])
    width = symptom.inputs["max_range"].item() - symptom.inputs["min_range"].item()
    return _absolute(symptom, width / (last - first) / 2)


def _absolute(symptom: Symptom, bound: float) -> float:
    """An absolute bound, as a relative one."""
    size = abs(symptom.got - symptom.expected) / symptom.error
    return float(symptom.tolerance + bound / size)


def _leaves_int32(attrs: Values, inputs: Values) -> bool:
    """Whether some value is so many steps from 0, with or without its zero point."""

    def parameters(prefix: str) -> list[Any]:
        pair = (inputs[prefix + name].astype(float) for name in ("scales", "zero_points"))
        return per_slice(inputs["input"], attrs[f"{prefix}quantization_axis"], *pair)

    values = inputs["input"].astype(float)
    if "input_scales" in inputs:
        scales, points = parameters("input_")
        values = (values - points) * scales
    scales, points = parameters("output_" if "input_scales" in inputs else "")
    sizes = np.maximum(np.abs(values / scales), np.abs(values / scales + points))
    return bool((sizes >= _HIGHEST - 4 * _FLOAT_SPACING).any())


def _should_saturate(symptom: Symptom) -> bool:
    """Only for qint32 can such a value be inside of the limits."""
    limits = [
        v for name, v in symptom.attrs.items() if name.endswith("_val") and "input" not in name
    ]
    return symptom.expected in limits or symptom.attrs["Tout"] == "qint32"


def _rounded_to_float32(symptom: Symptom) -> float:
    if (symptom.inputs["input"] > _HIGHEST - _FLOAT_SPACING / 2).any():
        return np.inf
    if "scales" in symptom.inputs:
        return _absolute(symptom, _FLOAT_SPACING / 2 * symptom.inputs["scales"].max())
    ratio = symptom.inputs["input_scales"].max() / symptom.inputs["output_scales"].min()
    return _absolute(symptom, _FLOAT_SPACING / 2 * ratio + 1)


def _requantization(input: int, scale: float, dtype: str) -> dict[str, Any]:
    parameters = {"input_scales": scale, "input_zero_points": 0}
    parameters |= {"output_scales": 1, "output_zero_points": 1}
    return {"input": input, **parameters, **_limits(dtype, "input_"), **_limits("qint8", "output_")}


_OF_TENSORFLOW = [
    defect(
        "QuantizeAndDequantizeV2 QuantizeAndDequantizeV4",
        "It refuses a given range for each slice of an axis, which its shape function demands.",
        checks=EVERY_CHECK,
        attrs={"range_given": True},
        when=lambda attrs, _: attrs["axis"] >= 0,
        failure="error",
        message="input_min must be a scalar",
        examples=[
            Example(
                {"input": [0], "input_min": [-1], "input_max": [1], "range_given": True, "axis": 0}
            )
        ],
    ),
    defect(
        "QuantizeAndDequantizeV3",
        "It refuses a scalar, since it takes the axis -1, which means none, for the last.",
        checks=EVERY_CHECK,
        when=lambda _, inputs: inputs["input"].ndim == 0,
        failure="error",
        message="Axis requested is larger than input dimensions",
        examples=[Example({**_ROUND_TRIP, "input": 0})],
    ),
    defect(
        "QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4",
        "If it finds the range itself, it does not clip, so unsigned levels go below 0.",
        checks=VALUES,
        attrs={"range_given": False, "signed_input": False},
        when=lambda _, inputs: (inputs["input"] < 0).any(),
        failure="value nan",
        max_error=only(lambda symptom: symptom.got < 0 == symptom.expected),
        examples=[
            Example({**_ROUND_TRIP, "input": [-1, 1], "range_given": False, "signed_input": False})
        ],
    ),
    defect(
        "QuantizeV2",
        "For an axis of length 1 it gives the range as scalars, where it should give vectors.",
        checks=f"shapes {VALUES}",
        when=lambda attrs, inputs: inputs["min_range"].shape == (1,),
        failure="shape",
        tensor="output_min output_max",
        examples=[
            Example({"input": [0], "min_range": [-1], "max_range": [1], "axis": 0}, dtype="qint8")
        ],
    ),
    defect(
        "QuantizeV2",
        "The top of the range becomes the lowest level, since float32 rounds the highest one up.",
        checks=VALUES,
        dtypes="qint32",
        when=lambda attrs, _: attrs["mode"] != "MIN_FIRST",
        failure="value",
        max_error=only(lambda s: s.got == _LOWEST and s.expected > _HIGHEST - 16 * _FLOAT_SPACING),
        examples=[Example({**_UNIT_RANGE, "input": 1}, dtype="qint32")],
    ),
    defect(
        "QuantizeV2",
        "It gives the level that narrow_range leaves out, since float32 rounds the next one to it.",
        checks=VALUES,
        dtypes="qint32",
        attrs={"mode": "SCALED", "narrow_range": True},
        failure="value",
        max_error=only(lambda s: s.got == _LOWEST and s.expected < _LOWEST + 16 * _FLOAT_SPACING),
        examples=[Example({**_SCALED, "input": -1, "narrow_range": True}, dtype="qint32")],
    ),
    defect(
        "Dequantize",
        "In the mode SCALED the highest levels change their sign, since float32 rounds them up.",
        checks=VALUES,
        dtypes="qint32",
        attrs={"mode": "SCALED"},
        when=lambda _, inputs: (inputs["input"] > _HIGHEST - _FLOAT_SPACING / 2).any(),
        failure="value",
        max_error=only(lambda symptom: np.isclose(symptom.got, -symptom.expected, 1e-6, 0)),
        examples=[
            Example(
                {
                    "input": [_HIGHEST],
                    "min_range": [-1],
                    "max_range": [1],
                    "mode": "SCALED",
                    "axis": 0,
                },
                dtype="qint32",
            )
        ],
    ),
    defect(
        "Dequantize",
        "In the mode MIN_FIRST it rounds min_range to whole steps, which its formula does not.",
        checks=VALUES,
        attrs={"mode": "MIN_FIRST"},
        failure="value",
        max_error=_half_a_step,
        examples=[
            Example(
                {"input": 0, "min_range": -0.5, "max_range": 254.5, "mode": "MIN_FIRST"},
                dtype="quint8",
            )
        ],
    ),
    defect(
        "Dequantize",
        "With an axis, it aborts if an end of the range is not a vector.",
        checks="inputs.raw",
        when=lambda attrs, inputs: (
            attrs["axis"] >= 0 and {inputs["min_range"].ndim, inputs["max_range"].ndim} != {1}
        ),
        failure="crash",
        examples=[
            Example(
                {"input": [0, 0], "min_range": [[0], [0]], "max_range": [1, 1], "axis": 0},
                dtype="qint8",
                check="inputs.raw",
            )
        ],
    ),
    defect(
        "UniformQuantize UniformRequantize",
        "It clips after it has gone to int32, so a value far out of the range wraps around.",
        checks=VALUES,
        when=_leaves_int32,
        failure="value",
        max_error=only(_should_saturate),
        examples=[
            Example(
                {"input": 1e10, "scales": 1, "zero_points": 0, **_limits("qint8")},
                op="UniformQuantize",
            ),
            Example(_requantization(127, 2**25, "qint8"), op="UniformRequantize", dtype="qint8"),
        ],
    ),
    defect(
        "UniformDequantize UniformRequantize",
        "It rounds the input to float32 before it subtracts the zero point. The highest levels "
        "then change their sign.",
        checks=VALUES,
        dtypes="qint32",
        when=lambda _, inputs: (np.abs(inputs["input"].astype(float)) > 2**24).any(),
        failure="value",
        max_error=_rounded_to_float32,
        examples=[
            *examples(
                "UniformDequantize",
                {"input": 2**24 + 1, "scales": 1, "zero_points": 2**24, **_limits("qint32")},
                "qint32",
            ),
            *examples("UniformRequantize", _requantization(_HIGHEST, 0.25, "qint32"), "qint32"),
        ],
    ),
    defect(
        "NotEqual",
        "It compares in float32, so large numbers that are near each other are equal.",
        checks=VALUES,
        dtypes="qint32",
        when=lambda _, inputs: inputs["x"].astype(np.float32) == inputs["y"].astype(np.float32),
        failure="value",
        max_error=only(lambda symptom: symptom.expected),
        examples=[Example({"x": 2**24, "y": 2**24 + 1}, dtype="qint32")],
    ),
    defect(
        "ResourceGather ResourceStridedSliceAssign",
        "After it, a quantized variable can no longer be read.",
        checks=EVERY_CHECK,
        dtypes="q*",
        failure="error",
        message="Unsupported dtype: q.*ReadVariableOp",
        examples=[
            *examples("ResourceGather", {"resource": [1], "indices": 0}, "qint8"),
            *examples(
                "ResourceStridedSliceAssign",
                {"ref": [1], "begin": [0], "end": [1], "strides": [1], "value": [2]},
                "qint8",
            ),
        ],
    ),
    defect(
        "Bitcast Dequantize DynamicStitch MirrorPad PadV2 SparseToDense TensorStridedSliceUpdate "
        "UniformDequantize UniformRequantize",
        "tf.vectorized_map falls back to a loop, which has no kernels for quantized tensors.",
        checks="modes.vectorized",
        backend=EVERY_BACKEND,
        dtypes="q*",
        failure="error",
        message="OpKernel support for (NextIteration|Switch)",
        examples=examples(
            "Dequantize", {**_UNIT_RANGE, "input": 0}, "qint8", check="modes.vectorized"
        ),
    ),
]


def _goes_to_onednn(attrs: Values, _: Values) -> bool:
    if attrs["axis"] >= 0:
        return False
    if "round_mode" not in attrs:  # Dequantize.
        return bool(attrs["mode"] == "SCALED")
    return not attrs["narrow_range"] and (
        (attrs["mode"], attrs["round_mode"]) == ("SCALED", "HALF_TO_EVEN")
        or (attrs["mode"], attrs["T"]) == ("MIN_FIRST", "quint8")
    )


def _has_the_larger_end(symptom: Symptom) -> bool:
    """A symmetric range moves a level by 1 at most, unless unsigned levels get a negative end."""
    low, high = symptom.inputs["min_range"], symptom.inputs["max_range"]
    is_near = abs(symptom.got - symptom.expected) <= (
        1 if symptom.tensor == "output" else abs(symptom.expected) / 126
    )
    return bool(is_near or (symptom.attrs["T"] == "quint8" and -low > high))


_onednn = functools.partial(defect, environment={"onednn": "on"})

_OF_ONEDNN = [
    _onednn(
        "QuantizeV2 Dequantize",
        "In the mode SCALED, the node is replaced by one that has no kernel for qint32.",
        checks=EVERY_CHECK,
        dtypes="qint32",
        when=_goes_to_onednn,
        failure="error",
        message="No registered '_Mkl",
        examples=[
            Example({**_TO_EVEN, "input": [0]}, op="QuantizeV2", dtype="qint32"),
            Example({**_SCALED, "input": [0]}, op="Dequantize", dtype="qint32"),
        ],
    ),
    _onednn(
        "QuantizeV2 Dequantize",
        "In the mode SCALED it refuses a scalar.",
        checks=EVERY_CHECK,
        dtypes="qint8 quint8",
        when=lambda attrs, inputs: _goes_to_onednn(attrs, inputs) and inputs["input"].ndim == 0,
        failure="error",
        message="Input dims must be|Scalar calculation in MKL",
        examples=[
            Example({**_TO_EVEN, "input": 0}, op="QuantizeV2", dtype="qint8"),
            Example({**_SCALED, "input": 0}, op="Dequantize", dtype="qint8"),
        ],
    ),
    _onednn(
        "Dequantize",
        "It aborts for an empty tensor.",
        checks="shapes.empty inputs.raw",
        dtypes="qint8 quint8",
        when=lambda attrs, inputs: _goes_to_onednn(attrs, inputs) and inputs["input"].size == 0,
        failure="crash",
        examples=examples("Dequantize", {**_SCALED, "input": []}, "qint8", check="shapes.empty"),
    ),
    _onednn(
        "QuantizeV2 Dequantize",
        "It aborts if an end of the range is not one number.",
        checks="inputs.raw",
        dtypes="qint8 quint8",
        when=lambda attrs, inputs: (
            _goes_to_onednn(attrs, inputs)
            and {inputs["min_range"].size, inputs["max_range"].size} != {1}
        ),
        failure="crash",
        examples=examples(
            "Dequantize",
            {**_SCALED, "input": [0], "min_range": [0, 0]},
            "qint8",
            check="inputs.raw",
        ),
    ),
    _onednn(
        "Dequantize",
        "With narrow_range it takes a positive min_range for the step of unsigned levels.",
        checks=VALUES,
        dtypes="quint8",
        attrs={"narrow_range": True},
        when=lambda attrs, inputs: (
            _goes_to_onednn(attrs, inputs) and inputs["min_range"] > inputs["max_range"] / 255
        ),
        failure="value",
        max_error=lambda s: 255 * s.inputs["min_range"].item() / s.inputs["max_range"].item(),
        examples=[
            Example(
                {**_SCALED, "input": [2], "min_range": 2, "max_range": 255, "narrow_range": True},
                dtype="quint8",
            )
        ],
    ),
    _onednn(
        "QuantizeV2",
        "In the mode SCALED it takes the larger of the ends' sizes for both, and not its formula.",
        checks=VALUES,
        dtypes="qint8 quint8",
        attrs={"mode": "SCALED"},
        when=_goes_to_onednn,
        failure="value",
        max_error=only(_has_the_larger_end),
        examples=[Example({**_TO_EVEN, "input": [1], "min_range": -2}, dtype="quint8")],
    ),
    _onednn(
        "QuantizeV2",
        "In the mode MIN_FIRST it rounds once and to even, so a level may be off by 1.",
        checks=VALUES,
        dtypes="quint8",
        attrs={"mode": "MIN_FIRST"},
        when=_goes_to_onednn,
        failure="value",
        max_error=only(lambda s: s.tensor == "output" and abs(s.got - s.expected) == 1),
        examples=[
            Example(
                {"input": [0.5], "min_range": 0, "max_range": 255, "mode": "MIN_FIRST"},
                dtype="quint8",
            )
        ],
    ),
]

DEFECTS = [*_OF_TENSORFLOW, *_OF_ONEDNN]
