"""Finds what keeps a model from loading or running here, and what its owner should know."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError

from opdock.contracts.model_report import Finding, ModelReport
from opdock.models.edges import attributes
from opdock.models.files import SAVED_MODEL, Model
from opdock.models.graphs import Body, bodies, functions_of, producer
from opdock.models.machine import PYTHON_CALLS, Machine
from opdock.registry.registry import Registry
from opdock.runtime import _tf_private

_KEYS = tf.compat.v1.GraphKeys
_VARIABLE_COLLECTIONS = (_KEYS.GLOBAL_VARIABLES, _KEYS.LOCAL_VARIABLES, _KEYS.TRAINABLE_VARIABLES)


class Patient:
    """One MetaGraph of a model, as this machine sees it."""

    def __init__(self, model: Model, meta: Any, machine: Machine) -> None:
        self.meta, self.machine = meta, machine
        self.tags = ",".join(meta.meta_info_def.tags) if len(model.meta_graphs) > 1 else ""
        self.bodies = bodies(meta, self.tags)
        self._functions = functions_of(meta.graph_def)
        self._loads_every_function = model.kind == SAVED_MODEL

    def nodes(self) -> Iterator[tuple[Body, Any]]:
        return ((body, node) for body in self.bodies for node in body.nodes)

    def op_blocker(self, body: Body, node: Any) -> Finding | None:
        """Why the node's op stops the model, if it does."""
        if node.op in self._functions:
            return None
        if not self.machine.knows(node.op):
            matters = body.is_called or self._loads_every_function
            message = f"TensorFlow {tf.__version__} does not know this op"
            return body.finding(node, "unknown_op", message) if matters else None
        reason = body.is_called and self.machine.missing_kernel(node, body.is_compiled)
        return body.finding(node, "no_kernel", reason) if reason else None

    def is_stranded(self, node: Any) -> bool:
        """Whether it is pinned to a device that is absent."""
        return not self.machine.device_types(node.device)

    def stale_entries(self) -> Iterator[Finding]:
        names = self.bodies[0].by_name
        for key, collection in sorted(self.meta.collection_def.items()):
            for entry in _named_nodes(key, collection):
                if producer(entry) not in names:
                    message = f"the collection {key} names it, but the graph has no such node"
                    yield Finding("stale_collection", message, node=entry, graph=self.tags)

    def warnings(self) -> Iterator[Finding]:
        running = [(body, node) for body, node in self.nodes() if body.is_called]
        ops = {node.op for _, node in running}
        registry = self.machine.registry
        for wrong in registry.wrong_gradients():
            for body, node in running if wrong.backward in ops else ():
                if node.op == wrong.op and wrong.when(attributes(node, registry)):
                    message = (
                        f"the graph trains it with {wrong.backward}, and {wrong.reason}. Porting "
                        "keeps that gradient; build the training step again under `opdock run`"
                    )
                    yield body.finding(node, "wrong_gradient", message)
        for body, node in running:
            if node.op in PYTHON_CALLS:
                message = "it calls Python code that the file does not hold; feed a tensor past it"
                yield body.finding(node, "python_call", message)


def diagnose(model: Model, registry: Registry) -> ModelReport:
    report, machine = ModelReport(model.path, model.kind), Machine(registry)
    for meta in model.meta_graphs:
        patient = Patient(model, meta, machine)
        report.blockers += patient.stale_entries()
        for body, node in patient.nodes():
            blocker = patient.op_blocker(body, node)
            if node.op in machine.registered_ops:
                report.nodes.append(_status(body, node, blocker))
            if blocker:
                report.blockers.append(blocker)
            if body.is_called and patient.is_stranded(node):
                message = f"pinned to {node.device}, which is absent"
                report.blockers.append(body.finding(node, "absent_device", message))
        report.warnings += patient.warnings()
    return report


def _status(body: Body, node: Any, blocker: Finding | None) -> Finding:
    if blocker:
        return body.finding(node, "blocked", blocker.message)
    if body.is_called:
        return body.finding(node, "runs", "TensorFlow has a kernel for it")
    return body.finding(node, "uncalled", "nothing calls its function, so it blocks nothing")


def _named_nodes(key: str, collection: Any) -> Iterator[str]:
    yield from collection.node_list.value
    for serialized in collection.bytes_list.value if key in _VARIABLE_COLLECTIONS else ():
        try:
            variable = _tf_private.VariableDef.FromString(serialized)
        except DecodeError:
            continue
        names = (variable.variable_name, variable.initializer_name, variable.snapshot_name)
        yield from filter(None, names)
