"""Runs one call on a runtime that converts graphs."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from opdock import Array
from opdock.extend import Program, Run
from opdock.extend.models import as_array, as_function
from opdock_runtimes.calls import StaticCall, split
from opdock_runtimes.refusals import is_refusal, unsupported
from opdock_runtimes.runtime import Converted, OpGraph

MAX_CACHED = 32
"""How many conversions are kept, refused ones among them."""

_Convert = Callable[[OpGraph], Converted]


def run(runtime: str, convert: _Convert, op: str, arguments: Mapping[str, Any]) -> Any:
    """Return what the raw op would, as the runtime computes it."""
    call, tensors = split(op, arguments)
    if any(tensor.dtype == tf.resource for tensor in tensors):
        raise unsupported(op, runtime, "a converted graph cannot share a variable with TensorFlow")
    conversion = _convert(convert, call)
    if isinstance(conversion, str):
        raise unsupported(op, runtime, conversion)
    converted, structure = conversion

    try:
        results = converted.run([as_array(tensor.numpy()) for tensor in tensors])
    except Exception as error:
        if is_refusal(error):
            raise unsupported(op, runtime, str(error)) from None
        raise
    # A constant that is wrong is returned, so that it is not hidden as unsupported.
    if converted.is_constant and _equal_tensorflows(results, call, tensors):
        raise unsupported(op, runtime, "the converter folds it to a constant, so it never runs")
    given, count = map(tf.constant, results), len(tf.nest.flatten(structure))
    outputs = [next(given) if call.is_used(index) else None for index in range(count)]
    return tf.nest.pack_sequence_as(structure, outputs)


def for_each_shape(convert: _Convert, program: Program) -> Run:
    """Run a model on a runtime that takes only graphs whose inputs have known shapes."""

    @functools.cache
    def converted(shapes: tuple[tuple[int, ...], ...]) -> Converted:
        with tf.Graph().as_default() as graph:
            inputs = [
                tf.compat.v1.placeholder(port.dtype, shape, f"input_{index}")
                for index, (port, shape) in enumerate(zip(program.inputs, shapes, strict=True))
            ]
            results = as_function(program)(*inputs)
            outputs = [tf.identity(tensor, f"output_{i}") for i, tensor in enumerate(results)]
        return convert(OpGraph(graph, inputs, outputs))

    def run_model(arrays: Sequence[Array]) -> list[Array]:
        return list(map(as_array, converted(tuple(array.shape for array in arrays)).run(arrays)))

    return run_model


@functools.lru_cache(MAX_CACHED)
def _convert(convert: _Convert, call: StaticCall) -> tuple[Converted, Any] | str:
    """Return the converted call with the structure of its outputs, or the reason for a refusal."""
    with tf.Graph().as_default() as graph:
        inputs = [
            tf.compat.v1.placeholder(fed.dtype, fed.shape, f"input_{fed.index}") for fed in call.fed
        ]
        try:
            structure = call.apply(inputs)
        except (TypeError, ValueError) as error:  # Shape functions refuse more than kernels do.
            return f"TensorFlow cannot put it into a graph: {error}"
        flat = _used(call, structure)
        outputs = [tf.identity(tensor, f"output_{index}") for index, tensor in enumerate(flat)]
    try:
        return convert(OpGraph(graph, inputs, outputs)), structure
    except Exception as error:
        if not is_refusal(error):
            raise
        return str(error) or type(error).__name__


def _used(call: StaticCall, outputs: Any) -> list[tf.Tensor]:
    flat = enumerate(tf.nest.flatten(outputs))
    return [output for index, output in flat if call.is_used(index)]


def _equal_tensorflows(
    results: Sequence[Array], call: StaticCall, tensors: Sequence[tf.Tensor]
) -> bool:
    try:
        tensorflows = _used(call, call.apply(tensors))
    except tf.errors.OpError:  # That is a fault of TensorFlow's kernel, and not of the runtime.
        return False
    pairs = zip(results, (as_array(tensor.numpy()) for tensor in tensorflows), strict=True)
    return all(np.array_equal(got, own, equal_nan=own.dtype.kind in "fc") for got, own in pairs)
