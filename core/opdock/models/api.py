"""Says what keeps a saved model from running, and rewrites it so that stock TensorFlow runs it."""

from os import PathLike
from pathlib import Path

from opdock.contracts.model_report import ModelError, ModelReport, UnportableError
from opdock.contracts.models import ModelFormat
from opdock.models.destination import check_destination, staged
from opdock.registry.registry import Registry, default_registry


def inspect(model: str | PathLike[str], *, registry: Registry | None = None) -> ModelReport:
    """What blocks a SavedModel, MetaGraph, GraphDef or a plugin's kind of file on this machine.

    It only reads. Raises `ModelError` if the path holds no model.
    """
    path, registry = Path(model), registry or default_registry()
    if other := _format_of(path, registry):
        return other.inspect(path)
    from opdock.models import diagnosis, files  # Deferred: these imports load TensorFlow.

    return diagnosis.diagnose(files.read(path), registry)


def port(
    src: str | PathLike[str],
    dst: str | PathLike[str],
    *,
    all: bool = False,
    overwrite: bool = False,
    registry: Registry | None = None,
) -> ModelReport:
    """Write a copy of the model that needs neither opdock nor XLA, and report the changes.

    With `all`, nodes that block nothing are replaced too, for XLA and converters. Raises
    `UnportableError` if a blocker would remain, and `ModelError` if a path will not do. In both
    cases nothing is written.
    """
    source, target, registry = Path(src), Path(dst), registry or default_registry()
    if other := _format_of(source, registry):
        check_destination(target, [source], overwrite)
        with staged(target) as draft:
            return _unblocked(other.port(source, draft))
    from opdock.models import files, porting  # Deferred: these imports load TensorFlow.

    model = files.read(source)
    check_destination(target, model.parts, overwrite)
    report = _unblocked(porting.rewrite(model, registry, everything=all))
    with staged(target) as draft:
        files.write(model, draft)
    return report


def _format_of(path: Path, registry: Registry) -> ModelFormat | None:
    formats = [known for _, known in registry.collect("opdock_model_formats", ModelFormat)]
    matching = [known for known in formats if known.recognises(path)]
    if len(matching) > 1:
        names = " and ".join(known.name for known in matching)
        raise ModelError(f"{path}: plugins read it both as {names}; disable one of them")
    return matching[0] if matching else None


def _unblocked(report: ModelReport) -> ModelReport:
    if report.blocked:
        raise UnportableError(report)
    return report
