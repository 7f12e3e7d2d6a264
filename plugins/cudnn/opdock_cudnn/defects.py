"""The calls that TensorFlow's GPU kernels get wrong, for which the portable kernel is the default.

These are read from the sources of TensorFlow and XLA; docs/cudnn.md says how sure each one is.
"""

import tensorflow as tf

from opdock import Invocation
from opdock_cudnn.geometry import MASK_SEED_DIGITS


def of_unlengthed(call: Invocation) -> str:
    """V1 and V2, forward and backward."""
    return "cuDNN 9 needs sequence lengths, which this op does not pass"


def of_conversion(call: Invocation) -> str:
    return "it gives each bias the size of its matrix, and has no gradient"


def of_params_size(call: Invocation) -> str | None:
    return "it has no kernel for S = int64" if call.attrs.get("S") == "int64" else _of_model(call)


def of_v3(call: Invocation) -> str | None:
    """Forward and backward alike, since only one kernel understands its own reserve_space."""
    if call.dtype == "bfloat16" and call.attrs.get("is_training", True):
        return "its bfloat16 gradient reads an unfilled reserve_space"
    lengths = call.known_value("sequence_lengths")
    if lengths is not None and not (lengths.size and lengths.all()):
        return "cuDNN refuses an empty batch or a sequence of length 0"
    is_backprop = "reserve_space" in call.schema.input_args
    if is_backprop and call.sizes and call.shape("reserve_space") == (MASK_SEED_DIGITS,):
        return "it cannot read the portable kernel's reserve_space"
    return _of_model(call)


def _of_model(call: Invocation) -> str | None:
    if call.attrs["num_proj"] and call.attrs["rnn_mode"] == "lstm":
        return "with a projection it compares the width of h with the number of units"
    if tf.test.is_built_with_rocm():
        return "MIOpen orders the gates otherwise than cuDNN"
    return None
