"""Compiled CPU kernels, written in Python. Importing this loads neither numba nor TensorFlow."""

from opdock.fused._activations import sigmoid, tanh
from opdock.fused._kernel import Function, kernel
from opdock.fused._language import (
    Vector,
    inline,
    jit,
    load,
    parallel,
    prefetch,
    require,
    splat,
    sqrt,
    store,
    threads,
    total,
    where,
)
from opdock.fused._machine import LANES, unavailable
from opdock.fused._signature import Input, Output, Variable

__all__ = [
    "LANES",
    "Function",
    "Input",
    "Output",
    "Variable",
    "Vector",
    "inline",
    "jit",
    "kernel",
    "load",
    "parallel",
    "prefetch",
    "require",
    "sigmoid",
    "splat",
    "sqrt",
    "store",
    "tanh",
    "threads",
    "total",
    "unavailable",
    "where",
]
