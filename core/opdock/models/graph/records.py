"""What a MetaGraphDef records beside its graph: signatures, variables and the steps of loading."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from opdock.contracts.model_report import ModelError
from opdock.errors import did_you_mean
from opdock.models.graph.graphs import producer, tensor_name
from opdock.runtime._tf_private import VariableDef

VARIABLE_COLLECTIONS = (
    "variables",
    "local_variables",
    "trainable_variables",
    "model_variables",
    "moving_average_variables",
    "metric_variables",
    "global_step",
)
INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")
RESOURCE_FUNCTIONS = ("_create_resource", "_initialize", "_destroy_resource")
"""The children of a TensorFlow 2 object that its loader runs."""


def tensors_of(info: Any) -> list[str]:
    """Return the tensors behind one input or output of a signature."""
    if info.HasField("coo_sparse"):
        return [name for _, name in info.coo_sparse.ListFields()]
    if info.HasField("composite_tensor"):
        return [name for part in info.composite_tensor.components for name in tensors_of(part)]
    return [info.name]


def signature_outputs(meta: Any) -> set[str]:
    """Return the tensors that the signatures give, without those that initialise and train."""
    return {
        tensor
        for key, signature in meta.signature_def.items()
        if not key.startswith("__saved_model")
        for info in signature.outputs.values()
        for tensor in tensors_of(info)
    }


def tensors_named(meta: Any, name: str, side: str) -> list[str]:
    """Return the tensors that a user means: one by its name, or by its key in the signatures.

    `side` is "inputs" or "outputs". A signature's own name stands for all of its outputs.
    """
    node, _, index = name.partition(":")
    nodes = {each.name for each in meta.graph_def.node}
    by_key: dict[str, list[str]] = {}
    for signature_name, signature in sorted(meta.signature_def.items()):
        for key, info in sorted(getattr(signature, side).items()):
            by_key.setdefault(key, []).extend(tensors_of(info))
            if side == "outputs":
                by_key.setdefault(signature_name, []).extend(tensors_of(info))
    # In a TensorFlow 2 model the main graph's names are TensorFlow's, and the keys the user's.
    is_key = name in by_key and (node not in nodes or meta.HasField("object_graph_def"))
    if is_key and nodes.issuperset(map(producer, by_key[name])):
        return list(dict.fromkeys(map(tensor_name, by_key[name])))
    if node in nodes and (index or "0").isdecimal():
        return [f"{node}:{int(index or 0)}"]
    hint = did_you_mean(node, [*by_key, *nodes])
    keys = f" (the signatures have {', '.join(by_key)})" if by_key else ""
    raise ModelError(f"the graph has no {side.removesuffix('s')} {name!r}{hint}{keys}")


def signature_nodes(side: Any) -> Iterator[str]:
    """Yield the nodes behind a signature's inputs, or behind its outputs."""
    for info in side.values():
        yield from map(producer, tensors_of(info))


def setup_nodes(meta: Any) -> Iterator[str]:
    """Yield the nodes that a loader runs to restore the variables and fill the tables."""
    yield producer(meta.saver_def.restore_op_name)
    for key in _INIT_COLLECTIONS:
        if key in meta.collection_def:
            yield from map(producer, meta.collection_def[key].node_list.value)
    if INIT_SIGNATURE in meta.signature_def:
        yield from signature_nodes(meta.signature_def[INIT_SIGNATURE].outputs)


def variables_in(key: str, collection: Any) -> Iterator[tuple[bytes, Any]]:
    """Yield each variable of a collection, both serialized and parsed."""
    if key not in VARIABLE_COLLECTIONS:
        return
    for entry in collection.bytes_list.value:
        try:
            yield entry, VariableDef.FromString(entry)
        except DecodeError:
            continue
