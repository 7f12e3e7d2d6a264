"""Turns variables and tables into constants, and those that a model assigns into state."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from opdock.contracts.converters import Port
from opdock.contracts.model_report import ModelError
from opdock.models.graph import graphs
from opdock.models.graph.edges import OUTPUT_SHAPES
from opdock.models.graph.graphs import BRANCHES, CALLS, LOOPS, VARIABLES, copied
from opdock.models.whole.frozen import FrozenGraph
from opdock.models.whole.inlining import joint, without_joints
from opdock.models.whole.nodes import Function, Library, constant, new_node, placeholder
from opdock.runtime._tf_private import op_def

TABLES = frozenset({"HashTableV2", "MutableHashTableV2", "MutableDenseHashTableV2"})
MAX_INLINE_BYTES = 1024
"""A larger constant is kept beside the graph."""

_PASS_ON = frozenset({"Identity", "Enter", "Switch"})
_READS = {
    "ReadVariableOp": "Identity",
    "ResourceGather": "GatherV2",
    "ResourceGatherNd": "GatherNd",
    "VariableShape": "Shape",
    "DisableCopyOnRead": "Identity",
}
_UPDATES = {"AssignVariableOp": "", "AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}


def freeze(
    nodes: Sequence[Any],
    library: Library,
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    values: Mapping[str, Sequence[Any]],
) -> FrozenGraph:
    """`values` has the value of each variable, and the keys and values of each table."""
    uses: dict[str, set[str]] = {node.name: set() for node in nodes if node.op in VARIABLES}
    for variable, op in _uses(nodes, {f"{name}:0": name for name in uses}, library):
        uses[variable].add(op)
    if written := next(filter(_writes_what_cannot_be_followed, nodes), None):
        raise ModelError(
            f"the node {written.name} ({written.op}) changes a table or a variable of "
            "TensorFlow 1, and only resource variables can be followed from call to call"
        )
    freezer, body, state = _Freezer(library), [], []
    weights, read_by_value, in_place = {}, {}, []
    for node in nodes:
        name = node.name
        if node.op in TABLES and name in values:
            body += _filled_table(node, *values[name])
        elif node.op not in VARIABLES:
            body.append(node)
        else:
            (value,), dtype = values[name], node.attr["dtype"].type
            changes = uses[name] - _READS.keys() if node.op == "VarHandleOp" else set()
            if not changes:
                weights[name] = value
                body.append(new_node(name, "Const", dtype=dtype))
            elif changes <= _UPDATES.keys():
                body.append(placeholder(name, dtype, value.shape))
            else:
                body += _local_variable(node, value)
                in_place.append(name)
            if node.op == "VarHandleOp" and name not in in_place:
                read_by_value[f"{name}:0"] = _Held(name, dtype, value.shape)
            if changes:
                state.append((name, dtype, value))
    body, latest = freezer.by_value(body, read_by_value)

    inputs, outputs = list(inputs), list(outputs)
    for name, dtype, value in state:
        first, last = f"{name}:0", latest.get(name, f"{name}:0")
        if name in in_place:
            first, last = f"{name}/first:0", f"{name}/last:0"
            ends = [f"^{graphs.producer(port.tensor)}" for port in outputs]
            body.append(
                new_node(f"{name}/last", "ReadVariableOp", [f"{name}:0", *ends], dtype=dtype)
            )
        inputs.append(Port(name, first, tf.as_dtype(dtype).name, value.shape))
        outputs.append(inputs[-1]._replace(tensor=last))
    return _tidied(body, library, inputs, outputs, weights, [value for *_, value in state])


def _writes_what_cannot_be_followed(node: Any) -> bool:
    if node.op in ("LookupTableInsertV2", "LookupTableRemoveV2"):
        return True
    definition = op_def(node.op)
    if not definition or node.op.startswith("Ref"):  # Those only pass a reference on.
        return False
    # An op that changes a variable of TensorFlow 1 takes a reference to it, and returns that.
    sides = (definition.input_arg, definition.output_arg)
    return all(any(arg.is_ref for arg in side) for side in sides)


def _tidied(
    nodes: Sequence[Any],
    library: Library,
    inputs: Sequence[Port],
    outputs: Sequence[Port],
    weights: dict[str, Any],
    state: Sequence[Any],
) -> FrozenGraph:
    kept, names = without_joints(nodes)
    outputs = [port._replace(tensor=names.get(port.tensor, port.tensor)) for port in outputs]
    by_name = {node.name: node for node in kept}
    needed = graphs.upstream((graphs.producer(p.tensor) for p in (*inputs, *outputs)), by_name)
    by_name = {name: node for name, node in by_name.items() if name in needed}
    for name, node in by_name.items():
        if node.op in ("RefEnter", "RefSwitch", "RefIdentity"):
            node.op = node.op.removeprefix("Ref")
        elif name in weights and weights[name].nbytes <= MAX_INLINE_BYTES:
            by_name[name] = constant(name, weights.pop(name))
        elif is_large_constant(node):
            weights[name] = tf.make_ndarray(node.attr["value"].tensor)
            by_name[name] = new_node(name, "Const", dtype=node.attr["dtype"].type)
    weights = {name: value for name, value in weights.items() if name in by_name}
    return FrozenGraph(
        by_name, library.needed_by(by_name.values()), inputs, outputs, weights, state
    )


def is_large_constant(node: Any) -> bool:
    is_plain = node.op == "Const" and not node.input
    is_array = is_plain and node.attr["dtype"].type != tf.variant.as_datatype_enum
    return bool(is_array and node.ByteSize() > MAX_INLINE_BYTES)


def _filled_table(table: Any, keys: Any, values: Any) -> list[Any]:
    """The table is filled in each run, so that the graph needs no step that sets it up."""
    name, empty = table.name, copied(table)
    empty.name = f"{name}/empty"
    # A process has one table of each name, and filling an immutable one again changes nothing.
    content = hash(repr((keys.dtype, keys.tolist(), values.dtype, values.tolist())))
    empty.attr["shared_name"].s = f"opdock_{name}_{content}".encode()
    types = {"Tin": table.attr["key_dtype"].type, "Tout": table.attr["value_dtype"].type}
    parts = [f"{name}/{part}:0" for part in ("empty", "keys", "values")]
    return [
        empty,
        constant(f"{name}/keys", keys),
        constant(f"{name}/values", values),
        new_node(f"{name}/fill", "LookupTableImportV2", parts, **types),
        joint(name, [parts[0], f"^{name}/fill"], tf.resource.as_datatype_enum),
    ]


def _local_variable(variable: Any, value: Any) -> list[Any]:
    """For one that a loop or a scatter changes: it stays a variable, which each run first sets."""
    name, dtype, handle = variable.name, variable.attr["dtype"].type, copied(variable)
    handle.name = f"{name}/handle"
    parts = [f"{name}/handle:0", f"{name}/first:0"]
    return [
        handle,
        placeholder(f"{name}/first", dtype, value.shape),
        new_node(f"{name}/set", "AssignVariableOp", parts, dtype=dtype),
        joint(name, [parts[0], f"^{name}/set"], tf.resource.as_datatype_enum),
    ]


def _uses(
    nodes: Sequence[Any], handles: dict[str, str], library: Library, is_inner: bool = False
) -> Iterator[tuple[str, str]]:
    """Yield each variable with each op that uses it. An update in a function is another use."""
    for node in nodes:
        held = {i: handles[tensor] for i, tensor in enumerate(node.input) if tensor in handles}
        if not held:
            continue
        if node.op in _PASS_ON:
            handles |= {f"{node.name}:{index}": held[0] for index in (0, 1) if 0 in held}
        elif node.op in LOOPS | BRANCHES | CALLS:
            for name in library.callees(node):
                args = library[name].head.signature.input_arg
                inner = {f"{args[_argument_index(node, i)].name}:0": v for i, v in held.items()}
                yield from _uses(library[name].nodes, inner, library, is_inner=True)
            if node.op in LOOPS:
                handles |= {f"{node.name}:{index}": name for index, name in held.items()}
        else:
            op = f"inner {node.op}" if is_inner and node.op in _UPDATES else node.op
            yield from ((name, op) for name in held.values())


def _argument_index(call: Any, input_index: int) -> int:
    """A branch's first input chooses the function, which gets only the others."""
    return input_index - 1 if call.op in BRANCHES else input_index


class _Held:
    """A variable whose value flows where its handle did."""

    def __init__(self, name: str, dtype: int, shape: Sequence[int]) -> None:
        self.name, self.dtype, self.shape = name, dtype, tf.TensorShape(shape).as_proto()


class _Freezer:
    def __init__(self, library: Library) -> None:
        self._library = library

    def by_value(
        self, nodes: Sequence[Any], held: dict[str, _Held]
    ) -> tuple[list[Any], dict[str, str]]:
        """Return the nodes, and the last value of each variable that they assign."""
        body: list[Any] = []
        latest: dict[str, str] = {}
        for original in nodes:
            own = {i: held[tensor] for i, tensor in enumerate(original.input) if tensor in held}
            if not own:
                body.append(original)
                continue
            node = copied(original)
            node.attr.pop(OUTPUT_SHAPES, None)
            for index, variable in own.items():
                node.input[index] = latest.get(variable.name, node.input[index])
            if node.op in _PASS_ON:
                node.attr["T"].type = own[0].dtype
                held |= {f"{node.name}:{index}": own[0] for index in (0, 1)}
                body.append(node)
            elif node.op in _READS:
                body += _read(node, own[0].dtype)
            elif node.op in _UPDATES:
                body.append(_update(node, own[0].dtype))
                latest[own[0].name] = f"{node.name}:0"
            else:
                body.append(self._call(node, own))
                if node.op in LOOPS:
                    held |= {f"{node.name}:{index}": each for index, each in own.items()}
        return body, latest

    def _call(self, node: Any, own: Mapping[int, _Held]) -> Any:
        arguments = {_argument_index(node, index): each for index, each in own.items()}
        for index, variable in arguments.items():
            node.attr["T" if node.op in LOOPS else "Tin"].list.type[index] = variable.dtype
            if node.op in LOOPS and node.attr["output_shapes"].list.shape:
                node.attr["output_shapes"].list.shape[index].CopyFrom(variable.shape)
        for reference in graphs.function_references(node):
            reference.name = self._function(reference.name, arguments)
        return node

    def _function(self, name: str, arguments: Mapping[int, _Held]) -> str:
        """Add a copy of the function that takes these arguments by value. Return its name."""
        function = self._library[name]
        head, held = copied(function.head), {}
        head.signature.name = f"{name}_frozen_{len(self._library.functions)}"
        for index, variable in arguments.items():
            arg = head.signature.input_arg[index]
            arg.CopyFrom(type(arg)(name=arg.name, type=variable.dtype))
            head.arg_attr.pop(index, None)
            if "_input_shapes" in head.attr:
                head.attr["_input_shapes"].list.shape[index].CopyFrom(variable.shape)
            held[f"{arg.name}:0"] = variable
        self._library.functions[head.signature.name] = function  # This reserves the name.
        nodes, _ = self.by_value(function.nodes, held)
        for arg, result in zip(head.signature.output_arg, function.results, strict=True):
            if result in held:
                arg.CopyFrom(type(arg)(name=arg.name, type=held[result].dtype))
        self._library.functions[head.signature.name] = Function(head, nodes, function.results)
        return str(head.signature.name)


def _read(node: Any, dtype: int) -> list[Any]:
    op, (data, controls) = _READS[node.op], graphs.split_inputs(node)
    if op == "Identity":
        return [joint(node.name, node.input, dtype)]
    if op == "Shape":
        return [new_node(node.name, op, node.input, T=dtype, out_type=node.attr["out_type"].type)]
    types = {"Tparams": dtype, "Tindices": node.attr["Tindices"].type}
    if op == "GatherNd":
        return [new_node(node.name, op, node.input, **types)]
    axis = constant(f"{node.name}/axis_of_gather", np.int32(node.attr["batch_dims"].i))
    axis.input.append(f"^{graphs.producer(data[1])}")  # In a loop of TensorFlow 1, it must be too.
    inputs = [*data, f"{axis.name}:0", *controls]
    gather = new_node(node.name, op, inputs, Taxis=tf.int32.as_datatype_enum, **types)
    gather.attr["batch_dims"].i = node.attr["batch_dims"].i
    return [axis, gather]


def _update(node: Any, dtype: int) -> Any:
    """Return a node that gives the new value. The order of the nodes says who reads it."""
    if op := _UPDATES[node.op]:
        return new_node(node.name, op, node.input, T=dtype)
    return new_node(node.name, "Identity", node.input[1:], T=dtype)
