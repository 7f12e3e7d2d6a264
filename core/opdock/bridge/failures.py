"""Exceptions cannot cross TensorFlow's C++ code, so they become statuses."""

import traceback

import tensorflow as tf

from opdock.errors import NoKernelError, NotReadyError, OpdockError

_CODES: dict[type[BaseException], int] = {
    KeyboardInterrupt: tf.errors.CANCELLED,
    MemoryError: tf.errors.RESOURCE_EXHAUSTED,
    NoKernelError: tf.errors.NOT_FOUND,
    NotImplementedError: tf.errors.UNIMPLEMENTED,
    NotReadyError: tf.errors.FAILED_PRECONDITION,
    TypeError: tf.errors.INVALID_ARGUMENT,
    ValueError: tf.errors.INVALID_ARGUMENT,
}


def status(error: BaseException) -> tuple[int, str]:
    """The code and message that tell TensorFlow of an exception."""
    if isinstance(error, tf.errors.OpError):
        return error.error_code or tf.errors.UNKNOWN, str(error.message)
    code = next((c for kind, c in _CODES.items() if isinstance(error, kind)), tf.errors.UNKNOWN)
    if isinstance(error, OpdockError):
        return code, str(error)
    # The cause comes first, since TensorFlow cuts long messages short.
    cause, frames = traceback.format_exception_only(error), traceback.format_tb(error.__traceback__)
    return code, "".join([*cause, "Traceback (most recent call last):\n", *frames])
