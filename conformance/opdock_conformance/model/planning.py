"""Turns a model into tasks, one for each runtime, and each task into its exam."""

import functools
from dataclasses import replace

import tensorflow as tf

from opdock import Registry
from opdock.extend.models import FrozenGraph
from opdock.extend.tensorflow import KernelTable, parse_device
from opdock_conformance.errors import UsageError
from opdock_conformance.expected.known import Known
from opdock_conformance.messages import Plan
from opdock_conformance.model.converters import (
    converter_of,
    kernel_for,
    kernel_named,
    kernel_obstacle,
    serves,
)
from opdock_conformance.model.exam import ModelExam
from opdock_conformance.model.nodes import computing, dtype_of, ops_of
from opdock_conformance.model.shipped.exam import FileExam
from opdock_conformance.model.sources import Source
from opdock_conformance.model.trial import Target
from opdock_conformance.planning import broken_plugins
from opdock_conformance.planning.kernels import nothing_selected
from opdock_conformance.results import MODEL_CHECK, WHOLE_MODEL, Task
from opdock_conformance.subject import devices
from opdock_conformance.subject.subjects import Subjects


class ModelPlanner:
    def __init__(self, subjects: Subjects) -> None:
        self._registry, self._setup = subjects.registry, subjects.setup
        self._options = subjects.setup.options
        self._source = Source(self._registry, self._setup)

    def plan(self, known: Known) -> Plan:
        options = self._options
        backend, device = devices.find(options.device or "/CPU:0", self._registry)
        kernels = self._kernels()
        tasks = [
            Task(
                id="/".join([op, name, backend.name, "-", MODEL_CHECK]),
                plugin="model",
                op=op,
                kernel=name,
                backend=backend.name,
                dtype="-",
                check=MODEL_CHECK,
                device=device,
                nodes=nodes,
                skipped_because=obstacle(
                    self._registry, self._source.loaded.graph, name, device, nodes
                ),
            )
            for op, nodes in self._selections.items()
            for name in kernels
        ]
        # A mistake in the model, the file or the data ends the run here.
        is_runnable = options.converted and not tasks[0].skipped_because
        notes = list((self.exam_of(tasks[0]).model if is_runnable else self._source.whole).notes)
        if "native" in kernels and (lacking := lacking_nodes(self._source.loaded.graph, device)):
            ops = ", ".join(ops_of(self._source.loaded.graph, lacking))
            notes.append(
                f"{device} has no kernel for {len(lacking)} nodes, which ran on the CPU: {ops}."
            )
        # A file may serve several models, so no entry is stale, and none is ever wholly tested.
        problems = broken_plugins(self._registry)
        return Plan(
            tasks, dict(known.environment), problems=problems, runtimes=set(kernels), notes=notes
        )

    def exam_of(self, task: Task) -> ModelExam:
        converter, source = converter_of(self._registry, task.kernel), self._source
        target = Target(self._registry, task.kernel, converter, task.device or "")
        if self._options.converted:
            return FileExam(self._options.converted, source, target, self._setup.scratch)
        model = source.part(task.nodes) if task.nodes else source.whole
        target = replace(target, tolerance=source.tolerance(model.graph))
        return ModelExam(model, target, self._setup.scratch)

    def _kernels(self) -> list[str]:
        """A converted file implies its runtime."""
        file, names = self._options.converted, list(dict.fromkeys(self._options.kernel))
        for name in names:
            kernel_named(self._registry, name)
        if file is None:
            return names or ["native"]
        kernels = self._registry.kernels()
        suffixes = {k.name: k.converter.suffix for k in kernels if k.converter and k.converter.read}
        readers = [name for name, suffix in suffixes.items() if suffix == file.suffix.lower()]
        if not readers:
            raise UsageError(
                f"{file} has the suffix {file.suffix!r}, expected {' or '.join(suffixes.values())}"
            )
        if others := [name for name in names if name not in readers]:
            raise UsageError(f"{file} runs on {readers[0]}, and not on --kernel {others[0]}")
        return names or readers[:1]

    @functools.cached_property
    def _selections(self) -> dict[str, list[str]]:
        """By op, the nodes to test. No nodes are the whole model."""
        options, graph = self._options, self._source.loaded.graph
        if not (options.op or options.dtype):
            return {WHOLE_MODEL: []}
        found = {op or WHOLE_MODEL: self._source.selected(op) for op in options.op or [None]}
        nodes = computing(graph, graph.nodes)
        for op in options.op:
            if not found[op]:
                raise nothing_selected("--op", op, ops_of(graph, nodes))
        present = {dtype_of(graph, name) for own in found.values() for name in own}
        for dtype in options.dtype:
            if dtype not in present:
                raise nothing_selected("--dtype", dtype, [dtype_of(graph, name) for name in nodes])
        return found


def obstacle(
    registry: Registry, graph: FrozenGraph, name: str, device: str, selected: list[str]
) -> str:
    """Say why this kernel would test nothing."""
    kernel = kernel_named(registry, name)
    nodes = selected or computing(graph, graph.nodes)
    if kernel is None:
        is_absent = nodes and set(nodes) <= set(lacking_nodes(graph, device))
        return f"{device} has a kernel for none of its nodes" if is_absent else ""
    if reason := kernel_obstacle(kernel, device):
        return reason
    if kernel.converter:
        return ""
    for node in map(graph.imported.get_operation_by_name, nodes):
        if (own := kernel_for(registry, node.type, name)) and serves(own, node):
            return ""
    return f"none of its ops has a kernel {name!r}"


def lacking_nodes(graph: FrozenGraph, device: str) -> list[str]:
    """Return the nodes for which a device has no kernel."""
    kind = parse_device(device).device_type
    if kind == "CPU":
        return []
    table, lacking = KernelTable(), []
    for name in computing(graph, graph.nodes):
        node = graph.nodes[name]
        types = {k: tf.as_dtype(v.type).name for k, v in node.attr.items() if v.type}
        if not graph.library.callees(node) and not table.has_kernel(node.op, kind, types):
            lacking.append(name)
    return lacking
