"""Turns what a caller passes into tensors. Python values take the dtype that the others have."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from opdock.declaration.attrs import TypeAttr
from opdock.declaration.dtypes import dtype_name
from opdock.declaration.invocation import Operand
from opdock.declaration.schema import Arg, Schema
from opdock.errors import SchemaError
from opdock.runtime import _tf_private

_PYTHON_DTYPES = {"b": "bool", "i": "int32", "u": "uint64", "f": "float32", "c": "complex128"}
_REFUSALS = (TypeError, ValueError, OverflowError, tf.errors.InvalidArgumentError)


def convert(schema: Schema, attrs: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """An `Operand` for each input, or a list of them."""
    schema.check_input_names(inputs)
    slots: list[tuple[Arg, str, Any]] = []
    for arg in schema.input_args.values():
        value = inputs[arg.name]
        if arg.count and not isinstance(value, list | tuple):
            raise SchemaError(
                f"{schema.name}: {arg.name} is a {type(value).__name__}, expected a list of tensors"
            )
        slots += [(arg, label, _unwrapped(element)) for label, element in arg.labelled(value)]

    dtypes = _Dtypes(schema, attrs, slots)
    operands: dict[str, Any] = {name: [] for name in schema.input_args}
    for arg, label, value in slots:
        dtype = dtypes.of(arg, value)
        try:
            if arg.resource:
                operand = _variable(value, dtype)
            else:
                operand = _tensor(value, dtype, is_fixed=arg.dtype == dtype)
        except _REFUSALS as error:
            expected = "a variable or its handle" if arg.resource else f"a tensor of {dtype}"
            raise SchemaError(
                f"{schema.name}: {label} is {value!r:.120}, expected {expected}: {error}"
            ) from None
        if arg.count:
            operands[arg.name].append(operand)
        else:
            operands[arg.name] = operand
    return operands


class _Dtypes:
    """The dtype that each input should have. Validation refuses those that have another."""

    def __init__(self, schema: Schema, attrs: Mapping[str, Any], slots: list[tuple[Arg, str, Any]]):
        self._attributes, self._slots = schema.attributes, slots
        self._bound = dict(attrs)
        for arg, _, value in sorted(slots, key=lambda slot: slot[0].resource is None):
            if arg.dtype not in self._bound and (dtype := _own_dtype(arg, value)):
                self._bound[arg.dtype] = dtype

    def of(self, arg: Arg, value: Any) -> str:
        attr = self._attributes.get(arg.dtype)
        if arg.is_mixed_list:
            return _own_dtype(arg, value) or _natural_dtype([value]) or "float32"
        if not isinstance(attr, TypeAttr):
            return arg.dtype
        if arg.dtype not in self._bound:
            natural = _natural_dtype([v for other, _, v in self._slots if other.dtype == arg.dtype])
            options = [natural, attr.default, "int64" if natural == "int32" else None, "float32"]
            fitting = (o for o in options if isinstance(o, str) and o in (attr.allowed or (o,)))
            self._bound[arg.dtype] = next(fitting, None) or attr.allowed[0]
        return str(self._bound[arg.dtype])


def _unwrapped(value: Any) -> Any:
    # A Keras 3 variable is no tf.Variable, but holds one.
    held = getattr(value, "value", None) if hasattr(type(value), "handle") else None
    return held if isinstance(held, tf.Variable) else value


def _own_dtype(arg: Arg, value: Any) -> str | None:
    """None for Python values and numpy scalars, which adapt."""
    if isinstance(value, tf.Tensor | tf.Variable):
        if arg.resource and value.dtype == tf.resource:
            spec = _tf_private.handle_spec(value)
            return spec and _name(spec.dtype)
        return _name(value.dtype)
    if isinstance(value, np.ndarray) and not arg.resource:
        return _array_dtype(value)
    if isinstance(value, list | tuple):
        return next(filter(None, (_own_dtype(arg, item) for item in value[:16])), None)
    return None


def _array_dtype(array: np.ndarray) -> str | None:
    try:
        return dtype_name(array.dtype)
    except ValueError:
        return None


def _natural_dtype(values: list[Any]) -> str | None:
    leaves = tf.nest.flatten(values)
    if any(isinstance(leaf, str | bytes) for leaf in leaves):
        return "string"
    numbers = np.array(
        [leaf for leaf in leaves if isinstance(leaf, int | float | complex | np.generic)]
    )
    if not numbers.size:
        return None
    if numbers.dtype.kind == "i" and np.abs(numbers).max() >= 2**31:
        return "int64"
    return _PYTHON_DTYPES.get(numbers.dtype.kind)


def _tensor(value: Any, dtype: str, is_fixed: bool) -> Operand:
    if isinstance(value, tf.Variable):
        # Ops of TensorFlow 1 change a reference variable through its own tensor.
        is_reference = not hasattr(value, "handle") and not tf.executing_eagerly()
        if is_reference:
            value = value.op.outputs[0]
        else:
            value = value.handle if dtype == "resource" else tf.convert_to_tensor(value)
    elif isinstance(value, np.ndarray):
        adapts = is_fixed and value.dtype.kind in "iu" and tf.as_dtype(dtype).is_integer
        value = tf.convert_to_tensor(_exactly(value, dtype) if adapts else value)
    elif not isinstance(value, tf.Tensor):
        value = _from_python(value, dtype)
    return Operand(value, _name(value.dtype), _static_shape(value.shape))


def _from_python(value: Any, dtype: str) -> tf.Tensor:
    if value is None:
        raise TypeError("None has no value")
    target = tf.as_dtype(dtype)
    leaves = tf.nest.flatten(value) if isinstance(value, list | tuple) else [value]
    if target.is_numeric and all(isinstance(x, int | float | complex | np.generic) for x in leaves):
        return tf.convert_to_tensor(_exactly(np.asarray(value), dtype))
    return tf.convert_to_tensor(value, target)


def _exactly(array: np.ndarray, dtype: str) -> np.ndarray:
    """The array in that dtype. Floats are rounded, but nothing is truncated or wrapped around."""
    target = tf.as_dtype(dtype)
    kinds = "iufcV" if target.is_complex else "iufV" if target.is_floating else "iu"
    if array.size and array.dtype.kind not in kinds:
        raise TypeError(f"{array.dtype} does not convert to it")
    cast = array.astype(target.as_numpy_dtype)
    if target.is_integer and not np.array_equal(cast, array):
        raise OverflowError("it is out of that range")
    return cast


def _variable(value: Any, dtype: str) -> Operand:
    if isinstance(value, tf.Variable) and hasattr(value, "handle"):
        handle, spec, device = value.handle, value, value.device
    elif isinstance(value, tf.Tensor) and value.dtype == tf.resource:
        handle, spec, device = value, _tf_private.handle_spec(value), value.device
    else:
        raise TypeError(f"it is a {type(value).__name__}")
    if tf.executing_eagerly() and (spec is None or not spec.shape.is_fully_defined()):
        shape = variable_shape(handle, dtype).numpy()
        spec = tf.TensorSpec(shape, spec.dtype if spec else dtype)
    if spec is None:
        return Operand(handle, dtype, None, device)
    return Operand(handle, _name(spec.dtype), _static_shape(spec.shape), device)


def variable_shape(handle: tf.Tensor, dtype: str) -> tf.Tensor:
    if _tf_private.handle_spec(handle):
        return tf.raw_ops.VariableShape(input=handle, out_type=tf.int64)
    # A read may copy, but it raises where the dtype is wrong; a kernel would abort the process.
    return tf.shape(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype), tf.int64)


def _static_shape(shape: tf.TensorShape) -> tuple[int | None, ...] | None:
    return None if shape.rank is None else tuple(shape.as_list())


@functools.cache
def _name(dtype: tf.DType) -> str:
    return str(dtype.base_dtype.name)
