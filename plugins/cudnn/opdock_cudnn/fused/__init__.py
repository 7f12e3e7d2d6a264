"""The fused kernels of the network ops: whole LSTM and GRU networks as machine code."""

import math
from typing import Any

from opdock import Invocation, Kernel, Op, UnsupportedError
from opdock.fused import Function
from opdock_cudnn.fused.compiled import cudnn_rnn, cudnn_rnn_backprop
from opdock_cudnn.ops import is_older_version, rnn

FUSE_FROM = 1 << 22
"""Multiplications in a forward pass from which a call is worth a compilation."""

_UNKNOWN_SIZE = 16
"""What a size counts for while a graph does not know it."""


def kernels() -> list[Kernel]:
    return [
        _kernel(rnn.CudnnRNN, cudnn_rnn, _forward),
        _kernel(rnn.CudnnRNNV2, cudnn_rnn, _forward_v2),
        _kernel(rnn.CudnnRNNV3, cudnn_rnn, _forward),
        _kernel(rnn.CudnnRNNBackprop, cudnn_rnn_backprop, _backprop),
        _kernel(rnn.CudnnRNNBackpropV2, cudnn_rnn_backprop, _backprop),
        _kernel(rnn.CudnnRNNBackpropV3, cudnn_rnn_backprop, _backprop),
    ]


def _kernel(op: type[Op], function: Function, arguments: Any) -> Kernel:
    return Kernel(
        op.schema.name,
        function.for_op(op, arguments),
        name="fused",
        dtypes=("float32",),
        stock_ops=False,
        is_wrapper=is_older_version(op),
        unavailable=function.unavailable,
        unsupported=lambda call: _unsupported(call.attrs),
        accelerates=_is_large,
    )


def _unsupported(attrs: dict[str, Any]) -> str | None:
    if attrs["rnn_mode"] not in ("lstm", "gru"):
        return f"rnn_mode={attrs['rnn_mode']!r}"
    if attrs["input_mode"] != "linear_input":
        return f"input_mode={attrs['input_mode']!r}"
    if attrs["rnn_mode"] == "lstm" and attrs.get("num_proj"):
        return "a projection"
    # A Backprop op has no is_training. It follows a training call, and gets the same answer.
    if attrs["dropout"] and attrs.get("is_training", True):
        return "dropout in training"
    return None


def _is_large(call: Invocation) -> bool:
    names = ("time", "batch", "params_size")
    sizes = [call.sizes[n] if isinstance(call.sizes[n], int) else _UNKNOWN_SIZE for n in names]
    return math.prod(sizes) >= FUSE_FROM


def _forward(*, is_training: bool, **call: Any) -> dict[str, Any]:
    shared = _shared({**call, "is_training": is_training})
    return {**shared, "is_training": is_training, "notes_algorithm": False}


def _forward_v2(*, is_training: bool, **call: Any) -> dict[str, Any]:
    return {**_forward(is_training=is_training, **call), "notes_algorithm": is_training}


def _backprop(**call: Any) -> dict[str, Any]:
    upstream = ("output_backprop", "output_h_backprop", "output_c_backprop")
    own = {name: call[name] for name in ("output", "reserve_space", *upstream)}
    return {**_shared(call), **own, "any_input_c": call["input_c"]}


def _shared(call: dict[str, Any]) -> dict[str, Any]:
    """The inputs that both compiled functions have. V1 and V2 are V3 with fewer choices."""
    if option := _unsupported(call):
        raise UnsupportedError(f"CudnnRNN: the fused kernel does not support {option}")
    return {
        **{name: call[name] for name in ("input", "input_h", "input_c", "params")},
        "sequence_lengths": call.get("sequence_lengths", 0),
        "has_lengths": "sequence_lengths" in call,
        "is_lstm": call["rnn_mode"] == "lstm",
        "bidirectional": call["direction"] == "bidirectional",
        "time_major": call.get("time_major", True),
    }
