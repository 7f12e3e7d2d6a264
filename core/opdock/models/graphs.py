"""The shape of a MetaGraphDef: its main graph, its functions, and which of them ever run."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from opdock.contracts.model_report import Finding
from opdock.runtime._tf_private import op_def

MUST_COMPILE = "_XlaMustCompile"
CUSTOM_GRADIENT = "_gradient_op_type"


@dataclass(eq=False)
class Body:
    """The nodes of the main graph, or of one function."""

    nodes: Any
    function: Any = None
    tags: str = ""
    is_called: bool = True
    is_compiled: bool = False

    @functools.cached_property
    def by_name(self) -> dict[str, Any]:
        return {node.name: node for node in self.nodes}

    def finding(self, node: Any, kind: str, message: str) -> Finding:
        function = self.function.signature.name if self.function else ""
        return Finding(
            kind, message, node=node.name, op=node.op, function=function, graph=self.tags
        )


def bodies(meta: Any, tags: str = "") -> list[Body]:
    """The main graph, then every function."""
    library = meta.graph_def.library
    functions = functions_of(meta.graph_def)
    gradients = {g.registered_op_type: g.gradient_func for g in library.registered_gradients}

    def callees(nodes: Iterable[Any]) -> Iterator[str]:
        for node in nodes:
            yield from (reference.name for reference in function_references(node))
            yield node.op  # An old-style call has its function's name as its op.
            if CUSTOM_GRADIENT in node.attr:
                yield gradients.get(node.attr[CUSTOM_GRADIENT].s.decode(errors="replace"), "")

    calls = {name: set(callees(f.node_def)) & functions.keys() for name, f in functions.items()}
    for pair in library.gradient:
        calls.get(pair.function_name, set()).add(pair.gradient_func)
    called = _reached([*callees(meta.graph_def.node), *_exported(meta)], calls)
    compiled = _reached([name for name, f in functions.items() if _must_compile(f)], calls)
    return [
        Body(meta.graph_def.node, tags=tags),
        *(Body(f.node_def, f, tags, n in called, n in compiled) for n, f in functions.items()),
    ]


def functions_of(graph_def: Any) -> dict[str, Any]:
    return {function.signature.name: function for function in graph_def.library.function}


def every_node(graph_def: Any) -> Iterator[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def function_references(node: Any) -> Iterator[Any]:
    """The NameAttrLists among a node's attributes: what it calls, loops over or branches to."""
    for _, value in sorted(node.attr.items()):
        kind = value.WhichOneof("value")
        if kind == "func" and value.func.name:
            yield value.func
        elif kind == "list":
            yield from value.list.func


def producer(reference: str) -> str:
    """The node or argument that an input names."""
    return reference.removeprefix("^").partition(":")[0]


def split_inputs(node: Any) -> tuple[list[str], list[str]]:
    """Its data inputs, and its control inputs."""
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
    """A file that is cut between two fields still parses, but names what it no longer holds."""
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


def _exported(meta: Any) -> Iterator[str]:
    """The functions that `tf.saved_model.load` hands to its caller."""
    for saved in meta.object_graph_def.nodes:
        yield from saved.function.concrete_functions
        yield saved.bare_concrete_function.concrete_function_name


def _must_compile(function: Any) -> bool:
    return MUST_COMPILE in function.attr and function.attr[MUST_COMPILE].b


def _reached(roots: Iterable[str], calls: Mapping[str, set[str]]) -> set[str]:
    reached, waiting = set(), list(roots)
    while waiting:
        name = waiting.pop()
        if name in calls and name not in reached:
            reached.add(name)
            waiting += calls[name]
    return reached
