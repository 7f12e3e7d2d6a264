"""GRUBlockCell and its Grad op."""

import tensorflow as tf
from tensorflow import Tensor

from opdock.recurrent import Tensors, in_float32, tanh


@in_float32
def gru_block_cell(
    *, x: Tensor, h_prev: Tensor, w_ru: Tensor, w_c: Tensor, b_ru: Tensor, b_c: Tensor
) -> Tensors:
    r, u = tf.split(tf.sigmoid(tf.concat([x, h_prev], axis=1) @ w_ru + b_ru), 2, axis=1)
    c = tanh(tf.concat([x, r * h_prev], axis=1) @ w_c + b_c)
    return r, u, c, c + u * (h_prev - c)


@in_float32
def gru_block_cell_grad(
    *,
    x: Tensor,
    h_prev: Tensor,
    w_ru: Tensor,
    w_c: Tensor,
    b_ru: Tensor,
    b_c: Tensor,
    r: Tensor,
    u: Tensor,
    c: Tensor,
    d_h: Tensor,
) -> Tensors:
    features = tf.shape(x)[1]
    d_c_bar = d_h * (1 - u) * (1 - c * c)
    through_c = tf.matmul(d_c_bar, w_c, transpose_b=True)
    d_reset_h = through_c[:, features:]
    d_r_bar = d_reset_h * h_prev * r * (1 - r)
    d_u_bar = d_h * (h_prev - c) * u * (1 - u)
    d_r_bar_u_bar = tf.concat([d_r_bar, d_u_bar], axis=1)
    through_gates = tf.matmul(d_r_bar_u_bar, w_ru, transpose_b=True)
    d_x = through_gates[:, :features] + through_c[:, :features]
    d_h_prev = through_gates[:, features:] + d_reset_h * r + d_h * u
    return d_x, d_h_prev, d_c_bar, d_r_bar_u_bar
