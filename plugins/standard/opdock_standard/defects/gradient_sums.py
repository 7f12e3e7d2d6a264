"""Gradients that are wrong at large sizes because a kernel that they call sums in 16 bits."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opdock import ExpectedFailure, Symptom
from opdock.extend.testing import numbers
from opdock_standard.defects import LOW_PRECISION, Values, defect, examples, long_sums
from opdock_standard.defects.reductions import most_repeats, scan_length, terms_in_turn

Shape = tuple[int, ...]

_LONG = 30_000
"""Enough random gradients for their sum to stall in float16."""
_BINARY = (
    "Add AddV2 Sub Mul MulNoNan SquaredDifference Div RealDiv DivNoNan Xdivy FloorMod Pow Xlogy "
    "Xlog1py Atan2 Maximum"
)


def _stalls(
    ops: str,
    cause: str,
    terms: Callable[[Values, Values], int],
    calls: dict[str, Values],
    dtypes: str = LOW_PRECISION,
    tensor: str = "gradient.*",
    example_dtype: str = "",
    **facts: Any,
) -> ExpectedFailure:
    """`calls` has the arguments of the examples, by the ops that take them."""
    shown_in = example_dtype or dtypes.split()[-1]
    return defect(
        ops,
        f"{cause} in 16 bits, so a long sum stalls.",
        checks="gradients.sizes gradients.threads",
        dtypes=dtypes,
        tensor=tensor,
        examples=[
            example
            for names, arguments in calls.items()
            for example in examples(names, arguments, shown_in, check="gradients.sizes")
        ],
        **(long_sums(terms) | facts),
    )


def _copies(*shapes: Shape, inner: Shape = ()) -> int:
    """The most copies that Sum adds one by one. Each has the shape `inner`."""
    whole = np.broadcast_shapes(*shapes)
    padded = ((1,) * (len(whole) - len(shape)) + shape for shape in shapes)
    return max(
        terms_in_turn(whole + inner, [axis for axis, size in enumerate(shape) if size == 1])
        for shape in padded
    )


def _copies_of_a_matrix(_: Values, inputs: Values) -> int:
    x, y = inputs["x"].shape, inputs["y"].shape
    return _copies(x[:-2], y[:-2], inner=max(x[-2:], y[-2:], key=math.prod))


def _repeats_of_coordinates(_: Values, inputs: Values) -> int:
    indices = inputs["indices"]
    return most_repeats(indices.reshape(math.prod(indices.shape[:-1]), indices.shape[-1]))


def _terms_of_a_convolution(attrs: Values, inputs: Values) -> int:
    """A filter's gradient sums over positions, and the others over a window and its channels."""
    *window, inward, outward = (
        inputs["filter"].shape if "filter" in inputs else inputs["filter_sizes"]
    )
    image = inputs["out_backprop" if "out_backprop" in inputs else "input"]
    positions = image.size // image.shape[attrs["data_format"].index("C")]
    return int(max(positions, math.prod(window) * max(inward, outward)))


def _terms_of_einsum(attrs: Values, inputs: Values) -> int:
    """An operand's gradient sums over the axes that only the other one has."""

    def sizes(labels: str, shape: Shape) -> Iterator[tuple[object, int]]:
        before, _, after = labels.partition("...")
        unnamed = range(len(before + after) - len(shape), 0)
        return zip([*before, *unnamed, *after], shape, strict=True)

    operands = zip(attrs["equation"].partition("->")[0].split(","), inputs["inputs"], strict=True)
    axes = [set(sizes(labels, array.shape)) for labels, array in operands]
    return max(math.prod(size for _, size in set.union(*axes) - own) for own in axes)


def _divided_by_a_stalled_logarithm(symptom: Symptom) -> float:
    """Each term may cost a rounding of the logarithm, which is a relative error of the sum."""
    terms = scan_length(symptom.attrs, symptom.inputs)
    logarithm = math.log(terms) + float(np.abs(numbers.widen(symptom.inputs["x"])).max())
    return terms * logarithm * numbers.epsilon(symptom.attrs["T"]) / 2


def _window_size(attrs: Values, _: Values) -> int:
    return int(math.prod(attrs["ksize"]))


def _divided_by_a_stalled_count(symptom: Symptom) -> float:
    """The count stops at 2 / epsilon, and the mean is too large by what it has missed."""
    return _window_size(symptom.attrs, symptom.inputs) * numbers.epsilon(symptom.attrs["T"]) / 2


def _convolutions(op: str, rank: int, version: str = "") -> dict[str, Values]:
    """For the op and its two gradient kernels, a call whose gradient sums a long line."""
    pixel, line = np.ones([1] * (rank + 2)), np.ones([1] * rank + [_LONG, 1])
    filters = np.ones([1] * (rank + 1) + [8 * _LONG])  # Each lane of a vector has its own sum.
    calls: dict[str, Values] = {
        op: {"input": line, "filter": pixel},
        f"{op}BackpropInput{version}": {
            "input_sizes": line.shape,
            "filter": pixel,
            "out_backprop": line,
        },
        f"{op}BackpropFilter{version}": {
            "input": pixel,
            "filter_sizes": filters.shape,
            "out_backprop": filters,
        },
    }
    window = {"strides": list(pixel.shape), "padding": "VALID"}
    return {name: {**inputs, **window} for name, inputs in calls.items()}


def _one_window(rank: int) -> Values:
    line, pixel = [1] * rank + [5000, 1], [1] * (rank + 2)
    window = {"ksize": line, "strides": pixel, "padding": "VALID"}
    return {"orig_input_shape": line, "grad": np.ones(pixel), **window}


_ROWS = np.full((_LONG, 2), 3.0)
_ZEROS = np.zeros(_LONG, int)
_DILATION = {
    "input": np.ones([1, 1, _LONG, 1]),
    "filter": np.ones([1, 1, 1]),
    "strides": [1, 1, 1, 1],
    "rates": [1, 1, 1, 1],
    "padding": "VALID",
}
_CALLS_A_CONVOLUTION = "The gradient calls this op or its gradient kernels, which sum"

DEFECTS = [
    _stalls(
        f"{_BINARY} Minimum SelectV2",
        "The gradient of a broadcast input is summed by Sum",
        lambda _, inputs: _copies(*(array.shape for array in inputs.values())),
        {
            _BINARY.replace(" Maximum", "").replace(" Pow", ""): {"x": [2, 2], "y": _ROWS},
            "Pow Maximum": {"x": [4, 4], "y": _ROWS / 3},
            "Minimum": {"x": [2, 2], "y": _ROWS},
            "SelectV2": {"condition": True, "t": [2, 2], "e": _ROWS},
        },
        dtypes="float16",
    ),
    _stalls(
        "BatchMatMulV2",
        "The gradient of a broadcast batch is summed by Sum",
        _copies_of_a_matrix,
        {"": {"x": [[1], [1]], "y": np.ones((_LONG, 1, 1))}},
        dtypes="float16",
    ),
    _stalls(
        "BiasAdd",
        "The gradient of the bias is summed by BiasAddGrad",
        lambda _, inputs: inputs["value"].size // inputs["bias"].size,
        {"": {"value": _ROWS, "bias": [1, 1]}},
        dtypes="bfloat16",
        tensor="gradient.bias",
    ),
    _stalls(
        "Gather GatherV2 ResourceGather RaggedGather",
        "The gradients of a repeated index are summed",
        lambda _, inputs: most_repeats(inputs["indices"].ravel()),
        {
            "Gather": {"params": [1], "indices": _ZEROS},
            "GatherV2": {"params": [1], "indices": _ZEROS, "axis": 0},
            "ResourceGather": {"resource": [1], "indices": _ZEROS},
            "RaggedGather": {
                "params_nested_splits": [[0, 1]],
                "params_dense_values": [1],
                "indices": _ZEROS,
                "OUTPUT_RAGGED_RANK": 1,
            },
        },
    ),
    _stalls(
        "GatherNd ResourceGatherNd",
        "The gradients of repeated coordinates are summed",
        _repeats_of_coordinates,
        {
            "GatherNd": {"params": [1], "indices": _ZEROS[:, None]},
            "ResourceGatherNd": {"resource": [1], "indices": _ZEROS[:, None]},
        },
    ),
    _stalls(
        "DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter "
        "DepthwiseConv2dNativeBackpropInput",
        _CALLS_A_CONVOLUTION,
        _terms_of_a_convolution,
        _convolutions("DepthwiseConv2dNative", 2),
        example_dtype="float16",
    ),
    _stalls(
        "Conv2D Conv2DBackpropFilter Conv2DBackpropInput Conv3D Conv3DBackpropFilterV2 "
        "Conv3DBackpropInputV2",
        _CALLS_A_CONVOLUTION,
        _terms_of_a_convolution,
        _convolutions("Conv2D", 2) | _convolutions("Conv3D", 3, "V2"),
        strict=False,  # The instruction set decides how many terms are summed in float32.
    ),
    _stalls(
        "Dilation2D",
        "The gradient of the filter is summed over all positions",
        lambda _, inputs: math.prod(inputs["input"].shape[:-1]),
        {"": _DILATION},
        tensor="gradient.filter",
    ),
    _stalls(
        "Einsum",
        "The gradient calls this op or Sum, which sum",
        _terms_of_einsum,
        {"": {"inputs": [np.ones(2), _ROWS], "equation": "...,...->..."}},
        example_dtype="float16",
    ),
    _stalls(
        "Cumsum",
        "The gradient calls this op, which accumulates",
        scan_length,
        {"": {"x": np.zeros(3000), "axis": 0}},
        tensor="gradient.x",
    ),
    _stalls(
        "CumulativeLogsumexp",
        "The gradient divides by this op's sums, which it accumulates",
        scan_length,
        {"": {"x": np.zeros(3000), "axis": 0}},
        tensor="gradient.x",
        max_error=_divided_by_a_stalled_logarithm,
    ),
    *(
        _stalls(
            op,
            "The gradient calls the pooling, which sums and counts",
            _window_size,
            {"": _one_window(rank)},
            tensor="gradient.grad",
            max_error=_divided_by_a_stalled_count,
            strict=False,  # With oneDNN, it depends on the instruction set.
        )
        for op, rank in [("AvgPoolGrad", 2), ("AvgPool3DGrad", 3)]
    ),
]
