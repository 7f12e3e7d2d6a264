"""Which of the registry's kernels stands in for TensorFlow's, and for which dtypes."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from opdock import _tf_private
from opdock.builder import Op
from opdock.kernel import Kernel
from opdock.plugins import Plugin
from opdock.registry import Registry
from opdock.runtime.opdefs import builder_for_node
from opdock.selection import Request, select
from opdock.validation import Invocation

_CARRIED = [
    dtype.as_datatype_enum
    for dtype in (
        *(tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.complex128),
        *(tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64),
        *(tf.bool, tf.string),
    )
]
"""The dtypes whose tensors can pass between TensorFlow's executor and Python."""

_RESOURCE = tf.resource.as_datatype_enum


def stand_ins(registry: Registry, op: str) -> dict[Kernel, Plugin]:
    """An op's CPU kernels, less the native one, which would lead back to the bridge."""
    return {
        kernel: registry.owner(kernel)
        for kernel in registry.kernels(op)
        if not kernel.is_native and "cpu" in kernel.backends
    }


def served_ops(registry: Registry) -> list[Any]:
    """The OpDefs of the ops that have a stand-in."""
    names = sorted({kernel.op_name for kernel in registry.kernels()})
    definitions = (_tf_private.op_def(name) for name in names if stand_ins(registry, name))
    return [definition for definition in definitions if definition]


def builder(node: Any, registry: Registry) -> Op:
    """A builder with a NodeDef's attributes, bound to the best stand-in for them."""
    made = builder_for_node(node, registry)
    dtype = tf.as_dtype(node.attr["T"].type).name if "T" in _type_attrs_of(node) else None
    call = Invocation.hypothetical(made.schema, dict(made._settings.attrs), dtype)
    request = Request(node.op, "cpu", dtype, call=call)
    return made.using(select(request, stand_ins(registry, node.op)).resolve().name)


def gaps(definition: Any, registry: Registry, variables: bool) -> Iterator[dict[str, int]]:
    """The type constraints of each CPU kernel that TensorFlow lacks and a stand-in can be."""
    if not _is_carried(definition, variables):
        return
    present = _cpu_constraints(definition.name)
    choices = {
        attr.name: [t for t in attr.allowed_values.list.type or _CARRIED if t in _CARRIED]
        for attr in definition.attr
        if attr.type == "type" and (attr.name == "T" or any(attr.name in c for c in present))
    }
    if "T" in choices:
        choices["T"] = [t for t in choices["T"] if _is_served(registry, definition.name, t)]
    for values in itertools.product(*choices.values()):
        types = dict(zip(choices, values, strict=True))
        if not any(_admits(constraints, types) for constraints in present):
            yield types


def _type_attrs_of(node: Any) -> list[str]:
    return [name for name in node.attr if node.attr[name].HasField("type")]


def _is_carried(definition: Any, variables: bool) -> bool:
    """An argument whose type an attribute gives has the type 0 here."""
    inputs = {0, *_CARRIED, *([_RESOURCE] if variables else [])}
    return (
        all(arg.type in inputs and not arg.is_ref for arg in definition.input_arg)
        and all(arg.type in (0, *_CARRIED) and not arg.is_ref for arg in definition.output_arg)
        and not any("func" in attr.type for attr in definition.attr)
    )


def _is_served(registry: Registry, op: str, dtype: int) -> bool:
    name, declared = tf.as_dtype(dtype).name, registry.op(op).schema.dtypes
    return any(name in (kernel.dtypes or declared or [name]) for kernel in stand_ins(registry, op))


def _cpu_constraints(op: str) -> list[dict[str, Any]]:
    """Of each CPU kernel that TensorFlow has, the bridge's own among them."""
    return [
        {constraint.name: constraint.allowed_values.list.type for constraint in kernel.constraint}
        for kernel in _tf_private.get_registered_kernels_for_op(op).kernel
        if kernel.device_type in ("CPU", "DEFAULT") and not kernel.label
    ]


def _admits(constraints: Mapping[str, Any], types: Mapping[str, int]) -> bool:
    return all(dtype in constraints.get(name, [dtype]) for name, dtype in types.items())
