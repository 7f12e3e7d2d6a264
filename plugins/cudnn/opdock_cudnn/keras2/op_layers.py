"""The layers that tf.keras made for slicing and arithmetic on tensors, as `keras.ops`.

From TensorFlow 2.4 on such a layer names a Python function, and before that it holds one node.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from opdock_cudnn.keras2.connections import LayerCall, tensors_of, unmasked
from opdock_cudnn.keras2.saved_files import Config, settings_of


def _dtype_of(*values: Any) -> str:
    return str(next(value.dtype for value in values if isinstance(value, keras.KerasTensor)))


def _operands(*values: Any) -> list[Any]:
    """Gives lists of numbers the dtype of the tensor beside them, as TensorFlow does."""
    dtype = _dtype_of(*values)
    return [np.asarray(v, dtype) if isinstance(v, list | tuple) else v for v in values]


def _in_dtype(dtype: str, result: Any) -> Any:
    """Keras widens narrow integers, where TensorFlow lets them wrap."""
    return ops.cast(result, dtype) if keras.backend.is_int_dtype(dtype) else result


def _binary(op: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def apply(x: Any, y: Any = None, *, other: Any = None) -> Any:
        if y is None and other is None:
            raise ValueError("the file does not record its second operand")
        return op(*_operands(x, other if y is None else y))

    return apply


def _unary(op: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda x: op(x)  # Without the further arguments, whose meaning may differ.


def _reduction(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis=None, keepdims=False: _in_dtype(x.dtype, op(x, axis, keepdims))


def _mean(x: Any, axis: Any, keepdims: bool) -> Any:
    """TensorFlow's mean of integers is an integer, rounded towards zero."""
    if not keras.backend.is_int_dtype(x.dtype):
        return ops.mean(x, axis, keepdims)
    wide = ops.cast(x, "int64")
    total, count = (ops.sum(terms, axis, keepdims) for terms in (wide, ops.ones_like(wide)))
    return ops.sign(total) * (ops.abs(total) // count)


def _divide(x: Any, y: Any) -> Any:
    """TensorFlow divides int32 in float64, and Keras in float32."""
    if _dtype_of(x, y) in ("int32", "uint32"):
        x, y = (ops.cast(v, "float64") if isinstance(v, keras.KerasTensor) else v for v in (x, y))
    return ops.divide(x, y)


def _matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    a, b = _operands(a, b)
    a, b = _swapped(a) if transpose_a else a, _swapped(b) if transpose_b else b
    if not keras.backend.is_int_dtype(dtype := _dtype_of(a, b)):
        return ops.matmul(a, b)
    # Keras would multiply them as floats, which lose digits.
    return _in_dtype(dtype, ops.sum(ops.multiply(a[..., None], b[..., None, :, :]), axis=-2))


def _swapped(matrices: Any) -> Any:
    swap = np.swapaxes if isinstance(matrices, np.ndarray) else ops.swapaxes
    return swap(matrices, -1, -2)


def _reshape(x: Any, shape: Any) -> Any:
    if not all(isinstance(size, int) for size in shape):
        raise ValueError("its shape is computed while the model runs")
    return ops.reshape(x, tuple(shape))


def _split(x: Any, num_or_size_splits: Any, axis: int = 0) -> Any:
    if isinstance(num_or_size_splits, int):
        return ops.split(x, num_or_size_splits, axis)
    sizes = list(num_or_size_splits)
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.shape[axis] - sum(sizes) - 1
    return ops.split(x, np.cumsum(sizes[:-1]).tolist(), axis)


def _l2_normalize(x: Any, axis: Any = None, epsilon: float = 1e-12) -> Any:
    return x * ops.rsqrt(ops.maximum(ops.sum(ops.square(x), axis, keepdims=True), epsilon))


def _get_item(x: Any, slice_spec: Any) -> Any:
    parts = slice_spec if isinstance(slice_spec, list | tuple) else [slice_spec]
    if any(isinstance(part, keras.KerasTensor) for part in keras.tree.flatten(parts)):
        raise ValueError("its index is computed while the model runs")
    key = [slice(p["start"], p["stop"], p["step"]) if isinstance(p, dict) else p for p in parts]
    return x[tuple(key)]


def _strided_slice(x: Any, begin: Any, end: Any, strides: Any, **masks: int) -> Any:
    key: list[Any] = []
    for position, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        flags = {name for name, bits in masks.items() if bits >> position & 1}
        if "ellipsis_mask" in flags:
            key.append(Ellipsis)
        elif "new_axis_mask" in flags:
            key.append(None)
        elif "shrink_axis_mask" in flags:
            key.append(start)
        else:
            first = None if "begin_mask" in flags else start
            key.append(slice(first, None if "end_mask" in flags else stop, step))
    return x[tuple(key)]


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": _binary(ops.add),
    "subtract": _binary(ops.subtract),
    "multiply": _binary(ops.multiply),
    "truediv": _binary(_divide),
    "floor_div": _binary(ops.floor_divide),
    "floormod": _binary(lambda x, y: _in_dtype(_dtype_of(x, y), ops.mod(x, y))),
    "pow": _binary(ops.power),
    "maximum": _binary(ops.maximum),
    "minimum": _binary(ops.minimum),
    "squared_difference": _binary(lambda x, y: ops.square(ops.subtract(x, y))),
    **{
        name: _binary(getattr(ops, name))
        for name in (
            *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
            *("logical_and", "logical_or"),
        )
    },
    **{
        name: _unary(getattr(ops, name))
        for name in (
            *("abs", "negative", "sign", "square", "sqrt", "rsqrt", "exp", "log", "log1p"),
            *("sin", "cos", "tanh", "sigmoid", "relu", "softplus", "floor", "logical_not"),
            *("stop_gradient", "zeros_like", "ones_like"),
        )
    },
    **{
        f"reduce_{name}": _reduction(getattr(ops, name))
        for name in ("sum", "max", "min", "prod", "any", "all")
    },
    "reduce_mean": _reduction(_mean),
    "identity": lambda x: x,
    "softmax": lambda x, axis=-1: ops.softmax(x, axis),
    "l2_normalize": _l2_normalize,
    "matmul": _matmul,
    "cast": lambda x, dtype: ops.cast(x, dtype),
    "clip_by_value": lambda x, clip_value_min, clip_value_max: ops.clip(
        x, clip_value_min, clip_value_max
    ),
    "where": lambda condition, x, y: ops.where(condition, x, y),
    "concat": lambda values, axis: ops.concatenate(_operands(*values), axis),
    "stack": lambda values, axis=0: ops.stack(_operands(*values), axis),
    "split": _split,
    "unstack": lambda x, num=None, axis=0: ops.unstack(x, num, axis),
    "expand_dims": lambda x, axis: ops.expand_dims(x, axis),
    "squeeze": lambda x, axis=None: ops.squeeze(x, axis),
    "reshape": _reshape,
    "transpose": lambda x, perm=None: ops.transpose(x, perm),
    "tile": lambda x, multiples: ops.tile(x, multiples),
    "reverse": lambda x, axis: functools.reduce(ops.flip, axis, x),
    "getitem": _get_item,
    "strided_slice": _strided_slice,
}
"""By the last part of TensorFlow's name for each, and with TensorFlow's argument names."""

_SYNONYMS = {
    "divide": "truediv",
    "floordiv": "floor_div",
    "mod": "floormod",
    "eq": "equal",
    "ne": "not_equal",
}
# Functions with the last name of one above, and another meaning.
_DIFFERENT = ("compat.v1.where", "sparse.", "ragged.", "strings.", "experimental.", "image.")
_NODES = {
    "Add": "add",
    "AddV2": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "RealDiv": "truediv",
    "Pow": "pow",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "Neg": "negative",
    **{name: name.lower() for name in ("Abs", "Square", "Sqrt", "Rsqrt", "Exp", "Log", "Tanh")},
    **{name: name.lower() for name in ("Sigmoid", "Relu", "Softmax", "Identity", "Reshape")},
    **{name: f"reduce_{name.lower()}" for name in ("Sum", "Mean", "Max", "Min", "Prod")},
    **dict.fromkeys(("MatMul", "BatchMatMul", "BatchMatMulV2"), "matmul"),
    "ConcatV2": "concat",
    "Pack": "stack",
    "ExpandDims": "expand_dims",
    "Squeeze": "squeeze",
    "Transpose": "transpose",
    "StridedSlice": "strided_slice",
    "Tile": "tile",
}
_NODE_ATTRIBUTES = {
    "keep_dims": "keepdims",
    "squeeze_dims": "axis",
    "adj_x": "transpose_a",
    "adj_y": "transpose_b",
}


def step(saved: Config) -> LayerCall:
    """The step for a saved op layer. Raises `ValueError` if Keras 3 has no such op."""
    settings = settings_of(saved)
    if saved["class_name"] == "TensorFlowOpLayer":
        return _node_step(settings["node_def"], settings.get("constants") or {})
    symbol = settings["function"]
    name = symbol.rpartition(".")[2]
    name = _SYNONYMS.get(name, name)
    if name not in FUNCTIONS or symbol.startswith(_DIFFERENT):
        raise ValueError(f"it calls tf.{symbol}, which has no counterpart in a Keras 3 file")

    def call(inputs: Any, options: Config) -> Any:
        # Flags at their default of False, such as `conjugate`, need no counterpart.
        arguments = {
            key: value
            for key, value in tensors_of(options).items()
            if key not in ("name", "training") and value is not False
        }
        return unmasked(FUNCTIONS[name](tensors_of(inputs), **arguments))

    return call


def _node_step(node: Any, constants: Config) -> LayerCall:
    if not isinstance(node, dict):
        raise ValueError("it holds a node in the binary form of TensorFlow 1.14")
    if node["op"] not in _NODES:
        raise ValueError(f"it runs the op {node['op']}, which has no counterpart in a Keras 3 file")
    function, attributes = FUNCTIONS[_NODES[node["op"]]], _attributes(node)

    def call(inputs: Any, _: Config) -> Any:
        operands = keras.tree.flatten(tensors_of(inputs))
        for index in sorted(constants, key=int):
            operands.insert(int(index), constants[index])
        if node["op"] == "ConcatV2":
            operands = [operands[:-1], operands[-1]]
        elif node["op"] == "Pack":
            operands = [operands]
        return unmasked(function(*operands, **attributes))

    return call


def _attributes(node: Config) -> Config:
    """A node's integer and boolean attributes, from the JSON form of its NodeDef."""
    attributes: Config = {}
    for name, value in node.get("attr", {}).items():
        argument = _NODE_ATTRIBUTES.get(name, name)
        if name == "N" or name.startswith("_"):
            continue
        if "i" in value:
            attributes[argument] = int(value["i"])
        elif value.get("b"):
            attributes[argument] = True
        elif value.get("list", {}).get("i"):
            attributes[argument] = [int(item) for item in value["list"]["i"]]
    return attributes
