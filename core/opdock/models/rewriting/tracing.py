"""Traces a node's kernel into ordinary ops that need neither opdock nor XLA."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from opdock.authoring.xla import without_xla
from opdock.contracts.kernel import Kernel
from opdock.declaration.op import Op, settings_of
from opdock.errors import NoKernelError, OpdockError
from opdock.models.graph import contexts, graphs
from opdock.models.graph.edges import Edge, StaticInput, attributes, edges, named_inputs
from opdock.models.inspecting.machine import PYTHON_CALLS, LocalMachine, can_be_written
from opdock.models.rewriting import converting, tidying
from opdock.registry.replacement import ranked_replacements, replacements
from opdock.runtime import _tf_private, nodes
from opdock.runtime.convert import convert
from opdock.runtime.guards import TracedInvocation
from opdock.runtime.opdefs import builder_for_node
from opdock.runtime.switches import for_converters

NO_KERNEL = (
    "no plugin has a CPU kernel for it. Install or write one (`opdock new`), "
    "or leave the node out with --output"
)
_IN_PYTHON = "runs in Python and keeps its state there, which no file can hold"
_FUNCTIONAL_FLOW = ("While", "StatelessWhile", "If", "StatelessIf")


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
    tensors: tuple[str, ...]
    """Every output of every node."""
    outputs: tuple[Edge, ...]
    shapes: tuple[tf.TensorShape, ...]
    contexts: dict[str, list[Any]] = field(default_factory=dict)
    """Those of its loops and branches, where `graph_def` has them in TensorFlow 1's form."""


class Tracer:
    """Traces once for all nodes that are alike, as those of an unrolled loop are."""

    def __init__(self, machine: LocalMachine, for_converters: bool) -> None:
        self._machine, self._registry = machine, machine.registry
        self._for_converters = for_converters
        self._done: dict[object, Lowering | OpdockError] = {}

    def lowering(self, node: Any, inputs: tuple[StaticInput, ...], in_v1_flow: bool) -> Lowering:
        """Trace the node's best kernel, or raise an `OpdockError` that says why none will do."""
        attrs = attributes(node, self._registry)
        key = (node.op, tuple(attrs.items()), inputs, in_v1_flow)
        if key not in self._done:
            try:
                self._done[key] = self._best(node, attrs, inputs, in_v1_flow)
            except OpdockError as error:
                self._done[key] = error
        done = self._done[key]
        if isinstance(done, OpdockError):
            raise done.with_traceback(None)
        return done

    def _best(
        self, node: Any, attrs: Mapping[str, Any], inputs: tuple[StaticInput, ...], in_v1_flow: bool
    ) -> Lowering:
        builder = builder_for_node(node, self._registry)
        call = _KnownCall(builder, attrs, inputs, self._for_converters)
        reasons = []
        for kernel in self._candidates(node, builder, attrs.get("T")):
            try:
                lowering = self._lowered(call, kernel)
            except NoKernelError as error:
                reasons.append(str(error))
            else:
                return _in_v1_form(lowering, call, kernel) if in_v1_flow else lowering
        for kernel in replacements(self._registry, node.op):
            if kernel.calls_python or kernel.eager_only:
                reasons.append(f"its kernel {kernel.name!r} {_IN_PYTHON}")
            elif not kernel.stock_ops:
                reasons.append(f"its kernel {kernel.name!r} uses ops that stock TensorFlow lacks")
        if not reasons:
            raise NoKernelError(NO_KERNEL)
        raise NoKernelError(
            f"{'; '.join(reasons)}. Run the model as it is under `opdock run`, "
            "or leave the node out with --output"
        )

    def _candidates(self, node: Any, builder: Op, dtype: str | None) -> Iterator[Kernel]:
        if rewrite := self._machine.rewrite_of(node):
            yield Kernel(node.op, rewrite.fn, name=rewrite.name)
        ranked = ranked_replacements(self._registry, builder, dtype, "traced")
        yield from filter(can_be_written, ranked)

    def _lowered(self, call: "_KnownCall", kernel: Kernel) -> Lowering:
        schema = call.builder.schema
        try:
            traced = call.as_function(kernel)
        except OpdockError:
            raise
        except Exception as error:  # A plugin's code may raise anything.
            cause = str(error).strip().partition("\n")[0]
            raise NoKernelError(
                f"its kernel {kernel.name!r} cannot be traced ({type(error).__name__}: {cause})"
            ) from error
        graph_def = traced.graph.as_graph_def(add_shapes=True)
        if flaw := next(self._flaws(schema.name, traced, graph_def), None):
            raise NoKernelError(f"its kernel {kernel.name!r} {flaw}")

        arguments = tuple(tensor.op.name for tensor in traced.inputs)
        results = tuple(tensor.name for tensor in traced.outputs)
        effects = tuple(sorted(effect.name for effect in traced.graph.control_outputs))
        function = graphs.copied(traced.function_def)
        tidying.drop_unused(graph_def, [*arguments, *results, *effects])
        tidying.match_function(function, graph_def)
        tidying.detach(graph_def, function)
        if call.for_converters:
            converting.keep_loops_whole(graph_def, function)
            converting.slice_in_place_of_splits(graph_def, results)
            tidying.drop_unused(graph_def, [*arguments, *results, *effects])
        tidying.merge_constants(graph_def, results)

        settings = (kernel.name, call.attrs, call.inputs, call.for_converters)
        # Hashed with the ops, as another version of a kernel must not get the same name.
        ops = sorted(node.op for node in graphs.every_node(graph_def) if node.op[:1].isupper())
        digest = hashlib.sha256(repr((settings, ops)).encode()).hexdigest()
        return Lowering(
            kernel=kernel.name,
            name=f"ported_{schema.name.replace('>', '')}_{digest[:12]}",
            graph_def=graph_def,
            function=function,
            arguments=arguments,
            results=results,
            effects=effects,
            tensors=_tensor_names(traced.graph, graph_def),
            outputs=tuple(edges(schema.name, schema.output_args.values(), call.attrs)),
            shapes=tuple(tensor.shape for tensor in traced.outputs),
        )

    def _flaws(self, op: str, traced: Any, graph_def: Any) -> Iterator[str]:
        """Yield what the trace shows a file cannot hold, whatever the kernel's traits claim."""
        functions = graphs.functions_of(graph_def)
        used = [node for node in graphs.every_node(graph_def) if node.op not in functions]
        if any(node.op in PYTHON_CALLS for node in used):
            yield _IN_PYTHON
        if any(map(_has_python_gradient, used)):
            yield "has a custom gradient, which no file can hold"
        if traced.captured_inputs:
            yield "uses a variable or tensor that is not among its inputs"
        for node in used:
            is_still_there = node.op == op and op in self._machine.registered_ops
            if is_still_there or self._machine.missing_kernel(node):
                yield f"needs TensorFlow's kernel for {node.op}"


@dataclass(frozen=True)
class _KnownCall:
    """A node's attributes and what is known of its inputs, ready to be traced with any kernel."""

    builder: Op
    attrs: Mapping[str, Any]
    inputs: tuple[StaticInput, ...]
    for_converters: bool
    """Converters and XLA drop assertions, or fail on them, so such a trace has no checks."""

    def as_function(self, kernel: Kernel) -> Any:
        return tf.function(self.body(kernel), autograph=False).get_concrete_function(*self.specs)

    @property
    def specs(self) -> list[tf.TensorSpec]:
        return [
            tf.TensorSpec(known.shape if self.for_converters else None, known.dtype)
            for known in self.inputs
        ]

    def body(self, kernel: Kernel) -> Callable[..., list[tf.Tensor]]:
        """Return a function that adds the checks and the kernel's nodes to the current graph."""
        invocation, checks = self._validated()

        def ported(*tensors: tf.Tensor) -> list[tf.Tensor]:
            waits = []
            if invocation.assertions and not self.for_converters:
                checks(*tensors)
                waits = tf.compat.v1.get_default_graph().get_operations()[-1:]
            with (
                without_xla(),
                for_converters() if self.for_converters else nullcontext(),
                tf.device("/device:CPU:0"),
                tf.control_dependencies(waits),
            ):
                outputs = nodes.add_nodes(kernel, invocation, self._by_name(tensors))
            return list(tf.nest.flatten(tuple(outputs)))

        return ported

    def _validated(self) -> tuple[TracedInvocation, Any]:
        """Validate what is known now, and trace a function that checks the rest at run time.

        All nodes that are alike share that function, which keeps the file small.
        """
        schema, attrs = self.builder.schema, dict(settings_of(self.builder).attrs)
        found = []

        def check_inputs(*tensors: tf.Tensor) -> None:
            operands = convert(schema, attrs, self._by_name(tensors))
            found.append(TracedInvocation(schema, attrs, operands).validate())

        # Inlined, an input that it ignores would become a control edge, which no feed can cut.
        checks = tf.function(
            check_inputs, autograph=False, experimental_attributes={"_noinline": True}
        ).get_concrete_function(*self.specs)
        return found[0], checks

    def _by_name(self, tensors: Sequence[tf.Tensor]) -> dict[str, Any]:
        """Arrange the node's inputs as a kernel takes them."""
        schema = self.builder.schema
        slots = list(edges(schema.name, schema.input_args.values(), self.attrs))
        for slot, tensor in zip(slots, tensors, strict=True):
            if slot.arg.resource:
                dtype = self.attrs.get(slot.arg.dtype, slot.arg.dtype)
                _tf_private.set_variable_dtype(tensor, dtype)
        return named_inputs(schema, slots, map(self._as_known, tensors, self.inputs))

    def _as_known(self, tensor: tf.Tensor, known: StaticInput) -> tf.Tensor:
        if known.size is not None:
            return tf.constant(known.size, known.dtype)
        if known.shape is None or self.for_converters:
            return tensor
        # The trace relies on the shape, and an `input_map` may yet bring another: that must raise.
        return tf.ensure_shape(tensor, known.shape)


def _in_v1_form(lowering: Lowering, call: _KnownCall, kernel: Kernel) -> Lowering:
    """Trace again with TensorFlow 1's loops, as it cannot differentiate newer ones inside those."""
    has_flow = any(node.op in _FUNCTIONAL_FLOW for node in lowering.graph_def.node)
    # Only a function keeps the reads and writes of variables in order.
    if not has_flow or any(known.dtype == "resource" for known in call.inputs):
        return lowering
    body = call.body(kernel)
    with tf.Graph().as_default() as graph, _v1_control_flow():
        arguments = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in call.specs]
        try:
            results = body(*arguments)
        except NotImplementedError:  # A kernel that takes gradients on a tape cannot.
            return lowering
        meta = tf.compat.v1.train.export_meta_graph(graph_def=graph.as_graph_def(add_shapes=True))
    tidying.detach(meta.graph_def)
    return replace(
        lowering,
        name=f"{lowering.name}_v1",
        graph_def=meta.graph_def,
        arguments=tuple(tensor.op.name for tensor in arguments),
        results=tuple(tensor.name for tensor in results),
        effects=(),
        tensors=_tensor_names(graph, meta.graph_def),
        contexts=contexts.read(meta),
    )


@contextmanager
def _v1_control_flow() -> Iterator[None]:
    was_v2 = tf.compat.v1.control_flow_v2_enabled()
    tf.compat.v1.disable_control_flow_v2()
    try:
        yield
    finally:
        if was_v2:
            tf.compat.v1.enable_control_flow_v2()


def _tensor_names(graph: tf.Graph, graph_def: Any) -> tuple[str, ...]:
    """Return all outputs of the GraphDef's nodes. A node that was added after tracing has one."""
    counts = {operation.name: len(operation.outputs) for operation in graph.get_operations()}
    names = (node.name for node in graph_def.node)
    return tuple(f"{name}:{index}" for name in names for index in range(counts.get(name, 1)))


def _has_python_gradient(node: Any) -> bool:
    """A call has the attribute too, for the gradient that follows from its function's nodes."""
    return graphs.CUSTOM_GRADIENT in node.attr and not node.op.endswith("PartitionedCall")
