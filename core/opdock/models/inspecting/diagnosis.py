"""Finds what keeps a model from loading or running here, and what its owner should know."""

import collections
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from packaging.version import InvalidVersion, Version

from opdock.contracts.model_report import Finding, ModelReport
from opdock.errors import PlacementError
from opdock.models.graph.edges import call_of, imported
from opdock.models.graph.graphs import Body, bodies, functions_of, producer
from opdock.models.graph.records import variables_in
from opdock.models.inspecting.machine import PYTHON_CALLS, LocalMachine
from opdock.models.storage.files import SAVED_MODEL, Model
from opdock.models.storage.weights import check_weights
from opdock.runtime import devices


class Inspection:
    """One MetaGraph of a model, checked against this machine."""

    def __init__(self, model: Model, meta: Any, machine: LocalMachine) -> None:
        self.meta, self.machine = meta, machine
        self.tags = ",".join(meta.meta_info_def.tags) if len(model.meta_graphs) > 1 else ""
        self.bodies = bodies(meta, self.tags)
        self._functions = functions_of(meta.graph_def)
        self._loads_every_function = model.kind == SAVED_MODEL

    def nodes(self) -> Iterator[tuple[Body, Any]]:
        return ((body, node) for body in self.bodies for node in body.nodes)

    def op_blocker(self, body: Body, node: Any) -> Finding | None:
        """Say why the node's op stops the model, if it does."""
        if node.op in self._functions:
            return None
        definition = self.machine.definition(node.op)
        if definition is None:
            matters = body.is_called or self._loads_every_function
            message = f"TensorFlow {tf.__version__} does not know this op"
            return body.finding(node, "unknown_op", message) if matters else None
        if not body.is_called:
            return None
        if 0 < definition.deprecation.version <= self.meta.graph_def.versions.producer:
            message = f"the op was removed: {definition.deprecation.explanation}"
            return body.finding(node, "no_kernel", message)
        reason = self.machine.missing_kernel(node, body.is_compiled, body.is_tf2)
        return body.finding(node, "no_kernel", reason) if reason else None

    def is_portable(self, node: Any) -> bool:
        """Whether a plugin has something that `port` may write in the node's place."""
        return node.op in self.machine.portable_ops or bool(self.machine.rewrite_of(node))

    def has_absent_device(self, node: Any) -> bool:
        return not self.machine.device_types(node.device)

    def pin_blocker(self, body: Body, node: Any) -> Finding | None:
        """Say why the device that the node is pinned to stops the model, if it does."""
        if not body.is_called or not self.has_absent_device(node):
            return None
        # Soft placement finds another device, but only in the same job and task.
        if body.is_tf2 and self.machine.device_types(_task_of(node.device)):
            return None
        return body.finding(node, "absent_device", f"pinned to {node.device}, which is absent")

    def stale_entries(self) -> Iterator[Finding]:
        names = self.bodies[0].by_name
        for key, collection in sorted(self.meta.collection_def.items()):
            for entry in _named_nodes(key, collection):
                if producer(entry) not in names:
                    message = f"the collection {key} names it, but the graph has no such node"
                    yield Finding("stale_collection", message, node=entry, graph=self.tags)

    def version_blocker(self) -> Finding | None:
        """Say so if `import_meta_graph` cannot parse the version that wrote the file."""
        written_by = self.meta.meta_info_def.tensorflow_version
        try:
            Version(written_by or "0")
        except InvalidVersion:
            message = f"TensorFlow cannot parse {written_by!r}, the version that wrote the file"
            return Finding("bad_version", message, graph=self.tags)
        return None

    def import_blocker(self) -> Finding | None:
        """Import the graph as a user would, and say why that fails, if it does."""
        if self.meta.HasField("object_graph_def"):  # Its loader changes the functions first.
            return None
        try:
            imported(self.meta.graph_def)
        except (ValueError, tf.errors.OpError) as error:
            cause = " ".join(str(error).split())
            message = f"TensorFlow cannot import the graph: {cause:.400}"
            return Finding("import_error", message, graph=self.tags)
        return None

    def wrong_gradients(self) -> Iterator[Finding]:
        """Yield the nodes that compute a gradient which is known to be wrong."""
        running = [(body, node) for body, node in self.nodes() if body.is_called]
        registry = self.machine.registry
        natives = [kernel for kernel in registry.kernels() if kernel.is_native]
        for op, wrong in ((k.op_name, d) for k in natives for d in k.defects if d.backward):
            forward = [n for _, n in running if n.op == op and wrong.covers(call_of(n, registry))]
            if not forward:
                continue
            for body, node in running:
                if node.op != wrong.backward:
                    continue
                own = _forward_node(body, node, self.machine)
                if own is None or own in forward:
                    message = (
                        f"it is the gradient of {(own or forward[0]).name} ({op}), and "
                        f"{wrong.reason}. Leave it out with --output, or build the training step "
                        "again under `opdock run`"
                    )
                    yield body.finding(node, "wrong_gradient", message)

    def warnings(self) -> Iterator[Finding]:
        for body, node in self.nodes():
            if body.is_called and node.op in PYTHON_CALLS:
                message = "it calls Python code that the file does not hold; feed a tensor past it"
                yield body.finding(node, "python_call", message)


def diagnose(model: Model, machine: LocalMachine) -> ModelReport:
    """Report the model's registered nodes, its blockers and its warnings."""
    report = ModelReport(model.path, model.kind)
    check_weights(model, report)
    for meta in model.meta_graphs:
        inspection = Inspection(model, meta, machine)
        found = [inspection.version_blocker(), *inspection.stale_entries()]
        found += inspection.wrong_gradients()
        for body, node in inspection.nodes():
            blocker = inspection.op_blocker(body, node)
            if node.op in machine.registered_ops:
                report.nodes.append(_status(body, node, blocker))
            found += [blocker, inspection.pin_blocker(body, node)]
        blockers = [blocker for blocker in found if blocker]
        # The import would stop at an unknown op, which is reported already.
        if all(blocker.kind != "unknown_op" for blocker in blockers):
            blockers += filter(None, [inspection.import_blocker()])
        report.blockers += blockers
        report.warnings += inspection.warnings()
    return report


def _forward_node(body: Body, backward: Any, machine: LocalMachine) -> Any:
    """Return the node whose outputs a gradient's node reads, or None if they come by a detour."""
    for name, count in collections.Counter(map(producer, set(backward.input))).most_common(1):
        node = body.by_name.get(name)
        if count > 1 and node is not None and node.op in machine.registered_ops:
            return node
    return None


def _status(body: Body, node: Any, blocker: Finding | None) -> Finding:
    if blocker:
        return body.finding(node, "blocked", blocker.message)
    if body.is_called:
        return body.finding(node, "runs", "TensorFlow has a kernel for it")
    return body.finding(node, "uncalled", "nothing calls its function, so it blocks nothing")


def _task_of(device: str) -> str:
    try:
        spec = devices.parse_device(device)
    except PlacementError:
        return device
    return str(spec.replace(device_type=None, device_index=None).to_string())


def _named_nodes(key: str, collection: Any) -> Iterator[str]:
    yield from collection.node_list.value
    for _, variable in variables_in(key, collection):
        names = (variable.variable_name, variable.initializer_name, variable.snapshot_name)
        yield from filter(None, names)
