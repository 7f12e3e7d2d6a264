"""Dense updates against TensorFlow's and torch's, and sparse steps against the table's size."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
import torch
from harness import Row, compare, geometric_mean, show

import opdock
from opdock_conformance.timing import interleave
from opdock_optimizers import ResourceApplyAdamWithAmsgrad, ResourceSparseApplyAdagrad
from opdock_optimizers.fused import FUSE_FROM

PARAMETERS, EAGER_SIZES = 4_000_000, (1_200_000, 3_000_000, 10_000_000)
SMALL_TABLE, LARGE_TABLE, WIDTH, INDICES = 100_000, 10_000_000, 8, 1024

Step = Callable[[], object]


def amsgrad(kernel: str, grad: np.ndarray, trace: Callable[..., Any] = tf.function) -> Step:
    op = ResourceApplyAdamWithAmsgrad().using(kernel)
    slots = {name: tf.Variable(tf.zeros(grad.shape)) for name in ("var", "m", "v", "vhat")}
    scalars = {"beta1_power": 0.9, "beta2_power": 0.999, "beta1": 0.9, "beta2": 0.999}

    @trace
    def step(grad: tf.Tensor) -> None:
        op.call(**slots, **scalars, lr=1e-3, epsilon=1e-8, grad=grad)

    tensor = tf.constant(grad)
    return lambda: step(tensor)


def fused_adam(grad: np.ndarray) -> Step:
    parameter = torch.zeros(grad.shape, requires_grad=True)
    parameter.grad = torch.tensor(grad)
    return torch.optim.Adam([parameter], amsgrad=True, fused=True).step


def dense_rows() -> Iterator[Row]:
    grad = np.random.default_rng(0).standard_normal(PARAMETERS, np.float32)
    seconds = interleave(
        {
            "fused": amsgrad("fused", grad),
            "portable": amsgrad("portable", grad, tf.function(jit_compile=True)),
            "native": amsgrad("native", grad),
            "torch": fused_adam(grad),
        }
    )
    for kernel, label in (
        ("fused", "fused"),
        ("portable", "portable under XLA"),
        ("native", "TensorFlow's kernel"),
    ):
        work = f"AMSGrad, 4 million parameters, {label}"
        ours, theirs = seconds[kernel], seconds["torch"]
        yield compare(work, ours, "torch's fused Adam", theirs)


def eager_row() -> Row:
    rows = []
    for size in EAGER_SIZES:
        grad = np.random.default_rng(0).standard_normal(size, np.float32)
        seconds = interleave(
            {"fused": amsgrad("fused", grad, lambda step: step), "torch": fused_adam(grad)}
        )
        work = "AMSGrad, 1.2, 3 and 10 million parameters, eagerly, fused"
        rows.append(compare(work, seconds["fused"], "torch's fused Adam", seconds["torch"], True))
    return geometric_mean(rows)


def default_rows() -> Iterator[Row]:
    """Each fused kernel at the size from which the faster ones are defaults."""
    for kernel in opdock.default_registry().kernels():
        if kernel.name == "fused" and kernel.op_name.startswith("ResourceApply"):
            op, size = getattr(opdock.ops, kernel.op_name), FUSE_FROM
            inputs = {name: tf.constant(0.5) for name in op.schema.input_args}
            inputs["grad"] = tf.ones(size)
            for name, arg in op.schema.input_args.items():
                if arg.resource:
                    inputs[name] = tf.Variable(tf.fill([size], 0.25 if name == "mg" else 1.0))
            seconds = interleave(
                {name: partial(op().using(name).call, **inputs) for name in ("fused", "native")}
            )
            work = f"{kernel.op_name}, {size:,} parameters, eagerly, fused"
            yield compare(work, seconds["fused"], "TensorFlow's kernel", seconds["native"])


def sparse_adagrad(height: int) -> dict[str, Step]:
    """One step on a table of this height, in each mode."""
    op = ResourceSparseApplyAdagrad().using("portable")
    var, accum = (tf.Variable(tf.ones((height, WIDTH))) for _ in range(2))
    rng = np.random.default_rng(0)
    # As many repeats in both tables, so that only their size differs.
    distinct = rng.choice(height, INDICES - 16, replace=False)
    indices = tf.constant(np.resize(distinct, INDICES))
    grad = tf.constant(rng.standard_normal((INDICES, WIDTH), np.float32))

    def step(grad: tf.Tensor, indices: tf.Tensor) -> None:
        op.call(var=var, accum=accum, lr=0.1, grad=grad, indices=indices)

    modes = {
        "eagerly": step,
        "in tf.function": tf.function(step),
        "under XLA": tf.function(step, jit_compile=True),
    }
    return {mode: lambda run=run: run(grad, indices) for mode, run in modes.items()}


def sparse_rows() -> Iterator[Row]:
    small, large = sparse_adagrad(SMALL_TABLE), sparse_adagrad(LARGE_TABLE)
    for mode in small:
        seconds = interleave({"small": small[mode], "large": large[mode]})
        work = f"Portable sparse Adagrad, 10 million rows, {mode}"
        yield compare(work, seconds["large"], "100,000 rows", seconds["small"])


def rows() -> Iterator[Row]:
    yield eager_row()
    yield from dense_rows()
    yield from default_rows()
    yield from sparse_rows()


if __name__ == "__main__":
    show(rows())
