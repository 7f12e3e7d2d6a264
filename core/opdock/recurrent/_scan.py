"""The scan as callers see it."""

from collections.abc import Sequence

import tensorflow as tf

from opdock.authoring.xla import xla_allowed
from opdock.declaration.autograph import unconverted
from opdock.recurrent import _gradient, _launch
from opdock.recurrent._cell import Cell
from opdock.recurrent._lengths import Extent, extent_of, nan_in_bad_rows
from opdock.recurrent._padding import Padding
from opdock.recurrent._plain import scan_plainly
from opdock.recurrent._tensors import Gradients, Inputs, Scanned, of_rank, size, transpose_steps
from opdock.runtime import _tf_private


@unconverted
def scan(
    cell: Cell,
    weights: Sequence[tf.Tensor],
    x: tf.Tensor,
    state: Sequence[tf.Tensor],
    *,
    lengths: tf.Tensor | None = None,
    reverse: bool = False,
    outputs: int = 1,
    training: bool = True,
) -> Scanned:
    """Run `cell` over `x` [time, batch, features], from `state` (each [batch, width]).

    Args:
        lengths: One for all rows, or one per row. Past its length a row's input is ignored, its
            values are zero and its state stays. A length outside 0..time makes the row NaN.
        reverse: Run each row from its last step to its first. Values stay in the order of `x`.
        outputs: How many of the cell's leading values to return.
        training: Keep all values for the gradient. Otherwise only the outputs take memory, and
            a gradient, if one is asked for, runs the forward loop again.

    The gradient cannot be differentiated in turn: trying raises `LookupError`.
    """
    inputs = _converted(weights, x, state)
    if _tf_private.has_tangents(tf.nest.flatten(inputs)):
        # Forward mode goes through neither the hand-written gradient nor a graph's loop.
        if inputs.x.shape[0] is None:
            raise LookupError(
                "opdock.recurrent has forward-mode gradients only where the number of steps is "
                "known: make the call eagerly, or give x a static length"
            )
        return scan_plainly(cell, inputs, lengths, reverse, outputs, unroll=True)
    if not xla_allowed():
        return scan_plainly(cell, inputs, lengths, reverse, outputs)

    extent = extent_of(inputs.x, lengths)
    if reverse:
        inputs = inputs._replace(x=_reversed(inputs.x, extent))
    values, final = _gradient.scan_with_gradient(cell, inputs, extent, outputs, training)
    if reverse:
        values = tuple(_reversed(value, extent) for value in values)
    return Scanned(values, nan_in_bad_rows(final, extent.filler))


@unconverted
def scan_backward(
    cell: Cell,
    weights: Sequence[tf.Tensor],
    x: tf.Tensor,
    state: Sequence[tf.Tensor],
    values: Sequence[tf.Tensor],
    grads: Sequence[tf.Tensor],
    *,
    lengths: tf.Tensor | None = None,
) -> Gradients:
    """Run the backward pass alone, for an op that is handed the values of an earlier scan.

    `values` are all of the cell's, and `grads` the gradients of the leading ones, each
    [time, batch, width]. What they hold past a row's length is ignored.
    """
    inputs = _converted(weights, x, state)
    upstream = Scanned(
        values=_gradient.without_zeros(of_rank(3, grads)),
        state=tuple(map(tf.zeros_like, inputs.state)),
    )
    padding = Padding(inputs.x, _launch.should_compile(inputs.x))
    columns = padding.columns(tuple(map(transpose_steps, of_rank(3, values))))
    extent = extent_of(inputs.x, lengths)
    return _gradient.backward_pass(cell, inputs, columns, upstream, extent, padding)


def _converted(weights: Sequence[tf.Tensor], x: tf.Tensor, state: Sequence[tf.Tensor]) -> Inputs:
    (x,) = of_rank(3, [x])
    return Inputs(tuple(map(tf.convert_to_tensor, weights)), x, of_rank(2, state))


def _reversed(sequence: tf.Tensor, extent: Extent) -> tf.Tensor:
    lengths = extent.steps if extent.lengths is None else extent.lengths
    lengths = tf.broadcast_to(lengths, [size(sequence, 1)])
    return tf.reverse_sequence(sequence, lengths, seq_axis=0, batch_axis=1)
