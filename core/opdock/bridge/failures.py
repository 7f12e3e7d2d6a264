"""Exceptions cannot cross TensorFlow's C++ code, so they become statuses, or are raised again."""

import signal
import threading
import traceback

import tensorflow as tf

from opdock.bridge import capi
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


def is_from_signal(error: BaseException) -> bool:
    """Whether a signal handler raised it. Python runs those amid any code of the main thread."""
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(h, "func", h), "__code__", None) for h in handlers}
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, KeyboardInterrupt) or any(f.f_code in codes for f, _ in frames)


def raised_on_return(error: BaseException) -> object:
    """What a callback returns so that TensorFlow's caller gets the exception."""
    kind = type(error)
    if not error.args:
        return capi.raising_when_dropped(kind)
    # Only a class can be raised in this way, so it must bring its arguments along.
    namespace = {"__init__": lambda self: kind.__init__(self, *error.args)}
    return capi.raising_when_dropped(type(kind.__name__, (kind,), namespace))
