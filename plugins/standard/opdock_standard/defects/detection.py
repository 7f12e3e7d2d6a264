"""Defects of the CPU's kernels that select boxes and resample images."""

import math

import numpy as np

from opdock import Example, Symptom
from opdock_standard.defects import (
    BACKWARD,
    EVERY_BACKEND,
    LOW_PRECISION,
    VALUES,
    Values,
    defect,
    examples,
    off_by_at_most,
    once_for_each_call,
    only,
)
from opdock_standard.ops.resampling import centres_of, source_points

_TABLE = 1024
_FROM_A_TABLE = "It takes its weights from a table, which rounds a coordinate to 1/1024 of a pixel."
_TWO_PIXELS = [[[[0], [1]]]]
_THIRDS = {"images": _TWO_PIXELS, "size": [1, 3]}
_LIMITS = {
    "max_output_size_per_class": 2,
    "max_total_size": 1,
    "iou_threshold": 0.5,
    "score_threshold": -9,
}
_RESIZED, _TRANSFORMED = "gradients.resized_images", "gradients.transformed_images"


def _transform(x_scale: float, x_shift: float = 0, **attrs: str) -> Values:
    return {
        "images": _TWO_PIXELS,
        "transforms": [[x_scale, 0, x_shift, 0, 1, 0, 0, 0]],
        "output_shape": [1, 2],
        "fill_value": 0,
        "interpolation": "BILINEAR",
        **attrs,
    }


@once_for_each_call
def _peak(_: Values, inputs: Values) -> float:
    return float(np.abs(inputs["images"].astype(float)).max(initial=0))


@once_for_each_call
def _falls_between_entries(attrs: Values, inputs: Values) -> bool:
    flags = attrs["align_corners"], attrs["half_pixel_centers"]
    axes = zip(inputs["images"].shape[1:3], inputs["size"].tolist(), strict=True)
    return any((centres_of(*axis, *flags) * _TABLE % 1).any() for axis in axes)


def _readers_of_a_pixel(_: Values, inputs: Values) -> float:
    size = inputs["size"]
    return float(np.minimum(size, 4 * size / inputs["images"].shape[1:3] + 1).prod())


@once_for_each_call
def _wraps_badly(_: Values, inputs: Values) -> bool:
    points = source_points(inputs["transforms"].astype(float), inputs["output_shape"])
    last = np.reshape(inputs["images"].shape[1:3], (2, 1, 1, 1)) - 1
    is_wrong = (points % (last + 1) > last) | (points >= 2 * last) | (points <= -last)
    return bool((is_wrong & (last > 0)).any())


def _is_more_than_a_shift(attrs: Values, inputs: Values) -> bool:
    is_shift = (inputs["transforms"][:, [0, 1, 3, 4, 6, 7]] == [1, 0, 0, 1, 0, 0]).all()
    return not is_shift or attrs["fill_mode"] != "CONSTANT"


def _has_overflowed(symptom: Symptom) -> bool:
    limits = np.iinfo(symptom.attrs["dtype"])
    return bool(symptom.got == limits.min and symptom.expected > limits.max * (1 - 2.0**-22))


def _keeps_a_score_below_minus_one(_: Values, inputs: Values) -> bool:
    return bool(((inputs["scores"] <= -1) & (inputs["scores"] > inputs["score_threshold"])).any())


DEFECTS = [
    defect(
        "CombinedNonMaxSuppression",
        "Its empty places have the score -1, and push out the boxes that score no more than that.",
        checks=VALUES,
        when=_keeps_a_score_below_minus_one,
        failure="value",
        max_error=math.inf,
        examples=[Example({"boxes": [[[[0, 0, 1, 1]]] * 2], "scores": [[[-2], [-3]]], **_LIMITS})],
    ),
    defect(
        "CombinedNonMaxSuppression",
        "The process dies if the scores have too few axes.",
        checks="inputs.raw",
        when=lambda _, inputs: inputs["scores"].ndim < 3,
        failure="crash",
        examples=[
            Example({"boxes": [[[[0, 0, 1, 1]]]], "scores": [[1]], **_LIMITS}, check="inputs.raw")
        ],
    ),
    defect(
        "ResizeBicubic",
        _FROM_A_TABLE,
        checks=VALUES,
        when=_falls_between_entries,
        failure="value",
        tensor="resized_images",
        # Half an entry along two axes, times the slopes of the weights, which add up to below 8.
        max_error=off_by_at_most(lambda attrs, inputs: 8 / _TABLE * _peak(attrs, inputs)),
        examples=[Example(_THIRDS)],
    ),
    defect(
        "ResizeBicubic",
        _FROM_A_TABLE,
        checks="gradients.*",
        dtypes="float32 float64",
        when=_falls_between_entries,
        failure="value",
        tensor="gradient.images",
        max_error=off_by_at_most(lambda *call: 2 / _TABLE * _readers_of_a_pixel(*call)),
        examples=[Example(_THIRDS, check=_RESIZED)],
    ),
    defect(
        "ResizeBicubic",
        "Images of 16 bits get no gradient, and no error says so.",
        checks="gradients.*",
        dtypes=LOW_PRECISION,
        backend=EVERY_BACKEND,
        failure="value",
        tensor="gradient.images",
        max_error=only(lambda symptom: symptom.got == 0),
        examples=examples("", {"images": [[[[1]]]], "size": [1, 1]}, LOW_PRECISION, check=_RESIZED),
    ),
    defect(
        "ScaleAndTranslate",
        "The gradient calls an op that takes only float32.",
        checks=BACKWARD,
        dtypes=f"float64 {LOW_PRECISION}",
        backend=EVERY_BACKEND,
        failure="error",
        raises="InvalidArgumentError TypeError",
        message="ScaleAndTranslateGrad",
        examples=examples(
            "",
            {"images": [[[[1]]]], "size": [1, 1], "scale": [1, 1], "translation": [0, 0]},
            f"float64 {LOW_PRECISION}",
            check=_RESIZED,
        ),
    ),
    defect(
        "ImageProjectiveTransformV3",
        "WRAP counts its periods one pixel too short, and never goes from the last pixel to the "
        "first.",
        checks=VALUES,
        attrs={"fill_mode": "WRAP"},
        when=_wraps_badly,
        failure="value",
        max_error=off_by_at_most(lambda *call: 2 * _peak(*call)),
        examples=[Example(_transform(1, 2, fill_mode="WRAP"))],
    ),
    defect(
        "ImageProjectiveTransformV3",
        "It interpolates in float32, which rounds the largest integers to one that overflows.",
        checks=VALUES,
        dtypes="int32 int64",
        attrs={"interpolation": "BILINEAR"},
        failure="value",
        max_error=only(_has_overflowed),
        examples=[Example({**_transform(1), "images": [[[[0], [2**31 - 1]]]]}, dtype="int32")],
    ),
    defect(
        "ImageProjectiveTransformV3",
        "The gradient applies the inverse transform, which is right only for a shift with a "
        "constant fill.",
        checks="gradients.*",
        backend=EVERY_BACKEND,
        when=_is_more_than_a_shift,
        failure="value nan",
        tensor="gradient.images",
        max_error=math.inf,
        examples=[Example(_transform(0.5), check=_TRANSFORMED)],
    ),
    defect(
        "ImageProjectiveTransformV3",
        "The gradient raises for a transform that has no inverse.",
        checks=BACKWARD,
        backend=EVERY_BACKEND,
        failure="error",
        raises="InvalidArgumentError",
        message="Input is not invertible",
        examples=[Example(_transform(0), check=_TRANSFORMED)],
    ),
    defect(
        "ImageProjectiveTransformV3",
        "The gradient refuses bfloat16.",
        checks=BACKWARD,
        dtypes="bfloat16",
        backend=EVERY_BACKEND,
        failure="error",
        raises="TypeError",
        message="Invalid dtype",
        examples=[Example(_transform(1), dtype="bfloat16", check=_TRANSFORMED)],
    ),
    defect(
        "Dilation2D",
        "A window of nothing but -inf gives the lowest finite number.",
        checks=VALUES,
        dtypes=f"float32 float64 {LOW_PRECISION}",
        failure="finite",
        when=lambda _, inputs: any((each == -np.inf).any() for each in inputs.values()),
        examples=[
            Example(
                {
                    "input": [[[[-np.inf]]]],
                    "filter": [[[0]]],
                    "strides": [1, 1, 1, 1],
                    "rates": [1, 1, 1, 1],
                    "padding": "VALID",
                },
                check="values.special",
            )
        ],
    ),
]
