"""Runs an ONNX model on ONNX Runtime's CPU provider."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opdock import Array, ModelError
from opdock.extend import ConvertedFile, Port, Run

_ONLY_FATAL_MESSAGES = 4
_WEIGHTS_ONLY = ("DynamicQuantize", "MatMulInteger", "ConvInteger", "MatMulNBits", "Dequantize")


def turn_off_telemetry() -> None:
    # ONNX Runtime reports to its maker unless this is set before it is imported.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # In case that the program had imported it already.


def use_a_present_locale(model: Any) -> None:
    """Changing a string's case needs en_US.UTF-8 by default, which a Linux machine may lack."""
    from onnx import helper

    for node in model.graph.node:
        if node.op_type == "StringNormalizer" and sys.platform == "linux":
            node.attribute.append(helper.make_attribute("locale", "C.UTF-8"))


def session_of(content: bytes, optimizes: bool = True) -> Any:
    turn_off_telemetry()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL_MESSAGES  # Errors are raised as well as logged.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def start(
    content: bytes, inputs: Sequence[str], outputs: Sequence[str], optimizes: bool = True
) -> Run:
    session = session_of(content, optimizes)
    used = {needed.name for needed in session.get_inputs()}

    def run(arrays: Sequence[Array]) -> list[Array]:
        named = zip(inputs, arrays, strict=True)
        feed = {name: map_strings(array, bytes.decode) for name, array in named if name in used}
        return [map_strings(array, str.encode) for array in session.run(list(outputs), feed)]

    return run


def read(path: Path, signature: str) -> ConvertedFile:
    import onnx
    from google.protobuf.message import DecodeError

    content = path.read_bytes()
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        raise ModelError(f"{path} is truncated, or is no ONNX model") from None
    graph = model.graph
    if not graph.output:
        raise ModelError(f"{path} is truncated, or is no ONNX model: it has no outputs")
    tensors = [part for part in _parts(model) if isinstance(part, onnx.TensorProto)]
    if any(tensor.external_data for tensor in tensors):
        raise ModelError(
            f"{path} names other files for its weights, which are not read; save it whole"
        )
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [_port(each) for each in graph.input if each.name not in weights]
    outputs = [_port(each) for each in graph.output]
    ops = {part.op_type for part in _parts(model) if isinstance(part, onnx.NodeProto)}
    if any(op.startswith(("QuantizeLinear", "QLinear")) for op in ops):
        precision = "int8"
    elif any(op.startswith(_WEIGHTS_ONLY) for op in ops):
        precision = "dynamic"
    else:
        is_half = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in tensors)
        precision = "float16" if is_half else "float32"
    names = [port.name for port in inputs], [port.name for port in outputs]
    return ConvertedFile(inputs, outputs, precision, lambda: start(content, *names))


def _parts(message: Any) -> Iterator[Any]:
    """Yield a protobuf and all that it holds, but for the contents of tensors."""
    yield message
    if message.DESCRIPTOR.name == "TensorProto":
        return
    for field in message.DESCRIPTOR.fields:
        if field.message_type and field.is_repeated:
            for part in getattr(message, field.name):
                yield from _parts(part)
        elif field.message_type and message.HasField(field.name):
            yield from _parts(getattr(message, field.name))


def _port(info: Any) -> Port:
    import onnx

    tensor = info.type.tensor_type
    if not tensor.elem_type:
        raise ModelError(f"the file's {info.name} is no tensor")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    sizes = tuple(size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim)
    name = "string" if dtype.kind == "O" else dtype.name
    return Port(info.name, info.name, name, sizes if tensor.HasField("shape") else None)


def map_strings(array: Array, convert: Callable[[Any], Any]) -> Array:
    """ONNX Runtime has strings as text, and TensorFlow as bytes. Other arrays stay as they are."""
    if array.dtype.kind != "O":
        return array
    return np.asarray(np.frompyfunc(convert, 1, 1)(array), object)
