"""XLA: the op alone in a compiled function, and its gradient in another."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from opdock.extend.tensorflow import replayed_gradients
from opdock_runtimes.calls import StaticCall, split
from opdock_runtimes.refusals import is_refusal, unsupported

MAX_CACHED = 32
"""How many compiled calls are kept, refused ones among them."""


def run(op: str, arguments: Mapping[str, Any]) -> Any:
    """Return what the raw op would, as XLA computes it."""
    call, tensors = split(op, arguments)
    compiled = _compiled(call)
    # A custom gradient cannot reach a variable through its handle.
    if any(tensor.dtype == tf.resource for tensor in tensors) or not tensors:
        return compiled.forward(tensors)

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def with_gradient(*inputs: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        # A tape that saw the inputs would have TensorFlow trace a gradient of its own as well.
        outputs = compiled.forward([tf.stop_gradient(tensor) for tensor in inputs])
        return outputs, lambda *upstream: compiled.backward(inputs, upstream)

    return with_gradient(*tensors)


class _Compiled:
    """The two passes of a call. Each is compiled when it first runs.

    The backward pass is a function of its own, so that XLA's refusal of it is seen here, and so
    that the forward pass is compiled only once, whether or not a tape is recording.
    """

    def __init__(self, call: StaticCall) -> None:
        self._call = call
        self.forward = self._under_xla(lambda inputs: self._outputs(inputs))
        self.backward = self._under_xla(lambda *arguments: self._gradients(*arguments))

    def _outputs(self, inputs: Sequence[tf.Tensor]) -> Any:
        try:
            outputs = self._call.apply(inputs)
        except (TypeError, ValueError) as error:  # Shape functions refuse more than kernels do.
            message = f"TensorFlow cannot put it into a graph: {error}"
            raise unsupported(self._call.op, "xla", message) from None
        return () if isinstance(outputs, tf.Operation) else outputs

    def _gradients(self, inputs: Sequence[tf.Tensor], upstream: Sequence[Any]) -> list[Any]:
        found = replayed_gradients(self._outputs, inputs, upstream)
        return [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in found]

    def _under_xla(self, body: Callable[..., Any]) -> Callable[..., Any]:
        function = tf.function(body, jit_compile=True, autograph=False)
        refusals: dict[str, str] = {}  # By device, since XLA would take as long to refuse again.

        def call(*arguments: Any) -> Any:
            if not refusals or _current_device() not in refusals:
                try:
                    return function(*arguments)
                except tf.errors.OpError as error:
                    if not is_refusal(error):
                        raise
                    refusals[_current_device()] = cause_of(error.message)
            raise unsupported(self._call.op, "xla", refusals[_current_device()])

        return call


_compiled = functools.lru_cache(MAX_CACHED)(_Compiled)


def _current_device() -> str:
    return str(tf.identity(0.0).device)


def cause_of(message: str) -> str:
    """Return XLA's message without Python's stack and the names that TensorFlow makes up."""
    if "No registered '_Arg' OpKernel" in message:
        return "XLA does not support the dtype of an input"
    if missing := re.search(r"No registered '\w+' OpKernel for \w+ devices", message):
        return missing[0]
    message = re.sub(r"(?s)Graph execution error:.*\n\n(?=\S)", "", message)
    return re.sub(r"__inference_\S*", "the function", message.strip().partition("\n")[0])
