"""Finds options that cut away the blockers which `port` cannot replace, and gives the command."""

import copy
import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from opdock.contracts.model_report import Finding, ModelError
from opdock.models.cutting.selecting import select
from opdock.models.graph import graphs, records
from opdock.models.graph.graphs import producer
from opdock.models.inspecting.diagnosis import Inspection
from opdock.models.inspecting.machine import LocalMachine
from opdock.models.options import PortOptions
from opdock.models.storage.files import SAVED_MODEL, Model

_INPUT_OPS = ("Placeholder", "IteratorGetNext", "QueueDequeue")


def cutting_advice(model: Model, options: PortOptions, machine: LocalMachine) -> Iterator[Finding]:
    """Yield a warning with a command, if one leaves out every node that cannot be ported.

    `model` is as `options` have left it.
    """
    if not any(_unportable(model, meta, machine) for meta in model.meta_graphs):
        return
    for flags, remark in _ways_out(model, options, machine):
        command = ["opdock", "port", str(model.path), "DST", *flags]
        for name, sizes in options.inputs.items():
            shape = ",".join("?" if size is None else str(size) for size in sizes)
            command += ["--input", f"{name}:{shape}"]
        message = f"the nodes that cannot be ported can be cut away{remark}: {shlex.join(command)}"
        yield Finding("can_be_cut", message)
        return


def _ways_out(
    model: Model, options: PortOptions, machine: LocalMachine
) -> Iterator[tuple[list[str], str]]:
    """Yield the flags of each cut that works, with a remark on what the user must fill in."""
    graphs_here = [(meta, _unportable(model, meta, machine)) for meta in model.meta_graphs]
    graphs_here.sort(key=lambda pair: ("serve" not in pair[0].meta_info_def.tags, bool(pair[1])))
    for meta, stuck in graphs_here:
        tags = tuple(meta.meta_info_def.tags) if model.kind == SAVED_MODEL else ()
        needs_tags = len(model.meta_graphs) > 1 or options.tags
        flags = ["--tags", ",".join(tags)] if needs_tags else []
        if not stuck:
            yield flags, ""
            continue
        spoilt = _depending_on(stuck, meta)
        outputs = sorted(t for t in records.signature_outputs(meta) if producer(t) not in spoilt)
        if outputs and _is_enough(model, PortOptions(outputs=tuple(outputs), tags=tags), machine):
            yield [*flags, *(word for name in outputs for word in ("--output", name))], ""
        elif not meta.signature_def and _depends_on_an_input(meta, spoilt):
            yield [*flags, "--output", "NAME"], " if the prediction, NAME, does not need them"


def _unportable(model: Model, meta: Any, machine: LocalMachine) -> list[Finding]:
    inspection = Inspection(model, meta, machine)
    blockers = (
        inspection.op_blocker(body, node)
        for body, node in inspection.nodes()
        if not inspection.is_portable(node)
    )
    return [*filter(None, blockers), *inspection.wrong_gradients()]


def _is_enough(model: Model, options: PortOptions, machine: LocalMachine) -> bool:
    """Try the options on a copy of the model."""
    trial = replace(model, proto=copy.deepcopy(model.proto))
    try:
        select(trial, options, machine.registry)
    except ModelError:
        return False
    return not _unportable(trial, trial.meta_graphs[0], machine)


def _depending_on(stuck: list[Finding], meta: Any) -> set[str]:
    """Return the main graph's nodes that need one of these nodes, or a function that holds one."""
    graph_def = meta.graph_def
    functions = graphs.callers(graph_def, {finding.function for finding in stuck})
    names = {finding.node for finding in stuck if not finding.function}
    names |= {n.name for n in graph_def.node if functions & {*graphs.callees([n], graph_def)}}
    return _downstream(names, meta)


def _downstream(names: set[str], meta: Any) -> set[str]:
    readers: dict[str, list[str]] = {node.name: [] for node in meta.graph_def.node}
    for node in meta.graph_def.node:
        for name in map(producer, node.input):
            readers[name].append(node.name)
    return graphs.reached(names, readers)


def _depends_on_an_input(meta: Any, spoilt: set[str]) -> bool:
    """Whether any node that can be kept may be a prediction."""
    inputs = {node.name for node in meta.graph_def.node if node.op.startswith(_INPUT_OPS)}
    return bool(_downstream(inputs, meta) - inputs - spoilt)
