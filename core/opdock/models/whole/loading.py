"""Reads a model, or takes a concrete function, as a frozen graph."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf

from opdock.contracts.converters import Port
from opdock.contracts.model_report import ModelError
from opdock.models.cutting.inputs import fix_shapes
from opdock.models.graph import graphs, purity, records
from opdock.models.graph.edges import placeholder_shape
from opdock.models.graph.graphs import VARIABLES
from opdock.models.storage import files
from opdock.models.whole import contents
from opdock.models.whole.ends import (
    DEFAULT_SIGNATURE,
    chosen_signature,
    last_tensors,
    signature_tensors,
)
from opdock.models.whole.freezing import TABLES, freeze, is_large_constant
from opdock.models.whole.frozen import FrozenGraph
from opdock.models.whole.inlining import inlined
from opdock.models.whole.nodes import Library, new_node, placeholder, plain
from opdock.registry.registry import Registry
from opdock.runtime.convert import static_shape


@dataclass(frozen=True)
class LoadedModel:
    graph: FrozenGraph
    signature: str
    saved_model: Path | None
    """Its folder, if TensorFlow's own loaders may be given that, and would load this very graph."""
    notes: Sequence[str]


def load_model(
    path: Path, registry: Registry, signature: str | None, shapes: Mapping[str, Any]
) -> LoadedModel:
    """Read a SavedModel, a MetaGraph or a GraphDef, or raise `ModelError`."""
    model = files.read(path)
    meta = model.serving_graph
    notes: list[str] = []
    is_changed = bool(list(fix_shapes(meta, shapes, registry)))
    signature = chosen_signature(meta, signature, path, notes)
    library = Library(meta.graph_def.library.function)
    main = {node.name: node for node in meta.graph_def.node}
    if signature:
        definition = meta.signature_def[signature]
        given, wanted = signature_tensors(definition.inputs), signature_tensors(definition.outputs)
    else:
        given, wanted = {}, last_tensors(meta.graph_def, library, registry, notes)
    _make_inputs(meta.graph_def, given.values())

    lean, constants = _without_large_constants(main)
    nodes, names = inlined(_needed([*wanted.values(), *given.values()], lean), library)
    for node in nodes:
        if node.op == "Placeholder" and f"{node.name}:0" not in given.values():
            given[node.name] = f"{node.name}:0"
    by_name = {node.name: node for node in nodes}
    inputs = [_input(name, by_name[graphs.producer(t)]) for name, t in sorted(given.items())]
    outputs = [_output(name, names.get(t, t), by_name, library) for name, t in wanted.items()]

    checkpoint = _checkpoint(model)
    holders = [n for n in nodes if n.op in VARIABLES | TABLES and n.name not in constants]
    is_tf2 = model.kind == files.SAVED_MODEL and meta.HasField("object_graph_def")
    setup = inlined(_needed(_setup_steps(meta, is_tf2), main), library)[0]
    values = contents.contents(holders, setup, library, checkpoint, registry)
    if not checkpoint and any(node.op in VARIABLES for node in holders):
        notes.append("The model has no saved weights, so its variables got their initial values.")
    graph = freeze(nodes, library, inputs, outputs, values | constants)
    contents.refuse_impure(graph, registry)

    folder = None
    only_serves = len(model.meta_graphs) == 1 and list(meta.meta_info_def.tags) == ["serve"]
    if is_tf2 and signature and only_serves and not is_changed:
        if _is_safe_to_load(meta, signature, setup, registry):
            folder = model.path.absolute()
        else:
            notes.append("Loading it would run code that is not pure, so its graph was converted.")
    return LoadedModel(graph, signature or DEFAULT_SIGNATURE, folder, notes)


def frozen_function(function: Any) -> FrozenGraph:
    """Return the graph of one of this program's own concrete functions. Nothing is written."""
    graph_def = function.graph.as_graph_def(add_shapes=True)
    main = {node.name: node for node in graph_def.node}
    library = Library(graph_def.library.function)
    variables, values = {id(variable.handle): variable for variable in function.variables}, {}
    for outer, inner in function.graph.captures:
        value = variables.get(id(outer), outer)
        node = new_node(inner.op.name, "Variable", dtype=value.dtype.as_datatype_enum)
        node.op = "Variable" if value is outer else "VarHandleOp"
        node.attr["shape"].shape.CopyFrom(value.shape.as_proto())
        main[node.name], values[node.name] = node, [tf.convert_to_tensor(value).numpy()[...]]
    given = [tensor.op.name for tensor in function.inputs if tensor.op.name not in values]
    wanted = [tensor.name for tensor in function.outputs]
    nodes, names = inlined(_needed([*wanted, *given], main), library)
    by_name = {node.name: node for node in nodes}
    inputs = [_input(name, by_name[name]) for name in given]
    outputs = [
        _output(f"output_{index}", names.get(tensor, tensor), by_name, library)
        for index, tensor in enumerate(wanted)
    ]
    return freeze(nodes, library, inputs, outputs, values)


def _make_inputs(graph_def: Any, given: Iterable[str]) -> None:
    """Make each given tensor a placeholder, and give each placeholder its true shape."""
    names = set(map(graphs.producer, given))
    for node in graph_def.node:
        if node.op == "Placeholder" and graph_def.versions.producer:
            node.attr["shape"].shape.CopyFrom(placeholder_shape(node, graph_def).as_proto())
        elif node.name in names and node.op != "Placeholder":
            recorded = node.attr["_output_shapes"].list.shape[:1] or [node.attr["shape"].shape]
            shape = tf.TensorShape(recorded[0] if recorded[0].dim else None)
            dtype = Library().output_types(plain(node))[0]
            node.CopyFrom(placeholder(node.name, dtype, shape))


def _without_large_constants(main: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """They become variables, whose values are not copied along with their nodes."""
    lean, values = dict(main), {}
    for name, node in main.items():
        if is_large_constant(node):
            values[name] = [tf.make_ndarray(node.attr["value"].tensor)]
            lean[name] = new_node(name, "Variable", dtype=node.attr["dtype"].type)
    return lean, values


def _needed(tensors: Iterable[str], main: Mapping[str, Any]) -> list[Any]:
    needed = graphs.upstream(map(graphs.producer, tensors), main)
    nodes = [plain(node) for node in graphs.in_order(main.values()) if node.name in needed]
    for node in nodes:
        data, controls = graphs.split_inputs(node)
        node.input[:] = [*map(graphs.tensor_name, data), *controls]
    return nodes


def _input(name: str, node: Any) -> Port:
    sizes = static_shape(tf.TensorShape(node.attr["shape"].shape))
    return Port(name, f"{node.name}:0", tf.as_dtype(node.attr["dtype"].type).name, sizes)


def _output(name: str, tensor: str, by_name: Mapping[str, Any], library: Library) -> Port:
    node, _, index = tensor.partition(":")
    if node not in by_name:
        raise ModelError(f"the model is damaged: its output {name} names the missing node {node}")
    return Port(name, tensor, tf.as_dtype(library.output_types(by_name[node])[int(index)]).name)


def _checkpoint(model: files.Model) -> Path | None:
    if model.kind == files.SAVED_MODEL:
        return model.path / "variables" / "variables"
    has_data = any(".data-" in part.name for part in model.parts)
    return model.file.with_suffix("") if model.kind == files.META_GRAPH and has_data else None


def _setup_steps(meta: Any, is_tf2: bool) -> Iterator[str]:
    """Yield the nodes that restore or initialize. In an old graph, that is each that assigns."""
    yield from records.setup_nodes(meta)
    if not is_tf2:
        yield from (node.name for node in meta.graph_def.node if node.op in contents.SETTERS)


def _is_safe_to_load(meta: Any, signature: str, setup: Sequence[Any], registry: Registry) -> bool:
    """Whether all is pure that TensorFlow's loaders run, and they read only the checkpoint."""
    by_name = {node.name: node for node in setup}
    filename = graphs.producer(meta.saver_def.filename_tensor_name)
    restores = [node for node in setup if node.op == contents.RESTORE]
    if any(contents.origin(node.input[0], by_name) != filename for node in restores):
        return False
    objects, run = meta.object_graph_def.nodes, []
    children_run = (*records.RESOURCE_FUNCTIONS, signature)
    for saved in objects:
        run += [c.node_id for c in saved.children if c.local_name in children_run]
        run += [saveable.restore_function for saveable in saved.saveable_objects.values()]
    functions = [
        name for i in run if 0 <= i < len(objects) for name in graphs.exported_by(objects[i])
    ]
    called = list(signature_tensors(meta.signature_def[signature].outputs).values())
    main = {node.name: node for node in meta.graph_def.node}
    steps = tf.compat.v1.GraphDef(library=meta.graph_def.library)
    steps.node.extend(node for node in setup if node.op != contents.RESTORE)
    steps.node.extend(_needed(called, main))
    steps.node.extend(tf.compat.v1.NodeDef(name=name, op=name) for name in functions)
    return not purity.impure_nodes(steps, registry)
