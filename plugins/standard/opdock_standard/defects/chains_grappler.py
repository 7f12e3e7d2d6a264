"""Wrong rewrites of Grappler, which every `tf.function` goes through."""

import functools

import numpy as np

from opdock_standard.chains.records import (
    CONVOLUTIONS,
    Piece,
    constant_of,
    example,
    of_a_rewrite,
    of_grappler,
    of_one_op,
    operand_of,
    ramp,
)
from opdock_standard.defects import EVERY_BACKEND, Values

_with_onednn = functools.partial(of_a_rewrite, "native", environment={"onednn": "on"})
_everywhere_with_onednn = functools.partial(of_grappler, environment={"onednn": "on"})
_REMAPPING = "Grappler's remapping"
_EMPTY_PRODUCT = example("tf.nn.bias_add(x @ tf.zeros([0, 2]), [1.0, 2.0])", x=ramp(3, 0))
_LAYER_NORM = (
    "(lambda m: tf.nn.batch_normalization(x, m, tf.reduce_mean(tf.square(x - m), [-1], True), "
    "tf.constant([0.5, 2.0]), tf.constant({scale}), 1e-5))(tf.reduce_mean(x, [{axis}], True))"
)


def _has_a_steep_slope(piece: Piece) -> bool:
    slope = constant_of(piece.one("Mul"))
    is_the_pattern = piece.ops == {"Mul", "Maximum"} and piece.stage == _REMAPPING
    return bool(is_the_pattern and slope.size == 1 and slope > 1)


def _mixes_layouts(piece: Piece) -> bool:
    second = piece.one("BiasAdd FusedBatchNormV3", after=CONVOLUTIONS)
    return bool(second.attrs["data_format"] == "NCHW" and piece.stage == _REMAPPING)


def _follows_an_empty_product(piece: Piece) -> bool:
    return bool(piece.one("MatMul").inputs[0].size == 0 and len(piece.ops) > 1)


def _is_a_layer_norm(piece: Piece) -> bool:
    divides = piece.has("Rsqrt") or piece.has("Sqrt RealDiv")
    return divides and piece.has("Mean Mul Sub AddV2") and piece.stage.startswith("Grappler")


def _has_another_epsilon(piece: Piece) -> bool:
    epsilon = constant_of(piece.one("AddV2", after="Mean"))
    return _is_a_layer_norm(piece) and not np.isclose(epsilon, 1e-3)


def _broadcasts_a_moved_extreme(piece: Piece) -> bool:
    is_behind_a_function = piece.one("Max Min").sources[0] != "Placeholder"
    return is_behind_a_function and piece.stage == "Grappler's arithmetic_optimization"


def _pads_samples_or_channels(piece: Piece) -> bool:
    return bool(piece.one("Conv2D", after="Pad") and piece.one("Pad").inputs[1][[0, -1]].any())


def _has_a_bias_with_leading_axes(piece: Piece) -> bool:
    bias = operand_of(piece.one("AddV2", after="MatMul"), "MatMul")
    return bias.ndim > 1 and bias.size == bias.shape[-1] and piece.stage == _REMAPPING


def _is_enlarged_by_a_uniform_exponent(attrs: Values, inputs: Values) -> bool:
    x, y = inputs["x"], inputs["y"]
    return bool(np.ptp(y) == 0 and np.broadcast_shapes(x.shape, y.shape) != x.shape)


DEFECTS = [
    of_one_op(
        "native",
        "Pow",
        "Grappler turns a power into a square or a root, also if the exponent has a larger shape.",
        example("x ** [[2.0, 2.0]]", x=[3]),
        when=_is_enlarged_by_a_uniform_exponent,
        backend=EVERY_BACKEND,
        failure="shape",
    ),
    _with_onednn(
        "oneDNN merges a Pad into a convolution, and drops the padding of the batch and channels.",
        example(
            "tf.nn.conv2d(tf.pad(x, [[1, 0], [1, 1], [1, 1], [0, 0]]), tf.ones([1, 1, 2, 1]), "
            "1, 'VALID')",
            x=ramp(1, 2, 2, 2),
        ),
        _pads_samples_or_channels,
        failure="shape error",
    ),
    _with_onednn(
        "Grappler takes a row with more axes for a product's bias. It raises, or loses those axes.",
        example("x @ tf.ones([2, 2]) + [[[1.0, 2.0]]]", x=ramp(2, 2)),
        _has_a_bias_with_leading_axes,
        failure="shape error",
    ),
    of_grappler(
        "Grappler moves a rising function past Max, keeps its old shape, and drops a broadcast.",
        example("tf.broadcast_to(tf.reduce_max(tf.sqrt(x), 1, True), [2, 2])", x=ramp(2, 2) + 3),
        _broadcasts_a_moved_extreme,
        failure="shape",
    ),
    _everywhere_with_onednn(
        "Grappler takes max(x, a * x) for a leaky ReLU also if a is above 1.",
        example("tf.maximum(x, 3 * x)", x=[-1, 2]),
        _has_a_steep_slope,
    ),
    of_a_rewrite(
        "native",
        "Grappler fuses a channels-last convolution with a channels-first bias or batch norm.",
        example(
            "tf.nn.bias_add(tf.nn.conv2d(x, tf.ones([1, 1, 2, 2]), 1, 'SAME'), [1.0, 5.0], 'NCHW')",
            x=ramp(1, 2, 2, 2),
        ),
        _mixes_layouts,
        failure="value error",
    ),
    _with_onednn(
        "Grappler fuses a product whose inner size is 0 with its bias, and oneDNN aborts.",
        _EMPTY_PRODUCT,
        _follows_an_empty_product,
        failure="crash",
        # Several threads may abort at once.
        message="could not create a primitive descriptor|terminate called recursively",
    ),
    of_a_rewrite(
        "native",
        "Grappler fuses a product whose inner size is 0 with its bias, which is then left out.",
        _EMPTY_PRODUCT,
        lambda piece: _follows_an_empty_product(piece) and piece.stage == _REMAPPING,
        environment={"onednn": "off"},
    ),
    _everywhere_with_onednn(
        "Grappler fuses a layer norm into an op that takes only a CPU, and only vectors for the "
        "scale and the offset.",
        example(_LAYER_NORM.format(scale=1.5, axis=2), x=ramp(1, 3, 2)),
        _is_a_layer_norm,
        message="(scale|offset) must be 1D|No registered '_Mkl",
    ),
    _with_onednn(
        "Grappler's fused layer norm takes 0.001 for its epsilon, whatever the graph has.",
        example(_LAYER_NORM.format(scale=[1.0, 3.0], axis=1), x=ramp(3, 2) / 10),
        _has_another_epsilon,
    ),
]
