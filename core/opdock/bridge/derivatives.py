"""Gradients for the ops that TensorFlow has none for, or a wrong one."""

import functools
from fnmatch import fnmatchcase
from typing import Any

import tensorflow as tf
from packaging.specifiers import SpecifierSet

from opdock.bridge import choice
from opdock.bridge.node import Node
from opdock.contracts.judging import ExpectedFailure
from opdock.errors import PlacementError
from opdock.registry.registry import Registry
from opdock.runtime import _tf_private, placement

_originals: dict[str, Any] = {}
"""By op, the entry of TensorFlow's gradient registry that was replaced, or None."""


def replace(registry: Registry | None) -> None:
    """Register this registry's gradients, or with None put TensorFlow's own back."""
    entries = _tf_private.gradient_entries
    if registry is None:
        for op in list(_originals):
            del entries[op]
            if original := _originals.pop(op):
                entries[op] = original
        return
    for definition in choice.served_ops(registry):
        op = definition.name
        # Differentiating runs the op again, which is not the same call if it has state.
        is_repeatable = registry.spec(op).differentiable and not definition.is_stateful
        if is_repeatable and (op not in entries or _is_wrong(definition, registry)):
            _originals.setdefault(op, entries.pop(op, None))
            tf.RegisterGradient(op)(functools.partial(_gradient, registry))


def _is_wrong(definition: Any, registry: Registry) -> bool:
    checks = ["gradients", *(f"gradients.{arg.name}" for arg in definition.output_arg)]
    return any(
        fnmatchcase(definition.name, failure.op)
        and fnmatchcase("native", failure.kernel)
        and any(fnmatchcase(check, failure.check) for check in checks)
        and SpecifierSet(failure.tensorflow).contains(tf.__version__, prereleases=True)
        for _, failure in registry.collect("opdock_expected_failures", ExpectedFailure)
    )


def _gradient(registry: Registry, op: Any, *upstream: Any) -> list[Any]:
    """Differentiate the stand-in, run on the node's inputs."""
    node = Node(_tf_private.node_def_of(op), registry)
    with tf.device(_device(node, registry)):
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            # One tensor may have been given twice, and each use has its own gradient.
            inputs = [tf.identity(x) if _is_continuous(x) else x for x in op.inputs]
            sources = [x for x in inputs if _is_continuous(x)]
            tape.watch(sources)
            outputs = tf.nest.flatten(node.builder.call(**node.named(inputs)))
        reached = {
            index: tf.convert_to_tensor(gradient)
            for index, gradient in enumerate(upstream)
            if gradient is not None and _is_continuous(outputs[index])
        }
        targets = [outputs[index] for index in reached]
        gradients = iter(tape.gradient(targets, sources, list(reached.values()), "zero"))
    return [next(gradients) if _is_continuous(x) else None for x in inputs]


def _is_continuous(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def _device(node: Node, registry: Registry) -> str:
    """The caller's device, or the CPU if that is absent: TensorFlow ran the node regardless."""
    try:
        return placement.checked_device(node.op, _tf_private.enclosing_device(), registry)
    except PlacementError:
        return "/CPU:0"
