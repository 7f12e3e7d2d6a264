"""ONNX Runtime: tf2onnx with its default opset and optimizers, and the CPU provider."""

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
    import tf2onnx

    onnxruntime.disable_telemetry_events()  # In case that the program had imported it already.

    inputs, outputs = ([tensor.name for tensor in group] for group in (op.inputs, op.outputs))
    graph = tf2onnx.tfonnx.process_tf_graph(op.graph, input_names=inputs, output_names=outputs)
    model = tf2onnx.optimizer.optimize_graph(graph).make_model("one op")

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
