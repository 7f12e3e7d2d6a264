"""Keras 2's HDF5, JSON and YAML files, for `inspect` and `port`. Importing this loads no Keras."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opdock import Finding, ModelError, ModelReport

if TYPE_CHECKING:
    from opdock_cudnn.keras2.saved_files import Saved

KIND = "Keras HDF5"
JSON_KIND = "Keras JSON"
YAML_KIND = "Keras YAML"
OPTIONS = ("weights", "custom_objects")

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HEAD_BYTES = 4096
_WITHOUT_ARCHITECTURE = (
    "port the architecture's JSON or YAML file with --weights, or build the model with "
    "opdock_cudnn.CuDNNLSTM and CuDNNGRU and call load_weights"
)


def recognises(path: Path) -> bool:
    return kind_of(path) is not None


def model_from_json(text: str | bytes, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """Builds the Keras 3 model for what Keras 2's `model.to_json()` gave, ready for `load_weights`.

    Its cuDNN layers are this package's. Raises `UnportableError` as `opdock.port` does.
    """
    from opdock_cudnn.keras2 import live_models, saved_files  # Deferred: these load TensorFlow.

    return live_models.model_from(saved_files.architecture(text, Path("<json>")), custom_objects)


def inspect(
    path: Path, *, weights: Path | None = None, custom_objects: Mapping[str, Any] | None = None
) -> ModelReport:
    saved, report = _read(path)
    if weights:
        _read_weights(weights)
    for name, kind in saved.cudnn_layers():
        if saved.config:
            message = "Keras 3 has no such layer, and tf-keras has no CPU kernel for it"
        else:
            message = f"Keras 3's layers refuse or misread these weights; {_WITHOUT_ARCHITECTURE}"
        report.blockers.append(Finding("cudnn_layer", message, node=name, op=kind))
    return report


def port(
    source: Path,
    target: Path,
    *,
    weights: Path | None = None,
    custom_objects: Mapping[str, Any] | None = None,
) -> ModelReport:
    saved, report = _read(source)
    if not saved.config:
        raise ModelError(f"{source} holds weights only: {_WITHOUT_ARCHITECTURE}")
    if report.kind != KIND and not weights:
        raise ModelError(
            f"{source} holds the architecture only: give its weights with --weights FILE, "
            "or build the model with opdock_cudnn.model_from_json"
        )
    if target.suffix != ".keras":
        raise ModelError(f"the destination is {target.name}, expected a name that ends in .keras")
    weights_file = _read_weights(weights) if weights else saved

    from opdock_cudnn.keras2 import configs, model_builder  # Deferred: these load TensorFlow.

    rebuilt = model_builder.rebuild(
        saved, report, custom_objects or {}, weights=weights_file, keep_cudnn=False
    )
    if rebuilt is None:
        return report
    rebuilt.model.save(target)

    for name, kind in saved.cudnn_layers():
        message = f"replaced by {configs.class_in_keras_3(kind)}, with its weights converted"
        report.changes.append(Finding("replaced", message, node=name, op=kind))
    report.changes.append(Finding("converted", "saved in the format of Keras 3"))
    if rebuilt.custom_names:
        message = f"load it with custom_objects for {', '.join(rebuilt.custom_names)}"
        report.warnings.append(Finding("custom_objects", message))
    if saved.training or any(kind in ("AddLoss", "AddMetric") for _, kind in saved.layers):
        message = "the optimizer and the loss are not carried over; compile it to train it"
        report.warnings.append(Finding("not_compiled", message))
    return report


def kind_of(path: Path) -> str | None:
    """Which kind of Keras 2 file this is, by its first bytes, or None."""
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return None
    if head.startswith(_SIGNATURE):
        return KIND
    text = head.decode("utf-8-sig", "ignore").lstrip()
    if text.startswith(("{", '"{')) and '"class_name' in text:
        return JSON_KIND
    return YAML_KIND if re.search(r"(?:^|[\r\n])class_name: +\w", text) else None


def _read(path: Path) -> "tuple[Saved, ModelReport]":
    from opdock_cudnn.keras2 import saved_files

    kind = kind_of(path) or KIND
    if kind == KIND:
        return saved_files.read(path), ModelReport(path, kind)
    return saved_files.read_architecture(path, is_yaml=kind == YAML_KIND), ModelReport(path, kind)


def _read_weights(path: Path) -> "Saved":
    from opdock_cudnn.keras2 import saved_files

    if not path.exists():
        raise ModelError(f"the weights file {path} does not exist")
    if kind_of(path) != KIND:
        raise ModelError(f"{path} is not an HDF5 file, expected weights that Keras 2 saved as .h5")
    return saved_files.read(path)
