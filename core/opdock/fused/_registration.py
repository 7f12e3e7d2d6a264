"""Registers compiled code with TensorFlow, as the CPU kernel of a new op."""

import ctypes
import functools
import itertools
import re
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import tensorflow as tf

from opdock.contracts.judging import Array
from opdock.errors import PluginError
from opdock.fused._machine import tensorflow_library
from opdock.fused._signature import Signature, Variable
from opdock.runtime import _tf_private


def register(
    name: str, signature: Signature, compute: int, gradient: Callable[..., Any]
) -> Callable[..., Any]:
    """Define an op and its kernel. Returns a function that takes the op's inputs in order."""
    op = _free_op_name(name)
    definition = _function("TF_NewOpDefinitionBuilder", c_void_p, c_char_p)(op.encode())
    add_input = _function("TF_OpDefinitionBuilderAddInput", None, c_void_p, c_char_p)
    add_output = _function("TF_OpDefinitionBuilderAddOutput", None, c_void_p, c_char_p)
    for add, prefix, parameters in (
        (add_input, "input", signature.inputs),
        (add_output, "output", signature.outputs),
    ):
        for index, each in enumerate(parameters):
            dtype = "resource" if isinstance(each.declared, Variable) else each.declared.dtype
            add(definition, f"{prefix}_{index}: {dtype}".encode())
    # Static shapes are set from Python, as each node is made.
    _function("TF_OpDefinitionBuilderSetShapeInferenceFunction", None, c_void_p, c_void_p)(
        definition, tensorflow_library().TF_ShapeInferenceContextSetUnknownShape
    )
    _checked("TF_RegisterOpDefinition", definition)

    new_builder = _function("TF_NewKernelBuilder", c_void_p, c_char_p, c_char_p, *[c_void_p] * 3)
    _checked(
        "TF_RegisterKernelBuilder", b"opdock", new_builder(op.encode(), b"CPU", None, compute, None)
    )
    tf.RegisterGradient(op)(gradient)
    return _tf_private.generate_wrapper(_tf_private.op_def(op))


def constant(value: Array) -> int:
    """The address of a new TF_Tensor with this value, which is never deleted."""
    allocate = _function("TF_AllocateTensor", c_void_p, c_int, c_void_p, c_int, c_size_t)
    shape = (c_int64 * value.ndim)(*value.shape)
    tensor = allocate(tf.as_dtype(value.dtype).as_datatype_enum, shape, value.ndim, value.nbytes)
    data = _function("TF_TensorData", c_void_p, c_void_p)(tensor)
    ctypes.memmove(data, value.tobytes(), value.nbytes)
    return int(tensor)


def _free_op_name(name: str) -> str:
    """The op's name. It gets a number if it is taken, as when a notebook's cell runs again."""
    plain = "OpdockFused" + re.sub("[^A-Za-z0-9]", "", name.title())
    numbered = (f"{plain}_{number}" for number in itertools.count(2))
    return next(op for op in itertools.chain([plain], numbered) if not _tf_private.op_def(op))


@functools.cache
def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, tensorflow_library()))


def _checked(name: str, *arguments: Any) -> None:
    """Call a function that takes pointers and then a status, and raise what that holds."""
    status = _function("TF_NewStatus", c_void_p)()
    try:
        _function(name, None, *[c_void_p] * (len(arguments) + 1))(*arguments, status)
        if _function("TF_GetCode", c_int, c_void_p)(status):
            raise PluginError(_function("TF_Message", c_char_p, c_void_p)(status).decode())
    finally:
        _function("TF_DeleteStatus", None, c_void_p)(status)
