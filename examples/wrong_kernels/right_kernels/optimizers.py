"""Updates as the papers give them, with one op for each change of a variable."""

from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from opdock import Kernel


def read(handle: Tensor, like: Tensor) -> Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=like.dtype)


def add(handle: Tensor, change: Tensor) -> Tensor:
    """Gives the new value."""
    with tf.control_dependencies([tf.raw_ops.AssignAddVariableOp(resource=handle, value=change)]):
        return read(handle, change)


def average(handle: Tensor, decay: Tensor, sample: Tensor) -> Tensor:
    return add(handle, (1 - decay) * (sample - read(handle, sample)))


def adam(*, var: Tensor, m: Tensor, v: Tensor, grad: Tensor, **call: Any) -> None:
    first, second = average(m, call["beta1"], grad), average(v, call["beta2"], grad * grad)
    if call["use_nesterov"]:
        first = grad + call["beta1"] * (first - grad)
    correction = 1 - call["beta2_power"]
    root = tf.sqrt(second / correction) + call["epsilon"] * tf.math.rsqrt(correction)
    add(var, -call["lr"] * first / (1 - call["beta1_power"]) / root)


def rms_prop(*, var: Tensor, ms: Tensor, mom: Tensor, grad: Tensor, **call: Any) -> None:
    scale = (average(ms, call["rho"], grad * grad) + call["epsilon"]) ** -0.5
    add(var, -add(mom, (call["momentum"] - 1) * read(mom, grad) + call["lr"] * scale * grad))


def proximal_gradient_descent(
    *, var: Tensor, alpha: Tensor, l1: Tensor, l2: Tensor, delta: Tensor, use_locking: bool
) -> None:
    moved, reach = read(var, delta) - alpha * delta, alpha * tf.nn.relu(l1)
    shrunk = tf.nn.relu(moved - reach) - tf.nn.relu(-moved - reach)
    tf.raw_ops.AssignVariableOp(resource=var, value=shrunk / (1 + alpha * l2))


def sparse_momentum(
    *, var: Tensor, accum: Tensor, grad: Tensor, indices: Tensor, **call: Any
) -> None:
    """One row after another, so that a repeated index sees its earlier update."""

    def step(k: Tensor) -> list[Tensor]:
        row, gradient = indices[k : k + 1], grad[k : k + 1]
        old = tf.raw_ops.ResourceGather(resource=accum, indices=row, dtype=grad.dtype)
        new = call["momentum"] * old + gradient
        change = gradient + call["momentum"] * new if call["use_nesterov"] else new
        tf.raw_ops.ResourceScatterUpdate(resource=accum, indices=row, updates=new)
        tf.raw_ops.ResourceScatterSub(resource=var, indices=row, updates=call["lr"] * change)
        return [k + 1]

    tf.while_loop(lambda k: k < tf.size(indices), step, [0], parallel_iterations=1)


KERNELS = [
    Kernel("ResourceApplyAdam", adam, name="plain", dtypes=("float32", "float64", "float16")),
    Kernel("ResourceApplyRMSProp", rms_prop, name="plain", dtypes=("float32", "bfloat16")),
    Kernel(
        "ResourceApplyProximalGradientDescent",
        proximal_gradient_descent,
        name="plain",
        dtypes=("float32",),
        xla=True,
    ),
    Kernel("ResourceSparseApplyMomentum", sparse_momentum, name="plain", dtypes=("float32",)),
]
