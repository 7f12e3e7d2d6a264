"""ONNX Runtime: tf2onnx with its defaults, and the CPU provider."""

from collections.abc import Sequence
from typing import Any

from opdock import Array, UnsupportedError
from opdock_runtimes.models.onnx_files import (
    map_strings,
    session_of,
    turn_off_telemetry,
    use_a_present_locale,
)
from opdock_runtimes.refusals import is_exhaustion, is_refusal
from opdock_runtimes.runtime import Converted, OpGraph

_CONVERTER_REFUSES = (
    r"make_sure failure|must be Const|only \w+ is supported|don't know how to cast"
    r"|Converting \w+ to DataType"
)
# tf2onnx leaves an op or a dtype that ONNX lacks in the model, so loading is what refuses it.
_LOADER_REFUSES = (
    r"No Op registered|not currently registered|Type 'tensor\(\w+\)' of input parameter"
    r"|Exception during initialization"
)
_REJECTS_INPUTS = ("Fail", "InvalidArgument")
"""The classes of the statuses that a kernel returns when its check of a call fails."""


def convert(op: OpGraph) -> Converted:
    import tensorflow as tf

    turn_off_telemetry()
    inputs, outputs = ([tensor.name for tensor in group] for group in (op.inputs, op.outputs))
    try:
        model = _onnx_model(op, inputs, outputs)
    except Exception as error:
        if _is_unknown_dtype(error):
            raise UnsupportedError(f"tf2onnx lacks the dtype {error}") from None
        if is_refusal(error, _CONVERTER_REFUSES):
            raise UnsupportedError(str(error)) from None
        raise

    use_a_present_locale(model)
    try:
        session = session_of(model.SerializeToString())
    except Exception as error:
        if is_refusal(error, _LOADER_REFUSES):
            raise UnsupportedError(str(error).rpartition(" , Error ")[2]) from None
        raise
    used = {needed.name for needed in session.get_inputs()}

    def run(arrays: Sequence[Array]) -> list[Array]:
        named = zip(inputs, arrays, strict=True)
        feed = {name: _for_onnx(array) for name, array in named if name in used}
        try:
            return list(session.run(outputs, feed))
        except Exception as error:
            # In TensorFlow's terms, the kit can tell this from a fault where a case is optional.
            if type(error).__name__ in _REJECTS_INPUTS and not is_exhaustion(error):
                raise tf.errors.InvalidArgumentError(None, None, str(error)) from None
            raise

    return Converted(run, is_constant=_is_constant(model.graph, inputs))


def _onnx_model(op: OpGraph, inputs: list[str], outputs: list[str]) -> Any:
    """Take the steps of `tf2onnx.convert.from_graph_def`, which itself only logs a refusal."""
    import tensorflow as tf
    from tf2onnx import optimizer, tfonnx

    with tf.Graph().as_default():  # It refuses to run eagerly.
        simplified = tfonnx.tf_optimize(inputs, outputs, op.graph.as_graph_def())
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(simplified, name="")
    converted = tfonnx.process_tf_graph(graph, input_names=inputs, output_names=outputs)
    return optimizer.optimize_graph(converted).make_model("one op")


def _is_unknown_dtype(error: Exception) -> bool:
    """Whether tf2onnx has missed a dtype in its table of them."""
    import tensorflow as tf

    return isinstance(error, KeyError) and any(isinstance(key, tf.DType) for key in error.args)


def _for_onnx(array: Array) -> Array:
    if array.dtype.isbuiltin == 2:  # A dtype that numpy itself lacks, such as bfloat16.
        raise UnsupportedError(f"its Python API does not support arrays of {array.dtype}")
    return map_strings(array, bytes.decode)


def _is_constant(graph: Any, inputs: Sequence[str]) -> bool:
    return all(
        node.op_type in ("Constant", "Identity") and not set(node.input) & set(inputs)
        for node in graph.node
    )
