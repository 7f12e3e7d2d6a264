"""Defects of second derivatives, of forward mode, and of gradients at zero."""

import functools
import math
from collections.abc import Callable

import numpy as np

from opdock import Example
from opdock_standard.defects import (
    EVERY_BACKEND,
    NEARS_FLOAT16_OVERFLOW,
    Values,
    defect,
    examples,
    only,
)
from opdock_standard.defects.elementwise import COMPLEX

FORWARD, SECOND = "gradients.forward_mode", "gradients.second_order"

# They lie in the gradient functions, from which TensorFlow derives forward mode too.
_defect = functools.partial(defect, backend=EVERY_BACKEND)


def has_a_zero(name: str) -> Callable[[Values, Values], bool]:
    return lambda _, inputs: bool((inputs[name] == 0).any())


def _has_an_empty_segment(_: Values, inputs: Values) -> bool:
    ids = inputs["segment_ids"]
    return bool(np.unique(ids[ids >= 0]).size < inputs.get("num_segments", ids.max(initial=-1) + 1))


def _has_a_small_channel_or_spread(_: Values, inputs: Values) -> bool:
    images = inputs["images"].astype(float)
    sizes = np.append(images, np.ptp(images, axis=-1))
    return bool(((sizes > 0) & (sizes**4 * NEARS_FLOAT16_OVERFLOW < 1)).any())


_WITH_A_ZERO = {"data": [0, 2], "segment_ids": [0, 0]}
_AFTER_A_GAP = {"data": [1], "segment_ids": [1]}
_THROUGH_A_COMPLEX_GRADIENT: list[tuple[str, str, Values]] = [
    ("Prod", "Cumprod", {"input": [1 + 1j, 2j, 3 - 1j], "reduction_indices": 0}),
    ("MatrixDeterminant", "Svd", {"input": [[1 + 1j, 2], [3, 5 - 2j]]}),
]
_TWO_PIXELS = {
    **dict.fromkeys(["y_backprop", "x"], np.reshape([1, -1], [2, 1, 1, 1])),
    "scale": [1],
    "reserve_space_1": [0],
    "reserve_space_2": [1],
}

DEFECTS = [
    _defect(
        "Xdivy",
        "Where x is 0, its gradient by x is 0, and not 1 / y.",
        checks="gradients.*",
        when=has_a_zero("x"),
        failure="value",
        tensor="z gradient.x gradient.y",
        max_error=math.inf,  # The terms that are left may cancel, or no longer do.
        examples=[Example({"x": 0, "y": 2}, check="gradients.z")],
    ),
    _defect(
        "Xlogy Xlog1py",
        "Its gradient by y calls Xdivy, whose own gradient is 0 where x is.",
        checks=SECOND,
        when=has_a_zero("x"),
        failure="value",
        tensor="gradient.x",
        max_error=math.inf,
        examples=[Example({"x": 0, "y": 2}, check=SECOND)],
    ),
    _defect(
        "Pow",
        "The second derivative of x ** 1 at 0 is NaN, since it multiplies 0 by 0 ** -1.",
        checks=SECOND,
        when=lambda _, inputs: ((inputs["x"] == 0) & (inputs["y"] == 1)).any(),
        failure="nan",
        tensor="gradient.x",
        examples=[Example({"x": 0, "y": 1}, check=SECOND)],
    ),
    _defect(
        "Cumprod",
        "Its gradient puts constants in place of zeros, so second derivatives there lack terms.",
        checks=SECOND,
        when=has_a_zero("x"),
        failure="value",
        tensor="gradient.x",
        max_error=math.inf,
        examples=[Example({"x": [0, 0], "axis": 0}, check=SECOND)],
    ),
    *(
        _defect(
            op,
            f"Its gradient calls {called}, whose own gradient is wrong for complex numbers.",
            checks=SECOND,
            dtypes=COMPLEX,
            failure="value",
            tensor="gradient.input",
            max_error=math.inf,
            examples=[Example(arguments, dtype="complex64", check=SECOND)],
        )
        for op, called, arguments in _THROUGH_A_COMPLEX_GRADIENT
    ),
    _defect(
        "SegmentProd",
        "Its gradient puts constants in place of zeros, so second derivatives there lack terms.",
        checks=SECOND,
        when=has_a_zero("data"),
        failure="value",
        tensor="gradient.data",
        max_error=math.inf,
        examples=[Example({**_WITH_A_ZERO, "data": [0, 0]}, check=SECOND)],
    ),
    _defect(
        "UnsortedSegmentProd",
        "Its gradient divides by zeros and drops the quotients, so second derivatives are NaN.",
        checks=SECOND,
        when=has_a_zero("data"),
        failure="nan value",
        tensor="gradient.data",
        max_error=math.inf,  # It also drops terms, as SegmentProd does.
        examples=[Example({**_WITH_A_ZERO, "num_segments": 1}, check=SECOND)],
    ),
    _defect(
        "SegmentMean SegmentMax SegmentMin UnsortedSegmentMax UnsortedSegmentMin",
        "Its gradient divides by a count of elements, so forward mode gives an empty segment NaN.",
        checks=FORWARD,
        when=_has_an_empty_segment,
        failure="nan",
        examples=[
            *examples("SegmentMean SegmentMax SegmentMin", _AFTER_A_GAP, check=FORWARD),
            *examples(
                "UnsortedSegmentMax UnsortedSegmentMin",
                {**_AFTER_A_GAP, "num_segments": 2},
                check=FORWARD,
            ),
        ],
    ),
    _defect(
        "FusedBatchNormGrad FusedBatchNormGradV3",
        "Its gradient takes the mean in the variance for a constant, which is right only for a "
        "first derivative.",
        checks=SECOND,
        attrs={"is_training": True},
        failure="value",
        tensor="gradient.x",
        max_error=math.inf,
        examples=[
            Example(_TWO_PIXELS, op="FusedBatchNormGrad", check=SECOND),
            Example({**_TWO_PIXELS, "reserve_space_3": 0}, op="FusedBatchNormGradV3", check=SECOND),
        ],
    ),
    _defect(
        "RGBToHSV",
        "Its gradient leaves out how a channel that is 0 moves the saturation.",
        checks="gradients.*",
        when=has_a_zero("images"),
        failure="value",
        max_error=math.inf,
        examples=[Example({"images": [0, 0.5, 1]}, check="gradients.output")],
    ),
    _defect(
        "RGBToHSV",
        "Its second derivative takes the fourth power of a channel's inverse, or of a spread's, "
        "which overflows below a sixteenth.",
        checks=SECOND,
        dtypes="float16",
        when=_has_a_small_channel_or_spread,
        failure="nan infinity",
        examples=[Example({"images": [0.03, 0.8, 0.4]}, dtype="float16", check=SECOND)],
    ),
    _defect(
        "ResizeBilinear",
        "ResizeBilinearGrad is declared not differentiable, so forward mode gives 0 with no error.",
        checks=FORWARD,
        failure="value",
        max_error=only(lambda symptom: symptom.got == 0),
        examples=[Example({"images": [[[[1]]]], "size": [1, 1]}, check=FORWARD)],
    ),
]
