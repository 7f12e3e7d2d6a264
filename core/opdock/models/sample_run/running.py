"""Runs one node that computes something, on the CPU."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from opdock.errors import OpdockError
from opdock.models.graph.edges import attributes, edges, named_inputs
from opdock.models.graph.purity import is_pure
from opdock.models.sample_run.values import NodeCall, Value
from opdock.registry.registry import Registry
from opdock.runtime._tf_private import op_def

SHAPE_READERS = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})


class CannotRun(Exception):
    """The message says why."""


def run(
    node: Any, name: str, given: Sequence[Value | None], registry: Registry
) -> tuple[NodeCall, list[tf.Tensor]]:
    """Return the node's call and its outputs, or raise `CannotRun`."""
    if node.op == "ResourceGather":  # As a converter rewrites it when it freezes the variable.
        node, given = _as_gather(node, given)
    try:
        schema, attrs = registry.op(node.op).schema, _attributes(node, registry)
        input_edges = list(edges(node.op, schema.input_args.values(), attrs))
        builder = registry.op(node.op)(
            **{key: value for key, value in attrs.items() if key not in schema.inferred}
        )
    except OpdockError as error:
        raise CannotRun(_first_line(error)) from None
    if len(input_edges) != len(given):
        raise CannotRun(f"it has {len(given)} inputs, and its op takes {len(input_edges)}")
    _refuse_effects(node.op, [edge.dtype for edge in input_edges], registry)
    values = [value for value in given if value is not None]
    if len(values) < len(given):
        raise CannotRun("the shape of an input is unknown; --input can give it")

    errors = []
    for tensors in _attempts(values):
        inputs = named_inputs(schema, input_edges, tensors)
        try:
            with tf.device("/CPU:0"):
                outputs = tf.nest.flatten(builder.call(**inputs))
            break
        except (OpdockError, tf.errors.OpError, TypeError, ValueError) as error:
            errors.append(error)
    else:
        raise CannotRun(f"the CPU refuses it with made-up inputs\n{_first_line(errors[0])}")

    if any(tensor.dtype == tf.variant for tensor in (*tensors, *outputs)):
        return NodeCall(name, node.op, obstacle="it works on a list of tensors"), outputs
    if node.op in SHAPE_READERS:
        return NodeCall(name, node.op, obstacle="it reads only its input's shape"), outputs
    constants = frozenset(
        label
        for arg, own in named_inputs(schema, input_edges, values).items()
        for label, value in schema.input_args[arg].labelled(own)
        if value.is_constant
    )
    arrays = named_inputs(schema, input_edges, map(_array, tensors))
    return NodeCall(name, node.op, attrs, arrays, constants), outputs


def _attributes(node: Any, registry: Registry) -> dict[str, Any]:
    """Return the attributes with text as `str`, which is how references and kernels get it."""
    attrs = attributes(node, registry)
    for name in attrs.keys() & set(node.attr):
        if node.attr[name].HasField("s") and node.attr[name].s.isascii():
            attrs[name] = node.attr[name].s.decode()
    return attrs


def _refuse_effects(op: str, input_dtypes: Sequence[str], registry: Registry) -> None:
    """A model is someone else's program: none of its nodes may touch files or call Python."""
    definition = op_def(op)
    has_references = definition and any(arg.is_ref for arg in definition.input_arg)
    if has_references or "resource" in input_dtypes:
        raise CannotRun("it works on a variable or another resource")
    if not is_pure(op, registry):
        raise CannotRun("it is not known to be pure: it may touch files or call other code")
    if not registry.spec(op).reference and (
        not definition or definition.is_stateful or not input_dtypes
    ):
        raise CannotRun("it has no reference, and has state or no input")


def _attempts(values: Sequence[Value]) -> Iterator[list[tf.Tensor]]:
    """The inputs, and then with simpler integers, since made-up ones may be no valid indices."""
    yield [value.tensor for value in values]
    may_change = [value.tensor.dtype.is_integer and not value.is_constant for value in values]
    if any(may_change):
        for simplify in (np.abs, np.ones_like, np.zeros_like):
            yield [
                tf.constant(simplify(value.tensor.numpy())) if changes else value.tensor
                for value, changes in zip(values, may_change, strict=True)
            ]


def _as_gather(node: Any, given: Sequence[Value | None]) -> tuple[Any, list[Value | None]]:
    gather = tf.compat.v1.NodeDef(name=node.name, op="GatherV2")
    gather.attr["Tparams"].type = node.attr["dtype"].type
    gather.attr["Tindices"].type = node.attr["Tindices"].type
    gather.attr["Taxis"].type = tf.int32.as_datatype_enum
    gather.attr["batch_dims"].i = axis = node.attr["batch_dims"].i
    return gather, [*given, Value(tf.constant(axis, tf.int32), True)]


def _array(tensor: tf.Tensor) -> Any:
    # numpy's own type for bytes would drop their trailing zeros.
    return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)


def _first_line(error: Exception) -> str:
    text = error.message if isinstance(error, tf.errors.OpError) else str(error)
    return text.rpartition("}} ")[2].strip().partition("\n")[0][:200]
