"""Apply a rule to whole variables."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from opdock import compiled
from opdock_optimizers.kernels.rules import Rule
from opdock_optimizers.kernels.step import Step, locked

COMPILE_FROM = 1 << 16
"""Elements from which XLA's fused, in-place loops repay a compilation for each shape."""


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def update(rule: Rule, /, *, use_locking: bool = False, **arguments: Any) -> tf.Operation | None:
    """The portable kernel of the `ResourceApply*` op that has this rule."""
    grad = arguments.pop("delta" if "delta" in arguments else "grad")
    large = (grad.shape.num_elements() or 0) >= COMPILE_FROM
    with tf.device(arguments["var"].device), locked(use_locking):
        step = Step.of(rule, arguments, grad.dtype)
        assign = _compiled_assign(rule, tuple(grad.shape)) if large else _assign
        return tf.group(assign(step, grad))


@lru_cache(maxsize=256)
def _compiled_assign(rule: Rule, shape: tuple[int, ...]) -> Callable[[Step, Tensor], Tensor]:
    # With one function for all, TensorFlow would warn of retracing on any model of five layers.
    return compiled(partial(_assign))


def _assign(step: Step, grad: Tensor) -> Tensor:
    """Returns a tensor that is ready when all is written: a function cannot return an operation."""
    values = {
        name: step.widen(tf.raw_ops.ReadVariableOp(resource=handle, dtype=step.dtype))
        for name, handle in step.variables.items()
    }
    writes = [
        tf.raw_ops.AssignVariableOp(resource=step.variables[name], value=tf.cast(new, step.dtype))
        for name, new in step.apply(values, grad).items()
    ]
    with tf.control_dependencies(writes):
        return tf.constant(True)
