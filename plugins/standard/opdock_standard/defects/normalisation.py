"""Defects of the CPU's kernels for normalisation and losses."""

import math
from typing import Any

import numpy as np

from opdock import Example, Symptom
from opdock.testing import epsilon
from opdock_standard.defects import (
    EVERY_BACKEND,
    LOW_PRECISION,
    NEARS_FLOAT16_OVERFLOW,
    VALUES,
    Values,
    defect,
    off_by_at_most,
    only,
    stalled_sum,
)
from opdock_standard.ops.local_response import sum_of_neighbours

_ONEDNN = {"onednn": "on"}
_ONE_CHANNEL = {"scale": [1], "offset": [0], "mean": [], "variance": []}


def _pixel(*channels: float) -> Any:
    return np.reshape(channels, [1, 1, 1, -1])


def _largest(array: Any) -> float:
    return float(np.abs(array.astype(float)).max())


def _keeps_a_running_sum(attrs: Values, inputs: Values) -> bool:
    return inputs["input"].shape[-1] > 384 and attrs["beta"] in (0.5, 1)


def _running_sums_error(symptom: Symptom) -> float:
    """Each channel may leave a rounding of the largest sum behind, beside a norm of `bias`."""
    attrs, input = symptom.attrs, symptom.inputs["input"]
    largest_sum = attrs["alpha"] * (2 * attrs["depth_radius"] + 1) * _largest(input) ** 2
    return float(input.shape[-1] * epsilon(attrs["T"]) * (1 + largest_sum / attrs["bias"]))


def _rounded_logarithms_error(symptom: Symptom) -> float:
    """The logarithm and its product with beta each cost a rounding of the exponent."""
    attrs, input = symptom.attrs, symptom.inputs["input"]
    largest_sum = attrs["alpha"] * (2 * attrs["depth_radius"] + 1) * _largest(input) ** 2
    logarithm = np.abs(np.log([attrs["bias"], attrs["bias"] + largest_sum])).max()
    return float(symptom.tolerance + epsilon("float16") * abs(attrs["beta"]) * logarithm)


def _squares_overflow(attrs: Values, inputs: Values) -> bool:
    images = inputs["input" if "input" in inputs else "input_image"].astype(float)
    sums = sum_of_neighbours(images**2, attrs["depth_radius"])
    return bool((sums > NEARS_FLOAT16_OVERFLOW).any())


def _neighbours(attrs: Values, inputs: Values) -> int:
    return int(min(2 * attrs["depth_radius"] + 1, inputs["input_image"].shape[-1]))


def _underflowing_terms(attrs: Values, inputs: Values) -> float:
    """Each term loses the smallest subnormal number, times the factors that come after alpha."""
    factors = (1 + _largest(inputs["input_grads"])) * (1 + _largest(inputs["output_image"]))
    return float(_neighbours(attrs, inputs) * 2.0**-24 * factors / min(attrs["bias"], 1))


def _rows(_: Values, inputs: Values) -> int:
    return int(inputs["x"].size // inputs["scale"].size)


DEFECTS = [
    defect(
        "SoftmaxCrossEntropyWithLogits",
        "The gradient of labels is not summed over the rows that they were broadcast to.",
        checks="gradients.*",
        backend=EVERY_BACKEND,
        when=lambda _, inputs: inputs["labels"].shape != inputs["features"].shape,
        failure="shape",
        tensor="gradient.labels",
        examples=[
            Example({"features": np.zeros([3, 2]), "labels": [[0.5, 0.5]]}, check="gradients.loss")
        ],
    ),
    defect(
        "SoftmaxCrossEntropyWithLogits",
        "No gradient flows from backprop to labels.",
        checks="gradients.backprop gradients.sizes gradients.empty gradients.threads",
        backend=EVERY_BACKEND,
        failure="value",
        tensor="gradient.labels",
        max_error=math.inf,
        examples=[
            Example({"features": [[0, 0]], "labels": [[0.5, 0.5]]}, check="gradients.backprop")
        ],
    ),
    *(
        defect(
            "Softmax",
            "A probability just above the smallest normal number is flushed to 0.",
            checks=VALUES,
            dtypes=dtype,
            environment=environment,
            failure="value",
            max_error=off_by_at_most(lambda *_: 2.0**-124),
            examples=[Example({"logits": logits}, dtype=dtype)],
        )
        for dtype, environment, logits in [
            ("float32", _ONEDNN, [0, -87.3]),
            ("bfloat16", None, [0.328125, -87]),
        ]
    ),
    defect(
        "Softmax",
        "In a row with NaN or +inf only that element is NaN, where without oneDNN the whole row "
        "is.",
        checks="values.special",
        dtypes=f"float32 {LOW_PRECISION}",
        environment=_ONEDNN,
        when=lambda _, inputs: not (inputs["logits"].astype(float) < np.inf).all(),
        failure="finite",
        examples=[Example({"logits": [-1, np.inf]}, check="values.special")],
    ),
    defect(
        "LRN",
        "The kernel multiplies by a band matrix, so a NaN or an infinity reaches every channel.",
        checks="values.special",
        when=lambda _, inputs: not np.isfinite(inputs["input"]).all(),
        failure="nan",
        examples=[
            Example(
                {"input": _pixel(1, 1, np.nan), "depth_radius": 1},
                dtype="float16",
                check="values.special",
            )
        ],
    ),
    defect(
        "LRN",
        "The kernel makes a matrix with a row and a column for each channel, so with very many it "
        "runs out of memory.",
        checks="values.long gradients.sizes",
        when=lambda _, inputs: inputs["input"].shape[-1] > 20_000,
        failure="crash",
        examples=[
            Example(
                {"input": np.broadcast_to(1.0, [1, 1, 1, 10**6]), "beta": 0.75}, check="values.long"
            )
        ],
    ),
    defect(
        "LRN",
        "Past 384 channels the kernel keeps a running sum, so one large number spoils all later "
        "channels.",
        checks=f"{VALUES} gradients.sizes",
        when=_keeps_a_running_sum,
        failure="value nan infinity",
        max_error=_running_sums_error,
        examples=[
            Example(
                {"input": _pixel(100, *[1] * 399), "depth_radius": 1, "beta": 1.0}, dtype="float16"
            )
        ],
    ),
    defect(
        "LRN",
        "It takes the power through a logarithm in 16 bits, so a large norm loses digits.",
        checks=VALUES,
        dtypes="float16",
        when=lambda attrs, _: attrs["beta"] not in (0.5, 1),
        failure="value",
        max_error=_rounded_logarithms_error,
        examples=[Example({"input": _pixel(254), "beta": 0.75}, dtype="float16")],
    ),
    *(
        defect(
            op,
            "It squares in float16, which overflows long before the result does.",
            checks=VALUES,
            dtypes="float16",
            when=_squares_overflow,
            failure="value nan",
            max_error=max_error,
            examples=[Example(dict.fromkeys(names.split(), _pixel(300)), dtype="float16")],
        )
        for op, names, max_error in [
            ("LRN", "input", only(lambda symptom: symptom.got == 0)),
            # The terms that are left may cancel, or no longer do.
            ("LRNGrad", "input_grads input_image output_image", math.inf),
        ]
    ),
    defect(
        "LRNGrad",
        "The kernel sums a wide window in 16 bits.",
        checks=VALUES,
        dtypes=LOW_PRECISION,
        when=lambda attrs, inputs: _neighbours(attrs, inputs) > 8,
        failure="value",
        # The tolerance is 8 roundings of the terms' sizes, and each term may cost one more.
        max_error=lambda s: s.tolerance * (1 + _neighbours(s.attrs, s.inputs) / 8),
        examples=[
            Example(
                dict.fromkeys(
                    ["input_grads", "input_image", "output_image"], np.ones([1, 1, 1, 99])
                )
                | {"depth_radius": 99, "alpha": 1e-4, "beta": 1.0},
                dtype="float16",
            )
        ],
    ),
    defect(
        "LRNGrad",
        "It multiplies by alpha first, so with a small alpha its terms underflow.",
        checks=VALUES,
        dtypes="float16",
        when=lambda attrs, _: attrs["alpha"] < 1e-3,
        failure="value",
        max_error=off_by_at_most(_underflowing_terms),
        examples=[
            Example(
                dict.fromkeys(["input_image", "output_image"], _pixel(0.001, 1))
                | {"input_grads": _pixel(1e4, 0), "depth_radius": 1, "alpha": 1e-5},
                dtype="float16",
            )
        ],
    ),
    defect(
        "FusedBatchNorm FusedBatchNormV3",
        "The variance is summed one term at a time, so that of a large batch drifts.",
        checks=VALUES,
        attrs={"is_training": True},
        when=lambda attrs, inputs: _rows(attrs, inputs) > 2_000,
        failure="value",
        tensor="batch_variance y",
        max_error=stalled_sum(_rows, "float32"),
        examples=[Example({"x": np.resize([1.1, -1.1], [100_000, 1, 1, 1]), **_ONE_CHANNEL})],
    ),
    # Mistaken inputs.
    defect(
        "FusedBatchNorm FusedBatchNormV3 FusedBatchNormGrad FusedBatchNormGradV3",
        "The rank of x is not compared with the data format.",
        checks="inputs.raw",
        environment={"onednn": "off"},
        when=lambda attrs, inputs: {inputs["x"].ndim, len(attrs["data_format"])} == {4, 5},
        failure="accepted",
        examples=[
            Example({"x": np.ones([1] * 5), **_ONE_CHANNEL}, op=op, check="inputs.raw")
            for op in ("FusedBatchNorm", "FusedBatchNormV3")
        ],
    ),
    defect(
        "FusedBatchNormV3 FusedBatchNormGradV3",
        "An x of rank 4 is taken for a 3-D data format too.",
        checks="inputs.raw",
        environment=_ONEDNN,
        when=lambda attrs, inputs: (inputs["x"].ndim, len(attrs["data_format"])) == (4, 5),
        failure="accepted",
        examples=[
            Example(
                {"x": _pixel(1), "data_format": "NDHWC", **_ONE_CHANNEL},
                op="FusedBatchNormV3",
                check="inputs.raw",
            )
        ],
    ),
]
