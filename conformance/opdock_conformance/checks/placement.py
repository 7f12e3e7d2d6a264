"""Results and nodes sit on the device asked for, with soft placement off."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import tensorflow as tf

from opdock_conformance import devices, execution
from opdock_conformance.checks import gradients
from opdock_conformance.checks.probe import Probe, Skip, few, rich
from opdock_conformance.compare import Failure, Observation
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject import Subject


def probes(subject: Subject) -> Iterator[Probe]:
    yield Probe("placement.eager", _eager, few)
    yield Probe("placement.graph", _graph, rich, traces=True)


def on_each_device(subject: Subject, at_most: int | None = None) -> list[Subject]:
    """The last device first: a kernel that ignores the request tends to land on the first."""
    names = [subject.device] if subject.options.device else devices.alike(subject.device)[::-1]
    if len(tf.config.list_logical_devices()) == 1:
        raise Skip("TensorFlow started with one device, so placement cannot go wrong")
    return [replace(subject, device=name) for name in names[:at_most]]


def run_eagerly(feed: execution.Feed, device: str) -> Observation:
    return _placed(feed, feed.call(feed.tensors), device)


def run_traced(feed: execution.Feed, device: str) -> Observation:
    made: list[tf.Operation] = []

    def trace(tensors: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        graph = tf.compat.v1.get_default_graph()
        before = len(graph.get_operations())
        outputs = feed.call(tensors)
        made[:] = graph.get_operations()[before:]
        return outputs

    function = tf.function(trace, autograph=False).get_concrete_function(feed.signature("sizes"))
    for op in made:
        if op.type != "Placeholder":
            _check_node(op.node_def, op.device, device)
    for definition in function.graph.as_graph_def().library.function:
        for node in definition.node_def:
            _check_node(node, node.device or device, device)
    # A function hands its results to its caller's device, wherever they were made.
    with tf.device(device):
        return _placed(feed, function(feed.tensors), device)


def _eager(subject: Subject, case: Case) -> None:
    for placed in on_each_device(subject):
        feed = execution.Feed(placed.builder(case.attrs), case.inputs, placed.device)
        run_eagerly(feed, placed.device)
        if names := {arg.name for arg in gradients.differentiable_outputs(subject)}:
            _backward(feed, names, placed.device)


def _backward(feed: execution.Feed, names: set[str], device: str) -> None:
    # The gradients' own check reports one that is missing.
    with tf.device(device), contextlib.suppress(LookupError):
        with tf.GradientTape() as tape:
            tape.watch(feed.sources)
            outputs = feed.call(feed.tensors)
        targets = [t for label, t in outputs.items() if label.partition("[")[0] in names]
        found = tape.gradient(targets, feed.sources).items()
        labelled = {execution.gradient_label(k): g for k, g in found if isinstance(g, tf.Tensor)}
        _placed(feed, labelled, device)


def _graph(subject: Subject, case: Case) -> None:
    is_cpu = tf.DeviceSpec.from_string(subject.device).device_type == "CPU"
    for placed in on_each_device(subject, at_most=1 if is_cpu and not subject.is_full else None):
        run_traced(
            execution.Feed(placed.builder(case.attrs), case.inputs, placed.device), placed.device
        )


def _placed(feed: execution.Feed, outputs: Mapping[str, tf.Tensor], device: str) -> Observation:
    results = {**outputs, **feed.variables}
    for label, result in results.items():
        if not devices.same(result.device, device):
            raise Failure(f"{label} is on {result.device}, expected {device}")
    return execution.arrays(results)


def _check_node(node: Any, actual: str, device: str) -> None:
    # Messages are strings, which only a CPU holds, and captured constants follow their users.
    # An assignment computes nothing, and can only run where its variable is.
    is_exempt = node.op in ("Assert", "Const", "AssignVariableOp")
    if not is_exempt and not (actual and devices.same(actual, device)):
        where = actual or "no device"
        raise Failure(f"the node {node.name} ({node.op}) is on {where}, expected {device}")
