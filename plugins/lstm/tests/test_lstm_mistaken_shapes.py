"""Calls with one mistaken input. Stock TensorFlow dies on some of these and accepts others."""

import numpy as np
import pytest
import tensorflow as tf

from opdock import SchemaError, ops

TIME, BATCH, FEATURES, UNITS = 4, 2, 5, 3
STATE, STATES = (BATCH, UNITS), (TIME, BATCH, UNITS)
SAVED = ("i", "cs", "f", "o", "ci", "co", "cs_grad", "h_grad")

CELL = {
    "x": (BATCH, FEATURES),
    **dict.fromkeys(("cs_prev", "h_prev"), STATE),
    "w": (FEATURES + UNITS, 4 * UNITS),
    **dict.fromkeys(("wci", "wcf", "wco"), (UNITS,)),
    "b": (4 * UNITS,),
}
SEQUENCE = {**CELL, "x": (TIME, BATCH, FEATURES)}
SEQUENCE_GRAD = {**SEQUENCE, **dict.fromkeys((*SAVED, "h"), STATES)}
GRU = {
    "x": (BATCH, FEATURES),
    "h_prev": STATE,
    "w_ru": (FEATURES + UNITS, 2 * UNITS),
    "w_c": (FEATURES + UNITS, UNITS),
    "b_ru": (2 * UNITS,),
    "b_c": (UNITS,),
}

# The shapes of a valid call, and the number of mistaken ones: 1,176 in all.
OPS = {
    "LSTMBlockCell": (CELL, 96),
    "LSTMBlockCellGrad": ({**CELL, **dict.fromkeys(SAVED, STATE)}, 208),
    "BlockLSTM": (SEQUENCE, 110),
    "BlockLSTMV2": (SEQUENCE, 110),
    "BlockLSTMGrad": (SEQUENCE_GRAD, 274),
    "BlockLSTMGradV2": (SEQUENCE_GRAD, 274),
    "GRUBlockCell": (GRU, 38),
    "GRUBlockCellGrad": ({**GRU, **dict.fromkeys(("r", "u", "c", "d_h"), STATE)}, 66),
}


def mistaken_shapes(shape):
    yield from (shape[1:], (*shape, 1), (0, *shape[1:]))
    for axis, size in enumerate(shape):
        for wrong in (size - 1, size + 1):
            yield (*shape[:axis], wrong, *shape[axis + 1 :])


def mistakes(shapes):
    for name, shape in shapes.items():
        for wrong in mistaken_shapes(shape):
            # A forward op may be given more steps than it runs.
            if not (shapes is SEQUENCE and wrong == (TIME + 1, BATCH, FEATURES)):
                yield name, tf.zeros(wrong)
    if len(shapes["x"]) == 3:
        for wrong in (-1, TIME + 1, 100, [TIME], [TIME, TIME], []):
            yield "seq_len_max", tf.constant(wrong, tf.int64)


@pytest.mark.parametrize("kernel", ["native", "portable"])
@pytest.mark.parametrize("op", OPS)
def test_every_mistake_raises_schema_error(op, kernel):
    shapes, expected = OPS[op]
    valid = {name: tf.zeros(shape) for name, shape in shapes.items()}
    if op.startswith("Block"):
        valid["seq_len_max"] = tf.constant(TIME, tf.int64)
    refused = 0
    for attrs in [{}] if "GRU" in op else [{"use_peephole": False}, {"use_peephole": True}]:
        builder = getattr(ops, op)(**attrs).using(kernel)
        assert all(np.isfinite(output).all() for output in builder.call(**valid))
        for name, wrong in mistakes(shapes):
            with pytest.raises(SchemaError, match=op):
                builder.call(**{**valid, name: wrong})
            refused += 1
    assert refused == expected
