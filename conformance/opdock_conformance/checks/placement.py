"""Results and nodes sit on the device asked for, with soft placement off."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from opdock_conformance import devices, execution, traces
from opdock_conformance.checks import gradients
from opdock_conformance.checks.check import Check, Skip
from opdock_conformance.compare import Failure, Observation, arg_name
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject import Subject


def checks(subject: Subject) -> Iterator[Check]:
    yield Check("placement.eager", _eager, subject.sampler.few)
    yield Check("placement.graph", _graph, subject.sampler.traced, traces=True)


def devices_for(subject: Subject) -> list[str]:
    """The devices on which placement is checked."""
    if len(tf.config.list_logical_devices()) == 1:
        raise Skip("TensorFlow started with one device, so placement cannot go wrong")
    return traces.devices_to_try(subject)


def run_eagerly(feed: execution.Feed) -> Observation:
    return _placed(feed, feed.call(feed.tensors))


def run_traced(trace: traces.Trace) -> Observation:
    device = trace.feed.device
    for operation in trace.operations:
        if operation.type != "Placeholder":
            _check_node(operation.node_def, operation.device, device)
    for definition in trace.function.graph.as_graph_def().library.function:
        for node in definition.node_def:
            _check_node(node, node.device or device, device)
    # A function hands its results to its caller's device, wherever they were made.
    with tf.device(device):
        return _placed(trace.feed, trace.function(trace.feed.tensors))


def _eager(subject: Subject, case: Case) -> None:
    for device in devices_for(subject):
        feed = execution.feed(subject, case, device)
        run_eagerly(feed)
        # The gradient of an op with no declaration is made of other ops, which a device may lack.
        if subject.is_declared and (outputs := gradients.differentiable_outputs(subject)):
            _backward(feed, outputs)


def _backward(feed: execution.Feed, names: list[str]) -> None:
    # The gradients' own check reports one that is missing.
    with tf.device(feed.device), contextlib.suppress(LookupError):
        with tf.GradientTape() as tape:
            tape.watch(feed.sources)
            outputs = feed.call(feed.tensors)
        targets = [tensor for label, tensor in outputs.items() if arg_name(label) in names]
        found = tape.gradient(targets, feed.sources).items()
        labelled = {execution.gradient_label(k): g for k, g in found if isinstance(g, tf.Tensor)}
        _placed(feed, labelled)


def _graph(subject: Subject, case: Case) -> None:
    is_cpu = tf.DeviceSpec.from_string(subject.device).device_type == "CPU"
    for device in devices_for(subject)[: 1 if is_cpu and not subject.is_full else None]:
        run_traced(traces.with_known_sizes(subject, case, device))


def _placed(feed: execution.Feed, outputs: Mapping[str, tf.Tensor]) -> Observation:
    results = {**outputs, **feed.variables}
    for label, result in results.items():
        if not devices.same(result.device, feed.device):
            raise Failure(f"{label} is on {result.device}, expected {feed.device}")
    return execution.arrays(results)


def _check_node(node: Any, actual: str, device: str) -> None:
    # Messages are strings, which only a CPU holds, and captured constants follow their users.
    # An assignment computes nothing, and can only run where its variable is.
    is_exempt = node.op in ("Assert", "Const", "AssignVariableOp")
    if not is_exempt and not (actual and devices.same(actual, device)):
        where = actual or "no device"
        raise Failure(f"the node {node.name} ({node.op}) is on {where}, expected {device}")
