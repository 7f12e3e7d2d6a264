"""Rewrites a model in memory: the plugins' repairs, then pins, then nodes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from opdock.contracts.model_report import Finding, ModelReport
from opdock.contracts.models import Repair
from opdock.errors import OpdockError, PluginError
from opdock.models import graphs
from opdock.models.diagnosis import Patient
from opdock.models.edges import Shapes
from opdock.models.files import GRAPH_DEF, Model
from opdock.models.graphs import Body
from opdock.models.machine import Machine
from opdock.models.splicing import Splicer
from opdock.models.tracing import Lowering, Tracer
from opdock.registry.registry import Registry
from opdock.runtime._tf_private import op_def

_UNREGISTERED = (
    "no plugin has a kernel for it. Install or write one (`opdock new`), "
    "or export the model again without this op"
)


def rewrite(model: Model, registry: Registry, everything: bool) -> ModelReport:
    """Change the model. If the report has blockers, it is half done and must not be written."""
    report, machine = ModelReport(model.path, model.kind), Machine(registry)
    tracer = Tracer(machine)
    for meta in model.meta_graphs:
        count = len(report.changes)
        report.changes += _repair(meta, registry)
        patient = Patient(model, meta, machine)
        report.warnings += patient.warnings()
        report.blockers += (
            replace(stale, message=f"{stale.message}. Delete the entry, or export the graph again")
            for stale in patient.stale_entries()
        )
        report.changes += _unpin(patient, everything)
        _replace_nodes(patient, tracer, everything, report)
        if len(report.changes) > count and model.kind != GRAPH_DEF:
            report.changes += _update_meta_info(meta, patient.tags)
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


def _unpin(patient: Patient, everything: bool) -> Iterator[Finding]:
    for body, node in patient.nodes():
        if (body.is_called or everything) and patient.is_stranded(node):
            yield body.finding(node, "unpinned", f"no longer pinned to {node.device}")
            node.device = ""


def _replace_nodes(patient: Patient, tracer: Tracer, everything: bool, report: ModelReport) -> None:
    # All are traced before any is replaced, since each reads its shapes from the graph as it was.
    plans = {
        body: list(_plan(patient, body, tracer, everything, report)) for body in patient.bodies
    }
    splicer = Splicer(patient.meta.graph_def)
    for body, replacements in plans.items():
        if replacements:
            splicer.replace(body, replacements)


def _plan(
    patient: Patient, body: Body, tracer: Tracer, everything: bool, report: ModelReport
) -> Iterator[tuple[Any, Lowering]]:
    """The nodes to replace. What is refused, left or lost goes into the report."""
    machine = patient.machine
    shapes = Shapes(body, patient.meta.graph_def, machine.registry)
    for node in body.nodes:
        blocker, is_registered = patient.op_blocker(body, node), node.op in machine.registered_ops
        if not (blocker or (everything and is_registered)):
            continue
        try:
            if not is_registered:
                raise OpdockError(_UNREGISTERED)
            lowering = tracer.lowering(node, shapes.inputs(node))
        except OpdockError as error:
            if blocker:
                report.blockers.append(replace(blocker, message=f"{blocker.message}, and {error}"))
            else:
                report.warnings.append(body.finding(node, "kept", f"left as it is: {error}"))
            continue
        message = f"replaced by the kernel {lowering.kernel!r}"
        report.changes.append(body.finding(node, "replaced", message))
        if lowering.loses_gradient:
            message = "its kernel's custom gradient gives way to that of the kernel's own ops"
            report.warnings.append(body.finding(node, "custom_gradient", message))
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
