"""Defects of oneDNN's kernels for convolution."""

import functools
import math
from collections.abc import Callable

import numpy as np

from opdock import Example, ExpectedFailure
from opdock_standard.defects import ANY_NUMBER, BACKWARD, GRADIENTS, VALUES, Values, defect
from opdock_standard.defects.windows import (
    DEPTHWISE,
    DEPTHWISE_GRADIENTS,
    DILATED,
    FORWARD,
    OF_FILTER,
    OF_INPUT,
)
from opdock_standard.window_calls import (
    Line,
    axes,
    has_empty_output,
    is_dilated,
    is_longer_than_the_input,
)

_defect = functools.partial(defect, environment={"onednn": "on"})
# A report does not say which instructions oneDNN uses, so these need not fail.
_on_some_cpus = functools.partial(
    defect, environment={"onednn": "on", "instruction_sets": "*avx512f*"}, strict=False
)

_EVERY_RUN = f"{VALUES} {BACKWARD} shapes placement.* state.inputs"
_WRONG_SHAPE = (
    "With an empty batch, or a VALID window that is larger than the input, the output should be "
    "empty and gets the input's shape."
)
_NO_SAMPLES = Line([1.0], batch=0, filters=2)


def _strides_past_the_depth(attrs: Values, inputs: Values) -> bool:
    depth = axes(attrs, inputs)[0]
    return depth.reach >= depth.length and depth.stride > 1 and attrs["padding"] == "SAME"


def _is_narrower_than_a_stride(attrs: Values, inputs: Values) -> bool:
    width = axes(attrs, inputs)[-1]
    return width.length < width.stride and attrs["padding"] != "VALID"


def _is_one_deep_column(attrs: Values, inputs: Values) -> bool:
    *_, height, width = axes(attrs, inputs)
    sizes = inputs["filter"].shape if "filter" in inputs else inputs["filter_sizes"]
    is_column = width.reach == 1 and width.length <= width.stride and height.reach > 1
    return is_column and height.reach * max(sizes[-2:]) > 2048


def _wrong_filter_gradient(
    ops: str, callers: str, reason: str, dtype: str, when: Callable[..., bool], line: Line
) -> list[ExpectedFailure]:
    """The defect of gradient ops, and of the ops whose gradient calls them."""
    wrong = functools.partial(
        _on_some_cpus,
        reason=reason,
        dtypes=dtype,
        when=when,
        failure=f"{ANY_NUMBER} crash",
        max_error=math.inf,
    )
    of_callers = line.examples(callers.split()[0], dtype=dtype, check="gradients.output")
    return [
        wrong(ops, checks=_EVERY_RUN, tensor="output", examples=line.examples(ops, dtype=dtype)),
        wrong(callers, checks=BACKWARD, tensor="gradient.filter", examples=of_callers),
    ]


def _mistake(op: str, **wrong: object) -> Example:
    return Example(Line([1.0]).arguments(op) | wrong, op=op, check="inputs.raw")


DEFECTS = [
    _defect(
        FORWARD,
        _WRONG_SHAPE,
        checks=f"{VALUES} shapes",
        when=has_empty_output,
        failure="shape",
        examples=_NO_SAMPLES.examples(FORWARD, check="shapes.empty"),
    ),
    _defect(
        f"{OF_FILTER} {OF_INPUT}",
        _WRONG_SHAPE,
        checks=GRADIENTS,
        when=has_empty_output,
        failure="shape",
        tensor="gradient.out_backprop",
        examples=_NO_SAMPLES.examples(f"{OF_FILTER} {OF_INPUT}", check="gradients.empty"),
    ),
    *(
        _defect(
            ops,
            "With dilations and without SAME padding, the gradient kernels abort the call.",
            checks=checks,
            dtypes="float32 float16 bfloat16",
            when=is_dilated,
            failure="error",
            raises="AbortedError",
            message="could not create a primitive descriptor",
            examples=Line(np.ones(3), size=2, dilation=2).examples(
                ops, check=check, optional=DILATED
            ),
        )
        for ops, checks, check in (
            (DEPTHWISE_GRADIENTS, _EVERY_RUN, "values"),
            (DEPTHWISE.split()[0], BACKWARD, "gradients.output"),
        )
    ),
    *(
        _defect(
            "Conv2D",
            "Grappler fuses it with a batch norm and Tanh, for which there is no kernel.",
            checks="modes.fused_batch_norm",
            dtypes=dtypes,
            failure="error",
            raises="UnimplementedError",
            message="Fusion is not implemented",
            strict=dtypes == "float32",  # oneDNN takes the others only on some CPUs.
        )
        for dtypes in ("float32", "float16 bfloat16")
    ),
    *_wrong_filter_gradient(
        "Conv3DBackpropFilterV2",
        "Conv3D Conv3DBackpropInputV2",
        "With AVX-512, the gradient of a strided filter as deep as its input reads past a sample.",
        "float32",
        _strides_past_the_depth,
        Line(np.ones(7), size=7, stride=2, padding="SAME", batch=2, axis=0),
    ),
    *_wrong_filter_gradient(
        "Conv3DBackpropFilterV2",
        "Conv3D Conv3DBackpropInputV2",
        "With AVX-512, the gradient of a filter that is longer than its input reads other memory.",
        "bfloat16",
        is_longer_than_the_input,
        Line([1.0, 2.0], size=3, padding="SAME", batch=2, axis=0),
    ),
    _on_some_cpus(
        "Conv2DBackpropInput Conv3DBackpropInputV2",
        "With AVX-512, a result that should be infinite can be NaN.",
        checks="values.special",
        dtypes="bfloat16",
        when=lambda _, inputs: any(np.isinf(inputs[n]).any() for n in ("filter", "out_backprop")),
        failure="nan",
        examples=Line([1.0, 1.0], size=2, upstream=np.inf).examples(
            "Conv2DBackpropInput Conv3DBackpropInputV2", dtype="bfloat16", check="values.special"
        ),
    ),
    _on_some_cpus(
        "Conv2D Conv2DBackpropInput Conv2DBackpropFilter "
        "Conv3D Conv3DBackpropInputV2 Conv3DBackpropFilterV2",
        "With AVX-512, where the output is one column and a window has thousands of terms, the "
        "kernel multiplies other memory by zeros, so a NaN that was left there reaches the result.",
        checks=f"{VALUES} {GRADIENTS}",
        dtypes="float32",
        when=_is_one_deep_column,
        failure="nan",
        examples=Line(np.ones(3), size=2, channels=2049, axis=0).examples(
            "Conv2D", check="values.long"
        ),
    ),
    *_wrong_filter_gradient(
        OF_FILTER,
        f"{FORWARD} {OF_INPUT}",
        "With AMX, where a padded input is narrower than the stride, the filter's gradient takes "
        "other memory for the padding, or crashes.",
        "bfloat16",
        _is_narrower_than_a_stride,
        Line([1.0], size=2, stride=2, padding="SAME", batch=2),
    ),
    _on_some_cpus(
        f"{FORWARD} DepthwiseConv2dNativeBackpropFilter",
        "With AMX, the kernel multiplies elements next to a window by zeros, so a NaN or an "
        "infinity reaches results that do not depend on it.",
        checks="values.special",
        dtypes="bfloat16",
        when=lambda _, inputs: not np.isfinite(inputs["input"]).all(),
        failure="nan",
        examples=Line([1.0] * 7 + [np.nan], size=7, batch=2, channels=5, filters=6).examples(
            FORWARD, dtype="bfloat16", check="values.special"
        ),
    ),
    # Mistaken inputs.
    *(
        _defect(
            ops,
            "Sizes that are no vector abort the process.",
            checks="inputs.raw",
            when=lambda _, inputs, name=name: inputs[name].ndim != 1,
            failure="crash",
            examples=[_mistake(op, **{name: 1}) for op in ops.split()],
            tensorflow=versions,
            strict=not versions,
        )
        for ops, name, versions in (
            (OF_INPUT, "input_sizes", ""),
            (OF_FILTER, "filter_sizes", "<2.22"),
        )
    ),
    _defect(
        f"{FORWARD} {OF_FILTER} {OF_INPUT}",
        "If one input is empty, no shape is checked.",
        checks="inputs.raw",
        when=lambda _, inputs: any(array.size == 0 for array in inputs.values()),
        failure="accepted",
        examples=[_mistake("Conv2DBackpropInput", filter=np.ones(0))],
    ),
]
