"""How the loops are run: op by op, or compiled once for a whole range of lengths and batches.

TensorFlow never frees a compiled program. So past a number of them, new shapes are not compiled.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from opdock.authoring.xla import xla_allowed
from opdock.recurrent import _loops
from opdock.recurrent._cell import Cell, Tensors
from opdock.recurrent._lengths import Extent
from opdock.recurrent._loops import LoopResult
from opdock.recurrent._padding import Padding
from opdock.recurrent._tensors import Inputs, Scanned
from opdock.runtime import _tf_private

# Up to here an eager loop takes milliseconds, where compiling it would take half a second.
_MOST_EAGER_STEPS = 16

MOST_PROGRAMS = 256
"""Each takes about 40 of the 65,530 memory maps that Linux allows a process."""

_CACHED_TRACES = 2 * MOST_PROGRAMS

_programs: dict[object, Callable[..., Any]] = {}
"""The traced loop of each compiled program, by its signature and its shapes."""


def should_compile(x: tf.Tensor) -> bool:
    """Whether the loops over `x` are worth compiling, and may be compiled."""
    is_short = tf.executing_eagerly() and x.shape[0] <= _MOST_EAGER_STEPS
    return xla_allowed() and not is_short


def forward(
    cell: Cell, kept: int | None, inputs: Inputs, extent: Extent, padding: Padding
) -> LoopResult:
    """Run `_loops.forward`. The stacks in its result are still padded."""
    arguments = padding.sequence(inputs.x), padding.state(inputs.state), padding.extent(extent)
    results = _run(_loops.forward, (cell, kept), inputs.weights, arguments, padding.is_compiled)
    trace = LoopResult(*results)
    return trace._replace(state=padding.cut_state(trace.state))


def backward(
    cell: Cell, inputs: Inputs, values: Tensors, upstream: Scanned, extent: Extent, padding: Padding
) -> tuple[Tensors, Tensors]:
    """Run `_loops.backward`. The values come padded, as from `forward`."""
    arguments = (
        padding.sequence(inputs.x),
        padding.state(inputs.state),
        values,
        tuple(None if grad is None else padding.sequence(grad) for grad in upstream.values),
        padding.state(upstream.state),
        padding.extent(extent),
    )
    state_grads, terms = _run(
        _loops.backward, (cell,), inputs.weights, arguments, padding.is_compiled
    )
    return padding.cut_state(state_grads), tuple(map(padding.cut_sequence, terms))


def _run(
    loop: Callable[..., Any],
    settings: tuple[object, ...],
    weights: Tensors,
    batched: tuple[Any, ...],
    compile: bool,
) -> Any:
    if not compile:
        return loop(*settings, weights, *batched)

    def of_any_size(tensor: tf.Tensor | None) -> tf.TensorSpec | None:
        return None if tensor is None else tf.TensorSpec([None] * tensor.shape.rank, tensor.dtype)

    weight_specs = tuple(tf.TensorSpec(weight.shape, weight.dtype) for weight in weights)
    signature = (loop, settings, (weight_specs, *tf.nest.map_structure(of_any_size, batched)))
    # The sizes of x and of the weights settle all others.
    key = (signature, tuple(batched[0].shape.as_list()))
    if key not in _programs:
        if _tf_private.inside_xla():  # It becomes a part of the caller's program.
            return _traced(*signature, jit_compile=True)(weights, *batched)
        if len(_programs) >= MOST_PROGRAMS:
            return _traced(*signature, jit_compile=None)(weights, *batched)
        _programs[key] = _traced(*signature, jit_compile=True)
    return _programs[key](weights, *batched)


@functools.lru_cache(_CACHED_TRACES)
def _traced(
    loop: Callable[..., Any],
    settings: tuple[object, ...],
    specs: tuple[Any, ...],
    jit_compile: bool | None,
) -> Callable[..., Any]:
    """Trace a loop once for every length and batch size, and for every graph that calls it."""

    def recurrent_loop(*arguments: Any) -> Any:
        return loop(*settings, *arguments)

    function = tf.function(recurrent_loop, jit_compile=jit_compile, autograph=False)
    with tf.init_scope():
        traced: Callable[..., Any] = function.get_concrete_function(*specs)
    return traced
