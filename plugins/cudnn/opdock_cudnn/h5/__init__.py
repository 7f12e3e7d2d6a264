"""Keras 2's HDF5 files, for `opdock inspect` and `opdock port`. Importing this loads no Keras."""

from pathlib import Path

from opdock import Finding, ModelError, ModelReport

KIND = "Keras HDF5"

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_USE_LAYERS = "build the model with opdock_cudnn.CuDNNLSTM and CuDNNGRU, then call load_weights"


def recognises(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(_SIGNATURE)) == _SIGNATURE
    except OSError:
        return False


def inspect(path: Path) -> ModelReport:
    from opdock_cudnn.h5 import reading

    saved, report = reading.read(path), ModelReport(path, KIND)
    for name, kind in saved.cudnn_layers():
        if saved.config:
            message = "Keras 3 has no such layer, and tf-keras has no CPU kernel for it"
        else:
            message = f"Keras 3's layers refuse or misread these weights; {_USE_LAYERS}"
        report.blockers.append(Finding("cudnn_layer", message, node=name, op=kind))
    return report


def port(source: Path, target: Path) -> ModelReport:
    from opdock_cudnn.h5 import reading

    saved, report = reading.read(source), ModelReport(source, KIND)
    if not saved.config:
        raise ModelError(f"{source} holds weights only, so it cannot be ported: {_USE_LAYERS}")
    if target.suffix != ".keras":
        raise ModelError(f"the destination is {target.name}, expected a name that ends in .keras")
    from opdock_cudnn.h5 import rebuilding  # Deferred: this import loads TensorFlow.

    if model := rebuilding.rebuild(saved, report):
        model.save(target)
    return report
