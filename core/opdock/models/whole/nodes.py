"""Nodes in one form for graphs and functions: each data input reads `name:index`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from opdock.contracts.model_report import ModelError
from opdock.models.graph import graphs
from opdock.models.graph.graphs import copied
from opdock.runtime._tf_private import FunctionDef, op_def
from opdock.runtime.opdefs import arg_types

OLD_CONTROL_FLOW = frozenset({"Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch"})


@dataclass
class Function:
    head: Any
    """Its FunctionDef, without nodes and results."""
    nodes: list[Any]
    results: list[str]

    def as_proto(self, library: "Library") -> Any:
        proto = copied(self.head)
        names = {f"{arg.name}:0": arg.name for arg in proto.signature.input_arg}
        names |= {flat: label for label, flat in library.labels(self.nodes)}
        proto.node_def.extend(rewired(node, names) for node in self.nodes)
        for arg, result in zip(proto.signature.output_arg, self.results, strict=True):
            proto.ret[arg.name] = names[result]
        return proto


class Library:
    """A graph's functions. Each is read when it is first needed, since most never run."""

    def __init__(self, protos: Iterable[Any] = ()) -> None:
        self._protos = {proto.signature.name: proto for proto in protos}
        self.functions: dict[str, Function] = {}

    def __contains__(self, name: str) -> bool:
        return (name in self.functions or name in self._protos) and not op_def(name)

    def __getitem__(self, name: str) -> Function:
        if name not in self.functions:
            self.functions[name] = self._read(self._protos[name])
        return self.functions[name]

    def callees(self, node: Any) -> list[str]:
        names = [node.op, *(reference.name for reference in graphs.function_references(node))]
        return [name for name in names if name in self]

    def needed_by(self, nodes: Iterable[Any]) -> "Library":
        """Return the functions that the nodes may call, and no others."""
        needed, waiting = Library(), list(nodes)
        while waiting and (self.functions or self._protos):
            for name in self.callees(waiting.pop()):
                if name not in needed.functions:
                    needed.functions[name] = self[name]
                    waiting += self[name].nodes
        return needed

    def input_types(self, node: Any) -> list[int]:
        return [dtype for _, dtype in _edges(node, self._definition(node).input_arg)]

    def output_types(self, node: Any) -> list[int]:
        return [dtype for _, dtype in _edges(node, self._definition(node).output_arg)]

    def labels(self, nodes: Iterable[Any]) -> Iterator[tuple[str, str]]:
        """Yield the name of each output in a FunctionDef, with its flat name."""
        for node in nodes:
            for index, (label, _) in enumerate(_edges(node, self._definition(node).output_arg)):
                yield f"{node.name}:{label}", f"{node.name}:{index}"

    def _definition(self, node: Any) -> Any:
        if definition := op_def(node.op):
            return definition
        if node.op in self:
            return self[node.op].head.signature
        raise ModelError(f"the node {node.name} has the op {node.op}, which TensorFlow lacks here")

    def _read(self, proto: Any) -> Function:
        nodes = [plain(node) for node in graphs.in_order(proto.node_def)]
        names = {arg.name: f"{arg.name}:0" for arg in proto.signature.input_arg}
        names.update(self.labels(nodes))
        head = FunctionDef(signature=proto.signature, attr=proto.attr, arg_attr=proto.arg_attr)
        head.control_ret.update(proto.control_ret)
        for name in ("api_implements", "backward_function_name", "forward_function_name"):
            head.attr.pop(name, None)  # They name functions that are left behind.
        for node in nodes:
            node.input[:] = [names.get(reference, reference) for reference in node.input]
        results = [names[proto.ret[arg.name]] for arg in proto.signature.output_arg]
        return Function(head, nodes, results)


def plain(node: Any) -> Any:
    """Return a copy with its default attributes, and with nothing that ties it to a device."""
    copy = tf.compat.v1.NodeDef(name=node.name, op=node.op, input=node.input, attr=node.attr)
    for name in ("_class", "_read_only_resource_inputs", graphs.CUSTOM_GRADIENT):
        copy.attr.pop(name, None)
    graphs.fill_defaults(copy)
    return copy


def rewired(node: Any, names: Mapping[str, str]) -> Any:
    copy = copied(node)
    copy.input[:] = [names.get(reference, reference) for reference in node.input]
    return copy


def new_node(name: str, op: str, inputs: Iterable[str] = (), **types: int) -> Any:
    node = tf.compat.v1.NodeDef(name=name, op=op, input=inputs)
    for key, dtype in types.items():
        node.attr[key].type = dtype
    graphs.fill_defaults(node)
    return node


def constant(name: str, value: Any) -> Any:
    tensor = tf.make_tensor_proto(value)
    node = new_node(name, "Const", dtype=tensor.dtype)
    node.attr["value"].tensor.CopyFrom(tensor)
    return node


def placeholder(name: str, dtype: int, shape: Iterable[int | None] | None) -> Any:
    node = new_node(name, "Placeholder", dtype=dtype)
    node.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
    return node


def _edges(node: Any, args: Iterable[Any]) -> Iterator[tuple[str, int]]:
    for arg in args:
        yield from (
            (f"{arg.name}:{index}", dtype) for index, dtype in enumerate(arg_types(arg, node))
        )
