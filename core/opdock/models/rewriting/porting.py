"""Rewrites a model in memory: the chosen part, the plugins' repairs, then pins, then nodes."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from opdock.contracts.model_report import Finding, ModelReport
from opdock.contracts.models import Repair
from opdock.errors import OpdockError, PluginError
from opdock.models.cutting.selecting import select
from opdock.models.graph import contexts, graphs
from opdock.models.graph.edges import Shapes
from opdock.models.graph.graphs import Body
from opdock.models.inspecting.advice import cutting_advice
from opdock.models.inspecting.diagnosis import Inspection
from opdock.models.inspecting.machine import LocalMachine
from opdock.models.options import PortOptions
from opdock.models.rewriting.splicing import Splicer
from opdock.models.rewriting.tracing import NO_KERNEL, Lowering, Tracer
from opdock.models.storage.files import GRAPH_DEF, Model
from opdock.models.storage.weights import check_weights
from opdock.registry.registry import Registry
from opdock.runtime._tf_private import op_def


def rewrite(
    model: Model, options: PortOptions, registry: Registry, everything: bool
) -> ModelReport:
    """Change the model. If the report has blockers, it is half done and must not be written."""
    report, machine = ModelReport(model.path, model.kind), LocalMachine(registry)
    report.changes += select(model, options, registry)
    check_weights(model, report)
    tracer = Tracer(machine, for_converters=everything)
    for meta in model.meta_graphs:
        count = len(report.changes)
        report.changes += _repair(meta, registry)
        inspection = Inspection(model, meta, machine)
        report.warnings += inspection.warnings()
        report.blockers += (
            replace(stale, message=f"{stale.message}. Delete the entry, or export the graph again")
            for stale in inspection.stale_entries()
        )
        report.blockers += inspection.wrong_gradients()
        report.changes += _fix_version(inspection)
        report.changes += _unpin(inspection, everything)
        _replace_nodes(inspection, tracer, everything, report)
        if not report.blocked:
            report.blockers += filter(None, [inspection.import_blocker()])
        if (len(report.changes) > count or options.outputs) and model.kind != GRAPH_DEF:
            report.changes += _update_meta_info(meta, inspection.tags)
    if report.blocked:
        report.warnings += cutting_advice(model, options, machine)
    return report


def _repair(meta: Any, registry: Registry) -> Iterator[Finding]:
    for plugin, repair in registry.collect("opdock_model_repairs", Repair):
        try:
            sentences = list(repair.mend(meta))
        except Exception as error:
            raise PluginError(
                f"the repair {repair.name!r} of plugin {plugin.name} failed: {error!r}"
            ) from error
        yield from (Finding("repaired", sentence) for sentence in sentences)


def _fix_version(inspection: Inspection) -> Iterator[Finding]:
    """Keep only the numbers of a version that TensorFlow cannot parse, such as 0.12.head."""
    if inspection.version_blocker():
        info = inspection.meta.meta_info_def
        numbers = re.search(r"[0-9]+(\.[0-9]+)+", info.tensorflow_version)
        old, info.tensorflow_version = info.tensorflow_version, numbers[0] if numbers else ""
        message = f"the version {old!r} is now {info.tensorflow_version!r}"
        yield Finding("repaired", message, graph=inspection.tags)


def _unpin(inspection: Inspection, everything: bool) -> Iterator[Finding]:
    for body, node in inspection.nodes():
        if (body.is_called or everything) and inspection.has_absent_device(node):
            yield body.finding(node, "unpinned", f"no longer pinned to {node.device}")
            node.device = ""


def _replace_nodes(
    inspection: Inspection, tracer: Tracer, everything: bool, report: ModelReport
) -> None:
    # All are traced before any is replaced, since each reads its shapes from the graph as it was.
    for_xla = Tracer(inspection.machine, for_converters=True)  # It lacks assertions and mutexes.
    plans = {
        body: list(
            _plan(inspection, body, for_xla if body.is_compiled else tracer, everything, report)
        )
        for body in inspection.bodies
    }
    splicer = Splicer(inspection.meta)
    for body, replacements in plans.items():
        if replacements:
            splicer.replace(body, replacements)


def _plan(
    inspection: Inspection, body: Body, tracer: Tracer, everything: bool, report: ModelReport
) -> Iterator[tuple[Any, Lowering]]:
    """Yield the nodes to replace. What is refused or left goes into the report."""
    machine, meta = inspection.machine, inspection.meta
    shapes = Shapes(body, meta.graph_def, machine.registry)
    in_contexts: set[str] = set()
    if body.function is None:
        for context in contexts.every_context(contexts.read(meta)):
            in_contexts |= contexts.members(context)
    for node in body.nodes:
        blocker = inspection.op_blocker(body, node)
        is_known = node.op in machine.registered_ops or machine.rewrite_of(node)
        if not (blocker or (everything and is_known)):
            continue
        try:
            if not is_known:
                raise OpdockError(NO_KERNEL)
            lowering = tracer.lowering(node, shapes.inputs(node), node.name in in_contexts)
        except OpdockError as error:
            if blocker:
                report.blockers.append(replace(blocker, message=f"{blocker.message}, and {error}"))
            else:
                report.warnings.append(body.finding(node, "kept", f"left as it is: {error}"))
            continue
        message = f"replaced by the kernel {lowering.kernel!r}"
        report.changes.append(body.finding(node, "replaced", message))
        yield node, lowering


def _update_meta_info(meta: Any, tags: str) -> Iterator[Finding]:
    """Make what a MetaGraph says of its own graph true again."""
    info, nodes = meta.meta_info_def, list(graphs.every_node(meta.graph_def))
    if info.stripped_default_attrs:
        info.stripped_default_attrs = False
        if count := sum(map(graphs.fill_defaults, nodes)):
            yield Finding("filled", f"{count} stripped default attributes filled in", graph=tags)
    if info.stripped_op_list.op:
        recorded = {definition.name: definition for definition in info.stripped_op_list.op}
        definitions = (recorded.get(op) or op_def(op) for op in sorted({n.op for n in nodes}))
        updated = type(info.stripped_op_list)(op=filter(None, definitions))
        info.stripped_op_list.CopyFrom(updated)
