"""Validation while tracing: what is unknown until run time becomes assertions in the graph.

XLA and converters drop assertions. For them, a wrong size makes a reshape fail instead.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from opdock.declaration.invocation import Bounds, Invocation, Operand
from opdock.declaration.schema import Schema
from opdock.declaration.shapes import Signature
from opdock.declaration.sizes import Axis, axes_of, evaluate
from opdock.runtime import _tf_private, variables
from opdock.runtime.convert import convert


class TracedInvocation(Invocation):
    """A call that is being traced. The kernel's nodes must wait for its `assertions`.

    If every shape and value is known, validation adds no node.
    """

    _size_dtype = tf.int64

    def __init__(self, schema: Schema, attrs: Mapping[str, Any], operands: Mapping[str, Any]):
        super().__init__(schema, attrs, operands)
        self.assertions: list[tf.Operation] = []
        self._shape_vectors: dict[int, tf.Tensor] = {}
        self._axes: dict[tuple[int, int], list[tf.Tensor]] = {}
        self._constants: dict[object, tf.Tensor] = {}
        self._starred: dict[str, tf.Tensor] = {}

    def shape(self, name: str, index: int | None = None) -> tuple[Any, ...] | None:
        if not self._is_given(name):
            return None
        operand = self._operand(name, index)
        signature = self.schema.input_args[name].signature(self.attrs)
        declared = signature.expand(self._named.ranks) if signature else None
        dims = declared if operand.shape is None else operand.shape
        return None if dims is None else self._sizes_of(operand, len(dims))

    def element_count(self, name: str, index: int | None = None) -> Any:
        if self._is_given(name) and self.shape(name, index) is None:
            return tf.reduce_prod(self._shape_vector(self._operand(name, index)))
        return super().element_count(name, index)

    def require(self, condition: Any, message: str, *values: Any) -> None:
        if not tf.is_tensor(condition):
            super().require(condition, message, *("?" if tf.is_tensor(v) else v for v in values))
        elif not _tf_private.inside_xla():
            self._assert(condition, message, values)
        elif _follows_from_shapes(condition):  # XLA knows those while it compiles.
            # The node's name is all that the error shows of us.
            words = re.findall(r"[A-Za-z0-9]+", f"{self.schema.name} {message}")
            size = tf.cast(tf.reduce_all(condition), tf.int32)
            self.assertions.append(tf.reshape([0], [size], name="_".join(words)).op)

    def _assert(self, condition: tf.Tensor, message: str, values: tuple[Any, ...]) -> None:
        parts = _message_parts(f"{self.schema.name}: {message}", values)
        holds, rank = condition, condition.shape.rank
        if rank != 0:
            axes = None if rank is None else self._constant(tuple(range(rank)), tf.int32)
            holds = tf.reduce_all(condition, axes)
        # The strings in a message can only live on a CPU.
        device_type = tf.DeviceSpec.from_string(holds.device).device_type
        with nullcontext() if device_type in (None, "CPU") else tf.device("/device:CPU:0"):
            data = [self._constant(p, tf.string) if isinstance(p, str) else p for p in parts]
            self.assertions.append(tf.raw_ops.Assert(condition=holds, data=data, summarize=8))

    def _known(self, operand: Operand) -> np.ndarray | None:
        value = tf.get_static_value(operand.tensor)
        return None if value is None else np.asarray(value)

    def _unknown(self, operand: Operand) -> Any:
        tensor = operand.tensor
        return tf.cast(tensor, self._size_dtype) if tensor.dtype.is_integer else tensor

    def _scalar(self, name: str) -> Any:
        value = self.value(name)
        if not tf.is_tensor(value):
            return int(value)
        return tf.reshape(value, [])

    @staticmethod
    def _maximum(size: Any, minimum: int) -> Any:
        return tf.maximum(size, minimum) if tf.is_tensor(size) else max(size, minimum)

    def _run_time_axes(self, label: str, operand: Operand, signature: Signature) -> list[Axis]:
        if _is_static(operand):
            return []
        dims = signature.expand(self._named.ranks)
        if dims is not None:
            return axes_of(label, dims, self._sizes_of(operand, len(dims)))
        first, last = self._outer_sizes(operand, signature)
        return axes_of(label, signature.dims, first + last)

    def _check_signature(self, label: str, operand: Operand, signature: Signature) -> None:
        starred = signature.rest
        if starred is None or starred in self._named.ranks:
            super()._check_signature(label, operand, signature)
            return
        # No input says how many axes the starred name has, so whole vectors are compared.
        if starred not in self._starred:
            end = -len(signature.trailing) or None
            self._starred[starred] = self._shape_vector(operand)[len(signature.leading) : end]
            self._named.sources[starred] = label
        first, last = self._outer_sizes(operand, signature)
        parts = [
            self._vector(evaluate(signature.leading, self.sizes), first),
            self._starred[starred],
            self._vector(evaluate(signature.trailing, self.sizes), last),
        ]
        because = f"{starred} from {self._named.sources[starred]}"
        self._assert_shape(label, operand, tf.concat(parts, 0), f"({signature.text}) = ", because)

    def _require_shape(
        self, label: str, operand: Operand, expected: tuple[Any, ...], formula: str, because: str
    ) -> None:
        super()._require_shape(label, operand, expected, formula, because)
        own = self._sizes_of(operand, len(expected))
        if operand.shape is None or any(map(_needs_assertion, own, expected)):
            self._assert_shape(label, operand, self._vector(expected, own), formula, because)

    def _assert_shape(
        self, label: str, operand: Operand, expected: tf.Tensor, formula: str, because: str
    ) -> None:
        shape = self._shape_vector(operand)
        message = (
            f"{label} has shape {{}}, expected {formula}{{}}{'; ' if because else ''}{because}"
        )
        self.require(self._equal_vectors(shape, expected), message, shape, expected)

    def _equal_vectors(self, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        """Booleans that are all true only if two vectors of sizes are the same, in length too.

        `tf.equal(a, b)` would broadcast or raise if the lengths differed. So this compares a, a
        separator and b with b, the separator and a. Those have one length, and the separator, which
        is no size, lines up only if a and b are equally long.
        """
        separator = self._constant((-2,), self._size_dtype)
        return tf.equal(self._joined(a, separator, b), self._joined(b, separator, a))

    def _check_bounds(self, bounds: Bounds, label: str, operand: Operand) -> None:
        known = self._known(operand)
        if known is not None and not any(map(tf.is_tensor, (bounds.low, bounds.high, bounds.also))):
            bounds.check(label, known)
            return
        values = tf.cast(operand.tensor, tf.int64)
        # A GPU has no Min for int64. The least value is only shown, so it may be rounded.
        low = tf.cast(tf.reduce_min(tf.cast(values, tf.float64)), tf.int64)
        high = tf.reduce_max(values)
        is_valid = (values >= bounds.low) & (values <= bounds.high)
        expected, shown = "{} to {}", [low, high, bounds.low, bounds.high]
        if bounds.also is not None:
            is_valid |= self.equal(values, bounds.also)
            expected, shown = expected + ", or {}", [*shown, bounds.also]
        message = f"{label} has values from {{}} to {{}}, expected {expected}{bounds.meaning}"
        self.require(is_valid, message, *shown)

    def _sizes_of(self, operand: Operand, rank: int) -> tuple[Any, ...]:
        """An input's sizes, as numbers or tensors. `rank` counts only if its own is unknown."""
        static = (None,) * rank if operand.shape is None else operand.shape
        if None not in static:
            return static
        axes = self._run_time_sizes(operand, len(static))
        return tuple(axes[axis] if size is None else size for axis, size in enumerate(static))

    def _outer_sizes(self, operand: Operand, signature: Signature) -> tuple[list[Any], list[Any]]:
        """The sizes before and after the starred name, of an input whose rank is unknown."""
        first = self._run_time_sizes(operand, len(signature.leading))
        return first, self._run_time_sizes(operand, -len(signature.trailing))

    def _run_time_sizes(self, operand: Operand, count: int) -> list[tf.Tensor]:
        """The sizes of this many leading axes, or for a negative count of trailing ones."""
        if not count:
            return []
        key = (id(operand.tensor), count)
        if key not in self._axes:
            vector = self._shape_vector(operand)
            if operand.shape is None:
                # If the rank is wrong, the shape's assertion must say so, and not this node.
                zeros = self._constant((0,) * abs(count), self._size_dtype)
                if count > 0:
                    vector = self._joined(vector, zeros)[:count]
                else:
                    vector = self._joined(zeros, vector)[count:]
            self._axes[key] = self._elements(vector, abs(count))
        return self._axes[key]

    @staticmethod
    def _elements(vector: tf.Tensor, count: int) -> list[tf.Tensor]:
        return list(tf.unstack(vector, count))

    def _shape_vector(self, operand: Operand) -> tf.Tensor:
        if _is_static(operand):
            return self._constant(operand.shape, self._size_dtype)
        if not self._shape_vectors:
            args = self.schema.input_args.values()
            unknown = [o for arg in args for _, o in self._labelled(arg) if not _is_static(o)]
            self._shape_vectors = dict(zip(map(id, unknown), self._shapes(unknown), strict=True))
        return self._shape_vectors[id(operand)]

    def _shapes(self, operands: list[Operand]) -> list[tf.Tensor]:
        if _tf_private.inside_xla():
            return [_plain_shape(operand, self._size_dtype) for operand in operands]
        return _true_shapes(operands)

    def _vector(self, expected: Sequence[Any], own: Sequence[Any]) -> tf.Tensor:
        """The expected sizes as a vector, with the input's own where any size fits."""
        sizes = [mine if size is None else size for size, mine in zip(expected, own, strict=True)]
        if not any(map(tf.is_tensor, sizes)):
            return self._constant(tuple(sizes), self._size_dtype)
        return tf.convert_to_tensor(sizes, self._size_dtype)

    def _joined(self, *vectors: tf.Tensor) -> tf.Tensor:
        return tf.concat(list(vectors), self._constant(0, tf.int32))

    def _constant(self, value: object, dtype: tf.DType) -> tf.Tensor:
        """One node for all checks. Otherwise constants would take half of the time to trace."""
        if (value, dtype) not in self._constants:
            self._constants[value, dtype] = tf.constant(value, dtype)
        return self._constants[value, dtype]


class _ConvertedInvocation(TracedInvocation):
    """Collects the conditions on sizes, in ops that converters have."""

    _size_dtype = tf.int32

    def __init__(self, schema: Schema, attrs: Mapping[str, Any], operands: Mapping[str, Any]):
        super().__init__(schema, attrs, operands)
        self.conditions: list[tf.Tensor] = []

    def _assert(self, condition: tf.Tensor, message: str, values: tuple[Any, ...]) -> None:
        if _follows_from_shapes(condition):
            self.conditions.append(tf.reshape(condition, [-1]))

    def _check_ranges(self) -> None:
        pass

    @staticmethod
    def _elements(vector: tf.Tensor, count: int) -> list[tf.Tensor]:
        """Slices, each of which a converter folds once it knows that size."""
        return [vector[at] for at in range(count)]

    def _shapes(self, operands: list[Operand]) -> list[tf.Tensor]:
        return [_plain_shape(operand, self._size_dtype) for operand in operands]


def with_size_checks(call: Invocation, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs, of which those with unknown sizes pass a reshape that fails if any is wrong.

    Converters keep only the nodes whose results are used, so nothing less would last.
    """
    schema = call.schema
    attrs = {name: value for name, value in call.attrs.items() if call.is_set(name)}
    operands = convert(schema, attrs, tensors)
    conditions = _ConvertedInvocation(schema, attrs, operands).validate().conditions
    if not conditions:
        return dict(tensors)
    excess = 1 - tf.cast(tf.reduce_all(tf.concat(conditions, 0)), tf.int32)

    def checked(tensor: tf.Tensor) -> tf.Tensor:
        if tensor.dtype == tf.resource or tensor.shape.is_fully_defined():
            return tensor
        sizes = tf.shape(tensor) + excess
        if tensor.shape.rank is not None:
            sizes = [sizes[i] if size is None else size for i, size in enumerate(tensor.shape)]
        return tf.reshape(tensor, sizes)

    return {name: arg.map(checked, tensors[name]) for name, arg in schema.input_args.items()}


def _follows_from_shapes(tensor: tf.Tensor) -> bool:
    """Whether a tensor is computed from constants and the shapes of others alone."""
    pending, seen = [tensor], set()
    while pending:
        source = pending.pop()
        if isinstance(source, _tf_private.EagerTensor):
            return False
        if source.op not in seen and source.op.type not in ("Const", "Shape", "VariableShape"):
            if not source.op.inputs:
                return False
            seen.add(source.op)
            pending += source.op.inputs
    return True


def _message_parts(message: str, values: tuple[Any, ...]) -> list[Any]:
    """A message as Assert takes it: tensors, and the text between them with other values in it."""
    first, *texts = message.split("{}", len(values))
    parts: list[Any] = [first]
    for value, text in zip(values, texts, strict=True):
        if tf.is_tensor(value):
            parts += [value, text]
        else:
            parts[-1] += f"{value}{text}"
    return [part for part in parts if tf.is_tensor(part) or part]


def _needs_assertion(size: Any, wanted: Any) -> bool:
    """Whether two sizes can only be compared at run time."""
    if wanted is None or wanted is size:
        return False
    return bool(tf.is_tensor(size) or tf.is_tensor(wanted))


def _true_shapes(operands: list[Operand]) -> list[tf.Tensor]:
    """The shapes that the inputs really have.

    Grappler lets what an op demands of its inputs flow backwards, and would fold a plain
    `tf.shape` into the very constant that it is to be compared with.
    """
    tensors = [tf.stop_gradient(each.tensor) for each in operands if not _is_variable(each)]
    shapes: Iterator[tf.Tensor] = iter(())
    if tensors:
        shapes = iter(_shapes_function(tuple(tensor.dtype for tensor in tensors))(*tensors))
    vectors = [_plain_shape(o, tf.int64) if _is_variable(o) else next(shapes) for o in operands]
    for operand, vector in zip(operands, vectors, strict=True):
        vector.set_shape([None if operand.shape is None else len(operand.shape)])
    return vectors


def _plain_shape(operand: Operand, dtype: tf.DType) -> tf.Tensor:
    if _is_variable(operand):
        return tf.cast(variables.current_shape(operand.tensor, operand.dtype), dtype)
    return tf.shape(operand.tensor, dtype)


@functools.cache
def _shapes_function(dtypes: tuple[tf.DType, ...]) -> Any:
    def input_shapes(*tensors: tf.Tensor) -> list[tf.Tensor]:
        return [tf.shape(tensor, tf.int64) for tensor in tensors]

    return tf.function(
        input_shapes,
        input_signature=[tf.TensorSpec(None, dtype) for dtype in dtypes],
        autograph=False,
        experimental_attributes={"_noinline": True},
    )


def _is_variable(operand: Operand) -> bool:
    return bool(operand.tensor.dtype == tf.resource and operand.dtype != "resource")


def _is_static(operand: Operand) -> bool:
    return operand.shape is not None and None not in operand.shape
