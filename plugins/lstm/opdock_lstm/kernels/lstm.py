"""The six LSTM ops. Inputs that come as `**tensors` have the raw ops' names."""

from collections.abc import Mapping

import tensorflow as tf
from tensorflow import Tensor

from opdock.recurrent import Tensors, in_float32, scan, scan_backward
from opdock_lstm.kernels.cell import BlockCell, Values

_PEEPHOLES = ("wci", "wcf", "wco")
_WEIGHTS = ("w", "b", *_PEEPHOLES)
_STATE = ("h_prev", "cs_prev")
_GRADS = ("h_grad", "cs_grad")


@in_float32
def lstm_block_cell(
    *, forget_bias: float, cell_clip: float, use_peephole: bool, **tensors: Tensor
) -> Tensors:
    cell = BlockCell("icfo", use_peephole, forget_bias, cell_clip, gate_axis=1)
    x, h_prev, cs_prev, w, b = _pick(tensors, ("x", *_STATE, "w", "b"))
    z = tf.matmul(tf.concat([x, h_prev], axis=1), w) + b
    return cell.activate(z, _pick(tensors, _PEEPHOLES), cs_prev).as_outputs()


@in_float32
def lstm_block_cell_grad(*, use_peephole: bool, **tensors: Tensor) -> Tensors:
    cell = BlockCell("icfo", use_peephole, gate_axis=1)
    peepholes = _pick(tensors, _PEEPHOLES)
    values = Values(None, *_pick(tensors, Values._fields[1:]))
    dicfo, cs_prev_grad, unsummed = cell.gate_gradients(
        peepholes, tensors["cs_prev"], values, _pick(tensors, _GRADS)
    )
    return cs_prev_grad, dicfo, *cell.peephole_gradients(peepholes, unsummed)


@in_float32
def block_lstm(
    *, forget_bias: float, cell_clip: float, use_peephole: bool, **tensors: Tensor
) -> Tensors:
    return _sequence(BlockCell("icfo", use_peephole, forget_bias, cell_clip), tensors)


@in_float32
def block_lstm_v2(*, cell_clip: float, use_peephole: bool, **tensors: Tensor) -> Tensors:
    return _sequence(BlockCell("ifco", use_peephole, cell_clip=cell_clip), tensors)


@in_float32
def block_lstm_grad(*, use_peephole: bool, **tensors: Tensor) -> Tensors:
    return _sequence_grad(BlockCell("icfo", use_peephole), tensors)


@in_float32
def block_lstm_grad_v2(*, use_peephole: bool, **tensors: Tensor) -> Tensors:
    return _sequence_grad(BlockCell("ifco", use_peephole), tensors)


def _sequence(cell: BlockCell, tensors: Mapping[str, Tensor]) -> Tensors:
    values, _ = scan(
        cell,
        _pick(tensors, _WEIGHTS),
        tensors["x"],
        _pick(tensors, _STATE),
        lengths=tensors["seq_len_max"],
        outputs=len(Values._fields),
    )
    return Values(*values).as_outputs()


def _sequence_grad(cell: BlockCell, tensors: Mapping[str, Tensor]) -> Tensors:
    (w_grad, b_grad, *peephole_grads), x_grad, (h_prev_grad, cs_prev_grad) = scan_backward(
        cell,
        _pick(tensors, _WEIGHTS),
        tensors["x"],
        _pick(tensors, _STATE),
        _pick(tensors, Values._fields),
        _pick(tensors, _GRADS),
        lengths=tensors["seq_len_max"],
    )
    return x_grad, cs_prev_grad, h_prev_grad, w_grad, *peephole_grads, b_grad


def _pick(tensors: Mapping[str, Tensor], names: tuple[str, ...]) -> Tensors:
    return tuple(tf.convert_to_tensor(tensors[name]) for name in names)
