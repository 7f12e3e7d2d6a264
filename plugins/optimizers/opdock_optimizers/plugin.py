"""The hooks of the `optimizers` plugin."""

import opdock_optimizers
from opdock import NATIVE_PRIORITY, Check, ExpectedFailure, Kernel, Op, OpSpec, hookimpl
from opdock_optimizers import checks, defects, reference

_OPS: list[type[Op]] = [getattr(opdock_optimizers, name) for name in opdock_optimizers.__all__]

# Where TensorFlow's kernel is sound it is the better default: one node, under the variable's lock.
_PORTABLE_PRIORITY = NATIVE_PRIORITY // 2
# The other sparse kernels only hand a dense kernel's rule to the same code.
_TESTS_THE_SPARSE_UPDATE = "ResourceSparseApplyMomentum"


@hookimpl
def opdock_ops() -> list[OpSpec]:
    return [
        OpSpec(
            op,
            reference=reference.of(op.schema.name),
            differentiable=False,
            # Repeated rows are updated one after another, which takes time and adds up rounding.
            largest={"count": 33},
            effort=0.3,
        )
        for op in _OPS
    ]


@hookimpl
def opdock_kernels() -> list[Kernel]:
    # Deferred: these imports load TensorFlow.
    from opdock_optimizers import fused, kernels, native

    portable = [
        Kernel(
            name,
            kernels.portable(name),
            name="portable",
            backends=("cpu", "gpu"),
            priority=_PORTABLE_PRIORITY,
            xla=True,
            is_wrapper="Sparse" in name and name != _TESTS_THE_SPARSE_UPDATE,
        )
        for name in opdock_optimizers.__all__
    ]
    return [*portable, *native.kernels(_OPS), *fused.kernels(_OPS)]


@hookimpl
def opdock_checks() -> list[Check]:
    return [checks.UNTRAINED_WEIGHTS, checks.STEP_ZERO]


@hookimpl
def opdock_expected_failures() -> list[ExpectedFailure]:
    return defects.EXPECTED_FAILURES
