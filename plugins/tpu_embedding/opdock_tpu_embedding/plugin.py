"""The hooks through which opdock finds the TPU embedding ops and their kernels."""

import opdock_tpu_embedding
from opdock import PORTABLE_PRIORITY, Kernel, OpSpec, hookimpl
from opdock_tpu_embedding import scenarios


@hookimpl
def opdock_ops() -> list[OpSpec]:
    return [
        OpSpec(getattr(opdock_tpu_embedding, op), differentiable=False, scenarios=judges)
        for op, judges in scenarios.by_op().items()
    ]


@hookimpl
def opdock_kernels() -> list[Kernel]:
    from opdock_tpu_embedding.kernels import EMULATED  # Deferred: this import loads TensorFlow.

    return [
        *(Kernel.native(op, backends=("tpu",), xla=True) for op in EMULATED),
        *(
            Kernel(op, fn, name="emulated", priority=PORTABLE_PRIORITY, calls_python=True)
            for op, fn in EMULATED.items()
        ),
    ]
