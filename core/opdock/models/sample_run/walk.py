"""Follows a graph from its inputs, into its functions and once through each loop and branch."""

import collections
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from opdock.contracts.model_report import ModelError
from opdock.errors import OpdockError
from opdock.models import graphs
from opdock.models.edges import OUTPUT_SHAPES, Edge, output_edges
from opdock.models.sample_run import running
from opdock.models.sample_run.values import NodeCall, Value, made_up_input, made_up_weights, tamed
from opdock.registry.registry import Registry

MAX_NODES = 500_000
"""Nodes in a function count once for each call."""
MAX_DEPTH = 50

_Values = Sequence[Value | None]
"""None is a tensor of which too little is known."""
_Step = Generator[NodeCall, None, _Values]
"""Yields the calls of the nodes that it passes, and returns their results."""

_VARIABLES = frozenset({"Variable", "VariableV2", "VarHandleOp"})
_PASS_THROUGH = frozenset(
    {"Identity", "IdentityN", "PlaceholderWithDefault", "ReadVariableOp", "StopGradient", "NoOp"}
    | {"Enter", "Exit", "LoopCond", "NextIteration"}
)
_CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
_BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
_LOOPS = frozenset({"While", "StatelessWhile"})


class Walk:
    """One run of a MetaGraphDef. Variables and inputs get made-up values."""

    def __init__(self, meta: Any, registry: Registry, seed: int) -> None:
        self._meta, self._registry, self._seed = meta, registry, seed
        self._functions = graphs.functions_of(meta.graph_def)
        self._callers: list[str] = []
        self._node_count = 0
        self._given_shapes: dict[str, Any] = {}
        self._initial_values: dict[str, str] = {}
        self._has_open_sizes = False

    def main_graph(
        self, shapes: Mapping[str, Any], weights: Mapping[str, Value]
    ) -> Iterator[NodeCall]:
        """Yield the calls that the signatures need, or without signatures those of all nodes."""
        meta = self._meta
        for name, shape in shapes.items():
            self._given_shapes |= dict.fromkeys(graphs.tensors_named(meta, name, "inputs"), shape)
        nodes = list(meta.graph_def.node)
        self._put_initializers_first(nodes)
        outputs = [
            graphs.producer(tensor)
            for name, signature in meta.signature_def.items()
            if not name.startswith("__saved_model")
            for info in signature.outputs.values()
            for tensor in graphs.tensors_of(info)
        ]
        if not outputs and meta.HasField("object_graph_def"):
            yield from self._exported_functions()
            return
        if outputs:
            needed = graphs.upstream(outputs, {node.name: node for node in nodes})
            nodes = [node for node in nodes if node.name in needed]
        bound = {name: {"": value, "0": value} for name, value in weights.items()}
        yield from self._body([node for node in nodes if node.name not in bound], bound, [], nodes)

    def _exported_functions(self) -> Iterator[NodeCall]:
        """A TensorFlow 2 model without signatures has only the functions of its root object."""
        objects = self._meta.object_graph_def.nodes
        for child in objects[0].children:
            for name in graphs.exported_by(objects[child.node_id]):
                function, arguments = self._functions[name], []
                shapes = function.attr["_input_shapes"].list.shape
                for index, arg in enumerate(function.signature.input_arg):
                    shape = tf.TensorShape(shapes[index] if index < len(shapes) else None)
                    arguments.append(self._input(arg.name, tf.as_dtype(arg.type), shape))
                yield from self._function(name, arguments)

    def _put_initializers_first(self, nodes: Sequence[Any]) -> None:
        """A variable of unknown shape, as cuDNN's weights are, gets it from its initial value."""
        by_name = {node.name: node for node in nodes}
        for node in nodes:
            if node.op in ("Assign", "AssignVariableOp") and len(node.input) >= 2:
                variable = by_name[graphs.producer(node.input[0])]
                is_open = variable.op in _VARIABLES and not _shape(variable).is_fully_defined()
                if is_open and variable.name not in self._initial_values:
                    self._initial_values[variable.name] = node.input[1]
                    variable.input.append(f"^{graphs.producer(node.input[1])}")

    # Bodies.

    def _function(self, name: str, arguments: _Values) -> _Step:
        function = self._functions.get(name)
        if function is None or name in self._callers:
            return []
        if len(self._callers) >= MAX_DEPTH:
            raise ModelError(f"the model's functions are nested more than {MAX_DEPTH} deep")
        signature = function.signature
        bound = {arg.name: {"": v} for arg, v in zip(signature.input_arg, arguments, strict=False)}
        results = [function.ret[arg.name] for arg in signature.output_arg]
        placeholders = [tf.compat.v1.NodeDef(name=arg.name) for arg in signature.input_arg]
        self._callers.append(name)
        nodes = list(function.node_def)
        values = yield from self._body(nodes, bound, results, [*placeholders, *nodes])
        self._callers.pop()
        return values

    def _body(
        self, nodes: Sequence[Any], bound: Mapping[str, Any], results: list[str], every: list[Any]
    ) -> _Step:
        """Walk `nodes`. `every` also has the nodes whose outputs are `bound` already."""
        outputs, walked = dict(bound), {node.name for node in nodes}
        references = [*results, *(reference for node in nodes for reference in node.input)]
        uses = collections.Counter(map(graphs.producer, references))

        def value_of(reference: str) -> Value | None:
            name, _, label = reference.partition(":")
            value: Value | None = outputs.get(name, {}).get(label)
            return value

        for node in graphs.in_order(every):
            if node.name not in walked:
                continue
            references = graphs.split_inputs(node)[0]
            if node.op in _VARIABLES and node.name in self._initial_values:
                references = [self._initial_values[node.name]]
            values = yield from self._node(node, list(map(value_of, references)))
            outputs[node.name] = self._labelled(node, values)
            for name in map(graphs.producer, node.input):  # Free what no later node needs.
                uses[name] -= 1
                if not uses[name]:
                    outputs.pop(name, None)
        return list(map(value_of, results))

    # Nodes.

    def _node(self, node: Any, inputs: _Values) -> _Step:
        self._node_count += 1
        if self._node_count > MAX_NODES:
            raise ModelError(f"the model runs more than {MAX_NODES} nodes")
        name = "@".join([node.name, *self._callers[-1:]])
        if node.op in {*_CALLS, *_BRANCHES, *_LOOPS} or node.op in self._functions:
            yield NodeCall(name, node.op, obstacle="it calls functions, whose nodes are judged")
            return (yield from self._control_flow(node, inputs))
        if (held := self._held_values(node, inputs)) is not None:
            yield NodeCall(name, node.op, obstacle="it only holds a value or passes it on")
            return held
        try:
            call, tensors = running.run(node, name, inputs, self._registry)
        except running.CannotRun as reason:
            yield NodeCall(name, node.op, obstacle=str(reason))
            return []
        known = [value for value in inputs if value]
        if node.op in running.SHAPE_READERS:
            varies = self._has_open_sizes
        elif all(value.is_constant or value.is_size for value in known):
            varies = any(value.is_size for value in known)
        else:
            yield call
            return [Value(tamed(self._rng(node.name), tensor)) for tensor in tensors]
        # Arithmetic on open sizes runs in the converted model. Zeros of such a size are just data.
        if varies and all(tensor.dtype.is_integer or tensor.dtype.is_bool for tensor in tensors):
            yield call
            return [Value(tensor, is_size=True) for tensor in tensors]
        yield replace(call, is_constant=True)
        return [Value(tensor, is_constant=True) for tensor in tensors]

    def _held_values(self, node: Any, inputs: _Values) -> _Values | None:
        """Return the outputs of a node that computes nothing, and None for any other."""
        if node.op == "Const":
            try:
                return [Value(tf.constant(tf.make_ndarray(node.attr["value"].tensor)), True)]
            except (TypeError, ValueError):  # As for a variant.
                return []
        if node.op == "Placeholder":
            return []
        if node.op in _VARIABLES:
            shape = inputs[0].tensor.shape if inputs and inputs[0] else _shape(node)
            dtype = tf.as_dtype(node.attr["dtype"].type)
            return [made_up_weights(self._rng(node.name), dtype, shape)]
        if node.op in ("Switch", "RefSwitch"):
            return [inputs[0], inputs[0]]
        if node.op == "Merge":
            first = next((value for value in inputs if value), None)
            return [first and Value(first.tensor), Value(tf.constant(0))]
        return inputs if node.op in _PASS_THROUGH else None

    def _control_flow(self, node: Any, inputs: _Values) -> _Step:
        if node.op in _LOOPS:
            body = node.attr["body"].func.name
            unchanged = _unchanged_arguments(self._functions.get(body))
            state = [
                value if index in unchanged or value is None else Value(value.tensor)
                for index, value in enumerate(inputs)
            ]
            yield from self._function(node.attr["cond"].func.name, state)
            return (yield from self._function(body, state))
        if node.op in _BRANCHES:
            results: _Values = []
            for branch in graphs.function_references(node):
                results = yield from self._function(branch.name, inputs[1:])
            return [value and Value(value.tensor) for value in results]
        callee = node.attr["f"].func.name if node.op in _CALLS else node.op
        return (yield from self._function(callee, inputs))

    # Outputs.

    def _labelled(self, node: Any, values: _Values) -> dict[str, Value | None]:
        """Return the outputs by each way that an input may name them. Unknown ones are made up."""
        if node.op in self._functions:
            args = self._functions[node.op].signature.output_arg
            labels, known = [f"{arg.name}:0" for arg in args], [*values, *[None] * len(args)]
        else:
            try:
                found = output_edges(node, self._registry)
            except OpdockError:  # An unknown op.
                found = []
            labels = [edge.label for edge in found]
            known = [
                self._output(node, index, edge, values[index] if index < len(values) else None)
                for index, edge in enumerate(found)
            ]
        by_label = dict(zip(labels, known, strict=False))
        by_index = {str(index): value for index, value in enumerate(known)}
        return {"": by_index.get("0"), **by_index, **by_label}

    def _output(self, node: Any, index: int, edge: Edge, value: Value | None) -> Value | None:
        given = None if self._callers else self._given_shapes.get(f"{node.name}:{index}")
        if value is not None and given is None:
            return value
        dtype, shape = tf.as_dtype(edge.dtype), self._recorded_shape(node, index)
        if node.op == "ReadVariableOp":
            return made_up_weights(self._rng(node.name), dtype, shape)
        if given is not None:
            if not shape.is_compatible_with(given):
                raise ModelError(
                    f"the input {node.name} has the shape {shape}, so it cannot be {given}"
                )
            shape = shape.merge_with(given)
        return self._input(f"{node.name}:{index}", dtype, shape)

    def _input(self, name: str, dtype: tf.DType, shape: tf.TensorShape) -> Value | None:
        self._has_open_sizes |= shape.rank is not None and not shape.is_fully_defined()
        return made_up_input(self._rng(name), dtype, shape)

    def _recorded_shape(self, node: Any, index: int) -> tf.TensorShape:
        if node.op == "Placeholder":
            # In old graphs, the shape of a scalar meant any shape.
            is_old = 0 < self._meta.graph_def.versions.producer <= 21
            return tf.TensorShape(None) if is_old and _shape(node).rank == 0 else _shape(node)
        for attr in (OUTPUT_SHAPES, "output_shapes"):
            if attr in node.attr and index < len(node.attr[attr].list.shape):
                return tf.TensorShape(node.attr[attr].list.shape[index])
        return tf.TensorShape(None)

    def _rng(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, zlib.crc32(name.encode())])


def _shape(node: Any) -> tf.TensorShape:
    return tf.TensorShape(node.attr["shape"].shape if "shape" in node.attr else None)


def _unchanged_arguments(body: Any) -> set[int]:
    """Return the positions of the arguments that a loop's body hands on as they came."""
    if body is None:
        return set()
    sources = {node.name: node.input[0] for node in body.node_def if node.op == "Identity"}
    pairs = zip(body.signature.input_arg, body.signature.output_arg, strict=False)
    return {
        index
        for index, (argument, result) in enumerate(pairs)
        if argument.name
        in (body.ret[result.name], sources.get(graphs.producer(body.ret[result.name])))
    }
