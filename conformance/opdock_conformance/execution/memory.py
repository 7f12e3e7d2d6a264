"""Puts junk into a device's free memory, so that an output which is never written shows.

On the CPU, malloc does that. A device's pool hands freed blocks out again as they are, so one may
hold zeros, or the right result of an earlier call.
"""

import math

import numpy as np
import tensorflow as tf

from opdock.extend.tensorflow import parse_device
from opdock.extend.testing import numbers
from opdock_conformance.oracle.arrays import arg_name
from opdock_conformance.oracle.reference import Oracle

_JUNK = 0x4B
"""Bytes of this make a finite number that is not small in every float dtype."""
_BLOCKS_OF_A_SIZE = 3
"""A kernel may take some for its own work before it takes one for its output."""


def soil(oracle: Oracle) -> None:
    """Fill and free the blocks that the outputs of this case would get now."""
    subject = oracle.subject
    if parse_device(subject.device).device_type == "CPU":
        return
    blocks = []
    for label, expected in oracle.expected.items():
        arg = subject.schema.output_args.get(arg_name(label))
        dtype = arg and oracle.attrs.get(arg.dtype, arg.dtype)
        if isinstance(dtype, str) and dtype != "string":
            floats = math.ceil(expected.size * numbers.numpy_dtype(dtype).itemsize / 4)
            junk = np.full(4 * floats, _JUNK, np.uint8).view(np.float32)
            with tf.device(subject.device):
                blocks += [tf.identity(tf.constant(junk)) for _ in range(_BLOCKS_OF_A_SIZE)]
