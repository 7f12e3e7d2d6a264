"""TFLite: TensorFlow's converter with builtin ops only, and LiteRT's interpreter."""

import re
from collections.abc import Sequence

from opdock import Array, UnsupportedError
from opdock_runtimes.models.tflite_files import as_input, operators_of, read_outputs
from opdock_runtimes.refusals import is_refusal
from opdock_runtimes.runtime import Converted, OpGraph

_LACKS_OP_OR_DTYPE = (
    r"neither a custom op nor a flex op|failed to legalize operation|(operand|result) #\d+ must be"
)
_KERNEL_REFUSES = r"(?s)kernels/\w+\.cc:\d+ .*failed to prepare"


def convert(op: OpGraph) -> Converted:
    from ai_edge_litert.interpreter import Interpreter

    model = _flatbuffer(op)
    interpreter = Interpreter(model_content=model)
    try:
        interpreter.allocate_tensors()
    except RuntimeError as error:
        if is_refusal(error, _KERNEL_REFUSES):
            raise UnsupportedError(str(error)) from None
        raise
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()

    def run(arrays: Sequence[Array]) -> list[Array]:
        for details, array in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(details["index"], as_input(array))
        interpreter.invoke()
        return read_outputs(interpreter, outputs)

    passes_an_input_on = {d["index"] for d in inputs} & {d["index"] for d in outputs}
    return Converted(run, is_constant=not operators_of(model) and not passes_an_input_on)


def _flatbuffer(op: OpGraph) -> bytes:
    import tensorflow as tf

    converter = tf.compat.v1.lite.TFLiteConverter(op.graph.as_graph_def(), op.inputs, op.outputs)
    # With SELECT_TF_OPS, TensorFlow's own kernel would answer for an op that TFLite lacks.
    converter.target_spec.supported_ops = {tf.lite.OpsSet.TFLITE_BUILTINS}
    try:
        return bytes(converter.convert())
    except Exception as error:
        if not is_refusal(error, _LACKS_OP_OR_DTYPE) and not is_refusal(error):
            raise
        # The message is pages long, with source locations. Its first error says why.
        first = re.search(r"error: (?:loc\(.*\): )?(.*)", str(error))
        raise UnsupportedError(first[1] if first else str(error)) from None
