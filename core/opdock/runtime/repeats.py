"""An eager call whose inputs are like those of an earlier one, and so need no new validation."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from opdock.declaration.invocation import Operand
from opdock.declaration.schema import Schema
from opdock.runtime import _tf_private, variables
from opdock.runtime._tf_private import EagerTensor, ResourceVariable, eager_dtype, eager_shape
from opdock.runtime.convert import FITS_FLOAT32

CallPlan = Callable[[Mapping[str, Any]], Any]


def key_of(device: str, inputs: Mapping[str, Any]) -> object:
    """All that validation reads of tensors, plain variables and floats. None for other inputs."""
    values = inputs.values()
    try:
        return device, *inputs, *map(eager_shape, values), *map(eager_dtype, values)
    except TypeError:  # Not all are tensors.
        kinds = tuple(map(_kind_of, values))
        return None if None in kinds else (device, *inputs, *kinds)


def plan_for_like_inputs(
    schema: Schema, inputs: Mapping[str, Any], operands: Mapping[str, Operand], plan: CallPlan
) -> CallPlan | None:
    """`plan`, for unconverted inputs with the key of these. None if the key does not settle it."""
    conversions: dict[str, Callable[[Any], tf.Tensor]] = {}
    for name, value in inputs.items():
        dtype = operands[name].tensor.dtype
        if type(value) is EagerTensor:
            if schema.input_args[name].resource:  # A handle says nothing of its variable.
                return None
        elif type(value) is float:
            if dtype not in (tf.float32, tf.float64):
                return None
            conversions[name] = functools.partial(_tf_private.eager_tensor, dtype=dtype)
        elif dtype == tf.resource:
            conversions[name] = _watched_handle if schema.output_args else _handle
        else:
            conversions[name] = tf.convert_to_tensor
    left_out = dict.fromkeys(schema.input_args.keys() - inputs.keys())
    changed = [name for name in schema.changed_inputs if name in inputs]

    def run(given: Mapping[str, Any]) -> Any:
        tensors = {**given, **left_out}
        for name, conversion in conversions.items():
            tensors[name] = conversion(given[name])
        variables.require_distinct(schema.name, {name: tensors[name] for name in changed})
        return plan(tensors)

    return run if conversions or left_out else plan


def _kind_of(value: Any) -> object:
    if type(value) is EagerTensor:
        return eager_shape(value), eager_dtype(value)
    if type(value) is float and abs(value) < FITS_FLOAT32:
        return float
    if type(value) is ResourceVariable and value.shape.is_fully_defined():
        return tuple(value.shape), value.dtype.as_datatype_enum, value.device
    return None


def _handle(variable: tf.Variable) -> tf.Tensor:
    return variable.handle


def _watched_handle(variable: tf.Variable) -> tf.Tensor:
    _tf_private.variable_accessed(variable)  # Tapes watch it, as they do when it is read.
    return variable.handle
