"""Defects of the CPU's kernels for convolution, and those that the poolings share with them."""

import math
from dataclasses import replace

import numpy as np

from opdock import Example, ExpectedFailure
from opdock_standard.defects import (
    ANY_NUMBER,
    BACKWARD,
    EVERY_BACKEND,
    GRADIENTS,
    LOW_PRECISION,
    SHORT_SUM,
    VALUES,
    Values,
    defect,
    long_sums,
    stalled_sum,
)
from opdock_standard.window_calls import Line, axes, has_empty_output, has_no_window, is_dilated

CONV_3D = "Conv3D Conv3DBackpropFilterV2 Conv3DBackpropInputV2"
DEPTHWISE = (
    "DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput"
)
FORWARD = "Conv2D Conv3D DepthwiseConv2dNative"
OF_FILTER = "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter"
OF_INPUT = "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput"
DEPTHWISE_GRADIENTS = "DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput"
DILATED = "the kernel does not take dilations"

_POOLINGS = "AvgPool AvgPool3D MaxPool MaxPoolV2 MaxPool3D MaxPoolWithArgmax"
_POOLING_GRADIENTS = "AvgPoolGrad AvgPool3DGrad MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad"
_POOL_3D = "AvgPool3D AvgPool3DGrad MaxPool3D MaxPool3DGrad"
_TOO_LARGE = "the kernel does not take a window that is larger than its input"
_EMPTY = (
    "With an empty batch, or a VALID window that is larger than the input, the gradient kernel "
    "returns uninitialised memory in place of zeros, or crashes."
)
_IGNORES_DILATIONS = "The gradient kernels ignore dilations, and do not refuse them."
SHIFTED = (
    "Where a stride is so large that SAME padding would be negative, the windows are shifted. "
    "The 2-D ops start at the first element, which is right."
)
_LONG_STRIDE = Line([1.0, 2.0, 3.0], stride=3, padding="SAME")
_GROUPS = "the kernel does not take groups of channels"
_TWO_GROUPS = {
    "input": [[[[1, 10]]]],
    "filter_sizes": [1, 1, 1, 2],
    "out_backprop": [[[[1, 2]]]],
    "strides": [1, 1, 1, 1],
    "padding": "VALID",
}
_NO_WINDOW = Line([1.0], size=2)
_ON_PADDING = Line([1.0], size=2, padding="SAME", dilation=2)


def leaves_out_the_end(attrs: Values, inputs: Values) -> bool:
    """Whether SAME windows end two or more before the input does, so padding would be negative."""
    gaps = ((n - 1) % stride + 1 - reach for n, reach, stride in axes(attrs, inputs))
    return attrs["padding"] == "SAME" and max(gaps) >= 2


def _positions(attrs: Values, inputs: Values) -> int:
    """The terms in the gradient of a bias or a filter."""
    shape = inputs["out_backprop"].shape
    return int(math.prod(shape) // shape[1 if attrs["data_format"].startswith("NC") else -1])


def _terms(attrs: Values, inputs: Values) -> int:
    """Those of one element of a convolution or of its gradient op."""
    if "filter" not in inputs:
        return _positions(attrs, inputs)
    *window, channels, filters = inputs["filter"].shape
    return int(math.prod(window) * (channels if "input" in inputs else filters))


def _is_a_long_product_with_a_vector(attrs: Values, inputs: Values) -> bool:
    """Whether a forward convolution has one filter, or one position in its output."""
    is_valid = attrs["padding"] == "VALID"
    spans = (a.length - is_valid * (a.reach - 1) <= a.stride for a in axes(attrs, inputs))
    is_a_vector = inputs["filter"].shape[-1] == 1 or (len(inputs["input"]) == 1 and all(spans))
    return is_a_vector and _terms(attrs, inputs) > SHORT_SUM


def unless_onednn_runs(entry: ExpectedFailure) -> list[ExpectedFailure]:
    """A defect that oneDNN lacks. It takes float32, 16 bits on some CPUs, and never float64."""
    of_float64 = [example for example in entry.examples if example.dtype == "float64"]
    left_over = replace(
        entry,
        environment={"onednn": "on"},
        dtype=f"float64 {LOW_PRECISION}" if entry.dtype == "*" else entry.dtype,
        examples=of_float64 or entry.examples,
        strict=bool(of_float64),
    )
    return [replace(entry, environment={"onednn": "off"}), left_over]


def _stalls(ops: str, dtypes: str, examples: list[Example]) -> list[ExpectedFailure]:
    facts = {"checks": VALUES, "dtypes": dtypes, "examples": examples, **long_sums(_terms)}
    return unless_onednn_runs(
        defect(ops, "The kernel sums in 16 bits, so a long sum stalls.", **facts)
    )


DEFECTS = [
    defect(
        f"{FORWARD} {_POOLINGS}",
        "The shape function refuses a window larger than its input, where the kernel gives no "
        "output.",
        checks="shapes.inferred placement.graph",
        backend=EVERY_BACKEND,
        when=has_no_window,
        failure="error",
        raises="ValueError",
        message="Negative dimension size",
        examples=_NO_WINDOW.examples(
            f"{FORWARD} {_POOLINGS}", check="shapes.inferred", optional=_TOO_LARGE
        ),
    ),
    defect(
        "Conv3D",
        "The shape function ignores dilations.",
        checks="shapes.inferred",
        backend=EVERY_BACKEND,
        when=is_dilated,
        failure="shape",
        examples=Line(np.ones(3), size=2, dilation=2).examples("Conv3D", check="shapes.inferred"),
    ),
    defect(
        f"{OF_FILTER} {OF_INPUT} {_POOLING_GRADIENTS}",
        _EMPTY,
        checks=f"{VALUES} {BACKWARD} shapes placement.* state.inputs inputs.raw",
        when=has_empty_output,
        failure="value nan infinity crash",
        max_error=math.inf,
        examples=[
            *Line([1.0], batch=0).examples("DepthwiseConv2dNativeBackpropFilter"),
            *_NO_WINDOW.examples("MaxPoolGrad MaxPoolGradV2", optional=_TOO_LARGE),
        ],
        strict=False,  # The memory may hold zeros.
    ),
    defect(
        f"{FORWARD} {_POOLINGS}",
        _EMPTY,
        checks=BACKWARD,
        when=has_empty_output,
        failure="value nan infinity crash",
        tensor="gradient.*",
        max_error=math.inf,
        examples=[
            *Line([1.0], batch=0).examples("DepthwiseConv2dNative", check="gradients.output"),
            *_NO_WINDOW.examples("MaxPoolV2", check="gradients.output", optional=_TOO_LARGE),
        ],
        strict=False,  # The memory may hold zeros.
    ),
    defect(
        "ExtractImagePatches",
        "The gradient raises for images with no channels.",
        checks="gradients.empty",
        backend=EVERY_BACKEND,
        when=lambda _, inputs: inputs["images"].size == 0,
        failure="error",
        raises="InvalidArgumentError",
        message="does not start with segment_ids.shape",
        examples=Line([1.0], batch=2, channels=0).examples(
            "ExtractImagePatches", check="gradients.empty"
        ),
    ),
    defect(
        "BiasAddGrad",
        "The kernel sums in 16 bits, so a long sum stalls.",
        checks=VALUES,
        dtypes="bfloat16",
        when=lambda attrs, inputs: _positions(attrs, inputs) > SHORT_SUM,
        failure="value",
        max_error=stalled_sum(_positions),
        examples=[Example({"out_backprop": np.ones([5000, 3])}, dtype="bfloat16")],
    ),
    *_stalls(
        f"{OF_FILTER} {OF_INPUT}",
        LOW_PRECISION,
        [
            *Line(np.ones(5000)).examples(OF_FILTER, dtype="bfloat16"),
            *Line([1.0], filters=5000).examples(OF_INPUT, dtype="bfloat16"),
        ],
    ),
    *_stalls("Conv3D", "bfloat16", Line([1.0], channels=5000).examples("Conv3D", dtype="bfloat16")),
    *unless_onednn_runs(
        defect(
            "Conv3D",
            "With one filter or one window, the kernel sums in 16 bits, so a long sum stalls.",
            checks=VALUES,
            dtypes="float16",
            when=_is_a_long_product_with_a_vector,
            failure="value",
            max_error=stalled_sum(_terms),
            examples=Line([0.25, 0.25], size=2, channels=20_000, axis=0).examples(
                "Conv3D", dtype="float16"
            ),
        )
    ),
    *unless_onednn_runs(
        defect(
            f"{CONV_3D} {_POOL_3D}",
            SHIFTED,
            checks=f"{VALUES} {GRADIENTS}",
            when=leaves_out_the_end,
            failure=ANY_NUMBER,
            max_error=math.inf,
            examples=[
                *_LONG_STRIDE.examples("Conv3D", dtype="float64"),
                *_LONG_STRIDE.examples("AvgPool3D MaxPool3D"),
            ],
        )
    ),
    defect(
        DEPTHWISE,
        _IGNORES_DILATIONS,
        checks=GRADIENTS,
        when=is_dilated,
        failure="value",
        tensor="gradient.*",
        max_error=math.inf,
        examples=_ON_PADDING.examples(
            "DepthwiseConv2dNative", check="gradients.output", optional=DILATED
        ),
    ),
    defect(
        DEPTHWISE_GRADIENTS,
        _IGNORES_DILATIONS,
        checks=VALUES,
        when=is_dilated,
        failure=ANY_NUMBER,
        max_error=math.inf,
        examples=_ON_PADDING.examples(DEPTHWISE_GRADIENTS, dtype="float64", optional=DILATED),
    ),
    defect(
        "Conv2DBackpropFilter Conv3DBackpropFilterV2",
        "The kernel multiplies by zeros that it inserts, so a NaN or an infinity reaches other "
        "taps.",
        checks="values.special",
        when=lambda _, inputs: not np.isfinite(inputs["input"]).all(),
        failure="nan",
        examples=Line([1.0, np.nan, 1.0], stride=2).examples(
            "Conv3DBackpropFilterV2", dtype="float64", check="values.special"
        ),
    ),
    defect(
        "Conv2DBackpropFilter",
        "tf.vectorized_map over out_backprop alone joins the batch with the channels, which mixes "
        "up their groups.",
        checks="modes.vectorized",
        backend=EVERY_BACKEND,
        when=lambda attrs, inputs: (
            inputs["input"].shape[attrs["data_format"].index("C")] != inputs["filter_sizes"][2]
        ),
        failure="value",
        max_error=math.inf,
        message="over out_backprop,",
        examples=[Example(_TWO_GROUPS, check="modes.vectorized", optional=_GROUPS)],
    ),
    # Mistaken inputs.
    defect(
        "Conv2D Conv3D",
        "If the input or the output is empty, the filter's channels are not compared with the "
        "input's.",
        checks="inputs.raw",
        environment={"onednn": "off"},
        when=has_empty_output,
        failure="accepted",
        examples=[
            Example(
                Line([1.0], channels=3).arguments("Conv2D") | {"input": np.ones([1, 1, 1, 0])},
                op="Conv2D",
                check="inputs.raw",
            )
        ],
    ),
]
