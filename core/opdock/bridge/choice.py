"""Which of the registry's kernels stands in for TensorFlow's, and for which dtypes."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from opdock.contracts.kernel import Kernel
from opdock.declaration.invocation import Invocation
from opdock.declaration.op import Op
from opdock.registry.loading import Plugin
from opdock.registry.registry import Registry
from opdock.registry.selection import Request, select
from opdock.runtime import _tf_private
from opdock.runtime.opdefs import builder_for_node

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


def gaps(registry: Registry, variables: bool) -> Iterator[tuple[str, dict[str, int]]]:
    """The op and dtypes of each CPU kernel that TensorFlow lacks and a stand-in can be."""
    definitions = [each for each in served_ops(registry) if _is_carried(each, variables)]
    present = _cpu_constraints(each.name for each in definitions)
    for definition in definitions:
        for types in _missing_types(definition, registry, present[definition.name]):
            yield definition.name, types


def _missing_types(
    definition: Any, registry: Registry, present: list[dict[str, Any]]
) -> Iterator[dict[str, int]]:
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


def _cpu_constraints(ops: Iterable[str]) -> dict[str, list[dict[str, Any]]]:
    """By op, those of each CPU kernel that TensorFlow has, the bridge's own among them."""
    found: dict[str, list[dict[str, Any]]] = {op: [] for op in ops}
    # Asking for one op's kernels also goes through them all.
    for kernel in _tf_private.get_all_registered_kernels().kernel:
        if kernel.op in found and kernel.device_type in ("CPU", "DEFAULT") and not kernel.label:
            found[kernel.op].append({c.name: c.allowed_values.list.type for c in kernel.constraint})
    return found


def _admits(constraints: Mapping[str, Any], types: Mapping[str, int]) -> bool:
    return all(dtype in constraints.get(name, [dtype]) for name, dtype in types.items())
