"""What the dense and the sparse kernels share: sorting out their arguments, precision, the lock."""

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow import Tensor

from opdock_optimizers.kernels.rules import Rule, Values

_eager_lock = threading.Lock()


class Step(NamedTuple):
    """A rule with all of its arguments but the gradient. A tuple, so `tf.function` can take it."""

    rule: Rule
    dtype: tf.DType
    variables: Values
    scalars: Values
    flags: dict[str, bool]

    @classmethod
    def of(cls, rule: Rule, arguments: dict[str, Any], dtype: tf.DType) -> "Step":
        step = cls(rule, dtype, {}, {}, {})
        for name, value in arguments.items():
            if isinstance(value, bool):
                step.flags[name] = value
            elif value.dtype == tf.resource:
                step.variables[name] = value
            else:
                step.scalars[name] = step.widen(value)
        return step

    @property
    def arithmetic_dtype(self) -> tf.DType:
        return tf.float32 if self.dtype in (tf.float16, tf.bfloat16) else self.dtype

    def widen(self, value: Tensor) -> Tensor:
        return tf.cast(value, self.arithmetic_dtype)

    def apply(self, values: Values, grad: Tensor) -> Values:
        """From the widened values of the variables, the new values of those that change."""
        return self.rule(**values, grad=self.widen(grad), **self.scalars, **self.flags)


def locked(use_locking: bool) -> AbstractContextManager[object]:
    """Lock an eager update that asks for it. A graph gets no lock, as XLA cannot compile one."""
    return _eager_lock if use_locking and tf.executing_eagerly() else nullcontext()
