"""Runs a call: converts the inputs, validates them, chooses a kernel and device, and runs it."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from opdock.contracts.kernel import Kernel, raw_function
from opdock.declaration.inst import Node
from opdock.declaration.invocation import Invocation, Operand, as_array
from opdock.declaration.op import Op, registry_of, settings_of
from opdock.declaration.schema import Schema
from opdock.errors import OpdockError, SchemaError
from opdock.registry.registry import Registry, default_registry
from opdock.runtime import acceleration, nodes, placement, repeats
from opdock.runtime._tf_private import EagerTensor, eager_context
from opdock.runtime.convert import convert
from opdock.runtime.devices import matching_devices
from opdock.runtime.guards import TracedInvocation
from opdock.runtime.repeats import CallPlan

MAX_CACHED = 512
"""The most builders whose plans are kept, and the most plans for each."""


def call(builder: Op, inputs: dict[str, Any]) -> Any:
    """Run the op, or add its kernel's nodes to the graph that is being traced."""
    context = eager_context()
    if not context.executing_eagerly():
        return _call_traced(builder, inputs)

    plans, key = _plans_of(builder), repeats.key_of(context.device_name, inputs)
    plan = plans.get(key)
    return plan(inputs) if plan else _call_converted(builder, inputs, plans, key)


def build(builder: Op, inputs: dict[str, Any]) -> Node:
    """Add one node to the graph that is being traced, and give its Inst."""
    if tf.executing_eagerly():
        raise OpdockError(
            f"{builder.schema.name}: build needs a tf.function or a tf.Graph; "
            "to run the op now, use call"
        )
    with _traced(builder, inputs, any_backend=True) as (kernel, invocation, tensors):
        add = nodes.add_native_node if kernel.is_native else nodes.add_call_node
        return add(kernel, invocation, tensors, settings_of(builder).node_name)


def operation_of(op: str, source: Any) -> tf.Operation:
    """The operation behind a control input."""
    operation = source
    if not isinstance(source, tf.Operation | EagerTensor):  # An eager tensor's `op` raises.
        operation = getattr(source, "op", None)
    if not isinstance(operation, tf.Operation):
        raise SchemaError(
            f"{op}: the control input is {source!r:.120}, "
            "expected an operation, an Inst or a graph's tensor"
        )
    return operation


def _call_traced(builder: Op, inputs: dict[str, Any]) -> Any:
    name = settings_of(builder).node_name
    with _traced(builder, inputs) as (kernel, invocation, tensors):
        if kernel.is_native:
            return nodes.add_nodes(kernel, invocation, tensors, name=name)
        with tf.name_scope(name or builder.schema.name):
            return nodes.add_nodes(kernel, invocation, tensors)


def _call_converted(
    builder: Op, inputs: dict[str, Any], plans: dict[object, CallPlan], inputs_key: object
) -> Any:
    """Convert the inputs, and run their plan. It is also kept under `inputs_key`."""
    schema, settings = builder.schema, settings_of(builder)
    if settings.control_inputs:
        raise SchemaError(f"{schema.name}: it has control inputs, so it cannot run eagerly")
    attrs = dict(settings.attrs)
    operands = _convert_eagerly(builder, attrs, inputs)
    flat = _flatten(schema, operands)
    enclosing = eager_context().device_name
    key = (
        enclosing,
        *(len(arg.elements(operands[name])) for name, arg in schema.input_args.items()),
        *((operand.dtype, operand.shape, operand.device) for operand in flat),
    )
    plan = plans.get(key)
    if plan is None:
        invocation = Invocation(schema, attrs, operands).validate()
        plan = _placed_plan(builder, invocation, [operand.device for operand in flat])
        if not invocation.reads_values:
            _remember(plans, key, plan)
    if inputs_key and key in plans:
        repeat = repeats.plan_for_like_inputs(schema, inputs, operands, plan)
        # A target may overrule an enclosing device that is absent, on which nothing converts.
        if repeat and (not enclosing or matching_devices(enclosing)):
            _remember(plans, inputs_key, repeat)
    return plan(_tensors(schema, operands))


def _convert_eagerly(builder: Op, attrs: Mapping[str, Any], inputs: dict[str, Any]) -> Any:
    """Convert the inputs. That runs ops, which fail under a `tf.device` that is absent."""
    try:
        return convert(builder.schema, attrs, inputs)
    except (SchemaError, RuntimeError, tf.errors.OpError):
        enclosing = eager_context().device_name
        if not enclosing:
            raise
    target = settings_of(builder).device
    device = placement.checked_device(builder.schema.name, target or enclosing, _registry(builder))
    with tf.device(device):
        return convert(builder.schema, attrs, inputs)


def _placed_plan(builder: Op, invocation: Invocation, variable_devices: list[str]) -> CallPlan:
    """Choose the kernel and device of an eager call, and make its plan."""
    settings = settings_of(builder)
    place = functools.partial(
        placement.place, invocation, settings, variable_devices, _registry(builder)
    )
    kernel, device = place()
    chosen = _plan(invocation, kernel, device)
    if settings.kernel or not kernel.accelerates:
        return chosen
    replaced = _plan(invocation, *place(accelerate=False))

    def run(tensors: Mapping[str, Any]) -> Any:
        if acceleration.needs_plain_ops(tensors) or not acceleration.loads(kernel):
            return replaced(tensors)
        return chosen(tensors)

    return run


def _plan(invocation: Invocation, kernel: Kernel, device: str | None) -> CallPlan:
    """A function that does what is left on each eager call with these shapes and dtypes."""
    schema, attrs, all_bounds = invocation.schema, invocation.kernel_attrs, invocation.bounds
    fn, structure = kernel.fn, schema.structure
    if kernel.is_native:
        fn = raw_function(schema.name)
        if len(schema.output_args) > 1 and not any(a.count for a in schema.output_args.values()):
            structure = schema.result_type._make  # A raw op's results need no check.

    def run(tensors: Mapping[str, Any]) -> Any:
        for bounds in all_bounds:
            for label, tensor in bounds.arg.labelled(tensors[bounds.arg.name]):
                bounds.check(label, as_array(tensor))
        if device is None:
            return structure(fn(**tensors, **attrs))
        with tf.device(device):
            return structure(fn(**tensors, **attrs))

    return run


@contextmanager
def _traced(
    builder: Op, inputs: dict[str, Any], any_backend: bool = False
) -> Iterator[tuple[Kernel, Invocation, dict[str, Any]]]:
    """Validate, and enter the scopes in which the kernel's nodes are to be made."""
    schema, settings, registry = builder.schema, settings_of(builder), _registry(builder)
    target = settings.device and placement.checked_device(schema.name, settings.device, registry)
    attrs = dict(settings.attrs)
    with _on(target):
        operands = convert(schema, attrs, inputs)
        invocation = TracedInvocation(schema, attrs, operands).validate()
        devices = [operand.device for operand in _flatten(schema, operands)]
        place = functools.partial(placement.place, invocation, settings, devices, registry)
        kernel, device = place(any_backend)
        if kernel.accelerates and not settings.kernel and not acceleration.loads(kernel):
            kernel, device = place(any_backend, accelerate=False)
        with (
            _on(device),
            tf.control_dependencies([*settings.control_inputs, *invocation.assertions]),
        ):
            yield kernel, invocation, _tensors(schema, operands)


def _on(device: str | None) -> AbstractContextManager[object]:
    scope: AbstractContextManager[object] = tf.device(device) if device else nullcontext()
    return scope


def _registry(builder: Op) -> Registry:
    return registry_of(builder) or default_registry()


@functools.lru_cache(MAX_CACHED)
def _plans_of(builder: Op) -> dict[object, CallPlan]:
    """A builder's cache. Equal builders share one, since a loop may make one for each call."""
    return {}


def _remember(plans: dict[object, CallPlan], key: object, plan: CallPlan) -> None:
    if len(plans) >= MAX_CACHED:
        plans.clear()
    plans[key] = plan


def _flatten(schema: Schema, operands: Mapping[str, Any]) -> list[Operand]:
    return [o for name, arg in schema.input_args.items() for o in arg.elements(operands[name])]


def _tensors(schema: Schema, operands: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: arg.map(lambda operand: operand.tensor, operands[name])
        for name, arg in schema.input_args.items()
    }
