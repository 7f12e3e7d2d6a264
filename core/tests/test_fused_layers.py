"""The recurrent layer with a cell of the test's own, on arrays that have guards around them."""

from typing import Annotated

import numpy as np
import pytest
import tensorflow as tf

from opdock import Array, fused

pytestmark = pytest.mark.slow

GUARD = 64
"""Elements before and after each array: more than any vector, or any row of a panel."""


@fused.jit
def step(output, u, v, h, sequence, position):
    for unit in range(0, len(h), fused.LANES):
        new = fused.tanh(fused.load(u, 0, unit) + fused.load(v, 0, unit))
        fused.store(new, h, unit)
        fused.store(new, output, position, unit)


@fused.jit
def step_back(output, dh, du, dv, sequence, position, previous):
    """For the loss that is the sum of all outputs."""
    for unit in range(0, len(dh), fused.LANES):
        h = fused.load(output, position, unit)
        fused.store((fused.load(dh, unit) + 1) * (1 - h * h), du, 0, unit)
        fused.store(fused.splat(0), dh, unit)


@fused.jit
def matrix(memory, places, index):
    start, rows, columns = places[index]
    return memory[start : start + rows * columns].reshape(rows, columns)


@fused.kernel
def guarded_layer(
    before: Annotated[Array, fused.Input("size")],
    places: Annotated[Array, fused.Input("12, 3", "int64")],
    steps: int,
    transposed: bool,
    memory: Annotated[Array, fused.Output("size")],
):
    fused.copy(memory, before)
    x, initial, h, output, dh, dx, w, r, b, dw, dr, db = [
        matrix(memory, places, i) for i in range(12)
    ]
    lengths = np.empty(len(h), np.int64)
    for sequence in range(len(h)):
        lengths[sequence] = steps
    sequences = fused.Sequences(lengths, steps, True)
    weights = fused.Weights(w, r, b[0], b[0, :0], transposed)
    fused.layer_forward(step, output, weights, sequences, False, x, h)
    history = fused.History(x, initial, output, 0)
    gradients = fused.Weights(dw, dr, db[0], db[0, :0], transposed)
    fused.layer_backward(
        step_back, output, False, weights, sequences, False, history, dh, dx, gradients
    )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (3, 5, 7, 9), (2, 131, 259, 49), (70, 2, 15, 25)])
def test_no_guard_is_read_or_written(sizes, transposed):
    steps, batch, features, units = sizes
    rng = np.random.default_rng(0)
    shapes = (steps, batch, features), (batch, units), (features, units), (units, units), (1, units)
    x, initial, w, r, b = (tf.constant(rng.uniform(-0.2, 0.2, shape)) for shape in shapes)
    with tf.GradientTape() as tape:
        tape.watch([x, initial, w, r, b])
        states = [initial]
        for time in range(steps):
            states.append(tf.tanh(x[time] @ w + states[-1] @ r + b))
        output = tf.concat(states[1:], 0)
    dx, dh, dw, dr, db = tape.gradient(output, [x, initial, w, r, b])
    x, dx = (tf.reshape(each, [-1, features]) for each in (x, dx))
    if transposed:
        w, r, dw, dr = map(tf.transpose, (w, r, dw, dr))

    # NaN that is read spreads to a result, and NaN that is overwritten is missed.
    def with_guards(*arrays):
        guard = np.full(GUARD, np.nan)
        return np.concatenate([guard, *(part for a in arrays for part in (np.ravel(a), guard))])

    wanted = x, initial, states[-1], output, dh, dx, w, r, b, dw, dr, db
    before = x, initial, initial, 0 * output, 0 * dh, 0 * dx, w, r, b, 0 * dw, 0 * dr, 0 * db
    ends = np.cumsum([GUARD + np.size(array) for array in wanted])
    places = [(end - np.size(a), *a.shape) for end, a in zip(ends, wanted, strict=True)]
    (after,) = guarded_layer(
        before=with_guards(*before), places=places, steps=steps, transposed=transposed
    )
    np.testing.assert_allclose(after, with_guards(*wanted), 1e-4, 1e-4)


@fused.kernel
def read_at(
    x: Annotated[Array, fused.Input("rows, columns")],
    row: int,
    column: int,
    total: Annotated[Array, fused.Output("")],
):
    total[0] = fused.total(fused.load(x, row, column))


@pytest.mark.parametrize(("row", "column"), [(2, 0), (-1, 0), (0, -1)])
def test_bounds_checks_cover_vector_loads(row, column):
    import numba

    if not numba.config.BOUNDSCHECK:
        pytest.skip("NUMBA_BOUNDSCHECK is not set")
    assert read_at(x=tf.ones([2, 3]), row=1, column=1).total == 2
    with pytest.raises(tf.errors.InternalError, match="out of bounds"):
        read_at(x=tf.ones([2, 3]), row=row, column=column)
