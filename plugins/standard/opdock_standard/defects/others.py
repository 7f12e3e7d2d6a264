"""Defects of Conv, LogMatrixDeterminant and ListDiff."""

import math
from collections.abc import Callable

import numpy as np

from opdock import Example
from opdock_standard.defects import (
    ANY_NUMBER,
    EVERY_BACKEND,
    EVERY_CHECK,
    LOW_PRECISION,
    VALUES,
    Values,
    defect,
    examples,
    long_sums,
)
from opdock_standard.defects.elementwise import COMPLEX
from opdock_standard.defects.windows import SHIFTED, leaves_out_the_end
from opdock_standard.window_calls import Line, has_empty_output, has_no_window

Condition = Callable[[Values, Values], bool]


def _with_one_batch_axis(holds: Condition) -> Condition:
    """A condition of Conv2D and Conv3D, for Conv."""

    def for_conv(attrs: Values, inputs: Values) -> bool:
        input, count, rank = inputs["input"], attrs["batch_dims"], inputs["filter"].ndim
        flat = input.reshape(math.prod(input.shape[:count]), *input.shape[count:])
        data_format = "NCHW" if attrs["data_format"] == "CHANNELS_FIRST" else "NHWC"
        own = {"data_format": data_format, "dilations": attrs["dilations"] or [1] * rank}
        return holds({**attrs, **own}, {**inputs, "input": flat})

    return for_conv


def _is_3d(_: Values, inputs: Values) -> bool:
    return bool(inputs["filter"].ndim == 5)


def _terms_in_3d(attrs: Values, inputs: Values) -> int:
    return math.prod(inputs["filter"].shape[:-1]) if _is_3d(attrs, inputs) else 0


def _has_unlike_zeros(_: Values, inputs: Values) -> bool:
    both = np.concatenate([inputs["x"], inputs["y"]]).astype(float)
    return len(set(np.signbit(both[both == 0]))) == 2


_NO_PADDING = {"padding": "EXPLICIT", "explicit_paddings": [0] * 10}
_PADDED_TO_NOTHING = Line([1.0]).arguments("Conv3D") | _NO_PADDING
_EXPLICIT = "the kernel does not take explicit padding in three dimensions"

DEFECTS = [
    defect(
        "Conv",
        "In three dimensions it reads explicit padding for two of them, and takes -1 for the "
        "third. It aborts unless that leaves the output empty.",
        checks=EVERY_CHECK,
        attrs={"padding": "EXPLICIT"},
        when=_is_3d,
        failure="shape crash",
        examples=[Example(Line([1.0, 1.0]).arguments("Conv3D") | _NO_PADDING, optional=_EXPLICIT)],
    ),
    defect(
        "Conv",
        "The shape function refuses explicit padding in three dimensions, which the kernel takes.",
        checks="shapes.inferred placement.graph modes.*",
        backend=EVERY_BACKEND,
        failure="error",
        raises="ValueError",
        message="Explicit padding not supported for 3D",
        examples=[Example(_PADDED_TO_NOTHING, check="shapes.inferred", optional=_EXPLICIT)],
    ),
    defect(
        "Conv",
        "An empty output has one batch axis, however many the input has.",
        checks=f"shapes {VALUES}",
        when=lambda attrs, inputs: (
            attrs["batch_dims"] > 1 and _with_one_batch_axis(has_empty_output)(attrs, inputs)
        ),
        failure="shape",
        examples=[
            Example(
                Line([1.0]).arguments("Conv2D")
                | {"input": np.ones([2, 0, 1, 1, 1]), "batch_dims": 2}
            )
        ],
    ),
    defect(
        "Conv",
        f"In three dimensions it has this defect of Conv3D. {SHIFTED}",
        checks=VALUES,
        when=_with_one_batch_axis(lambda *call: _is_3d(*call) and leaves_out_the_end(*call)),
        failure=ANY_NUMBER,
        max_error=math.inf,
        examples=[Example(Line([1.0, 2.0, 3.0], stride=3, padding="SAME").arguments("Conv3D"))],
    ),
    defect(
        "Conv",
        "In three dimensions the kernel sums in 16 bits, so a long sum stalls.",
        checks=VALUES,
        dtypes="bfloat16",
        examples=[Example(Line([1.0], channels=5000).arguments("Conv3D"), dtype="bfloat16")],
        **long_sums(_terms_in_3d),
    ),
    defect(
        "Conv",
        "The shape function refuses a window larger than its input, where the kernel gives no "
        "output.",
        checks="shapes.inferred placement.graph",
        backend=EVERY_BACKEND,
        when=_with_one_batch_axis(has_no_window),
        failure="error",
        message="Negative dimension size",
        examples=[Example(Line([1.0], size=2).arguments("Conv2D"), check="shapes.inferred")],
    ),
    defect(
        "LogMatrixDeterminant",
        "Its gradient takes the sign for a constant and the logarithm for that of the determinant "
        "itself, which is right only for real matrices.",
        checks="gradients.*",
        dtypes=COMPLEX,
        backend=EVERY_BACKEND,
        failure="value",
        max_error=math.inf,
        examples=[
            Example({"input": [[1j]]}, dtype="complex64", check=f"gradients.{output}")
            for output in ("sign", "log_abs_determinant")
        ],
    ),
    defect(
        "ListDiff",
        "In 16 bits it may take 0 and -0 for two values. In float32 they are one.",
        checks=f"shapes {VALUES}",
        dtypes=LOW_PRECISION,
        when=_has_unlike_zeros,
        failure="shape",
        examples=examples("", {"x": [-0.0], "y": [0.0]}, "bfloat16"),
        strict=False,  # The two may meet in the hash table.
    ),
]
