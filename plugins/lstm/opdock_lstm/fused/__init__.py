"""The fused kernels of the sequence ops: a whole LSTM layer as machine code."""

from functools import partial
from typing import Any

from opdock import Invocation, Kernel, Op
from opdock.fused import Function
from opdock_lstm import ops
from opdock_lstm.fused.compiled import GATES, block_lstm, block_lstm_grad

FUSE_FROM = 1 << 22
"""Multiplications in a forward pass from which a call is worth a compilation."""


def kernels() -> list[Kernel]:
    return [
        _kernel(ops.BlockLSTM, block_lstm, partial(dict, is_icfo=True)),
        _kernel(ops.BlockLSTMV2, block_lstm, partial(dict, is_icfo=False, forget_bias=0.0)),
        _kernel(ops.BlockLSTMGrad, block_lstm_grad, partial(_backward, is_icfo=True)),
        _kernel(ops.BlockLSTMGradV2, block_lstm_grad, partial(_backward, is_icfo=False)),
    ]


def _kernel(op: type[Op], function: Function, arguments: Any) -> Kernel:
    return Kernel(
        op.schema.name,
        function.for_op(op, arguments),
        name="fused",
        dtypes=("float32",),
        stock_ops=False,
        is_wrapper=op.schema.name in ops.WRAPPERS,
        unavailable=function.unavailable,
        accelerates=_is_large,
    )


def _is_large(call: Invocation) -> bool:
    sizes = [call.sizes[name] for name in ("time", "batch", "features", "units")]
    if not all(isinstance(size, int) for size in sizes):
        return False
    time, batch, features, units = sizes
    return bool(time * batch * (features + units) * 4 * units >= FUSE_FROM)


def _backward(**call: Any) -> dict[str, Any]:
    """The Grad ops get no gradients of the gates, and take the clamp for the identity."""
    absent = {f"{gate}_grad": 0.0 for gate in GATES}
    return {**call, **absent, "has_gate_grads": False, "has_cs_grad": True, "cell_clip": 0.0}
