"""Reads and writes TensorFlow's three kinds of model file, binary or text."""

import glob
import os
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format

from opdock.contracts.model_report import ModelError
from opdock.models.graph.graphs import damage
from opdock.models.storage.locating import (
    CHECKPOINT_SUFFIX,
    EXPECTED,
    SAVED_MODEL_FILES,
    locate,
    refuse_other_kinds,
)
from opdock.runtime import _tf_private

MAX_BYTES = 2**31 - 1
"""Protocol buffers' own limit."""

SAVED_MODEL, META_GRAPH, GRAPH_DEF = "SavedModel", "MetaGraph", "GraphDef"

_PROTOS = {
    SAVED_MODEL: _tf_private.SavedModel,
    META_GRAPH: tf.compat.v1.MetaGraphDef,
    GRAPH_DEF: tf.compat.v1.GraphDef,
}
_FINGERPRINT = "fingerprint.pb"


@dataclass
class Model:
    """A model in memory. A GraphDef is held inside a MetaGraphDef of its own."""

    file: Path
    kind: str
    proto: Any
    is_text: bool

    @property
    def path(self) -> Path:
        return self.file.parent if self.kind == SAVED_MODEL else self.file

    @property
    def meta_graphs(self) -> list[Any]:
        return list(self.proto.meta_graphs) if self.kind == SAVED_MODEL else [self.proto]

    @property
    def serving_graph(self) -> Any:
        """The MetaGraphDef that is tagged `serve` alone, or else the first."""
        serving = (m for m in self.meta_graphs if list(m.meta_info_def.tags) == ["serve"])
        return next(serving, self.meta_graphs[0])

    @property
    def parts(self) -> list[Path]:
        """All that belongs to it on disk: a MetaGraph's checkpoint too."""
        stem = self.file.stem
        beside = set(self.file.parent.glob(f"{glob.escape(stem)}*")) - {self.file}
        return [self.path, *(p for p in beside if CHECKPOINT_SUFFIX.sub("", p.name) == stem)]


def read(path: Path) -> Model:
    try:
        file = locate(path)
        refuse_other_kinds(file)
        if (size := file.stat().st_size) > MAX_BYTES:
            raise ModelError(f"{file} has {size} bytes, but a protobuf has at most {MAX_BYTES}")
        model = _parse(file, file.read_bytes())
    except OSError as error:
        raise ModelError(f"{path} could not be read: {error}") from error
    if model.kind == SAVED_MODEL and file.name not in SAVED_MODEL_FILES:
        raise ModelError(
            f"{file} is the graph of a SavedModel; put it in a folder, beside its variables, "
            f"as {SAVED_MODEL_FILES[model.is_text]}"
        )
    for meta in model.meta_graphs:
        if fault := next(damage(meta), None):
            raise ModelError(f"{file} is truncated or damaged: {fault}")
    return model


def refuse_outside_links(model: Model, given: Path) -> None:
    """Raise `ModelError` if `write` would copy what a link brings in from outside the folder."""
    if model.kind == SAVED_MODEL:
        folder, paths = model.path, sorted(model.path.rglob("*"))
    else:  # A file that the user named is the user's choice.
        folder, paths = model.file.parent, [] if model.file == given else [model.file]
    for path in filter(Path.is_symlink, paths):
        if not _real(path).is_relative_to(_real(folder)):
            raise ModelError(
                f"{path} is a link to {str(_real(path))!a}, outside the model's folder, and port "
                "copies nothing from there. If you trust the links, as in a cache of Bazel or "
                f"Hugging Face, port a copy without them: cp -RL {shlex.quote(str(folder))} COPY"
            )


def write(model: Model, target: Path) -> None:
    data = _serialized(model)
    if model.kind != SAVED_MODEL:
        target.write_bytes(data)
        return
    _copy_folder(model.path, target)
    for name in SAVED_MODEL_FILES:  # TensorFlow would prefer a stale binary to the ported text.
        (target / name).unlink(missing_ok=True)
    (target / model.file.name).write_bytes(data)
    if (target / _FINGERPRINT).exists():  # It holds a checksum of the graph.
        (target / _FINGERPRINT).unlink()
        if not model.is_text:
            _tf_private.write_fingerprint(str(target))


def _parse(file: Path, data: bytes) -> Model:
    if not data.strip():
        raise ModelError(f"{file} is empty, expected {EXPECTED}")
    for model, proto in _blanks(file, is_text=False):
        try:
            proto.ParseFromString(data)
        except message.DecodeError:
            continue
        if _holds_graphs(model):
            return model
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ModelError(
            f"{file} is truncated, or is not {EXPECTED}, in binary or as UTF-8 text"
        ) from None
    return _parse_text(file, text)


def _parse_text(file: Path, text: str) -> Model:
    errors = []
    for model, proto in _blanks(file, is_text=True):
        try:
            text_format.Parse(text, proto)
        except text_format.ParseError as error:
            errors.append(error)
        except RecursionError:
            raise ModelError(f"{file} is nested too deeply to be {EXPECTED}") from None
        else:
            if _holds_graphs(model):
                return model
    # The kind that was read furthest is the one that was meant.
    furthest = max(errors, key=lambda e: (e.GetLine() or 0, e.GetColumn() or 0), default=None)
    cause = f"as text, line {str(furthest)!a:.200}" if len(errors) == len(_PROTOS) else "no nodes"
    raise ModelError(f"{file} is truncated, or is not {EXPECTED} ({cause})")


def _blanks(file: Path, is_text: bool) -> Iterator[tuple[Model, Any]]:
    """An empty model of each kind, and the message that the file would fill."""
    for kind in _PROTOS:
        holder = _PROTOS[META_GRAPH if kind == GRAPH_DEF else kind]()
        yield Model(file, kind, holder, is_text), holder.graph_def if kind == GRAPH_DEF else holder


def _holds_graphs(model: Model) -> bool:
    """Bytes of one kind often parse as another, but then give no well-formed nodes."""
    graphs = [meta.graph_def for meta in model.meta_graphs]
    return bool(graphs) and all(
        graph.node and all(node.name and node.op for node in graph.node) for graph in graphs
    )


def _serialized(model: Model) -> bytes:
    proto = model.proto.graph_def if model.kind == GRAPH_DEF else model.proto
    try:
        data: bytes = proto.SerializeToString(deterministic=True)
        fits = len(data) <= MAX_BYTES
    except (message.EncodeError, ValueError):
        fits = False
    if not fits:
        raise ModelError(
            f"ported, {model.path} would pass a protobuf's limit of {MAX_BYTES} bytes; "
            "port it before its variables are frozen into constants"
        )
    return text_format.MessageToString(proto).encode() if model.is_text else data


def _copy_folder(source: Path, target: Path) -> None:
    """The contents alone, so that a read-only source gives a writable copy."""
    target.mkdir()
    for path in source.iterdir():
        if not path.is_dir():
            shutil.copyfile(path, target / path.name)
        elif path.is_symlink():  # It may lead in a circle, so it stays a link.
            (target / path.name).symlink_to(os.path.relpath(_real(path), _real(source)))
        else:
            _copy_folder(path, target / path.name)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a circle of links.
