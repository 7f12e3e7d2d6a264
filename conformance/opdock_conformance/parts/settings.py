"""Decides whether two reports rest on the same cases and the same software."""

import glob
import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from opdock_conformance.options import Options
from opdock_conformance.results import Report

# Any other option, also one that is added later, is taken to change the cases.
_NO_SETTINGS = {
    *("plugin", "op", "kernel", "check", "dtype", "device", "shard", "resume", "profile", "seed"),
    *("jobs", "timeout", "memory", "start_method", "expected_failures", "update_expected"),
    *("baseline", "json_file", "junit", "html", "scripts"),
}
_IN_A_MODELS_FOLDER = (
    *("saved_model.pb*", "variables/*", "config.json", "*.weights.h5"),
    *("checkpoint", "*.meta", "*.index", "*.data-*"),
)
OF_THE_MACHINE = ("platform", "cpu", "instruction_sets", "devices", "python")
"""A CI service hands out machines that differ in these."""


def settings_of(options: Options) -> dict[str, str]:
    """The given options that choose the cases, besides the seed and the profile."""
    given = {name: _fingerprint(value) for name, value in options if name not in _NO_SETTINGS}
    defaults = {name: _fingerprint(Options.model_fields[name].default) for name in given}
    return {name: text for name, text in given.items() if text and text != defaults[name]}


def difference(first: Report, second: Report) -> str:
    """The first thing that keeps their results from standing in one report, or nothing."""
    one, other = _facts(first), _facts(second)
    for name in {**one, **other}:
        if one.get(name) != other.get(name):
            values = (repr(facts[name]) if name in facts else "none" for facts in (one, other))
            return f"{name} ({' and '.join(values)})"
    return ""


def _facts(report: Report) -> dict[str, object]:
    software = {k: v for k, v in report.environment.items() if k not in OF_THE_MACHINE}
    return {"seed": report.seed, "profile": report.profile, **report.settings, **software}


def _fingerprint(value: object) -> str:
    """A file counts by its content, since machines keep it in different places."""
    if isinstance(value, Mapping):
        return ", ".join(f"{name}={_fingerprint(value[name])}" for name in sorted(value))
    if isinstance(value, list) or hasattr(value, "__array__"):
        array = np.asarray(value)
        data = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return f"{array.dtype} {array.shape} {hashlib.sha256(data).hexdigest()[:16]}"
    if not isinstance(value, Path):
        return str(value)
    content = hashlib.sha256()
    for path in filter(Path.is_file, _files_of(value)):
        with path.open("rb") as file:
            content.update(hashlib.file_digest(file, "sha256").digest())
    return f"sha256 {content.hexdigest()[:16]}"


def _files_of(given: Path) -> list[Path]:
    """A model is named by its folder or by one of its files, and may have its weights in others."""
    if given.name in ("saved_model.pb", "saved_model.pbtxt", "checkpoint"):
        given = given.parent
    if given.is_dir():
        return sorted(path for pattern in _IN_A_MODELS_FOLDER for path in given.glob(pattern))
    if given.suffix in (".meta", ".index") or given.suffix.startswith(".data-"):
        patterns = (glob.escape(given.stem) + suffix for suffix in (".meta", ".index", ".data-*"))
        return sorted(path for pattern in patterns for path in given.parent.glob(pattern))
    return [given]
