"""What chains find in tf2onnx and ONNX Runtime."""

import functools

import numpy as np

from opdock_standard.chains.records import (
    CONVOLUTIONS,
    Piece,
    example,
    of_a_rewrite,
    of_one_op,
    operand_of,
    ramp,
)
from opdock_standard.defects import Values
from opdock_standard.defects.chains_shared import QUANTIZERS

_rewrite = functools.partial(of_a_rewrite, "onnxruntime")
_of_one_op = functools.partial(of_one_op, "onnxruntime")
_CONV = "tf.nn.conv2d(x, tf.ones([1, 1, 2, 2]), 1, 'SAME')"
_TRANSPOSES = "the converter's rewrite optimize_transpose"


def _adds_along_another_axis(piece: Piece) -> bool:
    shift = operand_of(piece.one("AddV2", after=CONVOLUTIONS), CONVOLUTIONS)
    return np.squeeze(shift).ndim == 1 and shift.shape[-1] == 1


def _has_a_constant_of_more_axes(piece: Piece) -> bool:
    return piece.stage == _TRANSPOSES and piece.adds_axes("AddV2 Sub Mul RealDiv Maximum Minimum")


def _is_a_threshold(piece: Piece) -> bool:
    return piece.ops == {"Greater", "Cast", "Mul"}


def _signs_differ(attrs: Values, inputs: Values) -> bool:
    return bool((np.sign(inputs["x"]) * np.sign(inputs["y"]) < 0).any())


def _multiplies_a_quotient_of_one(piece: Piece) -> bool:
    """tf2onnx writes a remainder with a quotient and a product."""
    node = piece.one("FloorDiv FloorMod")
    is_multiplied = node.op == "FloorMod" or piece.one("Mul", after="FloorDiv")
    return bool(is_multiplied and node.sources[0] == "Const" and (node.inputs[0] == 1).all())


def _drops_an_axis_after_a_pooling(piece: Piece) -> bool:
    reduction = piece.one("Max Min Sum Mean Prod", after="MaxPool AvgPool")
    return not reduction.attrs["keep_dims"] and piece.has("Einsum") and piece.stage == _TRANSPOSES


DEFECTS = [
    _rewrite(
        "ONNX Runtime turns (1 / x) * y into y / x, also for integers.",
        example("(1 // x) * y", x=np.array([3], np.int32), y=np.array([6], np.int32)),
        _multiplies_a_quotient_of_one,
        dtype="int32 int64",
    ),
    _rewrite(
        "tf2onnx moves a transpose past a reduction, and an Einsum after it gets wrong sizes.",
        example(
            "tf.einsum('abc,bz->acz', tf.reduce_min(tf.nn.max_pool2d(x, 1, 1, 'VALID'), [0]), "
            "tf.ones([4, 4]))",
            x=ramp(4, 1, 4, 4),
        ),
        _drops_an_axis_after_a_pooling,
        message="Dimension mismatch",
    ),
    _rewrite(
        "A constant along another axis becomes a convolution's bias, if the lengths are equal.",
        example(f"{_CONV} + [[1.0], [5.0]]", x=ramp(1, 2, 2, 2)),
        _adds_along_another_axis,
    ),
    _rewrite(
        "tf2onnx fuses a channels-last convolution with a channels-first bias.",
        example(f"tf.nn.bias_add({_CONV}, [1.0, 5.0], 'NCHW')", x=ramp(1, 2, 2, 2)),
        lambda piece: piece.one("BiasAdd", CONVOLUTIONS).attrs["data_format"] == "NCHW",
        failure="value error",
    ),
    _rewrite(
        "tf2onnx moves a transpose past an op whose constant has more axes than the transpose.",
        example(
            "np.float32([[[[1]]]]) - tf.nn.log_softmax(tf.transpose(x, [2, 0, 1]))", x=ramp(6, 5, 3)
        ),
        _has_a_constant_of_more_axes,
        failure="value shape error",
    ),
    _rewrite(
        "tf2onnx loses a transpose when it moves two of them past a square.",
        example("tf.square(tf.transpose(tf.transpose(x, [0, 2, 1]), [1, 0, 2]))", x=ramp(5, 1, 3)),
        lambda piece: piece.one("Square", after="Transpose") and piece.stage == _TRANSPOSES,
        failure="value shape error",
    ),
    _rewrite(
        "tf2onnx takes x * (c > x) for a ReLU with a threshold, which is x * (x > c).",
        example("tf.cast(tf.greater(1.0, x), tf.float32) * x", x=[-2, 3]),
        lambda piece: _is_a_threshold(piece) and piece.one("Greater").sources[0] == "Const",
    ),
    _rewrite(
        "tf2onnx makes an invalid ThresholdedRelu of integers, or of a threshold with axes.",
        example("tf.cast(x > [1.0], tf.float32) * x", x=[-2, 3]),
        _is_a_threshold,
        message="ThresholdedRelu",
    ),
    _rewrite(
        "ONNX Runtime merges two quantizations in a row that have different ranges.",
        example(
            "tf.quantization.quantize_and_dequantize_v2(tf.quantization.quantize_and_dequantize_v2("
            "x, -6, 6, range_given=True), -3.1, 3.1, range_given=True)",
            x=[0.03, 1],
        ),
        lambda piece: piece.has_only(QUANTIZERS) and piece.stage.startswith("ONNX Runtime"),
    ),
    _of_one_op(
        "BiasAdd",
        "A channels-first bias that is no constant is added along the last axis.",
        example("tf.nn.bias_add(x, b, 'NCHW')", x=ramp(2, 2, 2, 2), b=[1, 5]),
        attrs={"data_format": "NCHW"},
    ),
    _of_one_op(
        "FloorDiv FloorMod",
        "The division of integers rounds towards 0.",
        example("x // 2", x=np.array([-7], np.int32)),
        dtype="int32 int64",
        when=_signs_differ,
    ),
    _of_one_op(
        "TopKV2 Maximum Minimum Greater GreaterEqual Less LessEqual",
        "Integers pass through float32, so those above 2**24 are rounded.",
        example("tf.math.top_k(x).values", x=np.array([2**24 + 1, 0], np.int32)),
        dtype="int32 int64",
        when=lambda attrs, inputs: max(np.abs(x).max() for x in inputs.values()) > 2**24,
        max_error=lambda symptom: np.inf if isinstance(symptom.got, bool) else 2.0**-23,
    ),
]
