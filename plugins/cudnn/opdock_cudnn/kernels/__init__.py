"""The portable kernels: ordinary TensorFlow ops, called as the raw ops are."""

from opdock_cudnn.kernels.params import canonical_to_params, params_size, params_to_canonical
from opdock_cudnn.kernels.rnn import backprop, forward, forward_v2, forward_v3

__all__ = [
    "backprop",
    "canonical_to_params",
    "forward",
    "forward_v2",
    "forward_v3",
    "params_size",
    "params_to_canonical",
]
