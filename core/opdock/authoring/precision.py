"""Arithmetic that behaves the same in every float dtype."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import tensorflow as tf

from opdock.declaration.autograph import unconverted

P = ParamSpec("P")
R = TypeVar("R")

_HALVES = (tf.float16, tf.bfloat16)


def in_float32(kernel: Callable[P, R]) -> Callable[P, R]:
    """`kernel`, with float16 or bfloat16 tensors widened for it and its results rounded once.

    Rounding the state at every step instead would let the error grow with the length.
    """

    @unconverted
    @functools.wraps(kernel)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        dtypes = (value.dtype for value in tf.nest.flatten((args, kwargs)) if tf.is_tensor(value))
        half = next((dtype for dtype in dtypes if dtype in _HALVES), None)
        if half is None:
            return kernel(*args, **kwargs)
        args, kwargs = _recast((args, kwargs), half, tf.float32)
        return _recast(kernel(*args, **kwargs), tf.float32, half)

    return run


def tanh(x: tf.Tensor) -> tf.Tensor:
    """Compute tanh with the plain op.

    In float64 `tf.tanh` has a gradient written in Python, which a saved graph cannot hold.
    """
    return tf.raw_ops.Tanh(x=x)


def _recast(structure: R, source: tf.DType, target: tf.DType) -> R:
    def recast(value: tf.Tensor) -> tf.Tensor:
        return tf.cast(value, target) if tf.is_tensor(value) and value.dtype == source else value

    return cast(R, tf.nest.map_structure(recast, structure))
