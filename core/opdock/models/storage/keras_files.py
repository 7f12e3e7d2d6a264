"""Loads a Keras 3 file, and traces a Keras model's inference."""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import tensorflow as tf

from opdock.contracts.model_report import ModelError
from opdock.errors import did_you_mean
from opdock.models.graph.edges import narrowed_shape

# A file may name any function or class of Keras, and some of those download or write files.
_MODEL_PARTS = re.compile(
    r"builtins|keras(\.src)?(\.(activations|constraints|dtype_policies|initializers|layers|"
    r"legacy\.layers|losses|metrics|models|ops|optimizers|quantizers|regularizers)(\..+)?)?"
)
_LOADERS = re.compile(r"get|(de)?serialize|.*_from_json|(load|save|clone)_model")


def is_keras_file(path: Path) -> bool:
    return path.suffix.lower() in (".keras", ".h5", ".hdf5") and path.is_file()


def load(path: Path) -> Any:
    import keras

    if keras.backend.backend() != "tensorflow":
        raise ModelError(
            f"{path}: Keras' backend is {keras.backend.backend()}; set KERAS_BACKEND=tensorflow"
        )
    try:
        if name := next(_foreign_objects(_architecture(path)), None):
            raise ValueError(f"it names {name}, which is no built-in or registered part of a model")
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:
        cause: BaseException = error
        while cause.__context__:  # Keras wraps it in the configuration of each layer around it.
            cause = cause.__context__
        raise ModelError(f"Keras could not load {path}: {cause!s:.600}") from error


def traced(model: Any, label: str, shapes: Mapping[str, Any]) -> Any:
    """Return the model's inference as a concrete function. `label` names the model in errors."""
    specs = _input_specs(label, model, shapes)
    structure = getattr(model, "input", None)
    is_nested = tf.nest.is_nested(structure) and len(tf.nest.flatten(structure)) == len(specs)
    if not is_nested:
        structure = specs[0] if len(specs) == 1 else specs

    def infer(*inputs: tf.Tensor) -> Any:
        outputs = model(tf.nest.pack_sequence_as(structure, inputs), training=False)
        is_named = isinstance(outputs, dict) and not any(map(tf.nest.is_nested, outputs.values()))
        flat = tf.nest.flatten(outputs)
        return outputs if is_named else {f"output_{i}": tensor for i, tensor in enumerate(flat)}

    try:
        return tf.function(infer).get_concrete_function(*specs)
    except Exception as error:
        raise ModelError(f"{label} could not be traced: {error!s:.600}") from error


def _architecture(path: Path) -> Any:
    """Return the configuration that Keras would read from the file."""
    if path.suffix.lower() == ".keras":
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("config.json"))
    with h5py.File(path, "r") as file:
        return json.loads(file.attrs.get("model_config", "null"))


def _foreign_objects(config: Any) -> Iterator[str]:
    """Yield the functions and classes in a configuration that models are not made of."""
    import keras

    if isinstance(config, dict) and (module := config.get("module")):
        is_function = config.get("class_name") == "function"
        name = str(config.get("config" if is_function else "class_name"))
        key = name if is_function else config.get("registered_name")
        is_built_in = _MODEL_PARTS.fullmatch(str(module)) and not _LOADERS.fullmatch(name)
        if not is_built_in and keras.saving.get_registered_object(key) is None:
            yield f"{module}.{name}"
    if isinstance(config, dict | list):
        for part in config.values() if isinstance(config, dict) else config:
            yield from _foreign_objects(part)


def _input_specs(path: str, model: Any, shapes: Mapping[str, Any]) -> list[tf.TensorSpec]:
    structure = getattr(model, "input", None)
    if isinstance(structure, dict) and not any(map(tf.nest.is_nested, structure.values())):
        declared = dict(sorted(structure.items()))
    else:
        declared = {tensor.name: tensor for tensor in getattr(model, "inputs", None) or ()}
    if not declared:
        if not shapes:
            raise ModelError(f"{path} does not record its inputs; give each as --input NAME:SHAPE")
        return [tf.TensorSpec(shape, model.input_dtype, name) for name, shape in shapes.items()]
    for name in shapes:
        if name not in declared:
            hint = did_you_mean(name, declared)
            raise ModelError(f"{path} has no input {name!r}{hint} (it has {', '.join(declared)})")
    return [
        tf.TensorSpec(narrowed_shape(name, tensor.shape, shapes.get(name)), tensor.dtype, name)
        for name, tensor in declared.items()
    ]
