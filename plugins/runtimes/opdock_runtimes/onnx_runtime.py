"""ONNX Runtime: tf2onnx with its defaults, and the CPU provider."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from opdock import Array
from opdock_runtimes.runtime import Converted, OpGraph

_ONLY_FATAL_MESSAGES = 4


def convert(op: OpGraph) -> Converted:
    # ONNX Runtime reports to its maker unless this is set before it is imported.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # In case that the program had imported it already.

    inputs, outputs = ([tensor.name for tensor in group] for group in (op.inputs, op.outputs))
    model = _onnx_model(op, inputs, outputs)

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL_MESSAGES  # Errors are raised as well as logged.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
    except Exception as error:
        # tf2onnx leaves an op that it cannot convert in the graph, and the cause comes last.
        raise ValueError(str(error).rpartition(" , Error ")[2]) from None
    used = {needed.name for needed in session.get_inputs()}

    def run(arrays: Sequence[Array]) -> list[Array]:
        named = zip(inputs, arrays, strict=True)
        feed = {name: _for_onnx(array) for name, array in named if name in used}
        return list(session.run(outputs, feed))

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


def _for_onnx(array: Array) -> Array:
    """ONNX Runtime takes strings as text, and its Python API only the dtypes of numpy itself."""
    if array.dtype.kind == "O":
        return np.asarray(np.frompyfunc(bytes.decode, 1, 1)(array), object)
    if array.dtype.isbuiltin == 2:
        raise TypeError(f"its Python API does not support arrays of {array.dtype}")
    return array


def _is_constant(graph: Any, inputs: Sequence[str]) -> bool:
    return all(
        node.op_type in ("Constant", "Identity") and not set(node.input) & set(inputs)
        for node in graph.node
    )
