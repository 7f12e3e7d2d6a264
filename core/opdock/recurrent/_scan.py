"""The scan as callers see it: lengths, direction and the gradient."""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import NamedTuple, TypeVar, cast

import tensorflow as tf

from opdock.authoring.xla import xla_allowed
from opdock.declaration.autograph import unconverted
from opdock.recurrent import _launch
from opdock.recurrent._cell import Cell, Tensors
from opdock.recurrent._groups import Groups
from opdock.recurrent._loops import Extent, Trace, size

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
        values, final = _outside_control_flow(
            lambda *tensors: _with_backward_pass(cell, outputs, training, *tensors), inputs, extent
        )
    else:
        # Such a graph is meant for a process without opdock, which has no custom gradient.
        trace = _launch.forward(cell, _kept(outputs), *inputs, extent, compile=False)
        values, final = _results(trace, outputs, inputs)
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
    values = tuple(map(_turned, _of_rank(3, values)))
    upstream = Scanned(_unless_zeros(_of_rank(3, grads)), tuple(map(tf.zeros_like, inputs.state)))
    extent = _extent(inputs.x, lengths)
    return _backward(cell, inputs, values, upstream, extent, _launch.should_compile(inputs.x))


def _outside_control_flow(run: Callable[..., Scanned], *arguments: object) -> Scanned:
    """Loading a SavedModel rebuilds the bodies of cond and while, but not the functions they call.

    A custom gradient refers to its forward pass's tensors, so there it needs a function of its own.
    """
    if getattr(tf.compat.v1.get_default_graph(), "is_control_flow_graph", False):
        run = tf.function(run, autograph=False).get_concrete_function(*arguments)
    return run(*arguments)


def _with_backward_pass(
    cell: Cell, outputs: int, training: bool, inputs: _Inputs, extent: Extent
) -> Scanned:
    compile = _launch.should_compile(inputs.x)
    groups = Groups(inputs.x, extent)

    def forward(parts: list[_Inputs], kept: int | None) -> list[Trace]:
        # Cut off on both sides, so that TensorFlow never derives a gradient of the loop itself.
        return [
            _detached(_launch.forward(cell, kept, *_detached(part), own, compile=compile))
            for part, own in zip(parts, groups.extents, strict=True)
        ]

    def run(*tensors: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list[tf.Tensor]]]:
        weights, x, state = tf.nest.pack_sequence_as(inputs, tensors)
        rows = zip(groups.split(x, 1), groups.split_each(state, 0), strict=True)
        parts = [_Inputs(weights, *own) for own in rows]
        traces = forward(parts, None if training else _kept(outputs))

        @unconverted
        def gradient(*grads: tf.Tensor) -> list[tf.Tensor]:
            grads = tuple(map(tf.convert_to_tensor, grads))
            upstream = map(
                Scanned,
                groups.split_each(_unless_zeros(_of_rank(3, grads[:outputs])), 1),
                groups.split_each(_of_rank(2, grads[outputs:]), 0),
            )
            values = (trace.values for trace in (traces if training else forward(parts, None)))
            each = zip(parts, values, upstream, groups.extents, strict=True)
            d_weights, d_x, d_state = zip(
                *(_backward(cell, *own, compile) for own in each), strict=True
            )
            summed = [tf.add_n(own) for own in zip(*d_weights, strict=True)]
            return [*summed, groups.join(d_x, 1), *groups.join_each(d_state, 0)]

        values, final = zip(*map(_results, traces, repeat(outputs), parts), strict=True)
        return [*groups.join_each(values, 1), *groups.join_each(final, 0)], gradient

    results = tuple(tf.custom_gradient(run)(*_flat(inputs)))
    return Scanned(results[:outputs], results[outputs:])


def _backward(
    cell: Cell, inputs: _Inputs, values: Tensors, upstream: Scanned, extent: Extent, compile: bool
) -> Gradients:
    sources = (inputs, values, *upstream)
    (weights, x, state), values, grads, final_grads = _detached(sources)
    state_grads, terms = _launch.backward(
        cell, weights, x, state, values, grads, final_grads, extent, compile=compile
    )
    steps, rows = size(x, 0), size(x, 0) * size(x, 1)
    terms = tuple(tf.reshape(_first(steps, term), [rows, size(term, 2)]) for term in terms)
    # Outside the compiled loop, so that a graph drops the products that nobody reads.
    weight_grads, x_grad = cell.gradients(weights, terms)
    found = Gradients(weight_grads, tf.reshape(x_grad, tf.shape(x)), _poisoned(state_grads, extent))
    final = _shaped_like(_first_order_only(_flat(found), _flat(sources)), _flat(inputs))
    return Gradients(*tf.nest.pack_sequence_as(found, final))


def _unless_zeros(grads: Tensors) -> tuple[tf.Tensor | None, ...]:
    return tuple(None if _is_zeros(grad) else grad for grad in grads)


def _is_zeros(grad: tf.Tensor) -> bool:
    """Whether this is what autodiff puts in a graph for an output that the loss does not use."""
    if not tf.is_symbolic_tensor(grad):
        return False
    if grad.op.type == "Fill":
        return bool(tf.get_static_value(grad.op.inputs[1]) == 0)
    return bool(grad.op.type == "ZerosLike")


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
    lengths = tf.broadcast_to(tf.reshape(lengths, [-1]), [size(x, 1)])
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
    if extent.filler is None:
        return state
    return tuple(part + tf.expand_dims(extent.filler, 1) for part in state)


def _reversed(sequence: tf.Tensor, extent: Extent) -> tf.Tensor:
    lengths = extent.steps if extent.lengths is None else extent.lengths
    lengths = tf.broadcast_to(lengths, [size(sequence, 1)])
    return tf.reverse_sequence(sequence, lengths, seq_axis=0, batch_axis=1)


def _kept(outputs: int) -> int:
    """How many values the outputs need. The first comes as the trace's own output."""
    return outputs if outputs > 1 else 0


def _results(trace: Trace, outputs: int, inputs: _Inputs) -> Scanned:
    """Without the padding, and with the sizes that are known."""
    steps, known = size(inputs.x, 0), inputs.x.shape[:2].concatenate([None])
    # Turned out here, so that a graph drops those that nobody reads.
    others = (_turned(_first(steps, value)) for value in trace.values[1:outputs])
    values = (_first(steps, trace.output), *others)
    shaped = tuple(tf.ensure_shape(value, known) for value in values)
    return Scanned(shaped, _shaped_like(trace.state, inputs.state))


def _turned(sequence: tf.Tensor) -> tf.Tensor:
    return tf.transpose(sequence, [0, 2, 1])


def _first(steps: int | tf.Tensor, sequence: tf.Tensor) -> tf.Tensor:
    return sequence if isinstance(steps, int) and sequence.shape[0] == steps else sequence[:steps]


def _detached(structure: S) -> S:
    detached = (None if t is None else tf.stop_gradient(t) for t in tf.nest.flatten(structure))
    return cast(S, tf.nest.pack_sequence_as(structure, list(detached)))


def _flat(structure: object) -> list[tf.Tensor]:
    return [tensor for tensor in tf.nest.flatten(structure) if tensor is not None]


def _shaped_like(tensors: Sequence[tf.Tensor], models: Sequence[tf.Tensor]) -> Tensors:
    for tensor, model in zip(tensors, models, strict=True):
        tensor.set_shape(model.shape)
    return tuple(tensors)
