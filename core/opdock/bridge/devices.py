"""Moves what a program pins to an absent GPU to the CPU."""

import functools
import sys

import tensorflow as tf

from opdock.runtime import _tf_private


def replace_absent_gpus() -> None:
    _tf_private.rewrite_device_names(_present)


def _present(device: str) -> str:
    if "gpu" not in device.lower():
        return device
    spec = tf.DeviceSpec.from_string(device)
    is_local_gpu = spec.device_type == "GPU" and spec.job in (None, "localhost")
    if not is_local_gpu or (spec.device_index or 0) < _gpu_count():
        return device
    _notice()
    return str(spec.replace(device_type="CPU", device_index=0).to_string())


def _gpu_count() -> int:
    """Count the logical GPUs without listing them, which would start the runtime."""
    gpus = tf.config.get_visible_devices("GPU")
    return sum(len(tf.config.get_logical_device_configuration(gpu) or [gpu]) for gpu in gpus)


@functools.cache
def _notice() -> None:
    print("opdock: the program asks for a GPU that is absent; using the CPU", file=sys.stderr)
