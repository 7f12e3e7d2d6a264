"""Defects of the CPU's kernels for matrices, transforms and images."""

import math

import numpy as np

from opdock import Example
from opdock_standard.defects import (
    BACKWARD,
    EVERY_BACKEND,
    LOW_PRECISION,
    NEARS_FLOAT16_OVERFLOW,
    SHORT_SUM,
    VALUES,
    Values,
    defect,
    off_by_at_most,
    stalled_sum,
)
from opdock_standard.defects.elementwise import COMPLEX

_CROPPED = "The gradient is wrong, or raises, for an input that the op crops."
_LAST_PIXEL = (
    "Rounding can put the last pixel of a box that ends on the image's edge outside of the image. "
    "It then gets the extrapolation value, and no gradient."
)
_RACE = "Threads add the gradients of boxes to one image without a lock, and so lose some."
_OPEN_BAND = (
    "Where a size is open, MatrixSetDiagV3's shape function refuses a band of several diagonals. "
    "MatrixDiagPartV3's gradient calls that op."
)
_FEWEST_ELEMENTS_FOR_THREADS = 900
_UNLIKE_AXES = {"inputs": [np.ones(0), np.ones(2)], "equation": "a,a->"}
_MIXED = {"Tb": "int8", "Tout": "bfloat16"}
_WHOLE_IMAGE = {"boxes": [[0, 0, 1, 1]], "box_ind": [0]}
_MANY_BOXES = {"boxes": np.full([10_000, 4], 0.5), "box_ind": np.zeros(10_000, int)}


def _is_cropped(_: Values, inputs: Values) -> bool:
    input, (*others, last) = inputs["input"], inputs["fft_length"]
    needed = (*others, last // 2 + 1 if input.dtype.kind == "c" else last)
    return bool(np.greater(input.shape[-len(needed) :], needed).any())


def _cropped(op: str, input: object, length: list[int]) -> Example:
    return Example({"input": input, "fft_length": length}, op=op, check="gradients.output")


def _einsum_terms(attrs: Values, inputs: Values) -> int:
    ones = (np.ones(operand.shape) for operand in inputs["inputs"])
    return int(np.max(np.einsum(attrs["equation"], *ones)))


def _inner_size(attrs: Values, inputs: Values) -> int:
    return int(inputs["x"].shape[-2 if attrs["adj_x"] else -1])


def _rounds_past_the_edge(_: Values, inputs: Values) -> bool:
    """Whether the last coordinate of a box that ends on the edge lies outside, in float32."""
    if "grads" in inputs:
        lengths, sizes = inputs["image_size"][1:3], inputs["grads"].shape[1:3]
    else:
        lengths, sizes = inputs["image"].shape[1:3], inputs["crop_size"]
    starts, ends = inputs["boxes"][:, :2], inputs["boxes"][:, 2:]
    edge, steps = (np.array(each, np.float32) - 1 for each in (lengths, sizes))
    first, step = starts * edge, (ends - starts) * edge / steps
    fused = (first + steps.astype(float) * step).astype(np.float32)
    lasts = np.array([first + steps * step, fused])
    return bool((np.isin(ends, (0, 1)) & ((lasts < 0) | (lasts > edge))).any())


def _has_a_tiny_spread(_: Values, inputs: Values) -> bool:
    spreads = np.ptp(inputs["images"].astype(float), axis=-1)
    return bool(((spreads > 0) & (spreads * NEARS_FLOAT16_OVERFLOW < 1)).any())


def _has_an_empty_operand(_: Values, inputs: Values) -> bool:
    return any(each.size == 0 for each in inputs["inputs"])


def _boxes_in_one_image(inputs: Values) -> int:
    return int(np.bincount(inputs["box_ind"]).max(initial=0))


def _pixels_in_one_image(_: Values, inputs: Values) -> int:
    return int(_boxes_in_one_image(inputs) * math.prod(inputs["grads"].shape[1:3]))


def _is_shared_by_threads(_: Values, inputs: Values) -> bool:
    if "grads" in inputs:
        elements = inputs["grads"].size
    else:
        elements = inputs["box_ind"].size * inputs["crop_size"].prod() * inputs["image"].shape[-1]
    return bool(_boxes_in_one_image(inputs) > 1 and elements > _FEWEST_ELEMENTS_FOR_THREADS)


DEFECTS = [
    defect(
        "Svd",
        "With full matrices that are far from square, even the singular values have no gradient.",
        checks=BACKWARD,
        backend=EVERY_BACKEND,
        attrs={"full_matrices": True},
        when=lambda _, inputs: np.ptp(inputs["input"].shape[-2:]) > 1,
        failure="error",
        raises="NotImplementedError",
        message="svd gradient is not implemented",
        examples=[Example({"input": [[1, 2, 3]], "full_matrices": True}, check="gradients.s")],
    ),
    defect(
        "Svd",
        "The gradient uses the imaginary part of the gradient of s, although s is real.",
        checks="gradients.s gradients.sizes gradients.empty gradients.threads",
        dtypes=COMPLEX,
        backend=EVERY_BACKEND,
        failure="value",
        tensor="gradient.input",
        max_error=math.inf,
        examples=[Example({"input": [[2]]}, dtype="complex64", check="gradients.s")],
    ),
    defect(
        "Svd",
        "The gradient of u and v needs the matrices' sizes when the graph is built.",
        checks="modes.*",
        backend=EVERY_BACKEND,
        attrs={"compute_uv": True},
        failure="error",
        raises="NotImplementedError",
        message="unknown inner matrix shape",
        examples=[Example({"input": [[2]]}, check="modes.function")],
        strict=False,  # Only the full profile traces this gradient.
    ),
    defect(
        "Qr",
        "It takes numbers below the diagonal for 0 if their squares underflow.",
        checks=VALUES,
        dtypes="float16",
        failure="value",
        tensor="q?r",
        # The root of the smallest normal number is 0.008.
        max_error=off_by_at_most(lambda *_: 0.01),
        examples=[Example({"input": [[0], [0.002]]}, dtype="float16")],
    ),
    defect(
        "BatchMatMulV3",
        "The gradient multiplies tensors of two dtypes with an op that takes only one.",
        checks=BACKWARD,
        backend=EVERY_BACKEND,
        when=lambda attrs, _: attrs["Ta"] != attrs["Tb"],
        failure="error",
        raises="InvalidArgumentError NotFoundError",
        message="MatMul",
        examples=[
            Example({"x": [[1]], "y": [[1]], **_MIXED}, dtype="bfloat16", check="gradients.output")
        ],
    ),
    defect(
        "Einsum",
        "Some of the kernel's paths sum in 16 bits, so a long sum stalls.",
        checks=VALUES,
        dtypes=LOW_PRECISION,
        when=lambda attrs, inputs: _einsum_terms(attrs, inputs) > SHORT_SUM,
        failure="value",
        max_error=stalled_sum(_einsum_terms),
        examples=[Example({"inputs": [np.ones([5000, 2])], "equation": "ab->b"}, dtype="float16")],
    ),
    defect(
        "BatchMatMulV3",
        "With inputs of two dtypes the kernel sums in bfloat16, so a long sum stalls.",
        checks=VALUES,
        attrs={"Tout": "bfloat16"},
        when=lambda a, inputs: a["Ta"] != a["Tb"] and _inner_size(a, inputs) > SHORT_SUM,
        failure="value",
        max_error=stalled_sum(_inner_size, "bfloat16"),
        examples=[
            Example({"x": np.ones([1, 5000]), "y": np.ones([5000, 1]), **_MIXED}, dtype="bfloat16")
        ],
    ),
    defect(
        "MatrixDiagV3 MatrixDiagPartV3",
        "The padding value has no gradient.",
        checks="gradients.*",
        backend=EVERY_BACKEND,
        failure="value",
        tensor="gradient.padding_value",
        max_error=lambda symptom: 1.0 if symptom.got == 0 else 0.0,
        examples=[
            Example(
                {"diagonal": [1, 2], "k": 0, "num_rows": 2, "num_cols": 2, "padding_value": 5},
                op="MatrixDiagV3",
                check="gradients.output",
            ),
            Example(
                {"input": np.ones([2, 2]), "k": [0, 1], "padding_value": 5},
                op="MatrixDiagPartV3",
                check="gradients.diagonal",
            ),
        ],
    ),
    *(
        defect(
            op,
            _OPEN_BAND,
            checks="modes.* shapes.inferred",
            backend=EVERY_BACKEND,
            when=lambda _, inputs: np.ptp(inputs["k"]) > 0,
            failure="error",
            raises="ValueError",
            message="Shapes must be equal rank",
            examples=[
                Example({"input": np.ones([2, 2]), "k": [0, 1], **last}, check="modes.function")
            ],
            strict=op == "MatrixSetDiagV3",  # Only the full profile traces the other's gradient.
        )
        for op, last in (
            ("MatrixSetDiagV3", {"diagonal": np.ones([2, 2])}),
            ("MatrixDiagPartV3", {"padding_value": 0}),
        )
    ),
    defect(
        "MatrixDiagV3",
        "The shape function takes an open size of the diagonals for -1, and so refuses the call "
        "or gives a wrong shape.",
        checks="shapes.inferred",
        backend=EVERY_BACKEND,
        failure="error shape",
        raises="ValueError",
        message=r"with open sizes|(are not consistent|number of diagonals).*input shapes: \[\?",
        examples=[
            Example(
                {"diagonal": [1], "k": 0, "num_rows": 1, "num_cols": 1, "padding_value": 0},
                check="shapes.inferred",
            )
        ],
    ),
    defect(
        "RFFT IRFFT RFFT2D IRFFT2D",
        _CROPPED,
        checks=BACKWARD,
        backend=EVERY_BACKEND,
        when=_is_cropped,
        failure="error",
        raises="InvalidArgumentError ValueError",
        message="Incompatible shapes|Dimensions must be equal|Matrix size-incompatible",
        examples=[
            _cropped("RFFT", [1, 2, 3], [2]),
            _cropped("RFFT2D", [[1], [2]], [1, 1]),
        ],
    ),
    defect(
        "RFFT IRFFT RFFT2D IRFFT2D",
        _CROPPED,
        checks="gradients.*",
        backend=EVERY_BACKEND,
        when=_is_cropped,
        failure="value shape",
        tensor="gradient.input",
        max_error=math.inf,
        examples=[
            _cropped("RFFT", [1, 2], [1]),
            _cropped("IRFFT", [1, 2], [1]),
            _cropped("RFFT2D", [[1, 2]], [1, 1]),
            _cropped("IRFFT2D", [[1], [2]], [1, 1]),
        ],
    ),
    # Images.
    defect(
        "RGBToHSV",
        "It multiplies by the inverse of the channels' spread, which overflows for a tiny one.",
        checks=VALUES,
        dtypes="float16",
        when=_has_a_tiny_spread,
        failure="infinity nan",
        examples=[Example({"images": [1.1e-4, 1.05e-4, 1e-4]}, dtype="float16")],
    ),
    defect(
        "AdjustContrastv2",
        "Its gradient takes the mean one term at a time, so that of a large image drifts.",
        checks="gradients.sizes",
        when=lambda _, inputs: inputs["images"].size > 10**5,
        failure="value",
        tensor="gradient.contrast_factor",
        # Each pixel may cost the mean one rounding, and the mean is in each term of the gradient.
        max_error=off_by_at_most(lambda _, inputs: inputs["images"].size ** 2 * 2.0**-25),
        examples=[
            Example(
                {"images": np.broadcast_to(0.1, [300, 200, 2]), "contrast_factor": 1},
                check="gradients.sizes",
            )
        ],
    ),
    defect(
        "CropAndResize",
        "With the method nearest, the boxes get the gradient of bilinear interpolation, and not 0.",
        checks="gradients.*",
        backend=EVERY_BACKEND,
        attrs={"method": "nearest"},
        failure="value",
        tensor="gradient.boxes",
        max_error=math.inf,
        examples=[
            Example(
                {
                    "image": [[[[0], [1]]]],
                    "boxes": [[0, 0.2, 0, 0.8]],
                    "box_ind": [0],
                    "crop_size": [1, 2],
                    "method": "nearest",
                },
                check="gradients.crops",
            )
        ],
    ),
    defect(
        "CropAndResize",
        _LAST_PIXEL,
        checks=VALUES,
        when=_rounds_past_the_edge,
        failure="value",
        max_error=lambda s: math.inf if s.got == s.attrs["extrapolation_value"] else 0.0,
        examples=[Example({"image": np.ones([1, 1, 8, 1]), **_WHOLE_IMAGE, "crop_size": [1, 14]})],
    ),
    defect(
        "CropAndResizeGradImage",
        _LAST_PIXEL,
        checks=VALUES,
        when=_rounds_past_the_edge,
        failure="value",
        max_error=math.inf,  # The terms that are left may cancel, or no longer do.
        examples=[
            Example({"grads": np.ones([1, 1, 14, 1]), **_WHOLE_IMAGE, "image_size": [1, 1, 8, 1]})
        ],
    ),
    defect(
        "CropAndResizeGradImage",
        "The kernel sums in 16 bits, so a long sum stalls.",
        checks=VALUES,
        dtypes=LOW_PRECISION,
        when=lambda attrs, inputs: _pixels_in_one_image(attrs, inputs) > 8,
        failure="value",
        max_error=stalled_sum(_pixels_in_one_image),
        examples=[
            Example(
                {"grads": np.ones([1, 1, 5000, 1]), **_WHOLE_IMAGE, "image_size": [1, 1, 1, 1]},
                dtype="float16",
            )
        ],
    ),
    defect(
        "CropAndResizeGradImage",
        _RACE,
        checks=VALUES,
        when=_is_shared_by_threads,
        failure="value",
        max_error=math.inf,
        examples=[
            Example(
                {"grads": np.ones([10_000, 2, 2, 1]), **_MANY_BOXES, "image_size": [1, 1, 1, 1]},
                check="values.threads",
            )
        ],
        strict=False,  # It depends on timing.
    ),
    defect(
        "CropAndResize",
        _RACE,
        checks=BACKWARD,
        when=_is_shared_by_threads,
        failure="value",
        tensor="gradient.image",
        max_error=math.inf,
        examples=[
            Example(
                {"image": np.ones([1, 1, 1, 1]), **_MANY_BOXES, "crop_size": [2, 2]},
                check="state.overlap",
            )
        ],
        strict=False,  # It depends on timing.
    ),
    # Mistaken inputs.
    defect(
        "Einsum",
        "The size 0 is taken for unknown, so a label may have it beside another size.",
        checks="inputs.raw",
        environment={"onednn": "off"},
        when=_has_an_empty_operand,
        failure="accepted",
        examples=[Example(_UNLIKE_AXES, check="inputs.raw")],
    ),
    defect(
        "Einsum",
        "In the dtypes that oneDNN lacks, the size 0 is taken for unknown too.",
        checks="inputs.raw",
        dtypes=f"float64 {LOW_PRECISION} complex* *int*",
        environment={"onednn": "on"},
        when=_has_an_empty_operand,
        failure="accepted",
        examples=[Example(_UNLIKE_AXES, dtype="float64", check="inputs.raw")],
    ),
]
