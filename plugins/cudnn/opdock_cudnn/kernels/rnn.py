"""The three forward ops and their Backprop ops. V1 and V2 are V3 with fewer choices."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from opdock.recurrent import Tensors, in_float32
from opdock_cudnn.geometry import DIRECTIONS, Geometry
from opdock_cudnn.kernels import dropout
from opdock_cudnn.kernels.network import Network, sizes

_DIFFERENTIABLE = ("input", "input_h", "input_c", "params")
_UPSTREAM = ("output_backprop", "output_h_backprop", "output_c_backprop")


@in_float32
def forward(*, is_training: bool, seed: int, seed2: int, **call: Any) -> Tensors:
    tensors = [tf.convert_to_tensor(call[name]) for name in _DIFFERENTIABLE]
    dtype = tensors[0].dtype
    masks = dropout.draw(call["dropout"] if is_training else 0.0, seed, seed2, dtype)
    reserve_space = masks.digits if is_training else tf.zeros([], dtype)
    return *_run(call, masks, is_training, *tensors), reserve_space


def forward_v2(*, is_training: bool, **call: Any) -> Tensors:
    host_reserved = tf.zeros([2] if is_training else [], tf.int8)
    return *forward(is_training=is_training, **call), host_reserved


def forward_v3(**call: Any) -> Tensors:
    return *forward(**call), tf.zeros([], tf.int8)


@in_float32
def backprop(*, reserve_space: Tensor, **call: Any) -> Tensors:
    """Runs the forward pass again, with the masks that it had, and then its backward pass."""
    tensors = [tf.convert_to_tensor(call[name]) for name in _DIFFERENTIABLE]
    masks = dropout.Dropout(call["dropout"], reserve_space)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        # One tensor may have been given twice, and each use has its own gradient.
        tensors = [tf.identity(tensor) for tensor in tensors]
        tape.watch(tensors)
        outputs = _run(call, masks, True, *tensors)[: 3 if call["rnn_mode"] == "lstm" else 2]
    upstream = [tf.convert_to_tensor(call[name]) for name in _UPSTREAM[: len(outputs)]]
    grads = tape.gradient(list(outputs), tensors, upstream)
    return tuple(tf.zeros_like(t) if g is None else g for t, g in zip(tensors, grads, strict=True))


def _run(
    call: Mapping[str, Any],
    masks: dropout.Dropout,
    training: bool,
    x: Tensor,
    h: Tensor,
    c: Tensor,
    params: Tensor,
) -> Tensors:
    """output, output_h and output_c."""
    given = (h, c) if call["rnn_mode"] == "lstm" else (h,)
    time_major = call.get("time_major", True)
    state = given if time_major else tuple(map(_leading_sizes_swapped, given))
    x = x if time_major else tf.transpose(x, [1, 0, 2])

    passes, _, units = sizes(state[-1])
    geometry = Geometry.of(call, passes // DIRECTIONS[call["direction"]], units, sizes(x)[2])
    network = Network(geometry, call.get("sequence_lengths"), masks, training)
    output, final = network(x, state, params)

    if not time_major:
        output, final = tf.transpose(output, [1, 0, 2]), tuple(map(_leading_sizes_swapped, final))
    return output, final[0], final[1] if len(final) > 1 else tf.zeros([], x.dtype)


def _leading_sizes_swapped(state: Tensor) -> Tensor:
    """Reshape batch-major states. TensorFlow hands them to cuDNN without a transpose."""
    first, second, width = sizes(state)
    return tf.reshape(state, [second, first, width])
