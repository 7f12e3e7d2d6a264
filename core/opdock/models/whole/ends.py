"""Chooses the inputs and outputs to test: those of a signature, or else the graph's last nodes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from opdock.contracts.model_report import ModelError
from opdock.errors import did_you_mean
from opdock.models.graph import graphs, purity, records
from opdock.models.graph.graphs import BRANCHES, LOOPS, VARIABLES
from opdock.models.whole.nodes import Library, plain
from opdock.registry.registry import Registry

DEFAULT_SIGNATURE = "serving_default"


def chosen_signature(meta: Any, signature: str | None, path: Path, notes: list[str]) -> str:
    """Return the signature's name, which is empty for a graph that has none."""
    names = sorted(name for name in meta.signature_def if not name.startswith("__saved_model"))
    if signature is not None and signature not in names:
        hint = f"{did_you_mean(signature, names)} (it has {', '.join(names) or 'none'})"
        raise ModelError(f"{path} has no signature {signature!r}{hint}")
    if not names and meta.HasField("object_graph_def"):
        raise ModelError(f"{path} has no signature, so no converter takes it; save it with one")
    if signature is not None:
        return signature
    if len(names) <= 1:
        return str(names[0]) if names else ""
    if DEFAULT_SIGNATURE not in names:
        raise ModelError(f"{path} has the signatures {', '.join(names)}; give one as --signature")
    others = ", ".join(name for name in names if name != DEFAULT_SIGNATURE)
    notes.append(
        f"Only the signature {DEFAULT_SIGNATURE} was tested. --signature tests another: {others}."
    )
    return DEFAULT_SIGNATURE


def signature_tensors(side: Mapping[str, Any]) -> dict[str, str]:
    """Return a signature's tensors by name. Those of a sparse or ragged one are numbered."""
    return {
        name if info.name else f"{name}_{index}": graphs.tensor_name(tensor)
        for name, info in sorted(side.items())
        for index, tensor in enumerate(records.tensors_of(info))
    }


def last_tensors(
    graph_def: Any, library: Library, registry: Registry, notes: list[str]
) -> dict[str, str]:
    """Return the outputs of a graph with no signature: what is computed, and read by no node."""
    main = {node.name: node for node in graph_def.node}
    read = {graphs.producer(reference) for node in main.values() for reference in node.input}
    impure = {finding.node for finding in purity.impure_nodes(graph_def, registry)}
    barred: set[str] = set()
    fed: set[str] = set()
    for node in graphs.in_order(main.values()):
        sources = set(map(graphs.producer, node.input))
        if node.name in impure or node.op.startswith(("Assign", "Apply")) or sources & barred:
            barred.add(node.name)
        if node.op == "Placeholder" or sources & fed:
            fed.add(node.name)
    holds = VARIABLES | {"Const", "Placeholder", "PlaceholderWithDefault", "Exit", "Switch"}
    last = [name for name, node in main.items() if name not in read and node.op not in holds]
    if left_out := [name for name in last if name in barred and name in fed]:
        notes.append(f"Left out, as they assign or are not pure: {', '.join(left_out[:5])}.")
    usable = _without_loose_ends([name for name in last if name not in barred], main)
    ends = {
        f"{name}:{index}" if index else name: f"{name}:{index}"
        for name in [name for name in usable if name in fed] or usable
        for index, dtype in enumerate(library.output_types(plain(main[name])))
        if tf.as_dtype(dtype) not in (tf.resource, tf.variant)
        if not (index and main[name].op.startswith(("FusedBatchNorm", "Merge")))
    }
    if not ends:
        raise ModelError(
            "the graph has no signature, and no last node that is known to be pure; "
            "`opdock port --output NAME` cuts out the part to test"
        )
    return ends


def _without_loose_ends(names: Sequence[str], main: Mapping[str, Any]) -> list[str]:
    """A loop or a branch leaves an Identity for each result, also for a counter that none reads."""
    sources = {n: graphs.producer(main[n].input[0]) for n in names if main[n].op == "Identity"}
    loose = {n: s for n, s in sources.items() if main[s].op in LOOPS | BRANCHES | {"Switch"}}
    needed = graphs.upstream((name for name in names if name not in loose), main)
    return [
        name
        for name in names
        if name not in loose or (loose[name] not in needed and main[loose[name]].op != "Switch")
    ]
