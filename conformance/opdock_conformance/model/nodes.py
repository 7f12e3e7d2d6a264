"""What the kit reads of a graph's nodes: their ops, dtypes, attributes and arguments."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from opdock import Registry
from opdock.extend.models import FrozenGraph
from opdock.extend.testing import free_name

MAX_NAMED = 6
_COMPUTE_NOTHING = (
    *("Const", "Identity", "IdentityN", "NoOp", "Placeholder"),
    *("Enter", "Exit", "NextIteration"),
)


def computing(graph: FrozenGraph, names: Iterable[str]) -> list[str]:
    return [name for name in names if graph.nodes[name].op not in _COMPUTE_NOTHING]


def ops_of(graph: FrozenGraph, names: Iterable[str]) -> list[str]:
    """Return the ops of these nodes, and those in their loops, branches and calls."""
    ops = (node.op for name in names for node in graph.within(graph.nodes[name]))
    return [op for op in dict.fromkeys(ops) if op not in _COMPUTE_NOTHING]


def dtype_of(graph: FrozenGraph, name: str) -> str:
    """Return the dtype by which results and expected failures know a node."""
    node = graph.nodes[name]
    keys = ("T", "Tparams", "SrcT", "element_dtype", "dtype")
    main = [node.attr[key].type for key in keys if key in node.attr]
    dtypes = [
        *filter(None, main),
        *graph.library.input_types(node),
        *graph.library.output_types(node),
    ]
    return str(tf.as_dtype(dtypes[0]).name) if dtypes else "-"


def listed(graph: FrozenGraph, names: list[str]) -> str:
    """Return the nodes with their ops, and their layers where their names tell those."""
    text = ", ".join(f"{name} ({graph.nodes[name].op})" for name in names[:MAX_NAMED])
    if len(names) > MAX_NAMED:
        text += f" and {len(names) - MAX_NAMED} more"
    layers = list(dict.fromkeys(name.split("/")[1] for name in names if name.count("/") > 1))
    if layers:
        noun = "layers" if len(layers) > 1 else "layer"
        text += f", in the {noun} {', '.join(layers[:MAX_NAMED])}"
    return text


def attrs_of(node: tf.Operation) -> dict[str, Any]:
    """Return a node's attributes as kernels and expected failures know them."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(plain, value))
        if isinstance(value, bytes) and value.isascii():
            return value.decode()
        return value.name if isinstance(value, tf.DType) else value

    return {attr.name: plain(node.get_attr(attr.name)) for attr in node.op_def.attr}


def inputs_of(registry: Registry, node: tf.Operation, values: Sequence[Any]) -> dict[str, Any]:
    """Return the values of a node's inputs by the names that `tf.raw_ops` has for them."""
    rest, grouped = iter(values), {}
    names = registry.op(node.type).schema.input_args
    for name, arg in zip(names, node.op_def.input_arg, strict=True):
        if arg.number_attr:
            grouped[name] = [next(rest) for _ in range(node.get_attr(arg.number_attr))]
        elif arg.type_list_attr:
            grouped[name] = [next(rest) for _ in node.get_attr(arg.type_list_attr)]
        else:
            grouped[name] = next(rest)
    return grouped


def arguments_of(registry: Registry, node: tf.Operation, values: Sequence[Any]) -> dict[str, Any]:
    """Return the keywords with which `tf.raw_ops` makes this node."""
    inferred = registry.op(node.type).schema.inferred
    attrs = {free_name(k): value for k, value in attrs_of(node).items() if k not in inferred}
    return {**inputs_of(registry, node, values), **attrs}
