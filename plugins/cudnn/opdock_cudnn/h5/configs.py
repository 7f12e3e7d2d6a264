"""From the arguments that Keras 2 saved to those with which Keras 3 computes the same."""

from typing import Any

import keras

from opdock_cudnn.h5.reading import Config

_RECURRENT = {"activation": "tanh", "recurrent_activation": "sigmoid", "use_bias": True}
PLAIN: dict[str, tuple[str, Config]] = {
    "CuDNNLSTM": ("LSTM", _RECURRENT),
    "CuDNNGRU": ("GRU", {**_RECURRENT, "reset_after": True}),
}
"""The layer in each one's place, with the arguments that cuDNN leaves no choice in."""

# Keras 3 dropped these, and they never changed a result.
_DROPPED = ("batch_input_shape", "input_length", "implementation", "num_constants")
_WITHOUT_GROUPS = ("DepthwiseConv1D", "DepthwiseConv2D", "Conv1DTranspose", "Conv2DTranspose")
_RENAMED = {("LeakyReLU", "alpha"): "negative_slope"}
_OBJECTS = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}


def layer_class(name: str) -> Any:
    """Only Keras' own layers are made, so that nothing in the file is run or imported."""
    if name == "Lambda":
        raise ValueError("it holds Python bytecode, which opdock does not run")
    found = (
        None if name in ("TFSMLayer", "TorchModuleWrapper") else getattr(keras.layers, name, None)
    )
    if not (isinstance(found, type) and issubclass(found, keras.layers.Layer)):
        raise ValueError("Keras 3 has no such layer")
    return found


def arguments(class_name: str, saved: Config) -> Config:
    config = {_RENAMED.get((class_name, k), k): v for k, v in saved.items() if k not in _DROPPED}
    if config.pop("time_major", False):
        raise ValueError("it has time_major=True, but in Keras 3 the batch comes first")
    if class_name in _WITHOUT_GROUPS and config.get("groups") == 1:
        del config["groups"]
    if class_name.startswith(("Depthwise", "Separable")):
        config = {
            k: v for k, v in config.items() if not k.startswith("kernel_") or k == "kernel_size"
        }
        config.pop("groups", None)
    if class_name.startswith("SpatialDropout"):
        config = {k: v for k, v in config.items() if k not in ("trainable", "noise_shape")}
    if class_name == "BatchNormalization" and isinstance(config.get("axis"), list):
        (config["axis"],) = config["axis"]
    if class_name in ("GRU", "GRUCell"):
        config.setdefault("reset_after", False)  # The only form before the argument existed.
    if config.get("dtype") is None:
        config.pop("dtype", None)
    return {name: _value(name, value) for name, value in config.items()}


def _value(argument: str, value: Any) -> Any:
    kind = argument.rpartition("_")[2]
    if kind == "activation" and value == "hard_sigmoid":
        raise ValueError(
            f"its {argument} is hard_sigmoid, whose slope is 1/5 in Keras 2 but 1/6 in Keras 3"
        )
    if not isinstance(value, dict):
        return value
    if argument == "dtype":
        return value["config"]["name"]
    if kind not in _OBJECTS:
        raise ValueError(f"its {argument} is an object ({value.get('class_name')}), not a name")
    made = getattr(_OBJECTS[kind], value.get("class_name", ""), None)
    if not isinstance(made, type):
        raise ValueError(f"its {argument} is {value.get('class_name')}, which Keras 3 lacks")
    options = {name: option for name, option in value["config"].items() if name != "dtype"}
    if any(isinstance(option, dict) for option in options.values()):
        raise ValueError(f"its {argument} holds further objects")
    return made(**options)
