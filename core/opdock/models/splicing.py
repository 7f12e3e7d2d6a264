"""Puts a traced kernel in a node's place. The node keeps its name and the order of its outputs.

In a function the node becomes a call, and TensorFlow differentiates a loaded call. In the main
graph it does not, so there the kernel's nodes are written out.
"""

import hashlib
from collections.abc import Iterable, MutableMapping, MutableSequence
from typing import Any

import tensorflow as tf

from opdock.models import graphs
from opdock.models.edges import OUTPUT_SHAPES
from opdock.models.graphs import Body
from opdock.models.tracing import Lowering

_KEPT_ATTRS = ("_class",)


class Splicer:
    """Rewrites the nodes of one GraphDef."""

    def __init__(self, graph_def: Any) -> None:
        self._graph_def = graph_def
        self._functions = set(graphs.functions_of(graph_def))

    def replace(self, body: Body, replacements: list[tuple[Any, Lowering]]) -> None:
        if body.function is None:
            scopes = {name.partition("/ported")[0] for name in body.by_name if "/ported" in name}
            for node, lowering in replacements:
                self._write_out(body, node, lowering, is_crowded=node.name in scopes)
            return
        renamed = {}
        for node, lowering in replacements:
            self._call(node, lowering)
            body.function.signature.is_stateful |= lowering.function.signature.is_stateful
            for index, edge in enumerate(lowering.outputs):
                renamed[f"{node.name}:{edge.label}"] = f"{node.name}:output:{index}"
        for node in body.nodes:
            _rename(node.input, range(len(node.input)), renamed)
        _rename(body.function.ret, list(body.function.ret), renamed)

    def _call(self, node: Any, lowering: Lowering) -> None:
        signature = lowering.function.signature
        if lowering.name not in self._functions:
            names = self._add_library(lowering, lowering.name)
            self._add_function(lowering.function, lowering.name, names)
        op = "StatefulPartitionedCall" if signature.is_stateful else "PartitionedCall"
        _become(node, op, lowering)
        node.attr["f"].func.name = lowering.name
        _set_types(node.attr["Tin"], (arg.type for arg in signature.input_arg))
        _set_types(node.attr["Tout"], (arg.type for arg in signature.output_arg))
        graphs.fill_defaults(node)

    def _write_out(self, body: Body, node: Any, lowering: Lowering, is_crowded: bool) -> None:
        # A gradient rewrites the function of a loop by name, so no two loops may share one.
        digest = hashlib.sha256(f"{node.name} {lowering.name}".encode()).hexdigest()[:12]
        names = self._add_library(lowering, f"{lowering.name}_{digest}")
        scope = f"{node.name}/ported{f'_{digest}' if is_crowded else ''}"

        def scoped(reference: str) -> str:
            return f"^{scope}/{reference[1:]}" if reference[0] == "^" else f"{scope}/{reference}"

        sources = dict(zip(lowering.arguments, graphs.split_inputs(node)[0], strict=True))
        gate = self._add_gate(node, f"{scope}_gate", lowering)
        for template in lowering.graph_def.node:
            new = body.nodes.add()
            new.CopyFrom(template)
            new.name, new.input[:] = scoped(template.name), map(scoped, template.input)
            _rename_functions([new], names)
            if template.name in sources:
                _become_identity(new, sources[template.name], template.attr["dtype"].type)
            if not graphs.split_inputs(template)[0]:
                new.input.append(f"^{gate}")

        _become(node, "IdentityN" if lowering.results else "NoOp", lowering)
        waits = [scoped(f"^{effect}") for effect in lowering.effects] or [f"^{gate}"]
        node.input[:] = [*map(scoped, lowering.results), *waits]
        if lowering.results:
            _set_types(node.attr["T"], (a.type for a in lowering.function.signature.output_arg))

    def _add_gate(self, node: Any, name: str, lowering: Lowering) -> str:
        """A node that runs exactly when the old one would have. The kernel's nodes wait for it.

        That keeps them in their v1 loop's frame, and dead in a v1 branch that is not taken.
        """
        data, controls = graphs.split_inputs(node)
        for index, argument in enumerate(lowering.function.signature.input_arg):
            # A control edge from a Switch would not say which of its outputs is meant.
            tap = self._graph_def.node.add(name=f"{name}/{index}")
            _become_identity(tap, data[index], argument.type)
            controls.append(f"^{tap.name}")
        self._graph_def.node.add(name=name, op="NoOp", input=controls)
        return name

    def _add_library(self, lowering: Lowering, prefix: str) -> dict[str, str]:
        """Add the functions that the kernel calls, under names that no model's own can have."""
        functions = graphs.functions_of(lowering.graph_def)
        # Numbered as they are met, since a traced library comes in no fixed order.
        names: dict[str, str] = {}
        callers = list(lowering.graph_def.node)
        for node in callers:
            for name in (node.op, *(each.name for each in graphs.function_references(node))):
                if name in functions and name not in names:
                    names[name] = f"{prefix}_part{len(names)}"
                    callers += functions[name].node_def
        for old, new in names.items():
            self._add_function(functions[old], new, names)
        return names

    def _add_function(self, template: Any, name: str, names: dict[str, str]) -> None:
        if name not in self._functions:
            self._functions.add(name)
            function = self._graph_def.library.function.add()
            function.CopyFrom(template)
            function.signature.name = name
            _rename_functions(function.node_def, names)


def _become(node: Any, op: str, lowering: Lowering) -> None:
    """Change the op. What the file and the kernel know of the outputs' shapes is kept."""
    recorded = node.attr[OUTPUT_SHAPES].list.shape
    shapes = list(lowering.shapes)
    for index, old in enumerate(recorded if len(recorded) == len(shapes) else ()):
        if shapes[index].is_compatible_with(tf.TensorShape(old)):
            shapes[index] = shapes[index].merge_with(tf.TensorShape(old))
    for name in [name for name in node.attr if name not in _KEPT_ATTRS]:
        del node.attr[name]
    node.op = op
    node.ClearField("experimental_type")
    if shapes:
        node.attr[OUTPUT_SHAPES].list.shape.extend(shape.as_proto() for shape in shapes)


def _become_identity(node: Any, source: str, dtype: int) -> None:
    node.op, node.input[:] = "Identity", [source]
    node.attr.clear()
    node.attr["T"].type = dtype


def _set_types(attr: Any, types: Iterable[int]) -> None:
    attr.list.SetInParent()  # An empty list is still a value.
    attr.list.type.extend(types)


def _rename_functions(nodes: Iterable[Any], names: dict[str, str]) -> None:
    for node in nodes:
        node.op = names.get(node.op, node.op)
        for reference in graphs.function_references(node):
            reference.name = names.get(reference.name, reference.name)


def _rename(
    references: MutableSequence[str] | MutableMapping[Any, str],
    keys: Iterable[Any],
    renamed: dict[str, str],
) -> None:
    for key in keys:
        old = references[key]
        # `node:output` is short for `node:output:0`.
        if new := renamed.get(old) or renamed.get(f"{old}:0"):
            references[key] = new
