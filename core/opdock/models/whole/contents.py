"""Finds what a model's variables and tables hold, without running the steps that set them up."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from opdock.contracts.model_report import ModelError
from opdock.models.graph import graphs, purity
from opdock.models.graph.graphs import VARIABLES, copied
from opdock.models.whole.freezing import TABLES
from opdock.models.whole.frozen import FrozenGraph, PlainSession
from opdock.models.whole.nodes import Library, constant
from opdock.registry.registry import Registry

RESTORE = "RestoreV2"
SETTERS = frozenset({"Assign", "AssignVariableOp", "InitializeTableV2", "LookupTableImportV2"})


def refuse_impure(graph: FrozenGraph, registry: Registry, allowed: Iterable[str] = ()) -> None:
    for finding in purity.impure_nodes(graph.graph_def(with_weights=False), registry):
        if finding.function or finding.op not in allowed:
            raise ModelError(
                f"the model is not run, since its node {finding.node} may touch files or call "
                f"other code: {finding.message}"
            )


def origin(tensor: str, by_name: Mapping[str, Any]) -> str:
    """Return the node that a tensor comes from, through any identities."""
    name = graphs.producer(tensor)
    for _ in by_name:  # A damaged graph may have a circle of them.
        if by_name[name].op != "Identity":
            break
        name = graphs.producer(by_name[name].input[0])
    return name


def contents(
    holders: Sequence[Any],
    setup: Sequence[Any],
    library: Library,
    checkpoint: Path | None,
    registry: Registry,
) -> dict[str, list[Any]]:
    """Return, by name, the arrays that the nodes of `setup` would put into each holder.

    With no checkpoint, variables get their initial values.
    """
    by_name = {node.name: _without_controls(node) for node in setup}
    prefix = constant("opdock/checkpoint", str(checkpoint).encode())
    by_name = {prefix.name: prefix, **by_name}
    for node in by_name.values():
        if node.op == RESTORE:  # Whichever file the model names, only its own is read.
            node.input[0] = f"{prefix.name}:0"
        elif "seed2" in node.attr:  # Each worker must get the same values.
            node.attr["seed"].i, node.attr["seed2"].i = 1, zlib.crc32(node.name.encode())

    wanted = {node.name for node in holders}
    sources: dict[str, list[str]] = {}
    for node in by_name.values():
        holder = origin(node.input[0], by_name) if node.input else ""
        if holder in wanted and node.op.startswith("InitializeTableFrom"):
            raise ModelError(f"the model is not run, since its table {holder} is read from a file")
        if holder in wanted and node.op in SETTERS:
            needs = graphs.upstream(map(graphs.producer, node.input[1:]), by_name)
            ops = {by_name[name].op for name in needs}
            if RESTORE in ops and checkpoint:
                sources[holder] = list(node.input[1:])
            elif not ops & {RESTORE, "Placeholder", *VARIABLES}:
                sources.setdefault(holder, list(node.input[1:]))
    for node in holders:
        if node.name not in sources and node.op not in TABLES:
            raise ModelError(
                f"the variable {node.name} has no saved value, and no initial one. "
                "Of a training graph, `opdock port --output NAME` cuts out the part to test"
            )

    tensors = [tensor for own in sources.values() for tensor in own]
    nodes = FrozenGraph(by_name, library, (), ()).upstream(tensors)
    graph = FrozenGraph({node.name: node for node in nodes}, library.needed_by(nodes), (), ())
    refuse_impure(graph, registry, [RESTORE])
    try:
        arrays = iter(PlainSession(graph).fetch(tensors, ()) if tensors else ())
    except (tf.errors.OpError, ValueError) as error:
        cause = getattr(error, "message", str(error)).rpartition("\n\n")[2]
        raise ModelError(f"the model's variables cannot be read: {cause:.400}") from None
    return {name: [np.asarray(next(arrays)) for _ in own] for name, own in sources.items()}


def _without_controls(node: Any) -> Any:
    copy = copied(node)
    copy.input[:] = graphs.split_inputs(node)[0]
    return copy
