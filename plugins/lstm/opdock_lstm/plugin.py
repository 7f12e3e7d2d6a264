"""The hooks of the `lstm` plugin."""

import functools
from collections.abc import Callable

from opdock import FLOATS, PORTABLE_PRIORITY, ExpectedFailure, Kernel, OpSpec, hookimpl
from opdock_lstm import defects, ops, reference

# Each step adds to a trace, and the weights grow with the square of the units.
_LARGEST = {"time": 17, "units": 130, "batch": 4099, "features": 4099}


@hookimpl
def opdock_ops() -> list[OpSpec]:
    spec = functools.partial(OpSpec, largest=_LARGEST, effort=0.3)
    return [
        spec(ops.LSTMBlockCell, reference=reference.lstm_block_cell),
        spec(ops.BlockLSTM, reference=reference.block_lstm),
        spec(ops.BlockLSTMV2, reference=reference.block_lstm_v2),
        spec(ops.GRUBlockCell, reference=reference.gru_block_cell),
        spec(ops.LSTMBlockCellGrad, reference=reference.lstm_block_cell_grad, differentiable=False),
        spec(ops.BlockLSTMGrad, reference=reference.block_lstm_grad, differentiable=False),
        spec(ops.BlockLSTMGradV2, reference=reference.block_lstm_grad_v2, differentiable=False),
        spec(ops.GRUBlockCellGrad, reference=reference.gru_block_cell_grad, differentiable=False),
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
                op,
                fn,
                name="portable",
                backends=backends,
                priority=PORTABLE_PRIORITY,
                xla=True,
                is_wrapper=op in ops.WRAPPERS,
            ),
            Kernel.native(
                op, backends=backends, dtypes=native_dtypes, defects=defects.OF_NATIVE.get(op, ())
            ),
        ]
    return [*found, *fused.kernels()]


@hookimpl
def opdock_expected_failures() -> list[ExpectedFailure]:
    return defects.UNCHECKED_INPUTS
