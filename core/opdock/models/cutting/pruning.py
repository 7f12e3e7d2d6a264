"""Keeps only what some outputs need, with what restores and initialises their variables."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from opdock.contracts.model_report import Finding, ModelError
from opdock.models.cutting import savers
from opdock.models.graph import contexts, graphs, records
from opdock.models.graph.edges import output_edges
from opdock.models.graph.graphs import producer, split_inputs
from opdock.registry.registry import Registry
from opdock.runtime import _tf_private


def prune(meta: Any, names: Sequence[str], registry: Registry) -> Iterator[Finding]:
    """Change the MetaGraph so that it holds only what the named outputs need."""
    tensors = [tensor for name in names for tensor in records.tensors_named(meta, name, "outputs")]
    _check_indices(meta, tensors, registry)
    outputs = list(map(producer, tensors))
    graph_def = meta.graph_def
    node_count, function_count = len(graph_def.node), len(graph_def.library.function)

    is_tf2 = meta.HasField("object_graph_def")
    kept = _needed_in_tf2(meta, outputs) if is_tf2 else _needed_in_tf1(meta, outputs)
    graphs.keep_only(graph_def.node, lambda node: node.name in kept)
    _restrict_records(meta, kept)
    if is_tf2:
        _drop_exported_functions(meta)
    _drop_uncalled_functions(meta)

    yield Finding(
        "pruned",
        f"kept what {', '.join(names)} needs: {len(graph_def.node)} of {node_count} nodes, "
        f"and {len(graph_def.library.function)} of {function_count} functions",
    )


def _check_indices(meta: Any, tensors: Iterable[str], registry: Registry) -> None:
    by_name = {node.name: node for node in meta.graph_def.node}
    for tensor in tensors:
        node, index = by_name[producer(tensor)], int(tensor.partition(":")[2])
        if index and _tf_private.op_def(node.op) and index >= len(output_edges(node, registry)):
            raise ModelError(f"{node.name} ({node.op}) has no output {index}")


def _needed_in_tf1(meta: Any, outputs: list[str]) -> set[str]:
    """Return the nodes to keep. Nodes that group the work of all variables are cut down."""
    by_name = {node.name: node for node in meta.graph_def.node}
    variables = [variable for _, variable in _variables(meta)]
    flow = [
        (contexts.members(context), contexts.required_nodes(context))
        for context in contexts.every_context(contexts.read(meta))
    ]
    setup = [name for name in records.setup_nodes(meta) if name in by_name]
    groups, steps = _groups_and_steps(setup, by_name)

    # A variable's initial value may need further variables, which must be restored in turn.
    kept: set[str] = set()
    wanted = list(outputs)
    while wanted:
        kept |= graphs.upstream(wanted, by_name)
        state = {name for name in kept if _holds_state(by_name[name])}
        wanted = [step for step in steps if _data_sources(by_name[step]) & state]
        for variable in variables:
            if producer(variable.variable_name) in kept:
                wanted += _nodes_of(variable)
        for members, required in flow:
            if not members.isdisjoint(kept):
                wanted += required
        wanted = [name for name in wanted if name in by_name and name not in kept]

    for group in groups:
        node = by_name[group]
        node.input[:] = [name for name in node.input if producer(name) in kept | groups]
    kept |= groups
    return kept | graphs.upstream(savers.cut_down(meta, by_name, kept), by_name)


def _groups_and_steps(names: list[str], by_name: dict[str, Any]) -> tuple[set[str], set[str]]:
    """Split the named nodes into NoOps, which only wait for others, and the nodes that work."""
    found = graphs.reached(
        names, by_name, lambda node: map(producer, node.input if node.op == "NoOp" else ())
    )
    groups = {name for name in found if by_name[name].op == "NoOp"}
    return groups, found - groups


def _holds_state(node: Any) -> bool:
    """Whether the node is a variable, a table or the like."""
    definition = _tf_private.op_def(node.op)
    outputs = definition.output_arg if definition and not definition.input_arg else ()
    return any(arg.is_ref or arg.type == tf.resource.as_datatype_enum for arg in outputs)


def _data_sources(node: Any) -> set[str]:
    return set(map(producer, split_inputs(node)[0]))


def _needed_in_tf2(meta: Any, outputs: list[str]) -> set[str]:
    """Return all nodes but the other signatures'. The variables are restored as one."""
    by_name = {node.name: node for node in meta.graph_def.node}
    of_signatures = {
        name
        for key, signature in meta.signature_def.items()
        if key != records.INIT_SIGNATURE
        for side in (signature.inputs, signature.outputs)
        for name in records.signature_nodes(side)
    }
    return graphs.upstream([*outputs, *(by_name.keys() - of_signatures)], by_name)


def _variables(meta: Any) -> Iterator[tuple[bytes, Any]]:
    """Yield each variable in the collections, both serialized and parsed."""
    for key, collection in meta.collection_def.items():
        yield from records.variables_in(key, collection)


def _nodes_of(variable: Any) -> list[str]:
    names = (variable.initializer_name, variable.snapshot_name, variable.initial_value_name)
    return [producer(name) for name in names if name]


def _restrict_records(meta: Any, kept: set[str]) -> None:
    """Take the nodes that are gone out of colocations, collections, signatures and assets."""
    for node in meta.graph_def.node:
        if "_class" in node.attr:
            places = node.attr["_class"].list.s
            places[:] = [p for p in places if p.decode().removeprefix("loc:@") in kept]
            if not places:
                del node.attr["_class"]

    with contexts.editing(meta) as outermost:
        contexts.restrict(outermost, kept)
    variables = {entry for entry, v in _variables(meta) if producer(v.variable_name) in kept}
    for key in meta.collection_def.keys() - contexts.COLLECTIONS.keys():
        if not _restrict_collection(key, meta.collection_def[key], kept, variables):
            del meta.collection_def[key]

    for key, signature in list(meta.signature_def.items()):
        for side in (signature.inputs, signature.outputs):
            for name, info in list(side.items()):
                if not kept.issuperset(map(producer, records.tensors_of(info))):
                    del side[name]
        if not signature.outputs:
            del meta.signature_def[key]
    if not meta.HasField("object_graph_def"):  # That refers to assets by their position.
        graphs.keep_only(meta.asset_file_def, lambda a: producer(a.tensor_info.name) in kept)


def _restrict_collection(key: str, collection: Any, kept: set[str], variables: set[bytes]) -> bool:
    """Take the nodes that are gone out of a collection, and say whether it still holds anything."""
    kind = collection.WhichOneof("kind")
    entries = getattr(collection, kind).value if kind else []
    if kind == "node_list":
        entries[:] = [name for name in entries if producer(name) in kept]
    elif key in records.VARIABLE_COLLECTIONS:
        entries[:] = [entry for entry in entries if entry in variables]
    elif key == "saved_model_assets":
        asset = _tf_private.AssetFileDef.FromString
        graphs.keep_only(entries, lambda e: producer(asset(e.value).tensor_info.name) in kept)
    elif key in ("savers", "queue_runners"):  # Their nodes serve training, and are gone.
        return False
    return bool(entries)


def _drop_exported_functions(meta: Any) -> None:
    """Leave Python users only the functions that the kept signatures and the resources call."""
    objects = meta.object_graph_def
    roots = list(graphs.callees(meta.graph_def.node, meta.graph_def))
    for saved in objects.nodes:
        needed = [c.node_id for c in saved.children if c.local_name in records.RESOURCE_FUNCTIONS]
        for saveable in saved.saveable_objects.values():
            needed += [saveable.save_function, saveable.restore_function]
        roots += [name for index in needed for name in graphs.exported_by(objects.nodes[index])]
        roots.append(saved.captured_tensor.concrete_function)
    called = graphs.called_functions(meta.graph_def, roots)

    dropped = set()
    for index, saved in enumerate(objects.nodes):
        if saved.HasField("function"):
            names = saved.function.concrete_functions
            names[:] = [name for name in names if name in called]
        elif not called.issuperset(graphs.exported_by(saved)):
            # Objects are numbered by their position, so an empty one takes its place.
            dropped.add(index)
            saved.Clear()
            saved.user_object.identifier = "_generic_user_object"
            saved.user_object.version.producer = saved.user_object.version.min_consumer = 1
    for saved in objects.nodes:
        graphs.keep_only(saved.children, lambda child: child.node_id not in dropped)
    for name in objects.concrete_functions.keys() - called:
        del objects.concrete_functions[name]


def _drop_uncalled_functions(meta: Any) -> None:
    library = meta.graph_def.library
    roots = [*graphs.entry_points(meta), *meta.object_graph_def.concrete_functions]
    called = graphs.called_functions(meta.graph_def, roots)
    graphs.keep_only(library.function, lambda function: function.signature.name in called)
    graphs.keep_only(library.gradient, lambda pair: pair.function_name in called)
    graphs.keep_only(library.registered_gradients, lambda entry: entry.gradient_func in called)
