"""What chains find under `jit_compile=True`."""

import numpy as np

from opdock_standard.chains.records import (
    GROWING_LIST,
    Piece,
    constant_of,
    example,
    of_a_rewrite,
    of_one_op,
    ramp,
)


def _outgrows_its_list(piece: Piece) -> bool:
    return piece.has("TensorListSetItem") and piece.one("TensorListReserve").inputs[1] <= 1


def _strides_past_its_bound(piece: Piece) -> bool:
    (loop,) = piece.nodes
    (bound,) = (constant_of(node) for node in loop.attrs["cond"] if node.op == "Less")
    sums = [node for node in loop.attrs["body"] if node.op == "AddV2" and "Const" in node.sources]
    return any(step.dtype == np.int32 and step >= max(bound, 2) for step in map(constant_of, sums))


def _has_huge_computed_logits(piece: Piece) -> bool:
    """There a unit in the last place is more than an exponential can take."""
    softmax = piece.one("Softmax LogSoftmax")
    return len(piece.nodes) > 1 and np.abs(softmax.inputs[0]).max() > 2**29


def _selects_from_one_computed_row(piece: Piece) -> bool:
    return piece.has("SelectV2") and np.count_nonzero(piece.one("Where").inputs[0]) == 1


DEFECTS = [
    of_a_rewrite(
        "xla",
        "A loop whose stride is at least its bound makes one trip too few.",
        example("x + tf.while_loop(lambda i: i < 1, lambda i: [i + 2], [0])[0]", x=np.int32(0)),
        _strides_past_its_bound,
    ),
    of_a_rewrite(
        "xla",
        "Softmax computes its logits twice, and rounds them in two ways, so huge ones give NaN.",
        example(
            "tf.nn.softmax(tf.transpose(tf.math.squared_difference(x, 2.73), [0, 2, 1]))",
            x=ramp(1, 6, 6) * 2718.28,
        ),
        _has_huge_computed_logits,
        failure="nan",
    ),
    of_a_rewrite(
        "xla",
        "A TensorArray with dynamic_size does not grow, and loses what is written past its end.",
        example(GROWING_LIST, x=[1, 2]),
        _outgrows_its_list,
        failure="shape",
    ),
    of_a_rewrite(
        "xla",
        "Squeeze keeps an axis of size 1 whose size depends on the data.",
        example("tf.squeeze(tf.where(x != 9))", x=[9, 1]),
        lambda piece: piece.has("Squeeze") and piece.ops & {"Where", "NonMaxSuppressionV3"},
        failure="shape",
    ),
    of_a_rewrite(
        "xla",
        "SelectV2 does not broadcast a size of 1 that depends on the data.",
        example(
            "tf.where(y > 0, tf.cast(tf.where(x > 0), tf.float32), y)", x=[1, 0, 0], y=ramp(3, 1)
        ),
        _selects_from_one_computed_row,
        failure="shape",
    ),
    of_one_op(
        "xla",
        "NonMaxSuppressionV3",
        "NonMaxSuppressionV3 raises if max_output_size is above the number of boxes.",
        example("tf.image.non_max_suppression([[0.0, 0, 1, 1], [2, 2, 3, 3]], x, 10)", x=[1, 2]),
        message="limit index .* must be less than or equal to dimension size",
    ),
]
