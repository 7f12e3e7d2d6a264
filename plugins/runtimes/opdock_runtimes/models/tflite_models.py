"""A whole model through `TFLiteConverter.from_saved_model`, with builtin ops only."""

import functools
import gc
import re
import tempfile
from pathlib import Path

from opdock.extend import Converter, Program, Run, Switch
from opdock_runtimes.models import LARGE_MODEL_BYTES, tflite_files

_SCRIPT = """
def run(function, inputs):
    import tempfile

    from ai_edge_litert.interpreter import Interpreter

    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(tf.Module(), folder, function.get_concrete_function())
        model = tf.lite.TFLiteConverter.from_saved_model(folder).convert()
    runner = Interpreter(model_content=model).get_signature_runner()
    feed = {f"input_{index}": array for index, array in enumerate(inputs)}
    for name, x in feed.items():
        if x.dtype == object and not x.ndim:  # LiteRT would take the object's address for its text.
            feed[name] = np.ndarray((), f"S{len(x.item())}", x.item())
    outputs = runner(**feed)
    return [outputs[f"output_{index}"] for index in range(len(outputs))]
"""


def convert(program: Program, with_xnnpack: bool = True) -> Run:
    if program.saved_model:
        content = _flatbuffer(str(program.saved_model), program.signature)
        inputs, outputs = ([p.name for p in ports] for ports in (program.inputs, program.outputs))
    else:
        inputs = [f"input_{index}" for index in range(len(program.inputs))]
        outputs = [f"output_{index}" for index in range(len(program.outputs))]
        with tempfile.TemporaryDirectory() as folder:
            _save(program, f"{folder}/model", inputs, outputs)
            content = _flatbuffer(f"{folder}/model", "serving_default")
    if len(content) > LARGE_MODEL_BYTES:
        gc.collect()  # The converter leaves copies of the weights in cycles.
    return tflite_files.Loaded(content, program.signature, with_xnnpack).by_name(inputs, outputs)


def _save(program: Program, folder: str, inputs: list[str], outputs: list[str]) -> None:
    """The converter treats a SavedModel in another way than a graph, so a piece becomes one too."""
    import tensorflow as tf

    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(program.graph_def(), name="")
        given = [graph.get_tensor_by_name(port.tensor) for port in program.inputs]
        wanted = [tf.identity(graph.get_tensor_by_name(port.tensor)) for port in program.outputs]
        signature = v1.saved_model.build_signature_def(
            dict(zip(inputs, map(v1.saved_model.build_tensor_info, given), strict=True)),
            dict(zip(outputs, map(v1.saved_model.build_tensor_info, wanted), strict=True)),
        )
        builder = v1.saved_model.Builder(folder)
        builder.add_meta_graph_and_variables(
            v1.Session(), ["serve"], {"serving_default": signature}
        )
        builder.save()


def _flatbuffer(folder: str, signature: str) -> bytes:
    import tensorflow as tf

    try:
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, [signature])
        if sum(path.stat().st_size for path in Path(folder).rglob("*.*")) > LARGE_MODEL_BYTES:
            gc.collect()  # It has loaded the model, only to list its signatures.
            # The same model with its weights at the file's end, which saves three copies of them.
            converter._experimental_use_buffer_offset = True
        return bytes(converter.convert())
    except Exception as error:
        # The message is pages long, with source locations. Its errors say why.
        causes = re.findall(r"error: (?:loc\(.*?\): )?(.*)", str(error))
        causes = [cause for cause in causes if not cause.startswith("failed while converting")]
        if not causes:
            raise
        raise type(error)("\n".join(dict.fromkeys(causes))) from None


CONVERTER = Converter(
    convert,
    reads_saved_models=True,
    switches=[
        Switch(
            "XNNPACK",
            "Interpreter(..., experimental_op_resolver_type="
            "OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)",
            functools.partial(convert, with_xnnpack=False),
        )
    ],
    script=_SCRIPT,
    suffix=".tflite",
    read=tflite_files.read,
)
