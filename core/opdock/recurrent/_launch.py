"""How the loops are run: op by op, or compiled once for a whole range of lengths."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from opdock.authoring.xla import xla_allowed
from opdock.recurrent import _loops
from opdock.recurrent._cell import Cell, Tensors
from opdock.recurrent._loops import Extent, Trace, size

# Up to here an eager loop takes milliseconds, where compiling it would take half a second.
_MOST_EAGER_STEPS = 16

# XLA compiles once per shape, so sequences are padded to 32, 48, 64, 96, 128, ... steps.
# The padding costs memory, at most half as much again, but its steps are never run.
_CAPACITIES = [factor << shift for shift in range(4, 30) for factor in (2, 3)]

_CACHED_PROGRAMS = 256


def should_compile(x: tf.Tensor) -> bool:
    """Whether the loops over `x` are worth compiling, and may be."""
    is_short = tf.executing_eagerly() and x.shape[0] <= _MOST_EAGER_STEPS
    return xla_allowed() and not is_short


def forward(
    cell: Cell,
    kept: int | None,
    weights: Tensors,
    x: tf.Tensor,
    state: Tensors,
    extent: Extent,
    *,
    compile: bool,
) -> Trace:
    """`_loops.forward`. Its stacks may be longer than `x`."""
    x = _padded(x, _capacity(x, compile))
    if not compile:
        return _loops.forward(cell, kept, weights, x, state, extent)
    return Trace(*_run_compiled(_loops.forward, (cell, kept), weights, x, state, extent))


def backward(
    cell: Cell,
    weights: Tensors,
    x: tf.Tensor,
    state: Tensors,
    values: Tensors,
    grads: Sequence[tf.Tensor | None],
    final_grads: Tensors,
    extent: Extent,
    *,
    compile: bool,
) -> tuple[Tensors, Tensors]:
    """`_loops.backward`. The values may be those of `forward`; the terms are as long."""
    capacity = _capacity(x, compile)
    x, values, grads = tf.nest.map_structure(
        lambda sequence: None if sequence is None else _padded(sequence, capacity),
        (x, values, grads),
    )
    if not compile:
        return _loops.backward(cell, weights, x, state, values, grads, final_grads, extent)
    arguments = (x, state, values, grads, final_grads, extent)
    state_grads, terms = _run_compiled(_loops.backward, (cell,), weights, *arguments)
    return state_grads, terms


def _capacity(x: tf.Tensor, compile: bool) -> int | tf.Tensor:
    steps = size(x, 0)
    if isinstance(steps, int):
        return next(fit for fit in _CAPACITIES if fit >= steps) if compile else max(steps, 1)
    if not compile:
        return tf.maximum(steps, 1)
    capacities = tf.constant(_CAPACITIES)
    return tf.reduce_min(tf.where(capacities >= steps, capacities, _CAPACITIES[-1]))


def _padded(sequence: tf.Tensor, capacity: int | tf.Tensor) -> tf.Tensor:
    missing = capacity - size(sequence, 0)
    if isinstance(missing, int) and missing == 0:
        return sequence
    # Unlike tf.pad, this is two block copies.
    zeros = tf.zeros([missing, size(sequence, 1), size(sequence, 2)], sequence.dtype)
    return tf.concat([sequence, zeros], axis=0)


def _run_compiled(
    loop: Callable[..., Any], settings: tuple[object, ...], weights: Tensors, *batched: Any
) -> Any:
    def of_any_size(tensor: tf.Tensor | None) -> tf.TensorSpec | None:
        return None if tensor is None else tf.TensorSpec([None] * tensor.shape.rank, tensor.dtype)

    weight_specs = tuple(tf.TensorSpec(weight.shape, weight.dtype) for weight in weights)
    specs = (weight_specs, *tf.nest.map_structure(of_any_size, batched))
    return _program(loop, settings, specs)(weights, *batched)


@functools.lru_cache(_CACHED_PROGRAMS)
def _program(
    loop: Callable[..., Any], settings: tuple[object, ...], specs: tuple[Any, ...]
) -> Callable[..., Any]:
    """One trace for every length and batch size, and for every graph that calls it."""

    def recurrent_loop(*arguments: Any) -> Any:
        return loop(*settings, *arguments)

    function = tf.function(recurrent_loop, jit_compile=True, autograph=False)
    with tf.init_scope():
        program: Callable[..., Any] = function.get_concrete_function(*specs)
    return program
