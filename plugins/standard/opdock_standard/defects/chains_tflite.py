"""What chains find in the TFLite converter and its runtime."""

import functools

import numpy as np

from opdock import ChainNode
from opdock_standard.chains.records import (
    CONVOLUTIONS,
    GROWING_LIST,
    SUMS,
    Piece,
    constant_of,
    example,
    of_a_rewrite,
    of_one_op,
    operand_of,
    ramp,
)

_rewrite = functools.partial(of_a_rewrite, "tflite")
_of_one_op = functools.partial(of_one_op, "tflite")
_PRODUCTS = "MatMul BatchMatMulV2"
_ARITHMETIC = "AddV2 Sub Mul RealDiv Maximum Minimum"


def _is_an_l2_norm(piece: Piece) -> bool:
    return piece.has("Square Sum Rsqrt Mul") or piece.has("Square Sum Sqrt RealDiv")


def _normalizes_other_axes(piece: Piece) -> bool:
    total = piece.one("Sum")
    rank, axes = total.inputs[0].ndim, np.ravel(total.inputs[1])
    is_the_last = list(axes % rank) == [rank - 1] and (total.attrs["keep_dims"] or rank == 1)
    return _is_an_l2_norm(piece) and not is_the_last


def _needs_its_epsilon(piece: Piece) -> bool:
    guards = [constant_of(node).max() for node in piece.each("AddV2 Maximum", after="Sum")]
    smallest = piece.one("Sum").inputs[0].sum(axis=-1).min()
    return _is_an_l2_norm(piece) and max([1e-12, *guards]) > 1e-5 * smallest


def _has_a_transpose(piece: Piece) -> bool:
    """The converter adds one to an Einsum, a channels-first op, and weights on the left."""
    return bool(piece.ops & {"Transpose", "Einsum"}) or any(
        node.attrs.get("data_format") == "NCHW"
        or (node.op in _PRODUCTS.split() and node.sources[0] == "Const")
        for node in piece.nodes
    )


def _has_a_constant_on_the_left_of_a_transpose(piece: Piece) -> bool:
    """A reciprocal becomes 1 / x."""
    ordered = piece.each("Sub RealDiv TruncateDiv FloorDiv FloorMod Pow")
    is_on_the_left = piece.has("Reciprocal") or any(n.sources[0] == "Const" for n in ordered)
    return _has_a_transpose(piece) and is_on_the_left


def _is_a_rectifier_after_a_product(piece: Piece) -> bool:
    is_of_two_inputs = "Const" not in piece.one("MatMul").sources
    is_a_rectifier = piece.ops & {"Relu", "Relu6"} or _takes_zeros(piece)
    has_no_more = piece.has_only("MatMul Maximum Minimum Relu Relu6")
    return bool(is_of_two_inputs and is_a_rectifier and has_no_more)


def _has_a_factor_of_zeros(piece: Piece) -> bool:
    (node,) = piece.each("Mul FusedBatchNormV3")
    return len(piece.nodes) == 1 and not constant_of(node).any()


def _takes_zeros(piece: Piece) -> bool:
    return not constant_of(piece.one("Maximum")).any()


def _is_enlarged_by_its_constant(node: ChainNode) -> bool:
    shape = operand_of(node, "Const").shape
    return np.broadcast_shapes(shape, constant_of(node).shape) != shape


def _is_no_plain_dilation(piece: Piece) -> bool:
    _, block, pads = piece.one("SpaceToBatchND").inputs
    crops = piece.one("BatchToSpaceND").inputs[2]
    is_cropped_back = not crops[:, 0].any() and (crops[:, 1] == pads[:, 1] - pads[:, 0]).all()
    is_valid = piece.one("Conv2D").attrs["padding"] == "VALID"
    return not (is_cropped_back and is_valid and (pads[:, 0] == block).all())


def _adds_axes_beside_a_product(piece: Piece) -> bool:
    has_a_product = bool(piece.one(f"{_PRODUCTS} Einsum {CONVOLUTIONS}"))
    return has_a_product and piece.adds_axes("Mul RealDiv AddV2 Sub")


def _sums_a_broadcast_of_more_axes(piece: Piece) -> bool:
    """Nodes between the two may only hand the broadcast on, as a sum with zeros does."""
    (x, shape), terms = piece.one("BroadcastTo").inputs, piece.one("Sum").inputs[0]
    return terms.ndim > x.ndim and np.array_equal(terms, np.broadcast_to(x, shape))


DEFECTS = [
    _rewrite(
        "The converter takes an L2 norm over other axes for one over the last.",
        example("tf.nn.l2_normalize(x)", x=ramp(2, 3)),
        _normalizes_other_axes,
    ),
    _rewrite(
        "The fused L2 norm has an epsilon of its own, in place of the graph's.",
        example("tf.nn.l2_normalize(x, -1, epsilon=1e-4)", x=[1e-3, 2e-3]),
        _needs_its_epsilon,
    ),
    _rewrite(
        "Moving a transpose past a difference or a quotient swaps it, if a constant comes first.",
        example("1 - tf.transpose(x, [2, 1, 0])", x=ramp(2, 2, 2)),
        _has_a_constant_on_the_left_of_a_transpose,
        failure="value nan infinity",
    ),
    _rewrite(
        "A product whose inner size is 0 loses the bias that is fused with it.",
        example("x @ tf.zeros([0, 2]) + [1.0, 2.0]", x=ramp(3, 0)),
        lambda piece: piece.one(SUMS, "MatMul") and piece.one("MatMul").inputs[0].size == 0,
    ),
    _rewrite(
        "A product of two inputs loses the rectifier that follows it.",
        example("tf.maximum(0.0, x @ y)", x=ramp(4, 4), y=-ramp(4, 4)),
        _is_a_rectifier_after_a_product,
    ),
    _rewrite(
        "A maximum with zeros becomes a ReLU, also if the zeros have a larger shape.",
        example("tf.maximum(x, tf.zeros([2, 2]))", x=[-1, 1]),
        lambda piece: _takes_zeros(piece) and _is_enlarged_by_its_constant(piece.one("Maximum")),
        failure="shape",
    ),
    _rewrite(
        "A scalar that is added to a transposed convolution becomes its bias, and stays a scalar.",
        example(
            "tf.nn.conv2d_transpose(x, tf.ones([1, 1, 5, 1]), [1, 4, 4, 5], 2, 'SAME') - 0.5",
            x=ramp(1, 2, 2, 1),
        ),
        lambda piece: constant_of(piece.one(SUMS, after="Conv2DBackpropInput")).size == 1,
        failure="value nan infinity error",
    ),
    _rewrite(
        "Tile before arithmetic is taken for a broadcast and dropped, if a size is open.",
        example("tf.tile(x, [2, 1]) - 1", open_batch=True, x=ramp(1, 3)),
        lambda piece: len(piece.ops) == 2 and piece.one(_ARITHMETIC, after="Tile"),
        failure="shape",
    ),
    _rewrite(
        "A constant that adds axes is folded into a product beside it, and those axes are lost.",
        example("(x * [[[2.0]]]) @ tf.fill([4, 4], -0.5)", x=ramp(4, 4)),
        _adds_axes_beside_a_product,
        failure="shape error",
    ),
    _rewrite(
        "The converter merges a transpose with a squeeze, and then refuses the result's rank.",
        example("tf.squeeze(tf.transpose(x, [0, 2, 1]), [-3])", x=ramp(1, 2, 3)),
        lambda piece: piece.one("Squeeze", after="Transpose"),
        message="'tfl.transpose' op expect output type",
    ),
    _rewrite(
        "A sum over an axis that BroadcastTo adds is taken over another axis.",
        example("tf.reduce_sum(tf.broadcast_to(x, [2, 3, 3, 3]), [0], True)", x=ramp(3, 3, 3)),
        _sums_a_broadcast_of_more_axes,
        failure="value shape error",
    ),
    _rewrite(
        "SpaceToBatchND and BatchToSpaceND become a dilation, whatever they pad and crop.",
        example(
            "tf.batch_to_space(tf.nn.conv2d(tf.space_to_batch(x, [2, 2], [[2, 3], [2, 3]]), "
            "tf.ones([3, 3, 1, 1]), 1, 'VALID'), [2, 2], [[1, 0], [0, 1]])",
            x=ramp(1, 3, 3, 1),
        ),
        _is_no_plain_dilation,
        failure="value shape error",
    ),
    _rewrite(
        "The converter makes Relu6 of a clip of integers, and then refuses it.",
        example("tf.maximum(tf.minimum(x, 6), 0)", x=np.array([-1, 7], np.int32)),
        lambda piece: piece.ops == {"Maximum", "Minimum"},
        message="'tf.Relu6' op is neither",
        dtype="int32",
    ),
    _rewrite(
        "A loop that fills a TensorArray is refused if the array grows or has open sizes.",
        example(GROWING_LIST, x=[1, 2]),
        lambda piece: piece.has("TensorListSetItem"),
        message="legalize operation '(func.return|tf.Identity|tf.TensorListReserve)'"
        "|CONCATENATION. failed to prepare",
    ),
    _rewrite(
        "A product with zeros becomes an empty constant, if a size is open.",
        example("x * 0.0", open_batch=True, x=ramp(1, 3)),
        _has_a_factor_of_zeros,
        failure="shape error",
    ),
    _of_one_op(
        "LeakyRelu",
        "The converter folds LeakyRelu of a uniform, negative float64 constant wrongly.",
        example("x + tf.cast(tf.nn.leaky_relu(np.float64([-10])), tf.float32)", x=[3]),
        dtype="float64",
        when=lambda attrs, inputs: np.ptp(inputs["features"]) == 0,
    ),
    _of_one_op(
        "Sin Cos",
        "The sine and the cosine of a huge number can be anything.",
        example("tf.sin(x)", x=[3.45e13]),
        failure="value nan infinity",
        when=lambda attrs, inputs: np.abs(inputs["x"]).max() > 1e7,
    ),
    _of_one_op(
        "Softplus",
        "Softplus becomes log(1 + exp(x)), which overflows above 88.",
        example("tf.nn.softplus(x)", x=[100]),
        failure="infinity",
        when=lambda attrs, inputs: inputs["features"].max() > 88,
    ),
    _of_one_op(
        "NonMaxSuppressionV3",
        "NonMaxSuppressionV3 pads its result to max_output_size with the index 0.",
        example("tf.image.non_max_suppression([[0.0, 0, 1, 1], [2, 2, 3, 3]], x, 10)", x=[1, 2]),
        failure="shape",
    ),
    _of_one_op(
        "NonMaxSuppressionV3",
        "NonMaxSuppressionV3 does not take the earlier of two boxes with the same score first.",
        example(
            "tf.image.non_max_suppression([[n, n, n + 1.0, n + 1] for n in range(4)], x, 4)",
            x=[1, 1, 1, 1],
        ),
        when=lambda attrs, inputs: np.unique(inputs["scores"]).size < inputs["scores"].size,
        dtype="float32",
    ),
]
