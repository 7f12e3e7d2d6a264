"""The hooks of the `right` plugin."""

from opdock import Kernel, hookimpl


@hookimpl
def opdock_kernels() -> list[Kernel]:
    # Deferred: these imports load TensorFlow.
    from right_kernels import cudnn, lstm, optimizers, tpu_embedding

    return [*lstm.KERNELS, *optimizers.KERNELS, *cudnn.KERNELS, *tpu_embedding.KERNELS]
