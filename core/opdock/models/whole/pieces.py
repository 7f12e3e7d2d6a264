"""Cuts pieces out of a graph, and feeds them with what they got in one whole run."""

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from opdock.contracts.converters import Port
from opdock.models.graph import graphs
from opdock.models.graph.edges import OUTPUT_SHAPES
from opdock.models.graph.graphs import LOOPS, copied
from opdock.models.whole.freezing import MAX_INLINE_BYTES
from opdock.models.whole.frozen import FrozenGraph, PlainSession
from opdock.models.whole.nodes import Function, Library, constant, new_node, placeholder

_OPAQUE = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)


class Cutter:
    def __init__(self, graph: FrozenGraph, arrays: Sequence[Any]) -> None:
        self.graph, self._inner = graph, _inside_old_control_flow(graph)
        self._types = {
            f"{name}:{index}": dtype
            for name, node in graph.nodes.items()
            for index, dtype in enumerate(graph.library.output_types(node))
        }
        self._outputs = {port.tensor for port in graph.outputs}
        self.readers: dict[str, list[str]] = collections.defaultdict(list)
        """By tensor, the nodes that read it."""
        self._varying = {graphs.producer(port.tensor) for port in graph.inputs}
        for name, node in graph.nodes.items():
            data = graphs.split_inputs(node)[0]
            for tensor in data:
                self.readers[tensor].append(name)
            if self._varying.intersection(map(graphs.producer, data)):
                self._varying.add(name)
        loops = (
            t for node in graph.nodes.values() if node.op in LOOPS for t in self._outputs_of(node)
        )
        used = dict.fromkeys([*self.readers, *loops, *(port.tensor for port in graph.outputs)])
        tensors = [t for t in used if self._can_cut(t) and graphs.producer(t) not in graph.weights]
        self.values = dict(zip(tensors, PlainSession(graph).fetch(tensors, arrays), strict=True))
        """By tensor, TensorFlow's own value."""
        self.values |= {f"{name}:0": value for name, value in graph.weights.items()}

    def varies(self, tensor: str) -> bool:
        """Whether it depends on the inputs."""
        return graphs.producer(tensor) in self._varying

    def units(self) -> list[tuple[str, ...]]:
        """Return the smallest groups of nodes that can be cut out, in order."""
        groups = {name: [name] for name, node in self.graph.nodes.items() if self._is_work(node)}
        for name in list(groups):
            for source in self._ties(self.graph.nodes[name]):
                if source in groups and groups[source] is not groups[name]:
                    joined = groups[source]
                    joined += groups[name]
                    groups |= dict.fromkeys(groups[name], joined)
        last_first = {id(group): group for group in reversed(groups.values())}
        return [tuple(group) for group in reversed(last_first.values())]

    def piece(
        self, names: Collection[str], keeps_open_sizes: bool = False, feeds_weights: bool = False
    ) -> tuple[FrozenGraph, list[Any]]:
        """Return these nodes as a graph, with its inputs' values.

        Its outputs are the tensors that the other nodes read, and the model's own.
        """
        nodes: dict[str, Any] = {}
        inputs: list[Port] = []
        outputs: list[Port] = []
        arrays, weights = [], {}
        for name, original in self.graph.nodes.items():
            if name not in names:
                continue
            node, (data, controls) = copied(original), graphs.split_inputs(original)
            for index, tensor in enumerate(data):
                if graphs.producer(tensor) in names:
                    continue
                source = tensor.removesuffix(":0").replace(":", "/output_")
                data[index] = f"{source}:0"
                if source in nodes:
                    continue
                value, dtype = self.values[tensor], tf.as_dtype(self._types[tensor])
                if self.varies(tensor) or (feeds_weights and dtype.is_floating and value.ndim):
                    shape = self._open_shape(tensor) if keeps_open_sizes else value.shape
                    nodes[source] = placeholder(source, dtype.as_datatype_enum, shape)
                    inputs.append(Port(f"input_{len(inputs)}", data[index], dtype.name, shape))
                    arrays.append(value)
                elif value.nbytes > MAX_INLINE_BYTES:
                    nodes[source] = new_node(source, "Const", dtype=dtype.as_datatype_enum)
                    weights[source] = value
                else:
                    nodes[source] = constant(source, value)
            node.input[:] = [*data, *(each for each in controls if each[1:] in names)]
            node.attr.pop(OUTPUT_SHAPES, None)
            nodes[name] = node
            for tensor in self._outputs_of(original):
                is_read = any(reader not in names for reader in self.readers.get(tensor, ()))
                if (is_read or tensor in self._outputs) and tensor in self.values:
                    dtype = tf.as_dtype(self._types[tensor])
                    outputs.append(Port(f"output_{len(outputs)}", tensor, dtype.name))
        library = self.graph.library.needed_by(nodes.values())
        is_open = any(port.shape is None or None in port.shape for port in self.graph.inputs)
        if is_open and library.functions and not keeps_open_sizes:
            nodes, library = self._with_fixed_loops(nodes), _without_shapes(library)
        return FrozenGraph(nodes, library, inputs, outputs, weights), arrays

    def _with_fixed_loops(self, nodes: dict[str, Any]) -> dict[str, Any]:
        """Give loops and their lists the shapes that tracing with fixed sizes would."""
        shapes = {}

        def fix(node: Any, index: int, stacked: Any) -> None:
            name = f"{node.name}/fixed_shape"
            dtype = tf.as_dtype(self.graph.library.input_types(node)[index]).as_numpy_dtype
            shapes[name] = constant(name, np.array(stacked.shape[1:], dtype))
            node.input[index] = f"{name}:0"

        for name, node in nodes.items():
            if node.op in LOOPS:
                self._fix_loop_variables(node)
            elif node.op == "TensorListFromTensor" and node.input[0] in self.values:
                fix(node, 1, self.values[node.input[0]])
            elif node.op == "TensorListStack" and f"{name}:0" in self.values:
                source, _, index = node.input[0].partition(":")
                while nodes[source].op in (*LOOPS, "Identity"):
                    source, _, index = nodes[source].input[int(index)].partition(":")
                if nodes[source].op == "TensorListReserve":
                    fix(nodes[source], 0, self.values[f"{name}:0"])
                    fix(node, 1, self.values[f"{name}:0"])
        return {**shapes, **nodes}

    def _fix_loop_variables(self, loop: Any) -> None:
        for index, shape in enumerate(loop.attr["output_shapes"].list.shape):
            first, last = map(self.values.get, (loop.input[index], f"{loop.name}:{index}"))
            if first is not None and last is not None and first.shape == last.shape:
                shape.CopyFrom(tf.TensorShape(first.shape).as_proto())

    def _open_shape(self, tensor: str) -> tuple[int | None, ...]:
        shape = self.graph.imported.get_tensor_by_name(tensor).shape
        return (None,) * self.values[tensor].ndim if shape.rank is None else tuple(shape.as_list())

    def _outputs_of(self, node: Any) -> list[str]:
        return [f"{node.name}:{i}" for i in range(len(self.graph.library.output_types(node)))]

    def _is_work(self, node: Any) -> bool:
        """Whether the node belongs to a piece. Other nodes only give pieces their values."""
        if node.op not in ("Const", "Placeholder") or self._is_opaque(node):
            return True
        # A control input ties a constant to a loop or a branch of TensorFlow 1.
        return bool(node.input) and (node.op == "Placeholder" or node.name in self._inner)

    def _is_opaque(self, node: Any) -> bool:
        return any(self._types[tensor] in _OPAQUE for tensor in self._outputs_of(node))

    def _can_cut(self, tensor: str) -> bool:
        return self._types[tensor] not in _OPAQUE and graphs.producer(tensor) not in self._inner

    def _ties(self, node: Any) -> Iterator[str]:
        """Yield the nodes from which this one cannot be parted."""
        for reference in node.input:
            source = graphs.producer(reference)
            if source in self._inner or not (reference.startswith("^") or self._can_cut(reference)):
                yield source


def _without_shapes(library: Library) -> Library:
    """Return its functions without the shapes that were recorded when they were traced."""
    plain = Library()
    for name, function in library.functions.items():
        head, nodes = copied(function.head), list(map(copied, function.nodes))
        head.attr.pop("_input_shapes", None)
        head.ClearField("arg_attr")
        for node in nodes:
            node.attr.pop(OUTPUT_SHAPES, None)
        plain.functions[name] = Function(head, nodes, function.results)
    return plain


def _inside_old_control_flow(graph: FrozenGraph) -> set[str]:
    """Return the nodes in TensorFlow 1's loops and branches, whose values cannot be fetched."""
    depths: dict[str, tuple[int, int]] = {}
    for name, node in graph.nodes.items():
        loops, branches = _deepest(node, depths)
        loops += {"Enter": 1, "Exit": -1}.get(node.op, 0)
        if not loops:
            branches += {"Switch": 1, "Merge": -1}.get(node.op, 0)
        depths[name] = loops, branches
    return {name for name, depth in depths.items() if depth != (0, 0)}


def _deepest(node: Any, depths: Mapping[str, tuple[int, int]]) -> tuple[int, int]:
    return max((depths.get(graphs.producer(each), (0, 0)) for each in node.input), default=(0, 0))
