"""Traces a Keras 3 file into a graph."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from opdock.contracts.model_report import ModelError
from opdock.errors import did_you_mean
from opdock.models.sample_run.values import Value


def is_keras_file(path: Path) -> bool:
    return path.suffix.lower() in (".keras", ".h5", ".hdf5") and path.is_file()


def trace(path: Path, shapes: Mapping[str, Any]) -> tuple[Any, dict[str, Value]]:
    """Return the model's inference as a MetaGraphDef, and its weights by their node's name."""
    import keras

    if keras.backend.backend() != "tensorflow":
        raise ModelError(
            f"{path}: Keras' backend is {keras.backend.backend()}; set KERAS_BACKEND=tensorflow"
        )
    try:
        model = keras.saving.load_model(path, compile=False)
    except Exception as error:
        raise ModelError(f"Keras could not load {path}: {error!s:.600}") from error
    specs = _input_specs(path, model, shapes)
    infer = tf.function(lambda inputs: model(inputs, training=False), autograph=False)
    try:
        graph = infer.get_concrete_function(specs[0] if len(specs) == 1 else specs).graph
    except Exception as error:
        raise ModelError(f"{path} could not be traced: {error!s:.600}") from error

    by_handle = {id(variable.handle): variable for variable in graph.variables}
    weights = {
        placeholder.op.name: Value(tf.convert_to_tensor(by_handle.get(id(outer), outer)), True)
        for outer, placeholder in graph.captures
    }
    return tf.compat.v1.MetaGraphDef(graph_def=graph.as_graph_def(add_shapes=True)), weights


def _input_specs(path: Path, model: Any, shapes: Mapping[str, Any]) -> list[tf.TensorSpec]:
    declared = {tensor.name: tensor for tensor in getattr(model, "inputs", None) or ()}
    if not declared:
        if not shapes:
            raise ModelError(f"{path} does not record its inputs; give each as --input NAME:SHAPE")
        return [tf.TensorSpec(shape, model.input_dtype) for shape in shapes.values()]
    for name, shape in shapes.items():
        if name not in declared:
            hint = did_you_mean(name, declared)
            raise ModelError(f"{path} has no input {name!r}{hint} (it has {', '.join(declared)})")
        if not tf.TensorShape(declared[name].shape).is_compatible_with(shape):
            raise ModelError(
                f"the input {name} has the shape {declared[name].shape}, so it cannot be {shape}"
            )
    return [
        tf.TensorSpec(tf.TensorShape(tensor.shape).merge_with(shapes.get(name)), tensor.dtype)
        for name, tensor in declared.items()
    ]
