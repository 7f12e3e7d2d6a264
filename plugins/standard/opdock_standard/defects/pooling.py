"""Defects of the CPU's kernels for pooling."""

import math

import numpy as np

from opdock import Array, Example, Symptom
from opdock.testing import epsilon
from opdock_standard.defects import (
    ANY_NUMBER,
    BACKWARD,
    EVERY_BACKEND,
    GRADIENTS,
    LOW_PRECISION,
    NEARS_FLOAT16_OVERFLOW,
    SHORT_SUM,
    VALUES,
    Values,
    defect,
)
from opdock_standard.defects.derivatives import FORWARD
from opdock_standard.defects.windows import unless_onednn_runs
from opdock_standard.window_calls import Line, axes, input_shape, is_longer_than_the_input
from opdock_standard.windows import Windows, spatial_part, to_channels_last

_MAXIMA = "MaxPool MaxPoolV2 MaxPool3D MaxPoolWithArgmax"
_SPREADS = "A window that is longer than the input spreads its gradient over the whole axis."
_NEAR_TIES = "Every element within 1e-5 of its window's maximum gets the gradient."
_LONG_WINDOW = Line(np.ones(5), size=7, padding="SAME", upstream=[1.0, 0.0, 0.0, 0.0, 0.0])
_NEARLY_EQUAL = Line([1e-6, 9e-6], size=2)
_EQUAL_OUTSIDE = Line([3.0, 0.0, 1.0, 2.0, 4.0, 3.0], size=7, padding="SAME")


def _windows(attrs: Values, inputs: Values) -> Windows:
    given = {"data_format": "NHWC", **attrs, **inputs}
    sizes = spatial_part(given["ksize"], given["data_format"])
    return Windows.of(input_shape(inputs), sizes, **given)


def _patches(attrs: Values, inputs: Values) -> Array:
    """Each window's elements along the last axis but one, with -inf for padding."""
    pooled = next(iter(inputs.values())).astype(float)
    images = to_channels_last(pooled, attrs.get("data_format", "NHWC"))
    return _windows(attrs, inputs).patches(images, -np.inf)


def _has_near_ties(attrs: Values, inputs: Values) -> bool:
    patches = _patches(attrs, inputs)
    gaps = patches.max(axis=-2, keepdims=True) - patches
    return bool(((gaps > 0) & (gaps < 1.01e-5)).any())


def _may_tie_outside_a_long_window(attrs: Values, inputs: Values) -> bool:
    pooled = next(iter(inputs.values())).astype(float)
    if not pooled.size or not is_longer_than_the_input(attrs, inputs):
        return False
    images = to_channels_last(pooled, attrs["data_format"])
    ordered = np.sort(images.reshape(len(images), -1, images.shape[-1]), axis=1)
    return bool((np.diff(ordered, axis=1) < 1.01e-5).any())


def _window_elements(attrs: Values, inputs: Values) -> int:
    return math.prod(min(axis.length, axis.reach) for axis in axes(attrs, inputs))


def _may_overflow(attrs: Values, inputs: Values) -> bool:
    sizes = np.abs(np.nan_to_num(_patches(attrs, inputs), neginf=0))
    return bool((sizes.sum(axis=-2) > NEARS_FLOAT16_OVERFLOW).any())


def _stalled_average(symptom: Symptom) -> float:
    """Each element may cost one rounding of the sum, and one of the count that divides it."""
    return _window_elements(symptom.attrs, symptom.inputs) * epsilon(symptom.attrs["T"])


def _has_a_misfit_gradient(attrs: Values, inputs: Values) -> bool:
    windows, grad = _windows(attrs, inputs), to_channels_last(inputs["grad"], attrs["data_format"])
    return grad.ndim == 4 and grad.shape != windows.output_shape(windows.input_shape[-1])


DEFECTS = [
    defect(
        "MaxPoolWithArgmax",
        "An empty input is refused, where MaxPool takes it.",
        checks="shapes.empty gradients.empty",
        when=lambda _, inputs: inputs["input"].size == 0,
        failure="error",
        raises="InvalidArgumentError",
        message="must not be empty",
        examples=Line([1.0], batch=0).examples("MaxPoolWithArgmax", check="shapes.empty"),
    ),
    defect(
        "MaxPool3DGrad",
        "Its gradient op refuses an empty input.",
        checks="gradients.empty",
        when=lambda _, inputs: inputs["orig_input"].size == 0,
        failure="error",
        raises="InvalidArgumentError",
        message="received empty tensor",
        examples=Line([1.0], batch=0).examples("MaxPool3DGrad", check="gradients.empty"),
    ),
    *unless_onednn_runs(
        defect(
            "AvgPool AvgPool3D",
            "The kernel sums and counts in 16 bits, so in a large window both stall.",
            checks=VALUES,
            dtypes=LOW_PRECISION,
            when=lambda attrs, inputs: _window_elements(attrs, inputs) > SHORT_SUM,
            failure="value",
            max_error=_stalled_average,
            examples=[
                *Line(np.full(5000, 1.5), size=5000).examples("AvgPool", dtype="float16"),
                *Line(np.full(5000, 1.5), size=5000).examples("AvgPool3D", dtype="bfloat16"),
            ],
        )
    ),
    *unless_onednn_runs(
        defect(
            "AvgPool AvgPool3D",
            "The kernel sums in float16, which overflows long before the average does.",
            checks=VALUES,
            dtypes="float16",
            when=_may_overflow,
            failure="infinity nan",
            examples=Line([4e4, 4e4], size=2).examples("AvgPool", dtype="float16"),
        )
    ),
    *unless_onednn_runs(
        defect(
            "AvgPoolGrad AvgPool3DGrad",
            _SPREADS,
            checks=f"{VALUES} {FORWARD}",  # The op is linear, so it is its own derivative.
            when=is_longer_than_the_input,
            failure=ANY_NUMBER,
            max_error=math.inf,
            examples=[
                *_LONG_WINDOW.examples("AvgPoolGrad", dtype="float64"),
                *_LONG_WINDOW.examples("AvgPool3DGrad"),
            ],
        )
    ),
    *unless_onednn_runs(
        defect(
            "AvgPool AvgPool3D",
            _SPREADS,
            checks=GRADIENTS,
            when=is_longer_than_the_input,
            failure="value",
            tensor="gradient.*",
            max_error=math.inf,
            examples=[
                *_LONG_WINDOW.examples("AvgPool", dtype="float64", check="gradients.output"),
                *_LONG_WINDOW.examples("AvgPool3D", check="gradients.output"),
            ],
        )
    ),
    defect(
        _MAXIMA,
        "The maximum of a window that holds only -inf is the lowest finite number.",
        checks="values.special",
        when=lambda attrs, inputs: np.isneginf(_patches(attrs, inputs)).all(axis=-2).any(),
        failure="finite",
        examples=Line([-np.inf]).examples("MaxPool MaxPoolV2", check="values.special"),
    ),
    *unless_onednn_runs(
        defect(
            "AvgPool3D",
            "The vectorised path takes a NaN for padding, and leaves it out of the average.",
            checks="values.special",
            when=lambda _, inputs: np.isnan(inputs["input"]).any(),
            failure="finite infinity",
            examples=Line([np.nan, 1.0], size=2, channels=16).examples(
                "AvgPool3D", check="values.special"
            ),
        )
    ),
    defect(
        "MaxPool3DGrad",
        _NEAR_TIES,
        checks=f"{VALUES} {GRADIENTS}",
        when=_has_near_ties,
        failure="value nan infinity",
        max_error=math.inf,
        examples=_NEARLY_EQUAL.examples("MaxPool3DGrad"),
    ),
    defect(
        "MaxPool3D",
        _NEAR_TIES,
        checks=GRADIENTS,
        when=_has_near_ties,
        failure="value",
        tensor="gradient.input",
        max_error=math.inf,
        examples=_NEARLY_EQUAL.examples("MaxPool3D", check="gradients.output"),
    ),
    *(
        defect(
            op,
            "A window that is longer than the input gives its gradient also to elements outside "
            "it that equal its maximum.",
            checks=checks,
            when=_may_tie_outside_a_long_window,
            failure="value",
            tensor=tensor,
            max_error=math.inf,
            examples=_EQUAL_OUTSIDE.examples(op, check=check),
        )
        for op, checks, tensor, check in (
            ("MaxPool3DGrad", f"{VALUES} {FORWARD}", "output", "values"),
            ("MaxPool3D", GRADIENTS, "gradient.input", "gradients.output"),
        )
    ),
    defect(
        "MaxPoolGrad",
        "Its gradient op does not take explicit padding.",
        checks=BACKWARD,
        backend=EVERY_BACKEND,
        attrs={"padding": "EXPLICIT"},
        failure="error",
        raises="InvalidArgumentError ValueError",
        message="EXPLICIT.* not in",
        examples=[
            Example(
                Line([1.0]).arguments("MaxPoolGrad")
                | {"padding": "EXPLICIT", "explicit_paddings": [0] * 8},
                check="gradients.output",
            )
        ],
    ),
    # Mistaken inputs.
    defect(
        "AvgPoolGrad",
        "A gradient of another shape than the pooling's output is not refused. With more channels, "
        "the kernel writes past its output.",
        checks="inputs.raw",
        when=_has_a_misfit_gradient,
        failure="crash",
        examples=[
            Example(
                Line([1.0]).arguments("AvgPoolGrad")
                | {"grad": np.broadcast_to(1.0, [1, 1, 1, 10**7])},
                check="inputs.raw",
            )
        ],
        strict=False,  # It depends on what lies in that memory.
    ),
]
