"""Puts a traced kernel in a node's place. The node keeps its name and the order of its outputs.

In a function the node becomes a call, and TensorFlow differentiates a loaded call. In the main
graph it does not, so there the kernel's nodes are written out.
"""

import copy
import hashlib
from collections.abc import Iterable, MutableMapping, MutableSequence
from typing import Any

import tensorflow as tf

from opdock.models.graph import contexts, graphs
from opdock.models.graph.edges import OUTPUT_SHAPES
from opdock.models.graph.graphs import Body
from opdock.models.rewriting.tracing import Lowering

_KEPT_ATTRS = ("_class",)


class Splicer:
    """Rewrites the nodes of one MetaGraph."""

    def __init__(self, meta: Any) -> None:
        self._meta, self._graph_def = meta, meta.graph_def
        self._functions = set(graphs.functions_of(meta.graph_def))

    def replace(self, body: Body, replacements: list[tuple[Any, Lowering]]) -> None:
        if body.function is None:
            self._replace_in_main_graph(body, replacements)
        else:
            self._replace_in_function(body, replacements)

    def _replace_in_main_graph(self, body: Body, replacements: list[tuple[Any, Lowering]]) -> None:
        inside_v1_flow = contexts.nodes_inside(body.nodes)
        taken = {name.rpartition("/ported")[0] for name in body.by_name if "/ported" in name}
        with contexts.editing(self._meta) as outermost:
            members = [(each, contexts.members(each)) for each in contexts.every_context(outermost)]
            for node, lowering in replacements:
                digest = hashlib.sha256(f"{node.name} {lowering.name}".encode()).hexdigest()[:12]
                scope = f"{node.name}/ported{f'_{digest}' if node.name in taken else ''}"
                is_gated = node.name in inside_v1_flow or bool(graphs.split_inputs(node)[1])
                # A gradient rewrites the function of a loop by name, so no two loops share one.
                functions = self._add_library(lowering, f"{lowering.name}_{digest}")
                tensors = self._write_out(node, lowering, scope, functions, is_gated)
                around = [context for context, names in members if node.name in names]
                _record(around, tensors, lowering, scope)

    def _replace_in_function(self, body: Body, replacements: list[tuple[Any, Lowering]]) -> None:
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

    def _write_out(
        self, node: Any, lowering: Lowering, scope: str, functions: dict[str, str], is_gated: bool
    ) -> list[str]:
        """Add the kernel's nodes, make `node` hand on their results, and return the new tensors."""
        sources = graphs.split_inputs(node)[0]
        tensors = [f"{scope}/{name}" for name in lowering.tensors]
        gate = f"{scope}_gate"
        if is_gated:
            sources = self._add_gate(node, gate, lowering)
            tensors += sources
        # Contexts name the arguments, so there each stays a node of its own.
        arguments = dict(zip(lowering.arguments, sources, strict=True))
        bypassed = {} if lowering.contexts else arguments

        def moved(reference: str) -> str:
            name = graphs.producer(reference)
            if reference.startswith("^"):
                return f"^{graphs.producer(bypassed.get(name, f'{scope}/{name}'))}"
            return bypassed.get(name, f"{scope}/{reference}")

        for template in lowering.graph_def.node:
            if template.name in bypassed:
                tensors.remove(f"{scope}/{template.name}:0")
                continue
            new = self._graph_def.node.add()
            new.CopyFrom(template)
            new.name, new.input[:] = f"{scope}/{template.name}", map(moved, template.input)
            graphs.rename_callees([new], functions)
            if "frame_name" in new.attr:
                new.attr["frame_name"].s = f"{scope}/".encode() + new.attr["frame_name"].s
            if template.name in arguments:
                _become_identity(new, arguments[template.name], template.attr["dtype"].type)
            elif is_gated and not template.input:
                new.input.append(f"^{gate}")

        types = [argument.type for argument in lowering.function.signature.output_arg]
        _become(node, {0: "NoOp", 1: "Identity"}.get(len(types), "IdentityN"), lowering)
        if node.op == "Identity":
            node.attr["T"].type = types[0]
        elif node.op == "IdentityN":
            _set_types(node.attr["T"], types)
        node.input[:] = [*map(moved, lowering.results), *(moved(f"^{e}") for e in lowering.effects)]
        if is_gated and not node.input:
            node.input.append(f"^{gate}")
        return tensors

    def _add_gate(self, node: Any, name: str, lowering: Lowering) -> list[str]:
        """Add a node that runs exactly when the old one would have, and return its outputs.

        The kernel reads its inputs from there. That keeps its nodes in their v1 loop's frame, dead
        in a v1 branch that is not taken, and behind the old node's control inputs.
        """
        types = [argument.type for argument in lowering.function.signature.input_arg]
        gate = self._graph_def.node.add(name=name, op="IdentityN" if types else "NoOp")
        gate.input[:] = node.input
        if types:
            _set_types(gate.attr["T"], types)
        return [f"{name}:{index}" for index in range(len(types))]

    def _add_library(self, lowering: Lowering, own_prefix: str) -> dict[str, str]:
        """Add the functions that the kernel calls, under names that no model's own can have.

        Those of loops and branches get `own_prefix`. The others are shared by all nodes alike.
        """
        functions = graphs.functions_of(lowering.graph_def)
        # Numbered as they are met, since a traced library comes in no fixed order.
        names: dict[str, str] = {}
        callers = [(node, lowering.name) for node in lowering.graph_def.node]
        for node, prefix in callers:
            if not node.op.endswith("PartitionedCall"):
                prefix = own_prefix
            for name in (node.op, *(each.name for each in graphs.function_references(node))):
                if name in functions and name not in names:
                    names[name] = f"{prefix}_part{len(names)}"
                    callers += ((inner, prefix) for inner in functions[name].node_def)
        for old, new in names.items():
            self._add_function(functions[old], new, names)
        return names

    def _add_function(self, template: Any, name: str, names: dict[str, str]) -> None:
        if name not in self._functions:
            self._functions.add(name)
            function = self._graph_def.library.function.add()
            function.CopyFrom(template)
            function.signature.name = name
            graphs.rename_callees(function.node_def, names)


def _record(around: list[Any], tensors: list[str], lowering: Lowering, scope: str) -> None:
    """List a kernel's tensors and loops in the v1 contexts around it, the innermost last."""
    for context in around:
        context.values_def.values.extend(tensors)
    own = copy.deepcopy(lowering.contexts)
    for context in contexts.every_context(own):
        contexts.add_scope(context, scope)
    for outermost in own.values():
        for context in outermost:
            contexts.nest(context, around[-1])


def _become(node: Any, op: str, lowering: Lowering) -> None:
    """Change the op. What the file and the kernel know of the outputs' shapes is kept."""
    recorded = node.attr[OUTPUT_SHAPES].list.shape
    shapes = list(lowering.shapes)
    if len(recorded) == len(shapes):
        for index, old in enumerate(map(tf.TensorShape, recorded)):
            if shapes[index].is_compatible_with(old):
                shapes[index] = shapes[index].merge_with(old)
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
