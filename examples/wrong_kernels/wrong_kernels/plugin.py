"""The hooks of the `wrong` plugin."""

from opdock import Kernel, hookimpl
from wrong_kernels.faults import Fault


def faults() -> list[Fault]:
    # Deferred: these imports load TensorFlow.
    from wrong_kernels import cudnn, lstm, optimizers, tpu_embedding

    return [
        fault for file in (lstm, optimizers, cudnn, tpu_embedding) for fault in file.wrong.faults
    ]


@hookimpl
def opdock_kernels() -> list[Kernel]:
    return [fault.kernel for fault in faults()]
