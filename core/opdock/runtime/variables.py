"""Variables as the inputs of an op."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from opdock.errors import SchemaError
from opdock.runtime import _tf_private


def unwrapped(value: Any) -> Any:
    """The `tf.Variable` that a Keras 3 variable holds. Any other value stays as it is."""
    if isinstance(value, tf.Variable) or not hasattr(type(value), "handle"):
        return value
    held = getattr(value, "value", None)
    return held if isinstance(held, tf.Variable) else value


def require_one_copy(op: str, label: str, variable: tf.Variable) -> None:
    """Refuse a distributed variable outside its strategy, where its handle is the first copy's."""
    if not isinstance(variable, tf.distribute.DistributedValues) or len(variable.values) == 1:
        return
    if not tf.distribute.has_strategy():
        raise SchemaError(
            f"{op}: {label} is a {type(variable).__name__} with {len(variable.values)} copies, of "
            "which this call would change only one; call it in strategy.run, or for each copy "
            "through strategy.extended.update"
        )


def require_distinct(op: str, handles: Mapping[str, tf.Tensor]) -> None:
    """Refuse one variable behind two of these handles, each of which is about to be changed."""
    labels: dict[object, str] = {}
    for label, handle in handles.items():
        first = labels.setdefault(_identity(handle), label)
        if first != label:
            raise SchemaError(
                f"{op}: {first} and {label} are the same variable, "
                "expected two, since the op changes both"
            )


def _identity(handle: tf.Tensor) -> object:
    """What all copies of a handle have in common, as far as it is known before they run."""
    if isinstance(handle, _tf_private.EagerTensor):
        # Only its text shows the variable's device, container and unique name, and that is slow.
        if not hasattr(handle, "opdock_identity"):
            handle.opdock_identity = id(handle) if handle.is_packed else str(handle)
        return handle.opdock_identity
    node = handle.op
    if node.type in ("Identity", "IdentityN"):
        return _identity(node.inputs[handle.value_index])
    for outer, inner in getattr(node.graph, "captures", ()):
        if inner is handle:
            return _identity(outer)
    return id(handle)


def current_shape(handle: tf.Tensor, dtype: str) -> tf.Tensor:
    """The shape that the variable behind a handle has at run time."""
    if _tf_private.handle_spec(handle) is not None:
        return tf.raw_ops.VariableShape(input=handle, out_type=tf.int64)
    # A read may copy, but it raises where the dtype is wrong; a kernel would abort the process.
    return tf.shape(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype), tf.int64)
