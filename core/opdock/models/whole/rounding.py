"""A model of rounding: which kind of error each op makes, and a function that adds such errors."""

import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from opdock.models.graph import graphs
from opdock.runtime._tf_private import op_def
from opdock.testing import numbers

_ROUNDS = (
    *("Acos", "Acosh", "Add", "AddV2", "Asin", "Asinh", "Atan", "Atan2", "Atanh", "BiasAdd"),
    *("Cosh", "Cumprod", "Digamma", "Div", "DivNoNan", "Erf", "Exp", "Expm1", "Inv", "LeakyRelu"),
    *("Lgamma", "Log1p", "LRN", "Mul", "MulNoNan", "Pow", "Prod", "RealDiv", "Reciprocal"),
    *("Rsqrt", "Sinh", "Softmax", "Softsign", "Sqrt", "Square", "SquaredDifference", "Sub"),
    *("Tan", "Tanh", "Xdivy", "Xlog1py", "Xlogy"),
)
_ALSO_ROUND = (
    *("Bessel", "Betainc", "Dawsn", "Erfinv", "Expint", "Fresnel", "Igamma", "Ndtri", "Polygamma"),
    *("Spence", "Zeta", "Dequantize", "FakeQuant", "QuantizeAndDequantize"),
)
"""The starts of names. A quantized value is rounded as the product of its level and its step."""
_ROUNDS_NEAR_ONE = ["Cos", "Elu", "Erfc", "Log", "LogSoftmax", "Selu", "Sigmoid", "Sin", "Softplus"]
"""Their usual formulas pass through numbers near 1, so their error is absolute."""
_SUMS = ("MatMul", "Conv", "Einsum", "Sum", "Mean", "Cumsum", "AvgPool", "Norm", "AddN", "FFT")
_OTHER_SUMS = ("Bilinear", "Bicubic", "CropAndResize", "Solve", "Inverse", "ComplexAbs", "LSTM")
"""With `_SUMS`, parts of the names of the ops whose error follows their tensor's size."""
_ADDS, _PRODUCTS = ("Add", "AddV2", "BiasAdd", "Sub"), ("MatMul", "Conv", "Einsum")
EXACT_IF_THEY_CAN = ("Add", "Sub", "Mul", "Bias", "Cast", "Square", "Sum", "Cum", "Conv", "MatMul")
"""Other ops may miss a result that could be exact, as 6 / 3 does when it becomes 6 * (1 / 3)."""
_ULPS_IN_FLOAT32 = 8


def error_of(node: Any, ops: Mapping[str, str]) -> str:
    """Return the kind of the node's rounding error, which is empty if it only moves or picks."""
    sources = (ops.get(graphs.producer(tensor), "") for tensor in node.input)
    if node.op in _ADDS and any(part in op for op in sources for part in _PRODUCTS):
        return "sum"  # Once they are fused, the bias may be the product's first term.
    if node.op in _ROUNDS or node.op.startswith(_ALSO_ROUND):
        return "relative"
    if node.op in _ROUNDS_NEAR_ONE:
        return "absolute"
    if node.op == "Cast":
        return "relative" if not tf.as_dtype(node.attr["SrcT"].type).is_bool else ""
    is_sum = op_def(node.op) and any(part in node.op for part in (*_SUMS, *_OTHER_SUMS))
    return "sum" if is_sum else ""


@functools.cache
def adding_errors(kind: str, dtype: int, keeps_exact: bool) -> Any:
    """Return a FunctionDef that adds errors, if `keeps_exact` only where `dtype` must round."""
    narrow = tf.as_dtype(dtype)
    size = numbers.epsilon(narrow.name)
    size *= _ULPS_IN_FLOAT32 if narrow == tf.float32 else 1

    def add_error(x: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        finite = tf.where(tf.math.is_finite(x), tf.abs(x), tf.zeros_like(x))
        scale = finite + {"absolute": 0.125, "sum": tf.reduce_mean(finite)}.get(kind, 0.0)
        drawn = tf.raw_ops.RandomUniform(shape=tf.shape(x), dtype=tf.float64, seed=1, seed2=1)
        error = (2 * tf.math.floormod(drawn + offset, 1.0) - 1) * size * scale
        if kind == "absolute":  # Softplus may reach 0, and never goes below.
            error = tf.where(x * (x + error) < 0, -x, error)
        # A sum is exact only if its digits also fit beside its larger terms.
        held = tf.abs(x) + tf.round(tf.reduce_mean(finite)) if kind == "sum" else x
        # Terms of a few digits add up exactly in any order.
        fits = tf.bfloat16 if kind == "term" else narrow
        is_exact = tf.cast(tf.cast(held, fits), tf.float64) == held
        return tf.where(is_exact, x, x + error) if keeps_exact else x + error

    specs = [tf.TensorSpec(None, tf.float64), tf.TensorSpec((), tf.float64)]
    return tf.function(add_error, autograph=False).get_concrete_function(*specs).function_def
