"""Fixes the shapes of a graph's inputs, for converters that need them."""

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from opdock.contracts.model_report import Finding, ModelError
from opdock.errors import OpdockError
from opdock.models.graph.edges import OUTPUT_SHAPES, narrowed_shape, output_edges, placeholder_shape
from opdock.models.graph.graphs import functions_of, split_inputs, tensor_name
from opdock.models.graph.records import tensors_named
from opdock.registry.registry import Registry


def fix_shapes(
    meta: Any, shapes: Mapping[str, tuple[int | None, ...]], registry: Registry
) -> Iterator[Finding]:
    """Give each named tensor its shape. One that is no placeholder becomes one."""
    for name, sizes in shapes.items():
        for tensor in tensors_named(meta, name, "inputs"):
            node_name, _, index = tensor.partition(":")
            node = next(node for node in meta.graph_def.node if node.name == node_name)
            if node.op != "Placeholder":
                node = _make_placeholder(meta, node, int(index), registry)
                message = f"a placeholder now takes the place of {tensor}"
                yield Finding("new_input", message, node=node.name)
            shape = narrowed_shape(node.name, placeholder_shape(node, meta.graph_def), sizes)
            _set_shape(meta, node, shape)
            yield Finding("fixed_shape", f"its shape is now {shape}", node=node.name)


def _make_placeholder(meta: Any, node: Any, index: int, registry: Registry) -> Any:
    """Cut the graph at an output of the node. If that is its only one, the name stays."""
    try:
        outputs = output_edges(node, registry)
    except OpdockError as error:
        raise ModelError(f"{node.name}:{index} cannot become an input: {error}") from error
    if index >= len(outputs):
        raise ModelError(f"{node.name} has {len(outputs)} outputs, so there is no output {index}")
    recorded = list(node.attr[OUTPUT_SHAPES].list.shape) if OUTPUT_SHAPES in node.attr else []
    placeholder = tf.compat.v1.NodeDef(name=node.name, op="Placeholder")
    placeholder.attr["dtype"].type = tf.as_dtype(outputs[index].dtype).as_datatype_enum
    if len(recorded) == len(outputs):
        placeholder.attr["shape"].shape.CopyFrom(recorded[index])
    if len(outputs) == 1:
        node.CopyFrom(placeholder)
        return node

    old, nodes = f"{node.name}:{index}", meta.graph_def.node
    placeholder.name = f"{node.name}_{index}"
    while any(other.name == placeholder.name for other in nodes):
        placeholder.name += "_"
    for consumer in nodes:
        for position, reference in enumerate(split_inputs(consumer)[0]):
            if tensor_name(reference) == old:
                consumer.input[position] = placeholder.name
    for signature in meta.signature_def.values():
        for info in (*signature.inputs.values(), *signature.outputs.values()):
            if info.name == old:
                info.name = f"{placeholder.name}:0"
    nodes.append(placeholder)
    return nodes[-1]


def _set_shape(meta: Any, placeholder: Any, shape: tf.TensorShape) -> None:
    """Write the shape wherever the file records it."""
    tensor, proto = f"{placeholder.name}:0", shape.as_proto()
    placeholder.attr["shape"].shape.CopyFrom(proto)
    if OUTPUT_SHAPES in placeholder.attr:
        _set_only_shape(placeholder.attr[OUTPUT_SHAPES], proto)
    keys = set()
    for signature in meta.signature_def.values():
        for key, info in signature.inputs.items():
            if info.name == tensor:
                info.tensor_shape.CopyFrom(proto)
                keys.add(key)

    # In a TensorFlow 2 model, a signature is a call of the function that Python users get.
    functions, saved = functions_of(meta.graph_def), meta.object_graph_def.concrete_functions
    for call in meta.graph_def.node:
        name = call.attr["f"].func.name if "f" in call.attr else ""
        references = [tensor_name(reference) for reference in split_inputs(call)[0]]
        if name not in saved or tensor not in references:
            continue
        function, position = functions[name], references.index(tensor)
        if "_input_shapes" in function.attr:
            function.attr["_input_shapes"].list.shape[position].CopyFrom(proto)
        _set_only_shape(function.arg_attr[position].attr[OUTPUT_SHAPES], proto)
        positional, by_keyword = saved[name].canonicalized_input_signature.tuple_value.values
        specs = [v for key, v in by_keyword.dict_value.fields.items() if key in keys]
        specs += [v for v in positional.tuple_value.values if v.tensor_spec_value.name in keys]
        for spec in specs:
            spec.tensor_spec_value.shape.CopyFrom(proto)


def _set_only_shape(attr: Any, shape: Any) -> None:
    attr.Clear()
    attr.list.shape.append(shape)
