"""The hooks of the `lstm` plugin."""

from collections.abc import Callable

from opdock import FLOATS, PORTABLE_PRIORITY, Kernel, OpSpec, hookimpl
from opdock_lstm import defects, ops, reference


@hookimpl
def opdock_ops() -> list[OpSpec]:
    return [
        OpSpec(ops.LSTMBlockCell, reference=reference.lstm_block_cell),
        OpSpec(ops.BlockLSTM, reference=reference.block_lstm),
        OpSpec(ops.BlockLSTMV2, reference=reference.block_lstm_v2),
        OpSpec(ops.GRUBlockCell, reference=reference.gru_block_cell),
        *(
            OpSpec(op, reference=fn, differentiable=False)
            for op, fn in (
                (ops.LSTMBlockCellGrad, reference.lstm_block_cell_grad),
                (ops.BlockLSTMGrad, reference.block_lstm_grad),
                (ops.BlockLSTMGradV2, reference.block_lstm_grad_v2),
                (ops.GRUBlockCellGrad, reference.gru_block_cell_grad),
            )
        ),
    ]


@hookimpl
def opdock_kernels() -> list[Kernel]:
    # Deferred: these imports load TensorFlow.
    from opdock.extend.tensorflow import KernelTable
    from opdock_lstm import fused, kernels

    portable: dict[str, Callable[..., object]] = {
        "LSTMBlockCell": kernels.lstm_block_cell,
        "LSTMBlockCellGrad": kernels.lstm_block_cell_grad,
        "BlockLSTM": kernels.block_lstm,
        "BlockLSTMV2": kernels.block_lstm_v2,
        "BlockLSTMGrad": kernels.block_lstm_grad,
        "BlockLSTMGradV2": kernels.block_lstm_grad_v2,
        "GRUBlockCell": kernels.gru_block_cell,
        "GRUBlockCellGrad": kernels.gru_block_cell_grad,
    }
    backends, table = ("cpu", "gpu"), KernelTable()
    found = []
    for op, fn in portable.items():
        native_dtypes = tuple(t for t in FLOATS if table.has_kernel(op, "CPU", {"T": t}))
        found += [
            Kernel(
                op, fn, name="portable", backends=backends, priority=PORTABLE_PRIORITY, xla=True
            ),
            Kernel.native(
                op, backends=backends, dtypes=native_dtypes, defects=defects.OF_NATIVE.get(op, ())
            ),
        ]
    return [*found, *fused.kernels()]
