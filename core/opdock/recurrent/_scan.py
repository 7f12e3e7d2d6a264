"""The scan as callers see it: lengths, direction and the gradient."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import tensorflow as tf

from opdock.autograph import unconverted
from opdock.recurrent import _launch
from opdock.recurrent._cell import Cell, Tensors
from opdock.recurrent._loops import Extent, size
from opdock.runtime.xla import xla_allowed

S = TypeVar("S")


class Scanned(NamedTuple):
    """The result of `scan`."""

    values: Tensors
    """The cell's leading values at every step, each [time, batch, width]."""
    state: Tensors
    """The state after each row's last step."""


class Gradients(NamedTuple):
    """The result of `scan_backward`: a gradient for each tensor that `scan` takes."""

    weights: Tensors
    x: tf.Tensor
    state: Tensors


class _Inputs(NamedTuple):
    weights: Tensors
    x: tf.Tensor
    state: Tensors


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
    inputs = _prepared(weights, x, state)
    extent = _extent(inputs.x, lengths)
    if reverse:
        inputs = inputs._replace(x=_reversed(inputs.x, extent))
    if xla_allowed():
        values, final = _with_backward_pass(cell, inputs, extent, outputs, training)
    else:
        # Such a graph is meant for a process without opdock, which has no custom gradient.
        final, values = _launch.forward(cell, outputs, *inputs, extent, compile=False)
        values, final = _trimmed(values, final, inputs)
    if reverse:
        values = tuple(_reversed(value, extent) for value in values)
    return Scanned(values, _poisoned(final, extent))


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
    """The backward pass alone, for an op that is handed the values of an earlier forward scan.

    `values` are all of the cell's, and `grads` the gradients of the leading ones, each
    [time, batch, width]. What they hold past a row's length is ignored.
    """
    inputs = _prepared(weights, x, state)
    values, grads = _of_rank(3, values), _of_rank(3, grads)
    upstream = Scanned(grads, tuple(map(tf.zeros_like, inputs.state)))
    extent = _extent(inputs.x, lengths)
    return _backward(cell, inputs, values, upstream, extent, _launch.should_compile(inputs.x))


def _with_backward_pass(
    cell: Cell, inputs: _Inputs, extent: Extent, outputs: int, training: bool
) -> Scanned:
    compile = _launch.should_compile(inputs.x)

    def forward(inputs: _Inputs, kept: int | None) -> tuple[Tensors, Tensors]:
        # Cut off on both sides, so that TensorFlow never derives a gradient of the loop itself.
        results = _launch.forward(cell, kept, *_detached(inputs), extent, compile=compile)
        final, values = _detached(results)
        return final, values

    def run(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
        given = tf.nest.pack_sequence_as(inputs, tensors)
        final, values = forward(given, None if training else outputs)

        @unconverted
        def gradient(*grads: tf.Tensor) -> list[tf.Tensor]:
            grads = tuple(map(tf.convert_to_tensor, grads))
            upstream = Scanned(_of_rank(3, grads[:outputs]), _of_rank(2, grads[outputs:]))
            all_values = values if training else forward(given, None)[1]
            return _flat(_backward(cell, given, all_values, upstream, extent, compile))

        return _flat(_trimmed(values[:outputs], final, given)), gradient

    results = tuple(tf.custom_gradient(run)(*_flat(inputs)))
    return Scanned(results[:outputs], results[outputs:])


def _backward(
    cell: Cell, inputs: _Inputs, values: Tensors, upstream: Scanned, extent: Extent, compile: bool
) -> Gradients:
    sources = (inputs, values, upstream)
    (weights, x, state), values, upstream = _detached(sources)
    state_grads, terms = _launch.backward(
        cell, weights, x, state, values, *upstream, extent, compile=compile
    )
    steps, rows = size(x, 0), size(x, 0) * size(x, 1)
    terms = tuple(tf.reshape(_first(steps, term), [rows, size(term, 2)]) for term in terms)
    # Outside the compiled loop, so that a graph drops the products that nobody reads.
    weight_grads, x_grad = cell.gradients(weights, terms)
    grads = Gradients(weight_grads, tf.reshape(x_grad, tf.shape(x)), _poisoned(state_grads, extent))
    final = _shaped_like(_first_order_only(_flat(grads), _flat(sources)), _flat(inputs))
    return Gradients(*tf.nest.pack_sequence_as(grads, final))


def _first_order_only(grads: list[tf.Tensor], sources: list[tf.Tensor]) -> list[tf.Tensor]:
    """`grads`, such that differentiating them raises where it would give None or half a sum."""
    reason = "opdock.recurrent has no second-order gradients outside opdock.without_xla()"
    # To autodiff, each output of an op depends on all of its inputs. An op for each gradient
    # lets a graph still drop those that nobody reads.
    tied = (tf.identity_n([grad, *sources])[0] for grad in grads)
    return [tf.raw_ops.PreventGradient(input=grad, message=reason) for grad in tied]


def _prepared(weights: Sequence[tf.Tensor], x: tf.Tensor, state: Sequence[tf.Tensor]) -> _Inputs:
    (x,) = _of_rank(3, [x])
    return _Inputs(tuple(map(tf.convert_to_tensor, weights)), x, _of_rank(2, state))


def _of_rank(rank: int, tensors: Sequence[tf.Tensor]) -> Tensors:
    converted = map(tf.convert_to_tensor, tensors)
    return tuple(
        t if t.shape.rank == rank else tf.ensure_shape(t, [None] * rank) for t in converted
    )


def _extent(x: tf.Tensor, lengths: tf.Tensor | None) -> Extent:
    steps = size(x, 0)
    lengths = tf.convert_to_tensor(steps if lengths is None else lengths)
    known = tf.get_static_value(lengths)
    if known is not None and known.size and 0 < known.min() == known.max() <= (x.shape[0] or 0):
        return Extent(tf.constant(int(known.max())))
    lengths = tf.broadcast_to(tf.reshape(lengths, [-1, 1]), [size(x, 1), 1])
    valid = (lengths >= 0) & (lengths <= tf.cast(steps, lengths.dtype))
    lengths = tf.cast(lengths, tf.int32)
    # XLA drops assertions, so a row with a bad length has ended at once and yields NaN throughout.
    return Extent(
        steps=tf.maximum(tf.reduce_max(tf.where(valid, lengths, steps)), 1),
        lengths=tf.where(valid, lengths, 0),
        filler=tf.where(valid, tf.zeros([], x.dtype), float("nan")),
    )


def _poisoned(state: Tensors, extent: Extent) -> Tensors:
    """`state`, with NaN in the rows whose length is bad."""
    return state if extent.filler is None else tuple(part + extent.filler for part in state)


def _reversed(sequence: tf.Tensor, extent: Extent) -> tf.Tensor:
    lengths = extent.steps if extent.lengths is None else extent.lengths[:, 0]
    lengths = tf.broadcast_to(lengths, [size(sequence, 1)])
    return tf.reverse_sequence(sequence, lengths, seq_axis=0, batch_axis=1)


def _trimmed(values: Tensors, final: Tensors, inputs: _Inputs) -> Scanned:
    """The loop's results without the padding, and with the sizes that are known."""
    steps, known = size(inputs.x, 0), inputs.x.shape[:2].concatenate([None])
    return Scanned(
        tuple(tf.ensure_shape(_first(steps, value), known) for value in values),
        _shaped_like(final, inputs.state),
    )


def _first(steps: int | tf.Tensor, sequence: tf.Tensor) -> tf.Tensor:
    return sequence if isinstance(steps, int) and sequence.shape[0] == steps else sequence[:steps]


def _detached(structure: S) -> S:
    return cast(S, tf.nest.map_structure(tf.stop_gradient, structure))


def _flat(structure: object) -> list[tf.Tensor]:
    return list(tf.nest.flatten(structure))


def _shaped_like(tensors: Sequence[tf.Tensor], models: Sequence[tf.Tensor]) -> Tensors:
    for tensor, model in zip(tensors, models, strict=True):
        tensor.set_shape(model.shape)
    return tuple(tensors)
