"""What a file says of a node's attributes, and of the tensors that go in and come out."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from opdock.contracts.model_report import ModelError
from opdock.declaration.invocation import Invocation
from opdock.declaration.schema import Arg, Schema
from opdock.errors import SchemaError
from opdock.models.graph.graphs import Body, copied, producer, split_inputs
from opdock.registry.registry import Registry
from opdock.runtime._tf_private import op_def
from opdock.runtime.convert import static_shape
from opdock.runtime.opdefs import attr_value

OUTPUT_SHAPES = "_output_shapes"
_FIRST_VERSION_WITH_SCALAR_PLACEHOLDERS = 22


class Edge(NamedTuple):
    """One tensor of a node. A list argument has several."""

    arg: Arg
    position: int
    dtype: str

    @property
    def label(self) -> str:
        """How a function's body names it, after the node's name."""
        return f"{self.arg.name.removesuffix('_')}:{self.position}"


class StaticInput(NamedTuple):
    """An input as far as it is known before the graph runs."""

    dtype: str
    shape: tuple[int | None, ...] | None = None
    size: int | None = None
    """The value of an input that is a size."""


def attributes(node: Any, registry: Registry) -> dict[str, Any]:
    """Return each attribute of the op's schema, with the default in place of a stripped one."""

    def value(name: str, default: Any) -> Any:
        found = attr_value(node.attr[name]) if name in node.attr else default
        is_text = isinstance(found, bytes) and isinstance(default, str)
        return found.decode(errors="replace") if is_text else found

    declared = registry.op(node.op).schema.attributes
    return {name: value(name, attr.default) for name, attr in declared.items()}


def call_of(node: Any, registry: Registry) -> Invocation:
    """Return the node as a call of which only the attributes are known."""
    attrs = attributes(node, registry)
    return Invocation.hypothetical(registry.op(node.op).schema, attrs, attrs.get("T"))


def output_edges(node: Any, registry: Registry) -> list[Edge]:
    args = registry.op(node.op).schema.output_args.values()
    return list(edges(node.op, args, attributes(node, registry)))


def placeholder_shape(node: Any, graph_def: Any) -> tf.TensorShape:
    """Return a placeholder's shape. In old graphs, that of a scalar meant any shape."""
    shape = tf.TensorShape(node.attr["shape"].shape if "shape" in node.attr else None)
    is_old = graph_def.versions.producer < _FIRST_VERSION_WITH_SCALAR_PLACEHOLDERS
    return tf.TensorShape(None) if is_old and shape.rank == 0 else shape


def narrowed_shape(name: str, declared: Any, wanted: Any) -> tf.TensorShape:
    """Return an input's shape with the sizes that the user gave, or raise `ModelError`."""
    shape = tf.TensorShape(declared)
    if not shape.is_compatible_with(wanted):
        raise ModelError(f"the input {name} has the shape {declared}, so it cannot be {wanted}")
    return shape.merge_with(wanted)


def imported(graph_def: Any) -> tf.Graph:
    """Import a copy of the graph, since importing changes it."""
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(copied(graph_def), name="")
    return graph


def edges(op: str, args: Iterable[Arg], attrs: Mapping[str, Any]) -> Iterator[Edge]:
    for arg in args:
        dtype = "resource" if arg.resource else attrs.get(arg.dtype, arg.dtype)
        count = attrs[arg.count.name] if arg.count else 1
        if dtype is ... or count is ... or count is None:
            raise SchemaError(f"{op}: the node lacks the attribute that describes {arg.name}")
        dtypes = dtype if arg.is_mixed_list else [dtype] * count
        yield from (Edge(arg, position, each) for position, each in enumerate(dtypes))


def named_inputs(
    schema: Schema, input_edges: Sequence[Edge], flat: Iterable[Any]
) -> dict[str, Any]:
    """Arrange a value for each of a node's inputs as a kernel takes them."""
    lists: dict[str, list[Any]] = {name: [] for name in schema.input_args}
    for edge, value in zip(input_edges, flat, strict=True):
        lists[edge.arg.name].append(value)
    return {name: arg.value_of(lists[name]) for name, arg in schema.input_args.items()}


class Shapes:
    """The static shapes and sizes in one body. A kernel traced with them is smaller and faster."""

    def __init__(self, body: Body, graph_def: Any, registry: Registry) -> None:
        self._body, self._graph_def, self._registry = body, graph_def, registry

    def inputs(self, node: Any) -> tuple[StaticInput, ...]:
        schema, attrs = self._registry.op(node.op).schema, attributes(node, self._registry)
        expected = list(edges(node.op, schema.input_args.values(), attrs))
        references, _ = split_inputs(node)
        if len(references) != len(expected):
            raise SchemaError(f"{node.op}: it has {len(references)} inputs, not {len(expected)}")
        return tuple(map(self._known, references, expected))

    def _known(self, reference: str, edge: Edge) -> StaticInput:
        if edge.dtype == "resource":
            return StaticInput(edge.dtype)
        shape = self.shape(reference)
        size = self._constant(reference) if edge.arg.size and shape == () else None
        return StaticInput(edge.dtype, shape, size)

    def shape(self, reference: str) -> tuple[int | None, ...] | None:
        """Return the static shape of a node's input, or None if not even its rank is known."""
        return static_shape(tf.TensorShape(self._shape(reference)))

    def _shape(self, reference: str) -> Any:
        name, _, output = reference.partition(":")
        if self._imported:
            return self._imported.get_operation_by_name(name).outputs[int(output or 0)].shape
        if self._body.function and not output:
            return self._argument_shapes.get(name)
        node = self._body.by_name[name]
        if node.op == "Const":
            return node.attr["value"].tensor.tensor_shape
        shapes = node.attr[OUTPUT_SHAPES].list.shape if OUTPUT_SHAPES in node.attr else []
        labels = self._labels(node) if self._body.function else map(str, range(len(shapes)))
        return dict(zip(labels, shapes, strict=False)).get(output or "0")

    def _labels(self, node: Any) -> list[str]:
        if node.op.startswith("_") or not op_def(node.op):
            return []
        return [edge.label for edge in output_edges(node, self._registry)]

    def _constant(self, reference: str) -> int | None:
        node = self._body.by_name.get(producer(reference))
        if node is None or node.op != "Const":
            return None
        return int(tf.make_ndarray(node.attr["value"].tensor))

    @functools.cached_property
    def _argument_shapes(self) -> dict[str, Any]:
        function = self._body.function
        shapes = (
            function.attr["_input_shapes"].list.shape if "_input_shapes" in function.attr else []
        )
        return dict(zip((arg.name for arg in function.signature.input_arg), shapes, strict=False))

    @functools.cached_property
    def _imported(self) -> tf.Graph | None:
        """The main graph with TensorFlow's own inference: frozen graphs record no shapes."""
        if self._body.function:
            return None
        try:
            return imported(self._graph_def)
        except (ValueError, tf.errors.OpError):  # As with an op that only a plugin knows.
            return None
