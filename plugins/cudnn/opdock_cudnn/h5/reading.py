"""Reads a Keras 2 file as plain data: the architecture's JSON, and each layer's arrays."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import h5py

from opdock import Array, ModelError
from opdock_cudnn.geometry import RnnMode

Config: TypeAlias = dict[str, Any]

CUDNN_CLASSES: dict[RnnMode, str] = {"lstm": "CuDNNLSTM", "gru": "CuDNNGRU"}
MODEL_CLASSES = ("Sequential", "Model", "Functional")
WRAPPED = ("layer", "backward_layer", "cell")
"""The arguments in which a layer holds another."""


@dataclass(frozen=True)
class Saved:
    path: Path
    config: Config | None
    """None in a file of weights only."""
    weights: dict[str, list[Array]]
    """By the name of a top-level layer, in the file's order."""
    was_compiled: bool
    layers: list[tuple[str, str]]
    """The path and class of every layer in the architecture."""

    def cudnn_layers(self) -> list[tuple[str, str]]:
        if self.config:
            return [(name, kind) for name, kind in self.layers if kind in CUDNN_CLASSES.values()]
        found = (
            (name, CUDNN_CLASSES[mode])
            for name, arrays in self.weights.items()
            for _, mode in cudnn_weights(arrays)
        )
        return list(dict.fromkeys(found))


def read(path: Path) -> Saved:
    try:
        with h5py.File(path, "r") as file:
            text = file.attrs.get("model_config")
            config = None if text is None else json.loads(text, object_hook=_untagged)
            group = _member(file, "model_weights") if "model_weights" in file else file
            if config is None and not {"layer_names", "layer_names0"} & set(group.attrs):
                raise ModelError(f"{path} is an HDF5 file, but no model or weights of Keras 2")
            weights = {name: _arrays(_member(group, name)) for name in _names(group, "layer_names")}
            layers = list(_walk(config, "")) if config else []
            return Saved(path, config, weights, "training_config" in file.attrs, layers)
    except (OSError, LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise ModelError(f"{path} is truncated or damaged: {error}") from error


def architecture(text: str | bytes, origin: Path) -> Saved:
    """What `model.to_json()` gave."""
    try:
        config = json.loads(text, object_hook=_untagged)
        if config["class_name"] not in MODEL_CLASSES:
            raise ValueError(f"it describes a {config['class_name']}")
        return Saved(origin, config, {}, False, list(_walk(config, "")))
    except (LookupError, ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise ModelError(
            f"{origin} is truncated, or is not the architecture of a Keras 2 model: {error!r}"
        ) from error


def layers_of(model: Config) -> list[Config]:
    config = model["config"]
    # Before Keras 2.2.3, a Sequential's config was the list itself.
    return list(config if isinstance(config, list) else config["layers"])


def cudnn_weights(arrays: Sequence[Array]) -> Iterator[tuple[int, RnnMode]]:
    """Where each cuDNN layer's three weights start. No other layer has a bias twice as wide."""
    modes: dict[int, RnnMode] = {4: "lstm", 3: "gru"}
    for start in range(len(arrays) - 2):
        kernel, recurrent, bias = arrays[start : start + 3]
        if kernel.ndim == recurrent.ndim == 2 and bias.shape == (2 * kernel.shape[1],):
            for gates, mode in modes.items():
                if kernel.shape[1] == recurrent.shape[1] == gates * len(recurrent):
                    yield start, mode


def _walk(saved: Config, path: str) -> Iterator[tuple[str, str]]:
    if saved["class_name"] in MODEL_CLASSES:
        inner = layers_of(saved)
    else:
        inner = [saved["config"][key] for key in WRAPPED if saved["config"].get(key)]
    for layer in inner:
        name = path + name_of(layer)
        yield name, layer["class_name"]
        yield from _walk(layer, f"{name}/")


def name_of(layer: Config) -> str:
    config = layer["config"]
    return str(layer.get("name") or ("name" in config and config["name"]) or layer["class_name"])


def _untagged(item: Config) -> Any:
    """Keras writes what JSON lacks as a tagged object."""
    tag = item.get("class_name")
    return tuple(item["items"] or ()) if tag in ("__tuple__", "TensorShape") else item


def _names(group: Any, attribute: str) -> list[str]:
    """A list that is too long for one HDF5 attribute comes in numbered chunks."""
    numbered = (f"{attribute}{index}" for index in itertools.count())
    chunks = [attribute] if attribute in group.attrs else []
    chunks += itertools.takewhile(group.attrs.__contains__, numbered)
    names = (name for chunk in chunks for name in group.attrs[chunk])
    return [name.decode() if isinstance(name, bytes) else name for name in names]


def _arrays(group: Any) -> list[Array]:
    datasets = [_member(group, name) for name in _names(group, "weight_names")]
    for dataset in datasets:
        if dataset.external or dataset.is_virtual:
            raise ValueError(f"{dataset.name} keeps its data in another file")
    return [dataset[...] for dataset in datasets]


def _member(group: Any, path: str) -> Any:
    """HDF5 can link to other files, whose bytes must not end up in the ported model."""
    for name in filter(None, path.split("/")):
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise ValueError(f"{path} is missing, or is a link")
        group = group[name]
    return group
