"""Validation while tracing: what is unknown until run time becomes assertions in the graph."""

import functools
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from opdock.declaration.invocation import Bounds, Invocation, Operand
from opdock.declaration.schema import Schema
from opdock.declaration.shapes import Signature
from opdock.runtime import _tf_private, variables


class TracedInvocation(Invocation):
    """The kernel's nodes must wait for `assertions`. A call that is all known adds no node."""

    def __init__(self, schema: Schema, attrs: Mapping[str, Any], operands: Mapping[str, Any]):
        super().__init__(schema, attrs, operands)
        self.assertions: list[tf.Operation] = []
        self._shape_vectors: dict[int, tf.Tensor] = {}
        self._axes: dict[tuple[int, int], tf.Tensor] = {}
        self._rests: dict[str, tf.Tensor] = {}

    def shape(self, name: str, index: int | None = None) -> tuple[Any, ...] | None:
        operand = self._operand(name, index)
        signature = self.schema.input_args[name].signature(self.attrs)
        declared = signature.expand(self._ranks) if signature else None
        dims = declared if operand.shape is None else operand.shape
        return None if dims is None else self._sizes_of(operand, len(dims))

    def element_count(self, name: str, index: int | None = None) -> Any:
        if self.shape(name, index) is None:
            return tf.reduce_prod(self._shape_vector(self._operand(name, index)))
        return super().element_count(name, index)

    def require(self, condition: Any, message: str, *values: Any) -> None:
        if not tf.is_tensor(condition):
            super().require(condition, message, *("?" if tf.is_tensor(v) else v for v in values))
            return
        if _tf_private.inside_xla():
            return
        texts = f"{self.schema.name}: {message}".split("{}", len(values))
        data: list[Any] = texts[:1]
        for value, text in zip(values, texts[1:], strict=True):
            if tf.is_tensor(value):
                data += [value, text]
            else:
                data[-1] += f"{value}{text}"
        holds = tf.reduce_all(condition)
        # The strings in a message can only live on a CPU.
        device_type = tf.DeviceSpec.from_string(holds.device).device_type
        with nullcontext() if device_type in (None, "CPU") else tf.device("/device:CPU:0"):
            data = [item for item in data if tf.is_tensor(item) or item]
            self.assertions.append(tf.raw_ops.Assert(condition=holds, data=data, summarize=8))

    def _known(self, operand: Operand) -> np.ndarray | None:
        value = tf.get_static_value(operand.tensor)
        return None if value is None else np.asarray(value)

    def _scalar(self, name: str) -> Any:
        value = self.value(name)
        return tf.cast(tf.reshape(value, []), tf.int64) if tf.is_tensor(value) else int(value)

    def _at_least(self, size: Any, minimum: int) -> Any:
        return tf.maximum(size, minimum) if tf.is_tensor(size) else max(size, minimum)

    def _solve_at_run_time(self, shaped: list[tuple[str, Operand, Signature]]) -> None:
        self._solve(
            [
                (label, self._sizes_of(operand, len(sig.expand(self._ranks) or sig.dims)), sig)
                for label, operand, sig in shaped
                if not _is_static(operand)
            ]
        )

    def _check_signature(self, label: str, operand: Operand, signature: Signature) -> None:
        if signature.rest is None or signature.rest in self._ranks:
            super()._check_signature(label, operand, signature)
            return
        # No input says how many sizes `rest` stands for, so whole vectors are compared.
        rest = self._shape_vector(operand)[len(signature.dims) :]
        rest = self._rests.setdefault(signature.rest, rest)
        source = self._sources.setdefault(signature.rest, label)
        leading = self._vector(operand, [dim and dim(self.sizes) for dim in signature.dims])
        expected = tf.concat([leading, rest], 0)
        self._assert_shape(
            label, operand, expected, f"({signature.text}) = ", f"{signature.rest} from {source}"
        )

    def _require_shape(
        self, label: str, operand: Operand, expected: tuple[Any, ...], formula: str, because: str
    ) -> None:
        super()._require_shape(label, operand, expected, formula, because)
        if operand.shape is None or any(
            want is not None and want is not size and (tf.is_tensor(want) or tf.is_tensor(size))
            for size, want in zip(self._sizes_of(operand, len(expected)), expected, strict=True)
        ):
            self._assert_shape(label, operand, self._vector(operand, expected), formula, because)

    def _assert_shape(
        self, label: str, operand: Operand, expected: tf.Tensor, formula: str, because: str
    ) -> None:
        shape = self._shape_vector(operand)
        # Joined both ways round, they have one length even if the ranks differ.
        end = tf.constant([-2], tf.int64)
        same = tf.equal(tf.concat([shape, end, expected], 0), tf.concat([expected, end, shape], 0))
        message = (
            f"{label} has shape {{}}, expected {formula}{{}}{'; ' if because else ''}{because}"
        )
        self.require(same, message, shape, expected)

    def _check_bounds(self, bounds: Bounds, label: str, operand: Operand) -> None:
        known = self._known(operand)
        if known is not None and not tf.is_tensor(bounds.low) and not tf.is_tensor(bounds.high):
            bounds.check(label, known)
            return
        values = tf.cast(operand.tensor, tf.int64)
        # A GPU has no Min for int64. The least value is only shown, so it may be rounded.
        low = tf.cast(tf.reduce_min(tf.cast(values, tf.float64)), tf.int64)
        high = tf.reduce_max(values)
        self.require(
            (values >= bounds.low) & (values <= bounds.high),
            f"{label} has values from {{}} to {{}}, expected {{}} to {{}}{bounds.meaning}",
            *(low, high, bounds.low, bounds.high),
        )

    def _vector(self, operand: Operand, expected: Any) -> tf.Tensor:
        """Sizes as a vector, with the operand's own where any size fits."""
        own = self._sizes_of(operand, len(expected))
        sizes = [mine if size is None else size for mine, size in zip(own, expected, strict=True)]
        return tf.convert_to_tensor(sizes, tf.int64)

    def _sizes_of(self, operand: Operand, rank: int) -> tuple[Any, ...]:
        static = (None,) * rank if operand.shape is None else operand.shape
        return tuple(self._axis(operand, i) if s is None else s for i, s in enumerate(static))

    def _axis(self, operand: Operand, axis: int) -> tf.Tensor:
        key = (id(operand.tensor), axis)
        if key not in self._axes:
            vector = self._shape_vector(operand)
            if operand.shape is None:  # The rank may be too low, and its own assertion says so.
                vector = tf.concat([vector, tf.constant([0] * (axis + 1), tf.int64)], 0)
            self._axes[key] = vector[axis]
        return self._axes[key]

    def _shape_vector(self, operand: Operand) -> tf.Tensor:
        if _is_static(operand):
            return tf.constant(operand.shape, tf.int64)
        if not self._shape_vectors:
            args = self.schema.input_args.values()
            unknown = [o for arg in args for _, o in self._labelled(arg) if not _is_static(o)]
            self._shape_vectors = dict(zip(map(id, unknown), _true_shapes(unknown), strict=True))
        return self._shape_vectors[id(operand)]


def _true_shapes(operands: list[Operand]) -> list[tf.Tensor]:
    """The shapes that the inputs really have.

    Grappler lets what an op demands of its inputs flow backwards, and would fold a plain
    `tf.shape` into the very constant that it is to be compared with.
    """
    is_variable = [o.tensor.dtype == tf.resource and o.dtype != "resource" for o in operands]
    tensors = [
        tf.stop_gradient(operand.tensor)
        for operand, variable in zip(operands, is_variable, strict=True)
        if not variable
    ]
    shapes = iter(_shapes_function(tuple(t.dtype for t in tensors))(*tensors) if tensors else ())
    vectors = [
        variables.current_shape(operand.tensor, operand.dtype) if variable else next(shapes)
        for operand, variable in zip(operands, is_variable, strict=True)
    ]
    for operand, vector in zip(operands, vectors, strict=True):
        vector.set_shape([None if operand.shape is None else len(operand.shape)])
    return vectors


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


def _is_static(operand: Operand) -> bool:
    return operand.shape is not None and None not in operand.shape
