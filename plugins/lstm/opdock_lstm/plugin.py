"""The hooks of the `lstm` plugin."""

from collections.abc import Callable

from opdock import PORTABLE_PRIORITY, ExpectedFailure, Kernel, OpSpec, WrongGradient, hookimpl
from opdock_lstm import ops, reference

_NO_GRADIENT = "TensorFlow registers no gradient for this op."
_GATES_DROPPED = "The registered gradient discards what reaches i, f, o, ci and co."
_CLAMP_IGNORED = "The registered gradient takes the cell_clip clamp for the identity."
_WRONG_ORDER = "The registered gradient runs BlockLSTMGrad, whose gates are in another order."
_NO_EMPTY_BATCH = "It refuses a batch of size 0."
_UNINITIALISED = "With a batch of size 0, w_grad is uninitialised memory."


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
    from opdock_lstm import kernels  # Deferred: this import loads TensorFlow.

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
    backends = ("cpu", "gpu")
    return [
        kernel
        for op, fn in portable.items()
        for kernel in (
            Kernel(
                op, fn, name="portable", backends=backends, priority=PORTABLE_PRIORITY, xla=True
            ),
            Kernel.native(
                op,
                backends=backends,
                dtypes=("float32",) if "GRU" in op else ("float16", "float32"),
            ),
        )
    ]


@hookimpl
def opdock_expected_failures() -> list[ExpectedFailure]:
    return [
        ExpectedFailure("LSTMBlockCell", "native", "gradients.*", _NO_GRADIENT),
        ExpectedFailure("GRUBlockCell", "native", "gradients.*", _NO_GRADIENT),
        ExpectedFailure("LSTMBlockCell", "native", "shapes.empty", _NO_EMPTY_BATCH),
        ExpectedFailure("BlockLSTMGrad*", "native", "shapes.empty", _UNINITIALISED, backend="cpu"),
        *(
            ExpectedFailure(op, "native", f"gradients.{output}", _GATES_DROPPED)
            for op in ("BlockLSTM", "BlockLSTMV2")
            for output in ("i", "f", "o", "ci", "co")
        ),
        *(
            ExpectedFailure(op, "native", f"gradients.{output}", reason)
            for op, reason in (("BlockLSTM", _CLAMP_IGNORED), ("BlockLSTMV2", _WRONG_ORDER))
            for output in ("cs", "h")
        ),
    ]


@hookimpl
def opdock_wrong_gradients() -> list[WrongGradient]:
    unclamped = "that op takes the cell_clip clamp for the identity"
    return [
        WrongGradient("BlockLSTMV2", "BlockLSTMGrad", "that op has its gates in another order"),
        *(
            WrongGradient(op, backward, unclamped, when=lambda attrs: attrs["cell_clip"] > 0)
            for op, backward in (
                ("LSTMBlockCell", "LSTMBlockCellGrad"),
                ("BlockLSTM", "BlockLSTMGrad"),
                ("BlockLSTMV2", "BlockLSTMGradV2"),
            )
        ),
    ]
