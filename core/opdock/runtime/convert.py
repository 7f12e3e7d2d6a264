"""Turns what a caller passes into tensors. Python values take the dtype that the others have."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from opdock.declaration.attrs import TypeAttr
from opdock.declaration.dtypes import dtype_name
from opdock.declaration.invocation import Operand
from opdock.declaration.schema import Arg, Schema
from opdock.errors import SchemaError
from opdock.runtime import _tf_private, variables

_PYTHON_DTYPES = {"b": "bool", "i": "int32", "u": "uint64", "f": "float32", "c": "complex128"}
_NUMBERS = (int, float, complex, np.generic)
_CONVERSION_ERRORS = (TypeError, ValueError, OverflowError, tf.errors.InvalidArgumentError)

FITS_FLOAT32 = 1e38

_GIVEN_NUMBER = "_opdock_given_number"

_ITEMS_SEARCHED = 16
"""How many items of a nested list are searched for a tensor whose dtype the rest must take."""


class _Given(NamedTuple):
    """What the caller gave for one input, or for one element of a list input."""

    arg: Arg
    label: str
    value: Any


def convert(schema: Schema, attrs: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """An `Operand` for each input, a list of them, or None if it is left out."""
    inputs = schema.all_inputs(inputs)
    givens = []
    for arg in schema.input_args.values():
        value = inputs[arg.name]
        if arg.count and not isinstance(value, list | tuple):
            raise SchemaError(
                f"{schema.name}: {arg.name} is a {type(value).__name__}, expected a list of tensors"
            )
        for label, element in arg.labelled(value):
            givens.append(_Given(arg, label, variables.unwrapped(element)))

    dtypes = _Dtypes(schema, attrs, givens)
    operands: dict[str, Any] = {name: [] for name in schema.input_args}
    changed = {}
    for arg, label, value in givens:
        operand = _operand(schema, arg, label, value, dtypes.of(arg, value))
        if arg.resource and arg.resource.changed:
            changed[label] = operand.tensor
        operands[arg.name].append(operand)
    variables.require_distinct(schema.name, changed)
    return {name: arg.value_of(operands[name]) for name, arg in schema.input_args.items()}


def given_number(tensor: tf.Tensor) -> float | None:
    """The number that a caller passed for this 16-bit scalar, before it was rounded.

    It is None for any other tensor. A kernel that computes in float32 can use it in its place.
    """
    return getattr(tensor, _GIVEN_NUMBER, None)


def set_given_number(tensor: tf.Tensor, number: float | None) -> None:
    setattr(tensor, _GIVEN_NUMBER, number)


def _operand(schema: Schema, arg: Arg, label: str, value: Any, dtype: str) -> Operand:
    takes_a_handle = arg.resource is not None or dtype == "resource"
    if takes_a_handle and isinstance(value, tf.Variable):
        # An OpDef does not say which variables change, but an op with no outputs does nothing else.
        is_changed = arg.resource.changed if arg.resource else not schema.output_args
        if is_changed:
            variables.require_one_copy(schema.name, label, value)
        if schema.output_args:
            _tf_private.variable_accessed(value)  # Tapes watch it, as they do when it is read.
    try:
        if arg.resource:
            return _variable(value, dtype)
        return _tensor(value, dtype, is_fixed=arg.dtype == dtype)
    except _CONVERSION_ERRORS as error:
        expected = "a variable or its handle" if arg.resource else f"a tensor of {dtype}"
        raise SchemaError(
            f"{schema.name}: {label} is {value!r:.120}, expected {expected}: {error}"
        ) from None


class _Dtypes:
    """The dtype that each input should have. Validation refuses those that have another."""

    def __init__(self, schema: Schema, attrs: Mapping[str, Any], givens: list[_Given]) -> None:
        self._attributes, self._givens = schema.attributes, givens
        self._bound = dict(attrs)
        variables_first = sorted(givens, key=lambda given: given.arg.resource is None)
        for arg, _, value in variables_first:
            if arg.dtype not in self._bound and (dtype := _own_dtype(arg, value)):
                self._bound[arg.dtype] = dtype

    def of(self, arg: Arg, value: Any) -> str:
        if arg.is_mixed_list:
            return _own_dtype(arg, value) or _dtype_for([value], allowed=(), default=None)
        attr = self._attributes.get(arg.dtype)
        if not isinstance(attr, TypeAttr):
            return arg.dtype
        if arg.dtype not in self._bound:
            values = [given.value for given in self._givens if given.arg.dtype == arg.dtype]
            default = None if attr.required else attr.default
            self._bound[arg.dtype] = _dtype_for(values, attr.allowed, default)
        return str(self._bound[arg.dtype])


def _own_dtype(arg: Arg, value: Any) -> str | None:
    """The dtype of a tensor, variable or array. Python values and numpy scalars give None."""
    if isinstance(value, tf.Tensor | tf.Variable):
        if arg.resource and value.dtype == tf.resource:
            spec = _tf_private.handle_spec(value)
            return None if spec is None else _name(spec.dtype)
        return _name(value.dtype)
    if isinstance(value, np.ndarray) and not arg.resource:
        try:
            return dtype_name(value.dtype)
        except ValueError:
            return None
    if isinstance(value, list | tuple):
        for item in value[:_ITEMS_SEARCHED]:
            if dtype := _own_dtype(arg, item):
                return dtype
    return None


def _dtype_for(values: list[Any], allowed: tuple[str, ...], default: Any) -> str:
    """The dtype for values that have no tensor beside them: the first that the op allows."""
    leaves = tf.nest.flatten(values)
    natural = _python_dtype(leaves)
    wider = "int64" if natural == "int32" else None
    for dtype in (_numpy_dtype(leaves), natural, default, wider, "float32"):
        if dtype and (dtype in allowed or not allowed):
            return dtype
    return allowed[0]


def _numpy_dtype(leaves: list[Any]) -> str | None:
    """The common dtype of the numpy scalars, if there are any and the other numbers fit it."""
    dtypes = {leaf.dtype for leaf in leaves if isinstance(leaf, np.generic)}
    if not dtypes:
        return None
    others = [x for x in leaves if isinstance(x, _NUMBERS) and not isinstance(x, np.generic)]
    try:
        dtype = dtype_name(np.result_type(*dtypes))
        if others:
            _exactly(np.array(others), dtype)
    except _CONVERSION_ERRORS:
        return None
    return dtype


def _python_dtype(leaves: list[Any]) -> str | None:
    """The dtype that TensorFlow gives such Python values."""
    if any(isinstance(leaf, str | bytes) for leaf in leaves):
        return "string"
    numbers = np.array([leaf for leaf in leaves if isinstance(leaf, _NUMBERS)])
    if not numbers.size:
        return None
    if numbers.dtype.kind == "i" and (numbers.min() < -(2**31) or numbers.max() >= 2**31):
        return "int64"
    return _PYTHON_DTYPES.get(numbers.dtype.kind)


def _tensor(value: Any, dtype: str, is_fixed: bool) -> Operand:
    if type(value) is float and dtype in ("float32", "float64") and abs(value) < FITS_FLOAT32:
        # An optimizer's scalars would otherwise cost more than its update.
        return Operand(tf.constant(value, dtype), dtype, ())
    if isinstance(value, tf.Variable):
        # Ops of TensorFlow 1 change a reference variable through its own tensor.
        is_reference = not hasattr(type(value), "handle") and not tf.executing_eagerly()
        if is_reference:
            value = value.op.outputs[0]
        else:
            value = value.handle if dtype == "resource" else tf.convert_to_tensor(value)
    elif isinstance(value, np.ndarray):
        adapts = is_fixed and value.dtype.kind in "iu" and tf.as_dtype(dtype).is_integer
        value = tf.convert_to_tensor(_exactly(value, dtype) if adapts else value)
    elif not isinstance(value, tf.Tensor):
        value = _from_python(value, dtype)
    return Operand(value, _name(value.dtype), static_shape(value.shape))


def _from_python(value: Any, dtype: str) -> tf.Tensor:
    if value is None:
        raise TypeError("None has no value")
    target = tf.as_dtype(dtype)
    leaves = tf.nest.flatten(value) if isinstance(value, list | tuple) else [value]
    if target.is_numeric and all(isinstance(leaf, _NUMBERS) for leaf in leaves):
        tensor = tf.convert_to_tensor(_exactly(np.asarray(value), dtype))
        if dtype in ("float16", "bfloat16") and isinstance(value, _NUMBERS):
            set_given_number(tensor, float(value.real))
        return tensor
    return tf.convert_to_tensor(value, target)


def _exactly(array: np.ndarray, dtype: str) -> np.ndarray:
    """The array in that dtype. Floats are rounded, but nothing is truncated or overflows."""
    target = tf.as_dtype(dtype)
    # To numpy, bfloat16 and float8 are of the kind V.
    if target.is_complex:
        kinds = "iufcV"
    elif target.is_floating:
        kinds = "iufV"
    else:
        kinds = "iu"
    if array.size and array.dtype.kind not in kinds:
        raise TypeError(f"{array.dtype} does not convert to it")
    with np.errstate(over="ignore"):
        cast = array.astype(target.as_numpy_dtype)
    overflows = cast != array if target.is_integer else np.isfinite(array) & ~np.isfinite(cast)
    if overflows.any():
        raise OverflowError("it is out of that range")
    return cast


def _variable(value: Any, dtype: str) -> Operand:
    if isinstance(value, tf.Variable) and hasattr(value, "handle"):
        handle, shape, dtype = value.handle, value.shape, _name(value.dtype)
    elif isinstance(value, tf.Tensor) and value.dtype == tf.resource:
        handle, shape = value, tf.TensorShape(None)
        if (spec := _tf_private.handle_spec(value)) is not None:
            shape, dtype = spec.shape, _name(spec.dtype)
    else:
        raise TypeError(f"it is a {type(value).__name__}")
    if tf.executing_eagerly() and not shape.is_fully_defined():
        shape = tf.TensorShape(variables.current_shape(handle, dtype).numpy())
    return Operand(handle, dtype, static_shape(shape), value.device)


def static_shape(shape: tf.TensorShape) -> tuple[int | None, ...] | None:
    return None if shape.rank is None else tuple(shape.as_list())


@functools.cache
def _name(dtype: tf.DType) -> str:
    return str(dtype.base_dtype.name)
