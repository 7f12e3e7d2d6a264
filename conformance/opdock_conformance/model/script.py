"""Writes a failing piece as a program in plain TensorFlow, and runs that before it is kept."""

import functools
import inspect
import io
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from opdock import Array, Registry
from opdock.extend import Program
from opdock.extend.models import OLD_CONTROL_FLOW, as_array, frozen_function
from opdock.extend.testing import numbers
from opdock_conformance import environment
from opdock_conformance.execution.errors import as_failure
from opdock_conformance.messages import Script
from opdock_conformance.model.converters import converter_of
from opdock_conformance.model.nodes import arguments_of
from opdock_conformance.model.reduction import Piece
from opdock_conformance.model.trial import Finding, Target

MAX_LITERAL_ELEMENTS = 300
_THROUGH_THE_KIT = """
def run(function, inputs):
    from opdock_conformance import run_on  # This runtime's plugin gives no script of its own.

    return run_on({kernel!r}, function, inputs, device=DEVICE, plugins=None)
"""


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def script_of(piece: Piece, target: Target) -> Script:
    writer = _Writer(piece, target)
    run = target.converter.script or _THROUGH_THE_KIT.format(kernel=target.kernel)
    parts = [writer.function(), run.strip(), f"def check():\n{_indented(writer.check())}"]
    head = ['"""It raises for as long as the fault is there."""', "", "import os"]
    switches = {"ORT_DISABLE_TELEMETRY": "1"} if "onnx" in run else {}
    settings = {**switches, **environment.switches()}.items()
    head += ["", *(f"os.environ.setdefault({name!r}, {value!r})" for name, value in settings)]
    head += ["", "import numpy as np", "import tensorflow as tf", "from numpy import inf, nan", ""]
    if "DEVICE" in run:
        head.append(f"DEVICE = {target.device!r}")
    if writer.stored:
        head.append('STORED = np.load(os.path.splitext(__file__)[0] + ".npz")')
    text = "\n\n\n".join(["\n".join(head).strip(), *parts, "check()\n"])
    if not writer.stored:
        return Script(text)
    np.savez_compressed(file := io.BytesIO(), **writer.stored)
    return Script(text, file.getvalue())


def run_script(script: Script, target: Target, folder: str) -> list[Finding]:
    """Run it in this process, and return its failure if it has one."""
    names: dict[str, Any] = {"__file__": f"{folder}/script.py"}
    if script.arrays:
        Path(folder, "script.npz").write_bytes(script.arrays)
    exec(script.text.removesuffix("check()\n"), names)
    if not target.converter.script:  # Its plugin may not be installed.
        names["run"] = functools.partial(
            run_function, target.registry, target.kernel, target.device
        )
    try:
        names["check"]()
    except (Exception, SystemExit) as error:
        return [Finding(as_failure(error))]
    return []


def run_function(
    registry: Registry, kernel: str, device: str, function: Any, inputs: Sequence[Array]
) -> Sequence[Array]:
    graph = frozen_function(function.get_concrete_function())
    program = Program(graph.graph_def, graph.inputs, graph.outputs, device)
    return converter_of(registry, kernel).convert(program)(inputs)


class _Writer:
    def __init__(self, piece: Piece, target: Target) -> None:
        self._piece, self._graph, self._registry = piece, piece.model.graph, target.registry
        self.stored: dict[str, Any] = {}

    def function(self) -> str:
        graph = self._graph
        specs = ", ".join(f"tf.TensorSpec({p.shape}, {p.dtype!r})" for p in graph.inputs)
        is_plain = not graph.library.functions and all(
            node.op not in OLD_CONTROL_FLOW
            and hasattr(tf.raw_ops, node.op)
            and not any("^" in each for each in node.input)
            for node in graph.nodes.values()
        )
        return (
            f"@tf.function(input_signature=[{specs}], autograph=False)\n"
            f"def piece({', '.join(port.name for port in graph.inputs)}):\n"
            f"{_indented(self._as_calls() if is_plain else self._as_graph_def())}"
        )

    def check(self) -> list[str]:
        failure, _, output = self._piece.finding
        inputs = "".join(f"\n    {self._array(a)}," for a in self._piece.model.truth.feeds[0])
        lines = [f"inputs = [{inputs}\n]", "outputs = run(piece, inputs)"]
        if output is None:
            return lines
        own = self._piece.model.truth.results[0][output]
        lines += [
            f"got = np.asarray(outputs[{output}])",
            f'assert got.shape == {own.shape}, f"the shape is {{got.shape}}, expected {own.shape}"',
        ]
        if not failure.worst:
            return [*lines, f'assert got.dtype == "{own.dtype}", got.dtype']
        got, expected = f"got[{tuple(failure.worst.index)}]", failure.symptom.expected
        test = f"{got} == expected"
        if numbers.is_inexact(own.dtype):
            allowed = failure.worst.tolerance
            test = f"np.isclose({got}.item(), expected, 0, {allowed}, equal_nan=True)"
        return [
            *lines,
            f"expected = {expected!r}  # From TensorFlow with no rewrites, in float64.",
            f'assert {test}, f"{got} is {{{got}}}, expected {{expected}}"',
        ]

    def _as_calls(self) -> list[str]:
        graph, lines = self._graph, []
        names = {port.tensor: port.name for port in graph.inputs}
        for number, (name, node) in enumerate(graph.nodes.items()):
            if node.op == "Placeholder":
                continue
            operation = graph.imported.get_operation_by_name(name)
            stem = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", node.op).lower()
            base = f"{stem}_{number}"
            own = [f"{base}_{i}" if i else base for i in range(len(operation.outputs))]
            names |= {
                tensor.name: each for tensor, each in zip(operation.outputs, own, strict=True)
            }
            if node.op == "Const":
                lines.append(f"{own[0]} = tf.constant({self._array(graph.value(name))})")
                continue
            call = self._call(operation, [_Code(names[tensor]) for tensor in node.input])
            first = operation.op_def.output_arg[0]
            if len(own) > 1 or first.number_attr or first.type_list_attr:
                lines.append(f"[{', '.join(own)}] = tf.nest.flatten({call})")
            else:
                lines.append(f"{own[0]} = {call}")
        return [*lines, f"return [{', '.join(names[port.tensor] for port in graph.outputs)}]"]

    def _call(self, node: tf.Operation, inputs: Sequence[_Code]) -> str:
        given, count = arguments_of(self._registry, node, inputs), len(node.op_def.input_arg)
        for attr in node.op_def.attr:
            if node.node_def.attr[attr.name] == attr.default_value:
                given.pop(attr.name, None)
        # A few inputs have another name in Python.
        keys = [*inspect.signature(getattr(tf.raw_ops, node.type)).parameters][:count]
        pairs = zip([*keys, *list(given)[count:]], given.values(), strict=True)
        return f"tf.raw_ops.{node.type}({', '.join(f'{k}={_attr(v)!r}' for k, v in pairs)})"

    def _as_graph_def(self) -> list[str]:
        graph = self._graph
        given = [f"{port.tensor!r}: {port.name}" for port in graph.inputs]
        given += [f"'{name}:0': tf.constant({self._array(a)})" for name, a in graph.weights.items()]
        self.stored["graph"] = np.frombuffer(graph.graph_def(False).SerializeToString(), np.uint8)
        ops = ", ".join(dict.fromkeys(n.op for m in graph.nodes.values() for n in graph.within(m)))
        wanted = [port.tensor for port in graph.outputs]
        arguments, callee = ", ".join(port.name for port in graph.inputs), "call"
        if any(node.op in OLD_CONTROL_FLOW for node in graph.nodes.values()):
            callee = "tf.compat.v1.wrap_function(call, piece.input_signature)"
        source = 'STORED["graph"].tobytes()'
        if self.stored["graph"].size < 100 * MAX_LITERAL_ELEMENTS:
            source = f"bytes.fromhex({self.stored.pop('graph').tobytes().hex()!r})"
        return [
            f"# It has loops, branches or calls. Its ops: {ops}.",
            f"graph = tf.compat.v1.GraphDef.FromString({source})",
            "with tf.init_scope():  # This makes its functions known outside this graph.",
            "    tf.graph_util.import_graph_def(tf.compat.v1.GraphDef(library=graph.library))",
            f"def call({arguments}):",
            f"    return tf.graph_util.import_graph_def(graph, {{{', '.join(given)}}}, {wanted})",
            f"return {callee}({arguments})",
        ]

    def _array(self, array: Array) -> str:
        array = as_array(array)
        dtype = "object" if array.dtype.kind == "O" else repr(str(array.dtype))
        if array.size <= MAX_LITERAL_ELEMENTS or array.dtype.kind == "O":
            values = numbers.widen(array).tolist() if array.dtype.kind == "V" else array.tolist()
            if array.dtype == np.float32:  # These are the fewest digits that give the same number.
                values = array.astype(str).astype(float).tolist()
            reshape = "" if array.size else f".reshape({array.shape})"
            return f"np.array({values!r}, {dtype}){reshape}"
        name = f"array_{len(self.stored)}"
        is_foreign = array.dtype.kind == "V"  # Such as bfloat16, which numpy cannot store.
        self.stored[name] = array.astype(np.float32) if is_foreign else array
        return f'STORED["{name}"].astype({dtype})' if is_foreign else f'STORED["{name}"]'


def _attr(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return list(map(_attr, value))
    if type(value).__name__ == "TensorShapeProto":
        shape = tf.TensorShape(value)
        return None if shape.rank is None else shape.as_list()
    return value


def _indented(lines: Sequence[str]) -> str:
    return textwrap.indent("\n".join(lines), "    ")
