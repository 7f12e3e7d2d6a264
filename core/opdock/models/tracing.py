"""Traces a node's kernel into ordinary ops that need neither opdock nor XLA."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from opdock.authoring.xla import without_xla
from opdock.contracts.kernel import Kernel
from opdock.declaration.invocation import Invocation
from opdock.declaration.op import Op
from opdock.errors import NoKernelError, OpdockError
from opdock.models import graphs
from opdock.models.edges import Edge, Known, attributes, edges
from opdock.models.machine import PYTHON_CALLS, Machine
from opdock.registry.selection import Request, select
from opdock.runtime import _tf_private
from opdock.runtime.opdefs import builder_for_node

# Each of these ties a node or function to the process that traced it, or to XLA.
_LOCAL_ATTRS = (
    graphs.CUSTOM_GRADIENT,
    graphs.MUST_COMPILE,
    "_class",
    "forward_function_name",
    "backward_function_name",
)


@dataclass(frozen=True)
class Lowering:
    """A kernel for one set of attributes and shapes, both as a graph and as a function."""

    kernel: str
    name: str
    """Follows from what was traced, so that two models' functions differ in name or not at all."""
    graph_def: Any
    """Its library holds what the nodes call."""
    function: Any
    arguments: tuple[str, ...]
    results: tuple[str, ...]
    effects: tuple[str, ...]
    """The nodes that must run although no result needs them."""
    outputs: tuple[Edge, ...]
    shapes: tuple[tf.TensorShape, ...]
    loses_gradient: bool
    """The kernel had a gradient written in Python, which no file can hold."""


class Tracer:
    """Traces once for all nodes that are alike, as those of an unrolled loop are."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._registry = machine, machine.registry
        self._done: dict[object, Lowering | OpdockError] = {}

    def lowering(self, node: Any, inputs: tuple[Known, ...]) -> Lowering:
        """Raises an `OpdockError` that says why, if no kernel can be written into a file."""
        attrs = attributes(node, self._registry)
        key = (node.op, tuple(attrs.items()), inputs)
        if key not in self._done:
            try:
                self._done[key] = self._best(builder_for_node(node, self._registry), attrs, inputs)
            except OpdockError as error:
                self._done[key] = error
        done = self._done[key]
        if isinstance(done, OpdockError):
            raise done.with_traceback(None)
        return done

    def _best(self, builder: Op, attrs: Mapping[str, Any], inputs: tuple[Known, ...]) -> Lowering:
        reasons = []
        for kernel in self._candidates(builder, attrs.get("T")):
            try:
                return self._lowered(builder, kernel, attrs, inputs)
            except NoKernelError as error:
                reasons.append(str(error))
        if not reasons:
            raise NoKernelError(
                "no plugin has a CPU kernel for it. Install or write one (`opdock new`), "
                "or export the model again without this op"
            )
        raise NoKernelError(
            f"{'; '.join(reasons)}. Run the model as it is under `opdock run`, "
            "or export it again without this op"
        )

    def _candidates(self, builder: Op, dtype: str | None) -> Iterator[Kernel]:
        """The CPU kernels besides TensorFlow's own, in the registry's order."""
        schema = builder.schema
        call = Invocation.hypothetical(schema, dict(builder._settings.attrs), dtype)
        request = Request(schema.name, "cpu", dtype, call=call)
        kernels = self._registry.kernels(schema.name)
        left = {kernel: self._registry.owner(kernel) for kernel in kernels if not kernel.is_native}
        while (choice := select(request, left)).winner or choice.is_tie:
            kernel = choice.resolve()
            del left[kernel]
            yield kernel

    def _lowered(
        self, builder: Op, kernel: Kernel, attrs: Mapping[str, Any], inputs: tuple[Known, ...]
    ) -> Lowering:
        op = builder.schema.name
        try:
            traced = _trace(builder.using(kernel.name), attrs, inputs)
        except OpdockError:
            raise
        except Exception as error:  # A plugin's code may raise anything.
            cause = str(error).strip().partition("\n")[0]
            raise NoKernelError(
                f"its kernel {kernel.name!r} cannot be traced ({type(error).__name__}: {cause})"
            ) from error
        graph_def = traced.graph.as_graph_def(add_shapes=True)
        if flaw := next(self._flaws(op, traced, graph_def), None):
            raise NoKernelError(f"its kernel {kernel.name!r} {flaw}")

        function = _tf_private.FunctionDef()
        function.CopyFrom(traced.function_def)
        _copy_shapes(graph_def.node, function.node_def)
        loses_gradient = any(map(_has_python_gradient, graphs.every_node(graph_def)))
        _detach([*graphs.every_node(graph_def), *function.node_def], graph_def, function)
        digest = hashlib.sha256(repr((kernel.name, attrs, inputs)).encode()).hexdigest()
        return Lowering(
            kernel=kernel.name,
            name=f"ported_{op}_{digest[:12]}",
            graph_def=graph_def,
            function=function,
            arguments=tuple(tensor.op.name for tensor in traced.inputs),
            results=tuple(tensor.name for tensor in traced.outputs),
            effects=tuple(sorted(effect.name for effect in traced.graph.control_outputs)),
            outputs=tuple(edges(op, builder.schema.output_args.values(), attrs)),
            shapes=tuple(tensor.shape for tensor in traced.outputs),
            loses_gradient=loses_gradient,
        )

    def _flaws(self, op: str, traced: Any, graph_def: Any) -> Iterator[str]:
        functions = graphs.functions_of(graph_def)
        nodes = [node for node in graphs.every_node(graph_def) if node.op not in functions]
        if any(node.op in PYTHON_CALLS for node in nodes):
            yield "runs in Python and keeps its state there, which no file can hold"
        if traced.captured_inputs:
            yield "uses a variable or tensor that is not among its inputs"
        for node in nodes:
            if node.op == op or self._machine.missing_kernel(node):
                yield f"needs TensorFlow's kernel for {node.op}"


def _trace(builder: Op, attrs: Mapping[str, Any], inputs: tuple[Known, ...]) -> Any:
    schema = builder.schema
    slots = list(edges(schema.name, schema.input_args.values(), attrs))

    def ported(*tensors: tf.Tensor) -> list[tf.Tensor]:
        lists: dict[str, list[tf.Tensor]] = {name: [] for name in schema.input_args}
        for slot, known, tensor in zip(slots, inputs, tensors, strict=True):
            if slot.arg.resource:
                _tf_private.set_variable_dtype(tensor, attrs.get(slot.arg.dtype, slot.arg.dtype))
            lists[slot.arg.name].append(_as_known(tensor, known))
        given = {n: lists[n] if arg.count else lists[n][0] for n, arg in schema.input_args.items()}
        with tf.device("/device:CPU:0"):
            return list(tf.nest.flatten(tuple(builder.call(**given))))

    specs = [tf.TensorSpec(None, known.dtype) for known in inputs]
    with without_xla():
        return tf.function(ported, autograph=False).get_concrete_function(*specs)


def _as_known(tensor: tf.Tensor, known: Known) -> tf.Tensor:
    if known.size is not None:
        return tf.constant(known.size, known.dtype)
    # The trace relies on the shape, and an `input_map` may yet bring another: that must raise.
    return tensor if known.shape is None else tf.ensure_shape(tensor, known.shape)


def _copy_shapes(sources: Any, targets: Any) -> None:
    """A loader infers less than tracing knew, and gradients of loops need the rest."""
    shapes = {n.name: n.attr["_output_shapes"] for n in sources if "_output_shapes" in n.attr}
    for node in targets:
        if node.name in shapes:
            node.attr["_output_shapes"].CopyFrom(shapes[node.name])


def _has_python_gradient(node: Any) -> bool:
    return graphs.CUSTOM_GRADIENT in node.attr and node.op == "IdentityN"


def _detach(nodes: list[Any], graph_def: Any, function: Any) -> None:
    for node in nodes:
        node.device = ""
        node.ClearField("experimental_debug_info")
    for holder in [*nodes, *graph_def.library.function, function]:
        for name in _LOCAL_ATTRS:
            if name in holder.attr:
                del holder.attr[name]
    # A loop's condition names its unused arguments after a counter of the process.
    for called in graph_def.library.function:
        for index, argument in enumerate(called.signature.input_arg):
            if "___redundant_placeholder" in argument.name:
                argument.name = f"unused___{index}"
