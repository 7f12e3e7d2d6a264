"""What the errors that a kernel raises mean to the kit."""

import contextlib
import re
import textwrap
from collections.abc import Iterator

import tensorflow as tf

from opdock_conformance.oracle.failures import Failure, KitError, NotApplicable

MAX_MESSAGE = 1500

REFUSALS = (tf.errors.UnimplementedError, tf.errors.InvalidArgumentError, tf.errors.NotFoundError)
"""How a kernel says that it lacks an optional feature. Any other error is a fault.

The last is for a kernel that is registered only for other values of an attribute.
"""
_OUT_OF_MEMORY = (MemoryError, tf.errors.ResourceExhaustedError)


@contextlib.contextmanager
def declining(feature: str) -> Iterator[None]:
    """For a feature that a kernel need not have, as long as it says so by raising."""
    try:
        yield
    except (*_OUT_OF_MEMORY, tf.errors.InternalError, KitError):
        raise
    except Exception as error:
        raise NotApplicable(f"it raises for {feature}: {gist(error)}") from None


def gist(error: BaseException) -> str:
    """The start of an error's message, without the name of its node or AutoGraph's stack."""
    words = re.sub(r"\{\{.*?\}\} ?", "", describe(error))
    words = re.sub(r"(?s)in user code:\n\n.*?\n\n +\w+: ", "", words)
    return textwrap.shorten(words.partition("\n")[0], 160, placeholder=" ...")


def as_failure(error: BaseException) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, _OUT_OF_MEMORY):
        return Failure(describe(error), "crash")
    return Failure.of_error(error, describe(error))


def describe(error: BaseException) -> str:
    text = error.message if isinstance(error, tf.errors.OpError) else str(error)
    if isinstance(error, tf.errors.OpError):  # Leave out the Python stack of each node.
        text = re.sub(r"(?s)Graph execution error:.*\n\n(?=\S)", "", text)
        text = re.split("Python Code Location:|Stack trace for op definition:", text)[0]
    # Numbers that TensorFlow makes up differ from run to run.
    text = re.sub(r"(__\w*?(?:inference|forward|backward)\S*?)_\d+\b", r"\1", text).strip()
    text = re.sub(r"(?<=[A-Za-z])__\d+\b", "", text)  # So do those of tf2onnx's nodes.
    if not isinstance(error, Failure):
        text = f"{type(error).__name__}: {text}"
    if len(text) > MAX_MESSAGE:
        return f"{text[: MAX_MESSAGE // 2]} ... {text[-MAX_MESSAGE // 2 :]}"
    return text
