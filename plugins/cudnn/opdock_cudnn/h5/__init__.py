"""Keras 2's HDF5 and JSON files, for `inspect` and `port`. Importing this loads no Keras."""

import codecs
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opdock import Finding, ModelError, ModelReport, UnportableError

if TYPE_CHECKING:
    from opdock_cudnn.h5.reading import Saved

KIND = "Keras HDF5"
JSON_KIND = "Keras JSON"

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HEAD_BYTES = 512
_USE_LAYERS = (
    "build the model with opdock_cudnn.CuDNNLSTM and CuDNNGRU, or from its JSON with "
    "opdock_cudnn.model_from_json, then call load_weights"
)


def recognises(path: Path) -> bool:
    return _kind(path) is not None


def model_from_json(text: str | bytes) -> Any:
    """The Keras 3 model for what Keras 2's `model.to_json()` gave, ready for `load_weights`.

    Its cuDNN layers are this package's. Raises `UnportableError` as `opdock.port` does.
    """
    from opdock_cudnn.h5 import reading, rebuilding  # Deferred: these imports load TensorFlow.

    saved = reading.architecture(text, Path("<json>"))
    report = ModelReport(saved.path, JSON_KIND)
    model = rebuilding.build(saved, report, keep_cudnn=True)
    if report.blocked:
        raise UnportableError(report)
    return model


def inspect(path: Path) -> ModelReport:
    saved, report = _read(path)
    for name, kind in saved.cudnn_layers():
        if saved.config:
            message = "Keras 3 has no such layer, and tf-keras has no CPU kernel for it"
        else:
            message = f"Keras 3's layers refuse or misread these weights; {_USE_LAYERS}"
        report.blockers.append(Finding("cudnn_layer", message, node=name, op=kind))
    return report


def port(source: Path, target: Path) -> ModelReport:
    saved, report = _read(source)
    if not saved.config or report.kind == JSON_KIND:
        half = "the architecture" if saved.config else "weights"
        raise ModelError(f"{source} holds {half} only, so it cannot be ported: {_USE_LAYERS}")
    if target.suffix != ".keras":
        raise ModelError(f"the destination is {target.name}, expected a name that ends in .keras")
    from opdock_cudnn.h5 import rebuilding  # Deferred: this import loads TensorFlow.

    if model := rebuilding.rebuild(saved, report):
        model.save(target)
    return report


def _kind(path: Path) -> str | None:
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return None
    if head.startswith(_SIGNATURE):
        return KIND
    is_json = head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")
    return JSON_KIND if is_json and b'"class_name"' in head else None


def _read(path: Path) -> "tuple[Saved, ModelReport]":
    from opdock_cudnn.h5 import reading

    if _kind(path) == JSON_KIND:
        return reading.architecture(path.read_bytes(), path), ModelReport(path, JSON_KIND)
    return reading.read(path), ModelReport(path, KIND)
