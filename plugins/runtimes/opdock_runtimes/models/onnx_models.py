"""A whole model through tf2onnx with its defaults, as `python -m tf2onnx.convert` takes it."""

import functools
import gc
import logging
from collections.abc import Collection
from typing import Any

from opdock.extend import Converter, Program, Run, Switch
from opdock_runtimes.models import LARGE_MODEL_BYTES, onnx_files

_OPTIMIZERS = ("remove_back_to_back", "optimize_transpose", "fold_constants", "merge_duplication")
"""Those of tf2onnx that rewrite most. The others are turned off only all at once."""
_SCRIPT = """
def run(function, inputs):
    import onnxruntime
    import tf2onnx

    model, _ = tf2onnx.convert.from_function(function, function.input_signature)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    given = {f"input_{index}": array for index, array in enumerate(inputs)}
    feed = {each.name: given[each.name] for each in session.get_inputs()}
    feed = {name: x.astype(str) if x.dtype == object else x for name, x in feed.items()}
    return session.run(None, feed)
"""


def convert(program: Program, without: Collection[str] | None = (), optimizes: bool = True) -> Run:
    """`without` names the optimizers of tf2onnx to leave out, and None is all."""
    onnx_files.turn_off_telemetry()  # tf2onnx may import ONNX Runtime.
    import tensorflow as tf
    from tf2onnx import optimizer, tfonnx

    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)  # Loading names what it left behind.
    graph_def, inputs, outputs, tables = _frozen(program)
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(graph_def, name="")
        is_large = graph_def.ByteSize() > LARGE_MODEL_BYTES
        del graph_def
        converted = tfonnx.process_tf_graph(
            graph,
            continue_on_error=True,
            input_names=inputs,
            output_names=outputs,
            initialized_tables=tables,
        )
    del graph
    every = optimizer._get_optimizers()
    chosen = {} if without is None else {k: v for k, v in every.items() if k not in without}
    if is_large:
        gc.collect()  # TensorFlow's graphs hold copies of the weights, in cycles.
    # As with `--large_model`: to survive an optimizer's error, it would copy the graph for each.
    model = optimizer.optimize_graph(converted, not is_large, chosen).make_model("model")
    del converted
    onnx_files.use_a_present_locale(model)
    return onnx_files.start(model.SerializeToString(), inputs, outputs, optimizes)


def _frozen(program: Program) -> tuple[Any, list[str], list[str], Any]:
    """Return the graph that tf2onnx converts, its inputs and outputs, and its tables."""
    import tensorflow as tf
    from tf2onnx import tf_loader

    from opdock.extend.models import as_function, specs_of

    if program.saved_model:
        graph_def, inputs, outputs, tables, names = tf_loader.from_saved_model(
            str(program.saved_model),
            None,
            None,
            "serve",
            [program.signature],
            return_initialized_tables=True,
            return_tensors_to_rename=True,
        )
        by_name = {names.get(tensor, tensor): tensor for tensor in inputs}
        inputs = [by_name.get(p.name, own) for p, own in zip(program.inputs, inputs, strict=True)]
        return graph_def, inputs, outputs, tables

    graph_def = program.graph_def()
    if graph_def.library.function:  # As a mere graph, some loops would lose their dtypes.
        function = tf.function(as_function(program), autograph=False)
        traced = function.get_concrete_function(*specs_of(program))
        inputs, outputs = ([t.name for t in side] for side in (traced.inputs, traced.outputs))
        return tf_loader.from_function(traced, inputs, outputs), inputs, outputs, _tables(graph_def)

    with tf.Graph().as_default() as graph:  # `tf_optimize` refuses to run eagerly.
        tf.graph_util.import_graph_def(graph_def, name="")
        inputs = [port.tensor for port in program.inputs]
        outputs = [tf.identity(graph.get_tensor_by_name(p.tensor)).name for p in program.outputs]
        graph_def = graph.as_graph_def(add_shapes=True)
    with tf.Graph().as_default():
        optimized = tf_loader.tf_optimize(inputs, outputs, graph_def)
    return optimized, inputs, outputs, _tables(graph_def)


def _tables(graph_def: Any) -> dict[bytes, tuple[Any, Any]]:
    """Return the keys and values of each table that the graph fills from constants."""
    import tensorflow as tf

    nodes = {node.name: node for node in graph_def.node}
    tables = {}
    for fill in (node for node in nodes.values() if node.op == "LookupTableImportV2"):
        table, keys, values = (nodes[name] for name in fill.input[:3])
        arrays = [tf.make_ndarray(node.attr["value"].tensor) for node in (keys, values)]
        tables[table.attr["shared_name"].s] = arrays[0], arrays[1]
    return tables


def _without(stage: str, names: Collection[str] | None, how: str) -> Switch:
    return Switch(stage, how, functools.partial(convert, without=names))


CONVERTER = Converter(
    convert,
    reads_saved_models=True,
    switches=[
        Switch(
            "ONNX Runtime's graph optimizer",
            "SessionOptions.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL",
            functools.partial(convert, optimizes=False),
        ),
        *(
            _without(
                f"the converter's rewrite {name}",
                [name],
                f"del tf2onnx.optimizer._optimizers[{name!r}]",
            )
            for name in _OPTIMIZERS
        ),
        _without("the converter's rewrites", None, "tf2onnx.optimizer._optimizers.clear()"),
    ],
    script=_SCRIPT,
    suffix=".onnx",
    read=onnx_files.read,
)
