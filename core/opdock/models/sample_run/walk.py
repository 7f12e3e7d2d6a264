"""Follows a graph from its inputs, into its functions and once through each loop and branch."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from opdock.contracts.model_report import ModelError
from opdock.errors import OpdockError
from opdock.models.graph import graphs, records
from opdock.models.graph.edges import OUTPUT_SHAPES, narrowed_shape, output_edges, placeholder_shape
from opdock.models.graph.graphs import BRANCHES, CALLS, LOOPS, MAX_DEPTH, MAX_NODES, VARIABLES
from opdock.models.sample_run import running
from opdock.models.sample_run.scope import Outputs, Scope, known
from opdock.models.sample_run.values import NodeCall, Value, made_up_input, made_up_weights, tamed
from opdock.registry.registry import Registry

_Inputs = Sequence[Value | None]
"""None is a tensor of which too little is known."""

_PASS_THROUGH = frozenset(
    {"Identity", "IdentityN", "PlaceholderWithDefault", "ReadVariableOp", "StopGradient", "NoOp"}
    | {"Enter", "Exit", "LoopCond", "NextIteration"}
)
_COMPUTE_NOTHING = (
    VARIABLES | _PASS_THROUGH | {"Const", "Placeholder", "Switch", "RefSwitch", "Merge"}
)


class Walk:
    """One run of a MetaGraphDef. Variables and inputs get made-up values."""

    def __init__(self, meta: Any, registry: Registry, seed: int) -> None:
        self._meta, self._registry, self._seed = meta, registry, seed
        self._functions = graphs.functions_of(meta.graph_def)
        self._node_count = 0
        self._given_shapes: dict[str, Any] = {}
        self._has_open_sizes = False

    def main_graph(
        self, shapes: Mapping[str, Any], weights: Mapping[str, Value]
    ) -> Iterator[NodeCall]:
        """Yield the calls that the signatures need, or without signatures those of all nodes."""
        meta = self._meta
        for name, shape in shapes.items():
            self._given_shapes |= dict.fromkeys(records.tensors_named(meta, name, "inputs"), shape)
        by_name = {node.name: node for node in meta.graph_def.node}
        _connect_initial_values(by_name)
        outputs = list(map(graphs.producer, records.signature_outputs(meta)))
        if not outputs and meta.HasField("object_graph_def"):
            for scope in self._exported_functions():
                yield from self._calls_in(scope)
            return
        needed = graphs.upstream(outputs or by_name, by_name) - weights.keys()
        nodes = [node for name, node in by_name.items() if name in needed]
        yield from self._calls_in(Scope(nodes, weights))

    def _calls_in(self, scope: Scope) -> Iterator[NodeCall]:
        """Run the scope's nodes, and yield how each was called."""
        for node in scope.nodes:
            self._node_count += 1
            if self._node_count > MAX_NODES:
                raise ModelError(f"the model runs more than {MAX_NODES} nodes")
            name, inputs = scope.name_of(node), scope.inputs_of(node)
            outputs: Outputs = {}
            if node.op in CALLS | BRANCHES | LOOPS or node.op in self._functions:
                yield NodeCall(name, node.op, obstacle="it calls functions, whose nodes are judged")
                for function, arguments in self._callees(node, inputs):
                    inner = self._scope_of(function, arguments, scope.callers)
                    yield from self._calls_in(inner)
                    outputs = inner.results()
                if node.op in BRANCHES:  # Another branch may be taken, so none is a constant.
                    outputs = {index: Value(value.tensor) for index, value in outputs.items()}
            elif node.op in _COMPUTE_NOTHING:
                yield NodeCall(name, node.op, obstacle="it only holds a value or passes it on")
                outputs = self._held(node, inputs)
            else:
                call, outputs = self._computed(node, name, inputs)
                yield call
            self._finish(scope, node, outputs)

    # Functions.

    def _exported_functions(self) -> Iterator[Scope]:
        """A TensorFlow 2 model without signatures has only the functions of its root object."""
        objects = self._meta.object_graph_def.nodes
        for child in objects[0].children:
            for name in graphs.exported_by(objects[child.node_id]):
                function, arguments = self._functions[name], []
                shapes = function.attr["_input_shapes"].list.shape
                for index, arg in enumerate(function.signature.input_arg):
                    shape = tf.TensorShape(shapes[index] if index < len(shapes) else None)
                    arguments.append(self._input(arg.name, tf.as_dtype(arg.type), shape))
                yield self._scope_of(name, arguments, ())

    def _callees(self, node: Any, inputs: _Inputs) -> list[tuple[str, _Inputs]]:
        """Return each function of a node with its arguments. The last gives the node's outputs."""
        if node.op in BRANCHES:
            return [(branch.name, inputs[1:]) for branch in graphs.function_references(node)]
        if node.op not in LOOPS:
            return [(node.attr["f"].func.name if node.op in CALLS else node.op, inputs)]
        body = node.attr["body"].func.name
        unchanged = _unchanged_arguments(self._functions.get(body))
        state = [
            value if index in unchanged or value is None else Value(value.tensor)
            for index, value in enumerate(inputs)
        ]
        return [(node.attr["cond"].func.name, state), (body, state)]

    def _scope_of(self, name: str, arguments: _Inputs, callers: tuple[str, ...]) -> Scope:
        """Return the scope of a call. It is empty if the call is recursive, or is one of an op."""
        if name not in self._functions or name in callers:
            return Scope()
        if len(callers) >= MAX_DEPTH:
            raise ModelError(f"the model's functions are nested more than {MAX_DEPTH} deep")
        function = self._functions[name]
        pairs = zip(function.signature.input_arg, arguments, strict=False)
        given = {arg.name: value for arg, value in pairs if value}
        results = [function.ret[arg.name] for arg in function.signature.output_arg]
        return Scope(function.node_def, given, results, (*callers, name))

    # Other nodes.

    def _held(self, node: Any, inputs: _Inputs) -> Outputs:
        """Return the outputs of a node that computes nothing."""
        if node.op == "Const":
            try:
                return {0: Value(tf.constant(tf.make_ndarray(node.attr["value"].tensor)), True)}
            except (TypeError, ValueError):  # As for a variant.
                return {}
        if node.op in VARIABLES:
            shape = inputs[0].tensor.shape if inputs and inputs[0] else _shape(node)
            dtype = tf.as_dtype(node.attr["dtype"].type)
            return known([made_up_weights(self._rng(node.name), dtype, shape)])
        if node.op in ("Switch", "RefSwitch"):
            return known([inputs[0], inputs[0]])
        if node.op == "Merge":
            first = next(filter(None, inputs), None)
            return known([first and Value(first.tensor), Value(tf.constant(0))])
        return known(inputs)

    def _computed(self, node: Any, name: str, inputs: _Inputs) -> tuple[NodeCall, Outputs]:
        """Run a node, and mark each output as data, as a size or as a constant."""
        try:
            call, tensors = running.run(node, name, inputs, self._registry)
        except running.CannotRun as reason:
            return NodeCall(name, node.op, obstacle=str(reason)), {}
        values = known(inputs).values()
        if node.op in running.SHAPE_READERS:
            varies = self._has_open_sizes
        elif all(value.is_constant or value.is_size for value in values):
            varies = any(value.is_size for value in values)
        else:
            return call, known(Value(tamed(self._rng(node.name), tensor)) for tensor in tensors)
        # Arithmetic on open sizes runs in the converted model. Zeros of such a size are just data.
        if varies and all(tensor.dtype.is_integer or tensor.dtype.is_bool for tensor in tensors):
            return call, known(Value(tensor, is_size=True) for tensor in tensors)
        constants = known(Value(tensor, is_constant=True) for tensor in tensors)
        return replace(call, is_constant=True), constants

    # Outputs.

    def _finish(self, scope: Scope, node: Any, outputs: Outputs) -> None:
        """Give the scope a node's outputs. Those unknown or of a given shape are made up."""
        if node.op in self._functions:
            args = self._functions[node.op].signature.output_arg
            scope.finish(node, outputs, [f"{arg.name}:0" for arg in args])
            return
        try:
            edges = output_edges(node, self._registry)
        except OpdockError:  # An unknown op.
            edges = []
        values = []
        for index, edge in enumerate(edges):
            given = None if scope.callers else self._given_shapes.get(f"{node.name}:{index}")
            is_wanted = index in outputs and given is None
            values.append(
                outputs[index] if is_wanted else self._made_up(node, index, edge.dtype, given)
            )
        scope.finish(node, known(values), [edge.label for edge in edges])

    def _made_up(self, node: Any, index: int, dtype: str, given: Any) -> Value | None:
        shape = self._recorded_shape(node, index)
        if node.op == "ReadVariableOp":
            return made_up_weights(self._rng(node.name), tf.as_dtype(dtype), shape)
        shape = narrowed_shape(node.name, shape, given)
        return self._input(f"{node.name}:{index}", tf.as_dtype(dtype), shape)

    def _input(self, name: str, dtype: tf.DType, shape: tf.TensorShape) -> Value | None:
        self._has_open_sizes |= shape.rank is not None and not shape.is_fully_defined()
        return made_up_input(self._rng(name), dtype, shape)

    def _recorded_shape(self, node: Any, index: int) -> tf.TensorShape:
        if node.op == "Placeholder":
            graph_def = self._meta.graph_def  # Freezing often drops the version of a new graph.
            return (
                placeholder_shape(node, graph_def) if graph_def.versions.producer else _shape(node)
            )
        for attr in (OUTPUT_SHAPES, "output_shapes"):
            if attr in node.attr and index < len(node.attr[attr].list.shape):
                return tf.TensorShape(node.attr[attr].list.shape[index])
        return tf.TensorShape(None)

    def _rng(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, zlib.crc32(name.encode())])


def _shape(node: Any) -> tf.TensorShape:
    return tf.TensorShape(node.attr["shape"].shape if "shape" in node.attr else None)


def _connect_initial_values(by_name: Mapping[str, Any]) -> None:
    """Give each variable of unknown shape, such as cuDNN's, its initial value as an input."""
    for node in by_name.values():
        if node.op in ("Assign", "AssignVariableOp") and len(node.input) >= 2:
            variable = by_name[graphs.producer(node.input[0])]
            is_open = variable.op in VARIABLES and not _shape(variable).is_fully_defined()
            if is_open and not graphs.split_inputs(variable)[0]:
                variable.input.append(node.input[1])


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
