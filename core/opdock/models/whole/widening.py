"""The same graph in float64, which is the truth, and with rounding errors drawn at random."""

import functools
import zlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from opdock.models.graph import graphs
from opdock.models.graph.graphs import BRANCHES, CALLS, LOOPS, copied
from opdock.models.whole.frozen import FrozenGraph
from opdock.models.whole.nodes import Function, Library, constant, new_node
from opdock.models.whole.rounding import EXACT_IF_THEY_CAN, adding_errors, error_of
from opdock.runtime._tf_private import get_registered_kernels_for_op, op_def

_DOUBLE = tf.float64.as_datatype_enum
_WIDER = {
    **{dtype.as_datatype_enum: _DOUBLE for dtype in (tf.float16, tf.bfloat16, tf.float32)},
    tf.complex64.as_datatype_enum: tf.complex128.as_datatype_enum,
}
_KEEP_THEIR_DTYPE = ("Const", "Placeholder", "Bitcast", "DecodeRaw", "AsString", "NextAfter")


def widened(graph: FrozenGraph, narrow: Collection[str] = (), rounds: bool = False) -> FrozenGraph:
    """Return the graph in float64, with the same inputs.

    An op that has no such kernel, or is in `narrow`, runs as it is between casts. With `rounds`,
    each inexact result is off by a few units in the last place of its own dtype, anew in each run.
    """
    widener = _Widener(graph.library, narrow, rounds)
    for name, function in graph.library.functions.items():
        head = copied(function.head)
        for arg in (*head.signature.input_arg, *head.signature.output_arg):
            arg.type = _WIDER.get(arg.type, arg.type)
            arg.ClearField("experimental_full_type")
            for held in arg.handle_data:
                held.dtype = _WIDER.get(held.dtype, held.dtype)
        nodes, names = widener.body(function.nodes)
        widener.library.functions[name] = Function(
            head, nodes, [names.get(result, result) for result in function.results]
        )
    nodes, names = widener.body(list(graph.nodes.values()))
    outputs = [port._replace(tensor=names.get(port.tensor, port.tensor)) for port in graph.outputs]
    by_name = {node.name: node for node in nodes}
    return replace(graph, nodes=by_name, library=widener.library, outputs=outputs)


class _Widener:
    """Every float that passes from one node to another is a float64."""

    def __init__(self, library: Library, narrow: Collection[str], rounds: bool) -> None:
        self._source, self._narrow, self._rounds = library, narrow, rounds
        self.library = Library()

    def body(self, originals: Sequence[Any]) -> tuple[list[Any], dict[str, str]]:
        nodes: list[Any] = []
        names: dict[str, str] = {}
        ops = {original.name: original.op for original in originals}
        for original in originals:
            node = self._with_wide_attrs(original)
            error = error_of(original, ops) if self._rounds else ""
            node.input[:] = [names.get(reference, reference) for reference in node.input]
            # The functions are wide already, so a call of one needs no casts.
            is_call = node.op in self._source
            input_types = [] if is_call else self._source.input_types(node)
            output_types = [] if is_call else self._source.output_types(node)
            if error == "sum":
                nodes += self._with_rounded_terms(node, self._source.input_types(original))
            for index, dtype in enumerate(input_types):
                if dtype in _WIDER:
                    name = f"{node.name}/narrow_{index}"
                    nodes.append(_cast(name, node.input[index], _WIDER[dtype], dtype))
                    node.input[index] = f"{name}:0"
            nodes.append(node)
            before = self._source.output_types(original)
            for index, dtype in enumerate(output_types):
                tensor = f"{node.name}:{index}"
                if dtype in _WIDER:
                    nodes.append(_cast(f"{node.name}/wide_{index}", tensor, dtype, _WIDER[dtype]))
                    names[tensor] = f"{nodes[-1].name}:0"
                if error and _WIDER.get(before[index]) == _DOUBLE:
                    latest = names.get(tensor, tensor)
                    nodes += self._rounded(node, error, latest, f"rounded_{index}", before[index])
                    names[tensor] = f"{nodes[-1].name}:0"
        return nodes, names

    def _with_wide_attrs(self, original: Any) -> Any:
        node, definition = copied(original), op_def(original.op)
        keeps = node.op in _KEEP_THEIR_DTYPE or node.op in self._narrow or "Table" in node.op
        if keeps or not definition:
            return node
        for attr in definition.attr:
            value, allowed = node.attr[attr.name], attr.allowed_values.list.type
            if attr.type == "list(type)":
                value.list.type[:] = [_WIDER.get(dtype, dtype) for dtype in value.list.type]
            elif attr.type == "type" and value.type in _WIDER:
                if allowed and _WIDER[value.type] not in allowed:
                    return copied(original)
                value.type = _WIDER[value.type]
        return (
            node if node.op in CALLS | LOOPS | BRANCHES or _has_kernel(node) else copied(original)
        )

    def _with_rounded_terms(self, node: Any, dtypes: Sequence[int]) -> list[Any]:
        """Round a sum's first operand too: terms that cancel in one order need not in another."""
        for index, dtype in enumerate(dtypes):
            if _WIDER.get(dtype) == _DOUBLE:
                added = self._rounded(node, "term", node.input[index], "terms", dtype)
                node.input[index] = f"{added[-1].name}:0"
                return added
        return []

    def _rounded(self, node: Any, error: str, tensor: str, suffix: str, dtype: int) -> list[Any]:
        function = adding_errors(error, dtype, node.op.startswith(EXACT_IF_THEY_CAN))
        name = function.signature.name
        if name not in self.library.functions:
            self.library.functions[name] = Library([function])[name]
        rounded = f"{node.name}/{suffix}"
        seed = constant(f"{rounded}/seed", np.float64(zlib.crc32(rounded.encode()) / 2**32))
        seed.input.append(f"^{graphs.producer(tensor)}")  # It joins a loop of TensorFlow 1.
        return [seed, new_node(rounded, name, [tensor, f"{seed.name}:0"])]


def _cast(name: str, tensor: str, source: int, target: int) -> Any:
    return new_node(name, "Cast", [tensor], SrcT=source, DstT=target)


def _has_kernel(node: Any) -> bool:
    return any(
        all(node.attr[name].type in allowed for name, allowed in constraints if name in node.attr)
        for constraints in _cpu_kernels(node.op)
    )


@functools.cache
def _cpu_kernels(op: str) -> list[list[tuple[str, list[int]]]]:
    return [
        [(each.name, list(each.allowed_values.list.type)) for each in kernel.constraint]
        for kernel in get_registered_kernels_for_op(op).kernel
        if kernel.device_type in ("CPU", "DEFAULT") and not kernel.label
    ]
