"""The hooks of the `optimizers` plugin."""

import opdock_optimizers
from opdock import NATIVE_PRIORITY, Check, ExpectedFailure, Kernel, Op, OpSpec, hookimpl
from opdock_optimizers import checks, native, reference

_OPS: list[type[Op]] = [getattr(opdock_optimizers, name) for name in opdock_optimizers.__all__]

# Where TensorFlow's kernel is sound it is the better default: one node, under the variable's lock.
_PORTABLE_PRIORITY = NATIVE_PRIORITY // 2


@hookimpl
def opdock_ops() -> list[OpSpec]:
    return [OpSpec(op, reference=reference.of(op.schema.name), differentiable=False) for op in _OPS]


@hookimpl
def opdock_kernels() -> list[Kernel]:
    from opdock_optimizers import kernels  # Deferred: this import loads TensorFlow.

    portable = [
        Kernel(
            name,
            kernels.portable(name),
            name="portable",
            backends=("cpu", "gpu"),
            priority=_PORTABLE_PRIORITY,
            xla=True,
        )
        for name in opdock_optimizers.__all__
    ]
    return [*portable, *map(native.kernel, _OPS)]


@hookimpl
def opdock_checks() -> list[Check]:
    return [checks.UNTRAINED_WEIGHTS, checks.STEP_ZERO]


@hookimpl
def opdock_expected_failures() -> list[ExpectedFailure]:
    def expect(op: str, check: str, defect: str, dtype: str = "*") -> ExpectedFailure:
        reason = f"A defect of TensorFlow's kernel: {defect}."
        return ExpectedFailure(op, "native", check, reason, backend="cpu", dtype=dtype)

    return [
        expect("ResourceSparseApplyFtrl*", checks.UNTRAINED_WEIGHTS.id, native.ZERO_OVER_ZERO),
        expect("ResourceSparseApplyAdagradDA", checks.STEP_ZERO.id, native.STEP_ZERO),
        expect("ResourceApplyMomentum", "modes.xla", native.NO_COMPLEX_XLA, "complex*"),
    ]
