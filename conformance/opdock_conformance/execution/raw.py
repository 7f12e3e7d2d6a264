"""Calls a kernel that is registered with TensorFlow directly, without opdock's validation."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from opdock import Array, Kernel
from opdock.extend import Arg
from opdock.extend.testing import numbers
from opdock_conformance import progress
from opdock_conformance.oracle.reference import Oracle
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject.subject import Subject

MAX_CONSTANT_ELEMENTS = 64
"""Integer inputs up to this size are constants in a graph, as axes and sizes mostly are."""
_NO_AXES = slice(0)


def is_registered_kernel(subject: Subject) -> bool:
    """Whether the kernel is TensorFlow's own, or that of an op from `tf.load_op_library`.

    Others are Python functions, which are promised validated inputs.
    """
    is_from_a_library = not subject.is_declared and not hasattr(tf.raw_ops, subject.schema.name)
    return subject.kernel.is_native or (is_from_a_library and not subject.kernel.is_runtime)


def with_derived_attrs(subject: Subject, case: Case) -> Case:
    """The valid case with the attributes that a declaration's rules work out for a builder."""
    if not subject.is_declared:
        return case
    attrs = Oracle(subject, case).attrs.items()
    return replace(case, attrs={k: v for k, v in attrs if k not in subject.schema.inferred})


def run(oracle: Oracle) -> None:
    """Run the kernel eagerly on the oracle's case."""
    variables = []

    def tensor(arg: Arg, array: Array) -> Any:
        dtype = oracle.subject.quantized_inputs.get(arg.name)
        if not arg.resource:
            return tf.constant(array.copy(), dtype)
        # A handle does not keep its variable alive.
        variables.append(tf.Variable(array.copy(), dtype=dtype))
        return variables[-1].handle

    with tf.device(oracle.subject.device):
        outputs = _call(oracle, tensor)
    # A device reports a faulty launch only when its results are read.
    for result in tf.nest.flatten([outputs, variables]):
        if tf.is_tensor(result) and result.dtype not in (tf.resource, tf.variant):
            with tf.device("/CPU:0"):
                tf.identity(result)


def inferred_outputs(oracle: Oracle, open_axes: slice = _NO_AXES) -> dict[str, tf.Tensor]:
    """The op's outputs in a new graph. Its shape function raises `ValueError` on a bad input."""

    def tensor(arg: Arg, array: Array) -> Any:
        quantized = oracle.subject.quantized_inputs.get(arg.name)
        dtype = tf.as_dtype(quantized or numbers.name_of(array.dtype))
        if arg.resource:
            return tf.raw_ops.VarHandleOp(dtype=dtype, shape=array.shape)
        is_constant = arg.size or not oracle.subject.is_declared
        if is_constant and dtype.is_integer and _may_be_constant(array):
            return tf.constant(array)
        shape: list[int | None] = list(array.shape)
        shape[open_axes] = [None] * len(shape[open_axes])
        return tf.compat.v1.placeholder(dtype, shape)

    schema = oracle.subject.schema
    with tf.Graph().as_default():
        outputs = schema.structure(_call(oracle, tensor))
    return {
        label: output
        for arg, value in zip(schema.output_args.values(), outputs, strict=True)
        for label, output in arg.labelled(value)
    }


def try_in_a_graph(oracle: Oracle) -> None:
    """Build TensorFlow's own node, so that an abort in its shape function is not a runtime's."""
    tried, seen = _tried_for(oracle.subject), repr(_seen_by_a_shape_function(oracle))
    if seen in tried:
        return
    tried.add(seen)
    native = replace(oracle.subject, kernel=Kernel.native(oracle.subject.kernel.op_name))
    with progress.of_the_graph(), contextlib.suppress(Exception):  # The runtime meets that too.
        inferred_outputs(Oracle(native, oracle.case))


@functools.lru_cache(1)
def _tried_for(subject: Subject) -> set[str]:
    return set()


def _seen_by_a_shape_function(oracle: Oracle) -> object:
    arrays = oracle.case.arrays
    constants = [array.tolist() for array in arrays if _may_be_constant(array)]
    return oracle.case.attrs, [(array.dtype, array.shape) for array in arrays], constants


def _may_be_constant(array: Array) -> bool:
    return array.dtype.kind in "iu" and array.size <= MAX_CONSTANT_ELEMENTS


def _call(oracle: Oracle, tensor: Callable[[Arg, Array], Any]) -> Any:
    schema, case = oracle.subject.schema, oracle.case
    inputs = {
        name: arg.map(lambda array, arg=arg: tensor(arg, array), case.inputs[name])  # type: ignore[misc]
        for name, arg in schema.input_args.items()
    }
    return oracle.subject.kernel.fn(**inputs, **case.kernel_keywords(schema))
