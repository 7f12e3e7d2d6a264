"""The portable kernels: ordinary TensorFlow ops, called as the raw ops are."""

from opdock_lstm.kernels.gru import gru_block_cell, gru_block_cell_grad
from opdock_lstm.kernels.lstm import (
    block_lstm,
    block_lstm_grad,
    block_lstm_grad_v2,
    block_lstm_v2,
    lstm_block_cell,
    lstm_block_cell_grad,
)

__all__ = [
    "block_lstm",
    "block_lstm_grad",
    "block_lstm_grad_v2",
    "block_lstm_v2",
    "gru_block_cell",
    "gru_block_cell_grad",
    "lstm_block_cell",
    "lstm_block_cell_grad",
]
