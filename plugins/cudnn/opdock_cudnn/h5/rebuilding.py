"""Builds a Keras 2 model again from Keras 3 layers.

Keras 3's own reader of these files miscounts the nodes of nested models, passes no initial
states, and takes `hard_sigmoid` for a function with another slope.
"""

import collections
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras

from opdock import Array, Finding, ModelError, ModelReport
from opdock_cudnn.h5 import configs
from opdock_cudnn.h5.reading import (
    MODEL_CLASSES,
    WRAPPED,
    Config,
    Saved,
    cudnn_weights,
    layers_of,
    name_of,
)
from opdock_cudnn.interop import to_keras
from opdock_cudnn.layers import CuDNNGRU, CuDNNLSTM, packed
from opdock_cudnn.layout import Layout

_CUDNN_LAYERS = {"CuDNNLSTM": CuDNNLSTM, "CuDNNGRU": CuDNNGRU}
_INSTEAD = (
    "Build the model in code, with opdock_cudnn.CuDNNLSTM and CuDNNGRU for the cuDNN layers, "
    "and call load_weights"
)


class _Refusal(Exception):
    """One layer cannot be made or connected."""

    def __init__(self, name: str, kind: str, cause: Exception) -> None:
        reason = " ".join(str(cause).split())[:300].rstrip(".")
        self.finding = Finding("refused_layer", f"{reason}. {_INSTEAD}", node=name, op=kind)


@dataclass(frozen=True)
class _Place:
    """Where in the model a layer is made."""

    path: str
    """By which it is reported; empty for the model itself."""
    keep_cudnn: bool

    def inside(self, name: str) -> "_Place":
        return _Place(f"{self.path}/{name}" if self.path else name, self.keep_cudnn)


def build(saved: Saved, report: ModelReport, keep_cudnn: bool = False) -> Any:
    """The model with fresh weights, or None if the report has gained blockers."""
    assert saved.config
    for name, kind in saved.layers:
        try:
            with _blaming(name, kind):
                if kind not in (*configs.PLAIN, *MODEL_CLASSES):
                    configs.layer_class(kind)
        except _Refusal as refusal:
            report.blockers.append(refusal.finding)
    if report.blocked:
        return None
    try:
        return _layer(saved.config, _Place("", keep_cudnn))
    except _Refusal as refusal:
        report.blockers.append(refusal.finding)
        return None


def rebuild(saved: Saved, report: ModelReport) -> Any:
    """The model of plain layers with its weights, or None if the report has gained blockers."""
    model = build(saved, report)
    if model is None:
        return None
    _load_weights(model, saved)
    for name, kind in saved.cudnn_layers():
        message = f"replaced by {configs.PLAIN[kind][0]}, with its weights converted"
        report.changes.append(Finding("replaced", message, node=name, op=kind))
    report.changes.append(Finding("converted", "saved in the format of Keras 3"))
    if saved.was_compiled:
        message = "the optimizer and the loss are not carried over; compile it to train it"
        report.warnings.append(Finding("not_compiled", message))
    return model


@contextmanager
def _blaming(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except _Refusal:
        raise
    except Exception as error:  # Keras' constructors raise every kind.
        raise _Refusal(name, kind, error) from error


def _layer(saved: Config, place: _Place) -> Any:
    kind = saved["class_name"]
    with _blaming(place.path or name_of(saved), kind):
        if kind in MODEL_CLASSES:
            return (_sequential if kind == "Sequential" else _functional)(saved, place)
        config = dict(saved["config"])
        inner = {key: _inner(config.pop(key), place) for key in WRAPPED if config.get(key)}
        if place.keep_cudnn and kind in configs.PLAIN:
            return _CUDNN_LAYERS[kind](**configs.arguments(kind, config))
        plain, fixed = configs.PLAIN.get(kind, (kind, {}))
        return configs.layer_class(plain)(**configs.arguments(plain, config | fixed), **inner)


def _inner(saved: Config, place: _Place) -> Any:
    return _layer(saved, place.inside(name_of(saved)))


def _input(config: Config, name: str | None) -> Any:
    shape, sparse = config["batch_input_shape"], config.get("sparse", False)
    return keras.Input(batch_shape=shape, dtype=config.get("dtype"), sparse=sparse, name=name)


def _sequential(saved: Config, place: _Place) -> Any:
    layers = layers_of(saved)
    config = saved["config"] if isinstance(saved["config"], dict) else {}
    made = [_inner(layer, place) for layer in layers if layer["class_name"] != "InputLayer"]
    first = layers[0]["config"]
    if "batch_input_shape" in first:
        is_own = layers[0]["class_name"] == "InputLayer"
        made.insert(0, _input(first, first["name"] + ("" if is_own else "_input")))
    model = keras.Sequential(made, name=config.get("name"))
    if not model.built and config.get("build_input_shape"):
        model.build(tuple(config["build_input_shape"]))
    return model


def _functional(saved: Config, place: _Place) -> Any:
    config = saved["config"]
    # What each call of each layer gave, under the index by which Keras 2 refers to it.
    results: dict[tuple[str, int], list[Any]] = {}
    waiting: collections.deque[tuple[Config, Any, int, Any]] = collections.deque()
    for entry in config["layers"]:
        if entry["class_name"] == "InputLayer":
            results[entry["name"], 0] = [_input(entry["config"], entry["name"])]
            continue
        layer, calls = _inner(entry, place), entry["inbound_nodes"]
        first = _first_index(entry, config)
        waiting += ((entry, layer, index, call) for index, call in enumerate(calls, first))

    stalled = 0
    while waiting:
        entry, layer, index, call = task = waiting.popleft()
        if all((name, node) in results for name, node, *_ in _references(call)):
            with _blaming(place.inside(entry["name"]).path, entry["class_name"]):
                results[entry["name"], index] = keras.tree.flatten(_call(layer, call, results))
            stalled = 0
        elif (stalled := stalled + 1) > len(waiting):
            raise ValueError(f"nothing computes an input of {entry['name']}")
        else:
            waiting.append(task)
    ends = (_resolved(config[side], results) for side in ("input_layers", "output_layers"))
    return keras.Model(*map(_unwrapped, ends), name=config.get("name"))


def _first_index(entry: Config, config: Config) -> int:
    """The first call of a nested model is 1 if Keras 2 counted the one that defined it.

    Versions disagree on when it did, but the references tell: the last call is always used.
    """
    if entry["class_name"] not in MODEL_CLASSES:
        return 0
    uses = [config["output_layers"], *(layer["inbound_nodes"] for layer in config["layers"])]
    last = max((node for name, node, *_ in _references(uses) if name == entry["name"]), default=0)
    return int(last + 1 - len(entry["inbound_nodes"]))


def _call(layer: Any, call: Any, results: dict[tuple[str, int], list[Any]]) -> Any:
    inputs = _unwrapped(_resolved(call, results))
    first = next(_references(call))
    options = _resolved(first[3], results) if len(first) > 3 else {}
    # Keras 2 took the initial states as further inputs.
    if isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional) and isinstance(
        inputs, list
    ):
        inputs, *options["initial_state"] = inputs
    return layer(inputs, **{name: value for name, value in options.items() if value is not None})


def _is_reference(item: Any) -> bool:
    """[layer, which call of it, which output of that], and perhaps keyword arguments."""
    return isinstance(item, list) and [type(part) for part in item[:3]] == [str, int, int]


def _references(nest: Any) -> Iterator[list[Any]]:
    if _is_reference(nest):
        yield nest
    if isinstance(nest, list | tuple | dict):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from _references(item)


def _resolved(nest: Any, results: dict[tuple[str, int], list[Any]]) -> Any:
    if _is_reference(nest):
        return results[nest[0], nest[1]][nest[2]]
    if isinstance(nest, dict):
        return {key: _resolved(item, results) for key, item in nest.items()}
    return [_resolved(item, results) for item in nest] if isinstance(nest, list | tuple) else nest


def _unwrapped(tensors: Any) -> Any:
    return tensors[0] if isinstance(tensors, list) and len(tensors) == 1 else tensors


def _load_weights(model: Any, saved: Saved) -> None:
    if not model.built:
        raise ModelError(f"{saved.path} does not say what shape the model's input has")
    filled = [(name, arrays) for name, arrays in saved.weights.items() if arrays]
    layers = {layer.name: layer for layer in model.layers if layer.weights}
    if layers.keys() != dict(filled).keys():
        raise ModelError(
            f"{saved.path} has weights for the layers {sorted(dict(filled))}, "
            f"expected {sorted(layers)}"
        )
    for name, arrays in filled:
        variables = layers[name].trainable_weights + layers[name].non_trainable_weights
        arrays = _converted(arrays)
        given, wanted = ([tuple(w.shape) for w in weights] for weights in (arrays, variables))
        if given != wanted:
            raise ModelError(f"{saved.path}: {name} has weights of {given}, expected {wanted}")
        for variable, array in zip(variables, arrays, strict=True):
            variable.assign(array)


def _converted(arrays: list[Array]) -> list[Array]:
    plain = list(arrays)
    for start, mode in cudnn_weights(arrays):
        kernel, recurrent, _ = old = arrays[start : start + 3]
        layout = Layout(
            num_layers=1, num_units=len(recurrent), input_size=len(kernel), rnn_mode=mode
        )
        (plain[start : start + 3],) = to_keras(layout, packed(mode, *old))
    return plain
