"""The forward and backward loops of the hand-written gradient, which XLA can compile.

Sequences may hold more steps than are run. The stacked results are as long, and zero there.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from opdock.recurrent._cell import Cell, Tensors
from opdock.recurrent._lengths import Extent
from opdock.recurrent._tensors import size

_Reader: TypeAlias = Callable[[tf.Tensor], tf.Tensor]
_Step: TypeAlias = Callable[[tf.Tensor, Tensors], tuple[Tensors, Tensors]]

# An array, since converting a list costs an eager op several times what the op itself does.
_SWAP = np.array([1, 0], np.int32)


class LoopResult(NamedTuple):
    """What the forward loop leaves."""

    state: Tensors
    output: tf.Tensor
    """The first value, [time, batch, width]. The loop transposes it, as callers all read it."""
    values: Tensors
    """As the cell made them: [time, width, batch]."""


def forward(
    cell: Cell, kept: int | None, weights: Tensors, x: tf.Tensor, state: Tensors, extent: Extent
) -> LoopResult:
    """Run the steps in order, and keep the first `kept` values of each, or all for None."""
    arranged, inputs = cell.arrange(weights), _reader(x)

    def forward_step(time: tf.Tensor, old: Tensors) -> tuple[Tensors, Tensors]:
        x_now = _transpose(inputs(time))
        if extent.lengths is None:
            values = cell.step(arranged, x_now, old)
            new = values[: len(old)]
        else:
            running = time < extent.lengths
            # Differentiating the step would otherwise multiply NaN in the padding by zero.
            values = cell.step(arranged, tf.where(running, x_now, extent.filler), old)
            results = values[: 1 if kept == 0 else kept]
            new, values = _masked(running, extent, values[: len(old)], old, results)
        return new, (_transpose(values[0]), *values[:kept])

    final, stacks = _iterate(
        forward_step, _transpose_each(state), x, extent.steps, descending=False
    )
    return LoopResult(_transpose_each(final), stacks[0], stacks[1:])


def backward(
    cell: Cell,
    weights: Tensors,
    x: tf.Tensor,
    state: Tensors,
    values: Tensors,
    grads: Sequence[tf.Tensor | None],
    final_grads: Tensors,
    extent: Extent,
) -> tuple[Tensors, Tensors]:
    """Return the gradient of the initial state, and the cell's terms as [time, batch, width].

    `values` are those of a `LoopResult`. Among `grads`, None stands for zeros.
    """
    arranged, inputs, initial = cell.arrange(weights), _reader(x), _transpose_each(state)
    all_values = [_reader(value) for value in values]
    all_grads = [None if grad is None else _reader(grad) for grad in grads]

    def backward_step(time: tf.Tensor, carried: Tensors) -> tuple[Tensors, Tensors]:
        now = tuple(stored(time) for stored in all_values)
        upstream = tuple(
            _transpose(stored(time)) if stored else tf.zeros_like(value)
            for stored, value in zip(all_grads, now, strict=False)
        )
        before = _state_before(time, initial, all_values)
        x_now = _transpose(inputs(time))
        new, terms = cell.step_back(arranged, x_now, before, now, _added(carried, upstream))
        if extent.lengths is not None:
            new, terms = _masked(time < extent.lengths, extent, new, carried, terms)
        return new, _transpose_each(terms)

    state_grads, terms = _iterate(
        backward_step, _transpose_each(final_grads), x, extent.steps, descending=True
    )
    return _transpose_each(state_grads), terms


def _transpose(matrix: tf.Tensor) -> tf.Tensor:
    """Transpose a matrix: callers have a row for each sequence, and cells a column."""
    return tf.raw_ops.Transpose(x=matrix, perm=_SWAP)


def _transpose_each(matrices: Tensors) -> Tensors:
    return tuple(map(_transpose, matrices))


def _masked(
    running: tf.Tensor, extent: Extent, new: Tensors, old: Tensors, results: Tensors
) -> tuple[Tensors, Tensors]:
    """Make the sequences that have ended keep what they carried, and yield the filler."""
    carried = tuple(tf.where(running, *pair) for pair in zip(new, old, strict=True))
    return carried, tuple(tf.where(running, result, extent.filler) for result in results)


def _added(first: Tensors, second: Tensors) -> Tensors:
    """Add by position. The longer one's tail is kept as it is."""
    sums = tuple(a + b for a, b in zip(first, second, strict=False))
    return sums + first[len(sums) :] + second[len(sums) :]


def _reader(sequence: tf.Tensor) -> _Reader:
    if tf.executing_eagerly():
        return list(tf.unstack(sequence)).__getitem__
    return functools.partial(tf.gather, sequence)


def _state_before(time: tf.Tensor, initial: Tensors, values: list[_Reader]) -> Tensors:
    pairs = zip(initial, values, strict=False)
    if isinstance(time, int):
        return tuple(stored(time - 1) if time else first for first, stored in pairs)
    before = tf.maximum(time - 1, 0)
    return tuple(tf.where(time > 0, stored(before), first) for first, stored in pairs)


def _iterate(
    step: _Step,
    carried: Tensors,
    x: tf.Tensor,
    steps: tf.Tensor,
    *,
    descending: bool,
) -> tuple[Tensors, Tensors]:
    """Return what `step` carries in the end, and its results stacked to the length of `x`."""
    capacity = size(x, 0)
    if tf.executing_eagerly():
        return _iterate_eagerly(step, carried, capacity, int(steps), descending)

    # The arrays must exist before the loop is traced, so the step is traced first, and then called.
    specs = tf.TensorSpec([], tf.int32), tuple(map(tf.TensorSpec.from_tensor, carried))
    traced = tf.function(step, autograph=False).get_concrete_function(*specs)
    _, samples = traced.structured_outputs
    arrays = tuple(tf.TensorArray(x.dtype, capacity, element_shape=like.shape) for like in samples)

    def body(count: tf.Tensor, old: Tensors, arrays: Tensors) -> tuple[tf.Tensor, Tensors, Tensors]:
        time = steps - 1 - count if descending else count
        new, results = traced(time, old)
        new = tuple(tf.ensure_shape(now, was.shape) for now, was in zip(new, old, strict=True))
        written = (array.write(time, result) for array, result in zip(arrays, results, strict=True))
        return count + 1, new, tuple(written)

    _, carried, arrays = tf.while_loop(
        lambda count, *_: count < steps, body, (0, carried, arrays), maximum_iterations=capacity
    )
    return carried, tuple(array.stack() for array in arrays)


def _iterate_eagerly(
    step: _Step,
    carried: Tensors,
    capacity: int,
    steps: int,
    descending: bool,
) -> tuple[Tensors, Tensors]:
    by_time = {}
    for time in reversed(range(steps)) if descending else range(steps):
        carried, by_time[time] = step(time, carried)
    blank = tuple(map(tf.zeros_like, by_time[0])) if steps < capacity else ()
    rows = (by_time.get(time, blank) for time in range(capacity))
    return carried, tuple(map(tf.stack, zip(*rows, strict=True)))
