"""Whether XLA can compile here. Many device plugins, such as Metal's, have no compiler."""

import functools

import tensorflow as tf

from opdock.runtime import _tf_private
from opdock.runtime.devices import matching_devices


def can_compile() -> bool:
    """Whether a compiled function would run in the caller's scope."""
    # Callbacks, such as that of `enable_check_numerics`, add nodes that XLA has no kernel for.
    if _tf_private.has_op_callbacks():
        return False
    return has_xla_compiler(_tf_private.enclosing_device())


@functools.cache
def has_xla_compiler(device: str) -> bool:
    """Whether every present device that this full or partial name may mean has a compiler."""
    one_of_each_type = {found.device_type: found.name for found in matching_devices(device)}
    one_of_each_type.pop("CPU", None)
    return all(map(_compiles_on, one_of_each_type.values()))


@functools.cache
def _compiles_on(device: str) -> bool:
    """TensorFlow has no way to ask, so this compiles a small function."""
    negate = tf.function(lambda x: -x, jit_compile=True, autograph=False)
    with tf.init_scope(), _tf_private.plain_eager_mode(), tf.device(None), tf.device(device):
        try:
            negate(tf.constant(1.0))
        except tf.errors.OpError:
            return False
    return True
