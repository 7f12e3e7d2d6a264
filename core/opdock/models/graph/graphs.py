"""The structure of a MetaGraphDef: its main graph, its functions, and which of them ever run."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opdock.contracts.model_report import Finding
from opdock.runtime._tf_private import op_def

MUST_COMPILE = "_XlaMustCompile"
CUSTOM_GRADIENT = "_gradient_op_type"


CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
LOOPS = frozenset({"While", "StatelessWhile"})
BRANCHES = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
VARIABLES = frozenset({"VarHandleOp", "Variable", "VariableV2"})

MAX_NODES = 500_000
"""The most nodes that a model may run. Those in a function count once for each call."""
MAX_DEPTH = 50
"""The deepest that its calls may be nested."""


@dataclass(eq=False)
class Body:
    """The nodes of the main graph, or of one function."""

    nodes: Any
    function: Any = None
    tags: str = ""
    is_called: bool = True
    is_compiled: bool = False
    is_tf2: bool = False
    """`tf.saved_model.load` runs it, and moves a node whose device is absent or has no kernel."""

    @functools.cached_property
    def by_name(self) -> dict[str, Any]:
        return {node.name: node for node in self.nodes}

    @property
    def function_name(self) -> str:
        return str(self.function.signature.name) if self.function else ""

    def finding(self, node: Any, kind: str, message: str) -> Finding:
        function = self.function_name
        return Finding(
            kind, message, node=node.name, op=node.op, function=function, graph=self.tags
        )


def bodies(meta: Any, tags: str = "") -> list[Body]:
    """Return the main graph, then every function."""
    graph_def = meta.graph_def
    functions, calls = functions_of(graph_def), _calls(graph_def)
    called = reached(entry_points(meta), calls)
    compiled = reached([name for name, f in functions.items() if must_compile(f)], calls)
    is_tf2 = meta.HasField("object_graph_def")
    return [
        Body(graph_def.node, tags=tags),
        *(
            Body(f.node_def, f, tags, name in called, name in compiled, is_tf2)
            for name, f in functions.items()
        ),
    ]


def entry_points(meta: Any) -> Iterator[str]:
    """Yield the functions that the main graph calls, or that `tf.saved_model.load` hands out."""
    yield from callees(meta.graph_def.node, meta.graph_def)
    for saved in meta.object_graph_def.nodes:
        yield from exported_by(saved)


def exported_by(saved_object: Any) -> list[str]:
    """Return the functions behind one object of a TensorFlow 2 model."""
    if saved_object.HasField("bare_concrete_function"):
        return [saved_object.bare_concrete_function.concrete_function_name]
    return list(saved_object.function.concrete_functions)


def callees(nodes: Iterable[Any], graph_def: Any) -> Iterator[str]:
    """Yield the names of all that the nodes may call, among them their own ops."""
    for node in nodes:
        yield from (reference.name for reference in function_references(node))
        yield node.op  # An old-style call has its function's name as its op.
        if CUSTOM_GRADIENT in node.attr:
            key = node.attr[CUSTOM_GRADIENT].s.decode(errors="replace")
            gradients = graph_def.library.registered_gradients
            yield from (each.gradient_func for each in gradients if each.registered_op_type == key)


def called_functions(graph_def: Any, roots: Iterable[str]) -> set[str]:
    """Return the functions among `roots`, and all that they call."""
    return reached(roots, _calls(graph_def))


def callers(graph_def: Any, roots: Iterable[str]) -> set[str]:
    """Return the functions among `roots`, and all that call them."""
    calls = _calls(graph_def)
    called_by: dict[str, set[str]] = {name: set() for name in calls}
    for caller, names in calls.items():
        for name in names & called_by.keys():
            called_by[name].add(caller)
    return reached(roots, called_by)


def functions_of(graph_def: Any) -> dict[str, Any]:
    return {function.signature.name: function for function in graph_def.library.function}


def every_node(graph_def: Any) -> Iterator[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def function_references(node: Any) -> Iterator[Any]:
    """Yield the NameAttrLists among a node's attributes: its callees, loop bodies, branches."""
    for _, value in sorted(node.attr.items()):
        for reference in [value.func] if value.func.name else value.list.func:
            yield reference
            yield from function_references(reference)  # It has attributes of its own.


def rename_callees(nodes: Iterable[Any], names: Mapping[str, str]) -> None:
    """Make the nodes call functions by their new names."""
    for node in nodes:
        node.op = names.get(node.op, node.op)
        for reference in function_references(node):
            reference.name = names.get(reference.name, reference.name)


def producer(reference: str) -> str:
    """Return the node or argument that an input names."""
    return reference.removeprefix("^").partition(":")[0]


def tensor_name(reference: str) -> str:
    """Return a data input of the main graph with its index, which the file may leave out."""
    return reference if ":" in reference else f"{reference}:0"


def reached(
    roots: Iterable[str],
    items: Mapping[str, Any],
    next_names: Callable[[Any], Iterable[str]] = iter,
) -> set[str]:
    """Return the roots among `items`, and all that `next_names` of their items lead to."""
    found, waiting = set(), list(roots)
    while waiting:
        name = waiting.pop()
        if name in items and name not in found:
            found.add(name)
            waiting += next_names(items[name])
    return found


def upstream(names: Iterable[str], by_name: Mapping[str, Any]) -> set[str]:
    """Return the named nodes, and all that they need."""
    return reached(names, by_name, lambda node: map(producer, node.input))


def in_order(nodes: Iterable[Any]) -> list[Any]:
    """Return the nodes with each after its inputs, but for the edges that close a v1 loop."""
    by_name = {node.name: node for node in nodes}
    ordered, seen = [], set()
    waiting = [(node, False) for node in reversed(by_name.values())]
    while waiting:
        node, has_its_inputs = waiting.pop()
        if has_its_inputs:
            ordered.append(node)
        elif node.name not in seen:
            seen.add(node.name)
            waiting.append((node, True))
            sources = (by_name[name] for name in map(producer, node.input) if name in by_name)
            waiting += ((each, False) for each in sources if not each.op.endswith("NextIteration"))
    return ordered


def copied(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def keep_only(messages: Any, is_kept: Callable[[Any], bool]) -> None:
    """Delete from a protobuf's list the messages that fail the test."""
    for index in reversed(range(len(messages))):
        if not is_kept(messages[index]):
            del messages[index]


def split_inputs(node: Any) -> tuple[list[str], list[str]]:
    """Return a node's data inputs, and its control inputs."""
    controls = [reference for reference in node.input if reference.startswith("^")]
    return [reference for reference in node.input if not reference.startswith("^")], controls


def fill_defaults(node: Any) -> int:
    """Give a node the attributes that were stripped from it, and count them."""
    definition = op_def(node.op)
    attrs = definition.attr if definition else ()
    missing = [a for a in attrs if a.name not in node.attr and a.HasField("default_value")]
    for attr in missing:
        node.attr[attr.name].CopyFrom(attr.default_value)
    return len(missing)


def damage(meta: Any) -> Iterator[str]:
    """Yield what the file names but does not hold. One cut between two fields still parses."""
    functions = functions_of(meta.graph_def)
    for body in [Body(meta.graph_def.node), *(Body(f.node_def, f) for f in functions.values())]:
        arguments = {arg.name for arg in body.function.signature.input_arg} if body.function else ()
        if len(body.by_name) < len(body.nodes):
            twice = next(node for node in body.nodes if body.by_name[node.name] is not node)
            yield str(body.finding(twice, "damage", "two nodes have this name"))
        for node in body.nodes:
            for name in map(producer, node.input):
                if name not in body.by_name and name not in arguments:
                    yield str(body.finding(node, "damage", f"its input {name} is missing"))
            for reference in function_references(node):
                if reference.name not in functions and not op_def(reference.name):
                    message = f"its function {reference.name} is missing"
                    yield str(body.finding(node, "damage", message))


def _calls(graph_def: Any) -> dict[str, set[str]]:
    functions = functions_of(graph_def)
    calls = {
        name: set(callees(function.node_def, graph_def)) & functions.keys()
        for name, function in functions.items()
    }
    for pair in graph_def.library.gradient:
        calls.get(pair.function_name, set()).add(pair.gradient_func)
    return calls


def must_compile(node_or_function: Any) -> bool:
    attrs = node_or_function.attr
    return MUST_COMPILE in attrs and attrs[MUST_COMPILE].b
